//! Seine among the Node's other settings, and after its own are tampered with.

use std::time::Duration;

use anyhow::{Result, ensure};
use seine_e2e::Setup::{Dual, Ipv6, Nftables, NoEncap};
use seine_e2e::{AWAY, Cluster, HOME, Stack, Suite, eventually, paths, within};

use crate::proxy_all::Steered;

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual, NoEncap],
        everything_works_with_forward_drop_and_strict_rp_filter,
    );
    suite.alone(
        &[Dual, Ipv6, NoEncap, Nftables],
        deleted_routes_and_tables_come_back,
    );
}

fn everything_works_with_forward_drop_and_strict_rp_filter(cluster: &Cluster) -> Result<()> {
    let nodes = [cluster.node(HOME)?, cluster.node(AWAY)?];
    let each = |work: &dyn Fn(&Stack, &str) -> Result<()>| {
        let programs = [
            "iptables-nft",
            "ip6tables-nft",
            "iptables-legacy",
            "ip6tables-legacy",
        ];
        let mut pairs = nodes
            .iter()
            .flat_map(|node| programs.map(|program| (node, program)));
        pairs.try_for_each(|(node, program)| work(node, program))
    };
    let set = |policy: &str, rp_filter| {
        each(&|node, program| {
            for link in ["all", "default", "eth0"] {
                node.sysctl(&format!("ipv4/conf/{link}/rp_filter"), rp_filter)?;
            }
            node.run(&format!("{program} --policy FORWARD {policy}"))
                .map(drop)
        })?;
        eventually(&format!("the rules for {policy}"), || {
            each(&|node, program| {
                let rules = node.run(&format!("{program} --list-rules FORWARD"))?;
                let expected = if policy == "DROP" { 2 } else { 0 };
                ensure!(
                    rules.matches("-j ACCEPT").count() == expected,
                    "{program}: {rules}"
                );
                Ok(())
            })
        })
    };
    set("DROP", 1)?;
    paths::all(cluster)?;
    Steered::create(cluster)?.survey().is()?;
    let [new] = cluster.pods([seine_e2e::PodSpec::new("new", AWAY)])?;
    paths::between(cluster, &new, &cluster.client)?;
    set("ACCEPT", 0)
}

fn deleted_routes_and_tables_come_back(cluster: &Cluster) -> Result<()> {
    let node = cluster.node(HOME)?;
    let state = || -> Result<Vec<String>> {
        let routes =
            node.run("ip -4 route show proto 94")? + &node.run("ip -6 route show proto 94")?;
        let table = node.run("nft --stateless --terse list table inet seine")?;
        Ok(vec![routes, table])
    };
    let steered = Steered::create(cluster)?;
    let before = state()?;
    assert!(before[0].contains(&cluster.pod_cidrs(AWAY)?[0].to_string()));

    let routes = before[0].lines().filter_map(|line| line.split(' ').next());
    let routes: Vec<_> = routes
        .map(|cidr| format!("ip route delete {cidr} proto 94"))
        .collect();
    let table = |verb| vec![format!("nft {verb} table inet seine")];
    for damage in [routes, table("delete"), table("flush")] {
        for command in &damage {
            node.run(command)?;
        }
        within(
            Duration::from_secs(10),
            &format!("the repair of {damage:?}"),
            || {
                let now = state()?;
                ensure!(now == before, "there is {now:?}");
                Ok(())
            },
        )?;
        cluster.agent(HOME).settle()?;
        paths::pod_network(cluster)?;
        steered.survey().is()?;
    }
    Ok(())
}
