//! ClusterGroup and Group. An edit of one changes no policy's generation, so no status reports it.

use anyhow::Result;
use seine_e2e::Setup::Dual;
use seine_e2e::matrix::Outcome::{self, Connected};
use seine_e2e::matrix::Path;
use seine_e2e::{Grid, Suite};

use super::hosts::blocks;
use super::yaml::{antrea_policy, cluster_group, cluster_policy, group};

pub fn register(suite: &mut Suite) {
    suite.on_grid(
        &[Dual],
        a_cluster_group_can_be_a_subject_or_a_peer_and_be_edited,
    );
    suite.on_grid(&[Dual], a_parent_holds_its_childrens_members);
    suite.on_grid(&[Dual], a_service_reference_follows_the_services_selector);
    suite.on_grid(&[Dual], a_group_belongs_to_its_namespace);
}

fn namespace(ns: &str) -> String {
    format!("  namespaceSelector: {{matchLabels: {{grid: $grid, ns: '{ns}'}}}}")
}

/// Drops what the ClusterGroup `peers` sends to the ClusterGroup `subjects`.
fn keep_peers_from_subjects(grid: &Grid) -> Result<()> {
    let spec = "
        priority: 1
        appliedTo: [{group: $grid-subjects}]
        ingress: [{action: Drop, from: [{group: $grid-peers}]}]";
    grid.apply(&cluster_policy("groups", spec)).map(drop)
}

fn between(peers: &str, subjects: &str) -> impl Fn(&Path) -> Outcome {
    move |path| Outcome::dropped_if(path.from(peers) && path.to(subjects))
}

fn a_cluster_group_can_be_a_subject_or_a_peer_and_be_edited(grid: &Grid) -> Result<()> {
    let matrix = grid.matrix();
    let peers = cluster_group("peers", "  podSelector: {matchLabels: {role: edge}}");
    let groups = grid.apply(&(peers + &cluster_group("subjects", &namespace("x"))))?;
    for group in &groups {
        let conditions = &grid.cluster.get(&group.to_string())?["status"]["conditions"];
        assert_eq!(conditions[0]["type"], "GroupMembersComputed");
        assert_eq!(conditions[0]["status"], "True");
        assert!(
            conditions[0]["lastTransitionTime"].is_string(),
            "{conditions}"
        );
    }
    keep_peers_from_subjects(grid)?;
    matrix.is(between("x/a y/b", "x/*"))?;

    grid.apply(&cluster_group("subjects", &namespace("z")))?;
    matrix.becomes(between("x/a y/b", "z/*"))?;

    let [v4, v6] = blocks(grid.pod("y/a"));
    let addresses = format!("  ipBlocks: [{{cidr: {v4}}}, {{cidr: '{v6}'}}]");
    grid.apply(&cluster_group("peers", &addresses))?;
    matrix.becomes(between("y/a", "z/*"))?;

    grid.objects.delete(&groups[0])?;
    matrix.becomes(|_| Connected)
}

fn a_parent_holds_its_childrens_members(grid: &Grid) -> Result<()> {
    let matrix = grid.matrix();
    let [v4, v6] = blocks(grid.pod("y/a"));
    let children = [
        cluster_group("one", &namespace("x")),
        cluster_group(
            "two",
            &format!("  ipBlocks: [{{cidr: {v4}}}, {{cidr: '{v6}'}}]"),
        ),
        cluster_group("three", &namespace("z")),
        cluster_group("peers", "  childGroups: [$grid-one, $grid-two]"),
        cluster_group("subjects", "  childGroups: [$grid-three]"),
    ];
    grid.apply(&children.concat())?;
    keep_peers_from_subjects(grid)?;
    matrix.is(between("x/* y/a", "z/*"))?;

    grid.apply(&cluster_group("one", &namespace("y")))?;
    matrix.becomes(between("y/*", "z/*"))?;
    grid.apply(&cluster_group(
        "subjects",
        "  childGroups: [$grid-three, $grid-one]",
    ))?;
    matrix.becomes(between("y/*", "y/* z/*"))
}

fn a_service_reference_follows_the_services_selector(grid: &Grid) -> Result<()> {
    let matrix = grid.matrix();
    let service = |pod| {
        let head = "apiVersion: v1, kind: Service, metadata: {namespace: $y, name: front}";
        grid.apply(&format!(
            "---\n{{{head}, spec: {{selector: {{pod: {pod}}}, ports: [{{port: 80}}]}}}}"
        ))
    };
    let subjects = cluster_group("subjects", "  serviceReference: {namespace: $x, name: b}");
    let peers = cluster_group("peers", "  serviceReference: {namespace: $y, name: front}");
    grid.apply(&(subjects + &peers))?;
    keep_peers_from_subjects(grid)?;
    matrix.is(|_| Connected)?;

    service("a")?;
    matrix.becomes(between("y/a", "x/b"))?;
    let front = service("b")?;
    matrix.becomes(between("y/b", "x/b"))?;
    grid.objects.delete(&front[0])?;
    matrix.becomes(|_| Connected)
}

fn a_group_belongs_to_its_namespace(grid: &Grid) -> Result<()> {
    let matrix = grid.matrix();
    let groups = [
        group("x/subjects", "  serviceReference: {namespace: $x, name: a}"),
        group("x/local", "  podSelector: {matchLabels: {pod: b}}"),
        group("x/remote", &namespace("z")),
        group("x/peers", "  childGroups: [local, remote]"),
        // The same name in another Namespace is another group.
        group("y/local", "  podSelector: {}"),
    ];
    grid.apply(&groups.concat())?;
    grid.apply(&antrea_policy(
        "x/groups",
        "
        priority: 1
        appliedTo: [{group: subjects}]
        egress: [{action: Drop, to: [{group: peers}]}]",
    ))?;
    matrix.is(between("x/a", "x/b z/*"))?;

    grid.apply(&group("x/subjects", "  podSelector: {}"))?;
    matrix.becomes(between("x/*", "x/b z/*"))
}
