//! Which Nodes may own an address: labels, cordons and capacity.

use anyhow::{Result, ensure};
use seine_e2e::{AWAY, Cluster, Server, Setup, Suite, eventually};
use seine_lab::Node;
use serde_json::json;

use super::THIRD;
use super::objects::{ASSIGNED, Pods, explains};
use super::pool::{Egress, Pool, on};
use super::sources::{
    are_dropped, comes_to_leave_from, keeping_connections, never_leaking, pods_everywhere,
};

pub fn register(suite: &mut Suite) {
    suite.with_policy(
        &[Setup::Egress],
        with_no_eligible_node_traffic_is_dropped_and_a_condition_says_why,
    );
    suite.alone(
        &[Setup::Egress],
        a_cordoned_node_hands_over_while_another_is_eligible,
    );
    suite.alone(&[Setup::Egress], the_annotation_limits_what_a_node_takes);
}

fn with_no_eligible_node_traffic_is_dropped_and_a_condition_says_why(
    cluster: &Cluster,
) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    cluster.kubectl("label nodes --all gateway=yes")?;
    Pool::during(
        cluster,
        json!({"matchLabels": {"gateway": "yes"}}),
        |pool| {
            let egress = pool.egress(Pods::App("stranded"))?;
            let pods = pods_everywhere(cluster, "stranded")?;
            let leave = |pod| comes_to_leave_from(pod, &server.addresses, &egress.addresses);
            never_leaking(cluster, &pods.each_ref(), &egress.addresses, || {
                pods.iter().try_for_each(leave)?;
                cluster.kubectl("label nodes --all gateway-")?;
                for name in &egress.names {
                    explains(cluster, name, ASSIGNED, "Node")?;
                }
                egress.comes_to_be_held_by(&[])?;
                are_dropped(cluster, &pods)?;

                cluster.kubectl(&format!("label node {THIRD} gateway=yes"))?;
                egress.settles_all_on(THIRD)?;
                pods.iter().try_for_each(leave)
            })
        },
    )
}

/// The one of the two Nodes without `client` that is not `node`.
pub fn other_than(node: Node) -> Node {
    if node == AWAY { THIRD } else { AWAY }
}

fn a_cordoned_node_hands_over_while_another_is_eligible(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let other = other_than(owner);
        let works = || comes_to_leave_from(client, &server.addresses, &egress.addresses);
        works()?;
        never_leaking(cluster, &[client, &cluster.far], &egress.addresses, || {
            for (line, expected) in [
                (format!("cordon {owner}"), other),
                // With both cordoned, neither is the better.
                (format!("cordon {other}"), owner),
            ] {
                keeping_connections(client, &server, || {
                    cluster.kubectl(&line)?;
                    egress.settles_all_on(expected)?;
                    works()
                })?;
            }
            cluster.kubectl(&format!("uncordon {owner} {other}"))?;
            egress.settles_all_on(owner)
        })
    })
}

/// Waits until each Node has that many of the addresses, and the rest say why they have none.
pub fn shared_out(egresses: &[Egress], shares: &[(Node, usize)]) -> Result<()> {
    eventually(&format!("the shares to be {shares:?}"), || {
        let mut owners = Vec::new();
        for egress in egresses {
            owners.extend(egress.agreed()?);
        }
        let share = |node| owners.iter().filter(|&&owner| owner == Some(node)).count();
        ensure!(
            shares.iter().all(|&(node, count)| share(node) == count),
            "the owners are {owners:?}"
        );
        Ok(())
    })
}

/// `None` takes the limit away.
pub fn limit(cluster: &Cluster, node: Node, addresses: Option<usize>) -> Result<()> {
    let annotations = json!({"node.antrea.io/max-egress-ips": addresses.map(|it| it.to_string())});
    cluster.patch(
        &format!("node/{node}"),
        &json!({"metadata": {"annotations": annotations}}),
    )
}

fn the_annotation_limits_what_a_node_takes(cluster: &Cluster) -> Result<()> {
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let egresses = [pool.egress(Pods::None)?, pool.egress(Pods::None)?];
        let unlimited = [egresses[0].owners()?, egresses[1].owners()?];
        limit(cluster, AWAY, Some(0))?;
        shared_out(&egresses, &[(AWAY, 0), (THIRD, 4)])?;
        limit(cluster, AWAY, Some(2))?;
        limit(cluster, THIRD, Some(1))?;
        shared_out(&egresses, &[(AWAY, 2), (THIRD, 1)])?;
        limit(cluster, AWAY, None)?;
        limit(cluster, THIRD, None)?;
        egresses
            .iter()
            .zip(&unlimited)
            .try_for_each(|(egress, owners)| egress.settles_on(owners))
    })
}
