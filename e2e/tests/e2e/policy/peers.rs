//! Antrea's policies: whom a rule is applied to, and the peers that Kubernetes' lack.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected, Dropped, Rejected};
use seine_e2e::matrix::Path;
use seine_e2e::{Grid, Suite};

use super::hosts;
use super::yaml::{antrea_policy, cluster_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(&[Dual], a_bare_pod_selector_reaches_as_far_as_its_policy);
    suite.on_grid(&[Dual], each_rule_can_be_applied_to_its_own_pods);
    suite.on_grid(&[Dual], self_is_each_pods_own_namespace);
    suite.on_grid(
        &[Dual],
        same_labels_joins_namespaces_and_follows_their_labels,
    );
    suite.on_grid(&[Dual], a_service_account_can_be_a_peer_or_a_subject);
    suite.on_grid(&[Dual], nodes_can_be_peers);
    suite.on_grid(
        &[Dual],
        to_services_matches_the_cluster_ip_and_not_the_endpoint,
    );
}

fn same_namespace(path: &Path) -> bool {
    path.from.name[..1] == path.to.name[..1]
}

fn a_bare_pod_selector_reaches_as_far_as_its_policy(grid: &Grid) -> Result<()> {
    let cluster_wide = cluster_policy(
        "wide",
        "
        priority: 1
        appliedTo:
        - namespaceSelector: {matchLabels: {grid: $grid, team: red}}
          podSelector: {matchLabels: {pod: a}}
        ingress: [{action: Drop, from: [{podSelector: {matchLabels: {pod: b}}}]}]",
    );
    let namespaced = antrea_policy(
        "z/narrow",
        "
        priority: 1
        appliedTo: [{podSelector: {matchLabels: {pod: a}}}]
        ingress:
        - action: Drop
          from:
          - podSelector: {matchLabels: {pod: b}}
          - {namespaceSelector: {}, podSelector: {matchLabels: {role: edge}}}",
    );
    grid.apply(&(cluster_wide + &namespaced))?;
    grid.matrix().is(|path| {
        Outcome::dropped_if(
            (path.to("x/a y/a") && path.from("*/b"))
                || (path.to("z/a") && path.from("z/b x/a y/b")),
        )
    })
}

fn each_rule_can_be_applied_to_its_own_pods(grid: &Grid) -> Result<()> {
    grid.apply(&cluster_policy(
        "per-rule",
        "
        priority: 1
        ingress:
        - action: Drop
          appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: x}}}]
          from: [{namespaceSelector: {matchLabels: {ns: z}}}]
        - action: Reject
          appliedTo:
          - namespaceSelector: {matchLabels: {grid: $grid}}
            podSelector: {matchLabels: {role: edge}}
          - namespaceSelector: {matchLabels: {grid: $grid, ns: z}}
        egress:
        - action: Drop
          appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: 'y'}}}]
          to: [{podSelector: {matchLabels: {pod: b}}}]",
    ))?;
    grid.matrix().is(|path| {
        if (path.from("y/*") && path.to("*/b")) || (path.from("z/*") && path.to("x/*")) {
            Dropped
        } else if path.to("x/a y/b z/*") {
            Rejected
        } else {
            Connected
        }
    })
}

fn self_is_each_pods_own_namespace(grid: &Grid) -> Result<()> {
    grid.apply(&cluster_policy(
        "self",
        "
        priority: 1
        appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid}}}]
        ingress:
        - {action: Allow, from: [{namespaces: {match: Self}}]}
        - {action: Drop}
        egress:
        - action: Reject
          to: [{namespaces: {match: Self}, podSelector: {matchLabels: {role: edge}}}]",
    ))?;
    grid.matrix().is(|path| match same_namespace(path) {
        true if path.to("x/a y/b") => Rejected,
        same => Outcome::dropped_if(!same),
    })
}

fn same_labels_joins_namespaces_and_follows_their_labels(grid: &Grid) -> Result<()> {
    grid.kubectl("label namespace $x $y region=east")?;
    grid.apply(&cluster_policy(
        "regions",
        "
        priority: 1
        appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid}}}]
        ingress:
        - {action: Allow, from: [{namespaces: {sameLabels: [grid, region]}}]}
        - {action: Drop}",
    ))?;
    // A Namespace that lacks a key is joined to none, not even itself.
    let matrix = grid.matrix();
    matrix.becomes(|path| Outcome::dropped_if(path.from("z/*") || path.to("z/*")))?;
    grid.kubectl("label --overwrite namespace $y $z region=west")?;
    matrix.becomes(|path| Outcome::dropped_if(path.from("x/*") != path.to("x/*")))
}

fn a_service_account_can_be_a_peer_or_a_subject(grid: &Grid) -> Result<()> {
    grid.apply(&cluster_policy(
        "accounts",
        "
        priority: 1
        appliedTo:
        - serviceAccount: {namespace: $x, name: a}
        - serviceAccount: {namespace: $y, name: a}
        ingress: [{action: Drop, from: [{serviceAccount: {namespace: $z, name: b}}]}]
        egress: [{action: Drop, to: [{serviceAccount: {namespace: $x, name: b}}]}]",
    ))?;
    grid.matrix().is(|path| {
        Outcome::dropped_if(
            (path.to("x/a y/a") && path.from("z/b")) || (path.from("x/a y/a") && path.to("x/b")),
        )
    })
}

fn nodes_can_be_peers(grid: &Grid) -> Result<()> {
    let (outwards, _servers) = hosts::dialled_by_pods(grid)?;
    let inwards = hosts::dialling_pods(grid)?;
    grid.apply(&cluster_policy(
        "nodes",
        "
        priority: 1
        appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, team: red}}}]
        ingress:
        - action: Drop
          from: [{nodeSelector: {matchLabels: {kubernetes.io/hostname: node1}}}]
        egress:
        - action: Drop
          to: [{nodeSelector: {matchLabels: {kubernetes.io/hostname: node2}}}]",
    ))?;
    outwards.is(|path| Outcome::dropped_if(path.from("x/* y/*") && path.to("node2")))?;
    // The first Node's own Pods always hear it.
    inwards.is(|path| Outcome::dropped_if(path.from("node1") && path.to("x/b y/a")))?;
    grid.matrix().is(|_| Connected)
}

fn to_services_matches_the_cluster_ip_and_not_the_endpoint(grid: &Grid) -> Result<()> {
    let denying = cluster_policy(
        "services",
        "
        priority: 1
        appliedTo: [{namespaceSelector: {matchLabels: {grid: $grid, ns: x}}}]
        egress:
        - action: Drop
          toServices: [{namespace: $y, name: a}, {namespace: $z, name: b}]",
    );
    // Without a Namespace, the Service is in the policy's.
    let allowing = antrea_policy(
        "y/services",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        egress:
        - {action: Allow, toServices: [{name: b}, {namespace: $x, name: b}, {name: absent}]}
        - {action: Drop}",
    );
    grid.apply(&(denying + &allowing))?;
    grid.matrix().is(|path| {
        Outcome::dropped_if(
            (path.from("x/*") && path.by_service && path.to("y/a z/b"))
                || (path.from("y/*") && !(path.by_service && path.to("y/b x/b"))),
        )
    })
}
