//! `ipBlock`, in Kubernetes' policies and in Antrea's.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome;
use seine_e2e::{AWAY, Grid, Suite};

use super::hosts::{self, blocks};
use super::yaml::{cluster_policy, kubernetes_policy};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        a_block_holds_pods_of_its_own_family_less_its_exceptions,
    );
    suite.on_grid(&[Dual], a_block_holds_hosts_less_its_exceptions);
    suite.on_grid(
        &[Dual],
        an_antrea_block_leaves_its_exceptions_to_later_rules,
    );
}

fn a_block_holds_pods_of_its_own_family_less_its_exceptions(grid: &Grid) -> Result<()> {
    let ([ya4, _], [_, za6]) = (blocks(grid.pod("y/a")), blocks(grid.pod("z/a")));
    let [zb4, _] = blocks(grid.pod("z/b"));
    // An exception denies nothing: `z/b` is let in by its label.
    let ingress = format!(
        "
        podSelector: {{}}
        ingress:
        - from:
          - ipBlock: {{cidr: 10.244.0.0/16, except: [{ya4}, {zb4}]}}
          - ipBlock: {{cidr: 'fd5e:244::/56', except: ['{za6}']}}
          - namespaceSelector: {{matchLabels: {{ns: z}}}}
            podSelector: {{matchLabels: {{pod: b}}}}"
    );
    let away = grid.cluster.pod_cidrs(AWAY)?[0];
    let egress = format!(
        "
        podSelector: {{matchLabels: {{pod: b}}}}
        policyTypes: [Egress]
        egress: [{{to: [{{ipBlock: {{cidr: 0.0.0.0/0, except: [{away}]}}}}]}}]"
    );
    grid.apply(&(kubernetes_policy("x/in", &ingress) + &kubernetes_policy("y/out", &egress)))?;
    grid.matrix().becomes(|path| {
        let excepted = if path.ipv6 { "z/a" } else { "y/a" };
        Outcome::dropped_if(
            (path.to("x/*") && path.from(excepted))
                || (path.from("y/b") && (path.ipv6 || path.to("x/b y/a"))),
        )
    })
}

fn a_block_holds_hosts_less_its_exceptions(grid: &Grid) -> Result<()> {
    let [outside4, outside6] = blocks(&grid.cluster.outside);
    let policy = |name, peers: String| {
        let spec = format!(
            "
            podSelector: {{}}
            ingress: [{{from: [{peers}]}}]
            egress: [{{to: [{peers}]}}]"
        );
        kubernetes_policy(name, &spec)
    };
    let only = format!("{{ipBlock: {{cidr: {outside4}}}}}, {{ipBlock: {{cidr: '{outside6}'}}}}");
    let all_but = format!(
        "{{ipBlock: {{cidr: 0.0.0.0/0, except: [{outside4}]}}}}, \
         {{ipBlock: {{cidr: '::/0', except: ['{outside6}']}}}}"
    );
    grid.apply(&(policy("x/only", only) + &policy("y/all-but", all_but)))?;

    let (outwards, _servers) = hosts::dialled_by_pods(grid)?;
    outwards.becomes(|path| {
        Outcome::dropped_if(path.from(if path.to("outside") { "y/*" } else { "x/*" }))
    })?;
    hosts::dialling_pods(grid)?.is(|path| {
        let own_node = path.from.stack.node == path.to.stack.node;
        Outcome::dropped_if(!own_node && path.to(if path.from("outside") { "y/*" } else { "x/*" }))
    })
}

fn an_antrea_block_leaves_its_exceptions_to_later_rules(grid: &Grid) -> Result<()> {
    let ([ya4, _], [_, za6]) = (blocks(grid.pod("y/a")), blocks(grid.pod("z/a")));
    let [outside4, _] = blocks(&grid.cluster.outside);
    let spec = format!(
        "
        priority: 1
        appliedTo: [{{namespaceSelector: {{matchLabels: {{grid: $grid, ns: x}}}}}}]
        egress:
        - action: Drop
          to:
          - ipBlock: {{cidr: 10.244.0.0/16, except: [{ya4}]}}
          - ipBlock: {{cidr: '{za6}'}}
          - ipBlock: {{cidr: {outside4}}}
        - action: Reject
          to: [{{ipBlock: {{cidr: 0.0.0.0/0}}}}]"
    );
    grid.apply(&cluster_policy("blocks", &spec))?;
    let (outwards, _servers) = hosts::dialled_by_pods(grid)?;
    for matrix in [grid.matrix(), outwards] {
        matrix.is(|path| match (path.from("x/*"), path.ipv6) {
            (false, _) => Outcome::Connected,
            (true, true) => Outcome::dropped_if(path.to("z/a")),
            (true, false) if path.to("y/a node*") => Outcome::Rejected,
            (true, false) => Outcome::Dropped,
        })?;
    }
    Ok(())
}
