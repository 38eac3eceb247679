//! Egress IPs that the operator puts on a Node.

use anyhow::Result;
use seine_e2e::{AWAY, Cluster, Objects, Server, Setup, Suite};

use super::THIRD;
use super::objects::{ASSIGNED, Pods, explains};
use super::pool::{Block, Egress};
use super::sources::{
    are_dropped, comes_to_leave_from, leaves_from, never_leaking, pods_everywhere,
};

pub fn register(suite: &mut Suite) {
    suite.with_policy(
        &[Setup::Egress],
        a_nodes_own_address_serves_pods_on_every_node,
    );
    suite.with_policy(
        &[Setup::Egress],
        an_added_address_works_on_whichever_node_has_it_and_on_none_is_explained,
    );
}

fn a_nodes_own_address_serves_pods_on_every_node(cluster: &Cluster) -> Result<()> {
    let (server, holder) = (Server::start(&cluster.outside)?, cluster.node(AWAY)?);
    Objects::during(cluster, |objects| {
        let addresses = holder.addresses.clone();
        let egress = Egress::apply(cluster, objects, Pods::App("borrower"), None, addresses)?;
        egress.settles_all_on(AWAY)?;
        for pod in &pods_everywhere(cluster, "borrower")? {
            leaves_from(pod, &server.addresses, &egress.addresses)?;
        }
        // The address still serves its Node: the tunnel, and a closed port's refusal.
        cluster
            .client
            .reaches_as(&Server::start(&cluster.far)?, &cluster.client)?;
        for &address in &holder.addresses {
            let closed = cluster
                .outside
                .connect((address, Server::free_port()).into());
            assert_eq!(
                closed.err().map(|it| it.kind()),
                Some(std::io::ErrorKind::ConnectionRefused)
            );
        }
        Ok(())
    })
}

fn an_added_address_works_on_whichever_node_has_it_and_on_none_is_explained(
    cluster: &Cluster,
) -> Result<()> {
    let (server, block) = (Server::start(&cluster.outside)?, Block::borrow()?);
    let addresses = block.next_of_each(cluster)?;
    Objects::during(cluster, |objects| {
        let egress = Egress::apply(
            cluster,
            objects,
            Pods::App("lodger"),
            None,
            addresses.clone(),
        )?;
        let unheld = || {
            let explained = |name: &String| explains(cluster, name, ASSIGNED, "Node");
            egress.names.iter().try_for_each(explained)
        };
        let pods = pods_everywhere(cluster, "lodger")?;
        never_leaking(cluster, &pods.each_ref(), &addresses, || {
            unheld()?;
            are_dropped(cluster, &pods)?;
            for node in [THIRD, AWAY] {
                let holder = cluster.node(node)?;
                addresses
                    .iter()
                    .try_for_each(|address| holder.add_address(address, "eth0"))?;
                egress.settles_all_on(node)?;
                for pod in &pods {
                    comes_to_leave_from(pod, &server.addresses, &addresses)?;
                }
                for address in &addresses {
                    holder.run(&format!("ip address flush to {address}"))?;
                }
                unheld()?;
            }
            Ok(())
        })
    })
}
