//! Rules that outgrow the datapath's limit fail closed, and only for their own Pods.

use anyhow::{Result, ensure};
use seine_e2e::Setup::Tuned;
use seine_e2e::matrix::Port::Tcp;
use seine_e2e::matrix::{Outcome, Path};
use seine_e2e::{Cluster, Grid, HOME, Object, Sentry, Suite, eventually};
use seine_lab::Datapath;

use super::yaml::{antrea_policy, group};

/// The tests of `failOpen` share the upgrade. It must not open a Pod whose rules do not fit.
pub const SMALL_AND_FAILING_OPEN: &[&str] = &[
    "ebpf.maxPolicyEntries=64",
    "ovs.maxPolicyFlows=64",
    "networkPolicy.failOpen=true",
];
const FEW: u16 = 2;
const TOO_MANY: u16 = 100;

pub fn register(suite: &mut Suite) {
    suite.with_values(
        &[Tuned],
        SMALL_AND_FAILING_OPEN,
        too_many_peers_isolate_the_pods_until_the_group_shrinks,
    );
    suite.with_values(
        &[Tuned],
        SMALL_AND_FAILING_OPEN,
        too_many_ports_isolate_the_pods_until_the_policy_shrinks,
    );
}

/// Gives `$z` a policy of its own, and probes it. `denied` is the growing policy's first deny.
fn bystanders<'a>(grid: &'a Grid, denied: [(&str, &str); 2]) -> Result<Sentry<'a>> {
    let mut sentry = Sentry::default();
    sentry.allow(grid.pod("y/a"), grid.addresses("z/a", 80));
    for (from, to) in denied.into_iter().chain([("y/a", "z/a")]) {
        sentry.deny(grid.pod(from), grid.pod(to), grid.addresses(to, 81))?;
    }
    grid.apply(&antrea_policy(
        "z/bystander",
        "
        priority: 1
        appliedTo: [{podSelector: {}}]
        ingress:
        - action: Drop
          from: [{namespaceSelector: {matchLabels: {ns: 'y'}}}]
          ports: [{port: 81}, {protocol: UDP, port: 81}]",
    ))?;
    Ok(sentry)
}

fn fails_on_both_nodes(grid: &Grid, policy: &Object, direction: &str) -> Result<()> {
    let limit = match grid.cluster.datapath() {
        Datapath::Ebpf => "ebpf.maxPolicyEntries is 64",
        Datapath::Ovs => "ovs.maxPolicyFlows is 64",
    };
    eventually("the policy to fail", || {
        let status = grid.cluster.get(&policy.to_string())?["status"].take();
        let causes = [
            "NetworkPolicyRealizationFailedOnNode",
            "2 Nodes failed",
            &format!("{direction} rules do not fit"),
            limit,
        ];
        let explained = causes
            .iter()
            .all(|cause| status["conditions"].to_string().contains(cause));
        ensure!(
            status["phase"] == "Failed" && explained,
            "its status is {status}"
        );
        Ok(())
    })?;
    let bystander = grid
        .cluster
        .get(&grid.expand("--namespace=$z annp/bystander"))?;
    assert_eq!(bystander["status"]["phase"], "Realized");
    Ok(())
}

fn too_many_peers_isolate_the_pods_until_the_group_shrinks(cluster: &Cluster) -> Result<()> {
    Grid::lend(cluster, |grid| {
        // Blocks that cannot be merged, and then those of real Pods.
        let peers = |count: u16, pods: &[&str]| {
            let unused = (0..count).map(|index| format!("192.0.2.{}/32", 2 * index));
            let real = pods.iter().flat_map(|pod| &grid.pod(pod).addresses);
            let real = real.map(|&address| ipnet::IpNet::from(address).to_string());
            let blocks = unused.chain(real).map(|cidr| format!("\n  - cidr: {cidr}"));
            group(
                "x/peers",
                &format!("  ipBlocks:{}", String::from_iter(blocks)),
            )
        };
        let sentry = bystanders(grid, [("y/a", "x/a"), ("y/a", "x/b")])?;
        grid.apply(&peers(FEW, &["y/a"]))?;
        let policy = &grid.apply(&antrea_policy(
            "x/growing",
            "  {priority: 1, appliedTo: [{podSelector: {}}], ingress: [{action: Drop, from: [{group: peers}]}]}",
        ))?[0];
        let matrix = grid.matrix();
        matrix.is(|path| Outcome::dropped_if(path.to("x/*") && path.from("y/a")))?;

        sentry.guard(|| {
            grid.apply(&peers(TOO_MANY, &["y/a", "y/b"]))?;
            fails_on_both_nodes(grid, policy, "Ingress")?;
            let isolated = |path: &Path| Outcome::dropped_if(path.to("x/*"));
            matrix.is(isolated)?;
            // A new agent must choose as the old one did.
            cluster.agent(HOME).kill()?;
            eventually("the agent to be ready", || {
                cluster.agent(HOME).get("/readyz")
            })?;
            fails_on_both_nodes(grid, policy, "Ingress")?;
            matrix.is(isolated)?;

            grid.apply(&peers(FEW, &["y/a", "y/b"]))?;
            grid.objects.wait(policy)?;
            matrix.is(|path| Outcome::dropped_if(path.to("x/*") && path.from("y/*")))
        })
    })
}

fn too_many_ports_isolate_the_pods_until_the_policy_shrinks(cluster: &Cluster) -> Result<()> {
    let policy = |count: u16, last: u16| {
        let ports = (0..count).map(|index| 2000 + 2 * index).chain([last]);
        let ports = String::from_iter(ports.map(|port| format!(", {{port: {port}}}")));
        let spec = format!(
            "
            priority: 1
            appliedTo: [{{podSelector: {{}}}}]
            egress: [{{action: Drop, ports: [{{port: 81}}, {{protocol: UDP, port: 81}}{ports}]}}]"
        );
        antrea_policy("x/growing", &spec)
    };
    Grid::lend(cluster, |grid| {
        let sentry = bystanders(grid, [("x/a", "y/a"), ("x/b", "y/a")])?;
        let mut matrix = grid.matrix_on(&[Tcp(80), Tcp(82)]);
        // The probes that arrive there would pass for leaks.
        matrix.targets.retain(|party| !party.is("z/a"));
        grid.apply(&policy(FEW, 83))?;
        matrix.is(|_| Outcome::Connected)?;

        sentry.guard(|| {
            let grown = grid.objects.submit(&grid.expand(&policy(TOO_MANY, 82)))?;
            fails_on_both_nodes(grid, &grown[0], "Egress")?;
            matrix.is(|path| Outcome::dropped_if(path.from("x/*")))?;

            grid.apply(&policy(FEW, 82))?;
            matrix.is(|path| Outcome::dropped_if(path.from("x/*") && path.port == Tcp(82)))
        })
    })
}
