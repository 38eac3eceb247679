//! Egress IPs outlive the agents.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_e2e::{AWAY, Cluster, HOME, Server, Setup, Suite, eventually, repeating};
use seine_lab::Datapath::Ovs;
use serde_json::json;

use super::link::{self, Asker};
use super::objects::Pods;
use super::pool::{Egress, Pool, on};
use super::sources::{comes_to_leave_from, leaves_from, never_leaking};
use super::{THIRD, settings};
use crate::ports::ways::without_loss_any_way_in;

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Setup::Egress],
        a_starting_agent_removes_only_the_pool_addresses_of_deleted_egresses,
    );
    suite.alone(
        &[Setup::Egress],
        rolling_and_killing_the_agents_moves_nothing_and_loses_nothing,
    );
    suite
        .alone(&[Setup::Egress], killing_the_switches_shows_no_other_source)
        .only_on(Ovs);
}

fn killing_the_switches_shows_no_other_source(cluster: &Cluster) -> Result<()> {
    let (server, pods) = (
        Server::start(&cluster.outside)?,
        [&cluster.client, &cluster.far],
    );
    Pool::during(cluster, on(&[HOME]), |pool| {
        let egress = pool.egress(Pods::All)?;
        egress.settles_all_on(HOME)?;
        let leave = |pod| comes_to_leave_from(pod, &server.addresses, &egress.addresses);
        pods.into_iter().try_for_each(leave)?;
        never_leaking(cluster, &pods, &egress.addresses, || {
            for node in [HOME, AWAY] {
                cluster.switch(node).kill()?;
                pods.into_iter().try_for_each(leave)?;
            }
            Ok(())
        })
    })
}

fn a_starting_agent_removes_only_the_pool_addresses_of_deleted_egresses(
    cluster: &Cluster,
) -> Result<()> {
    let (node, agent) = (cluster.node(THIRD)?, cluster.agent(THIRD));
    Pool::during(cluster, on(&[THIRD]), |pool| {
        let (deleted, kept) = (pool.egress(Pods::None)?, pool.egress(Pods::None)?);
        // These look like Seine's, and the second are even in the pool's range.
        let added = vec!["198.19.18.1".parse()?, "fd5e:0:0:22::1".parse()?];
        let foreign = [added.clone(), pool.block.next_of_each(cluster)?].concat();
        foreign
            .iter()
            .try_for_each(|address| node.add_address(address, "eth0"))?;
        let fixed = Egress::apply(cluster, pool.objects, Pods::None, None, added)?;
        [&deleted, &kept, &fixed]
            .iter()
            .try_for_each(|egress| egress.settles_all_on(THIRD))?;

        agent.freeze()?;
        for &address in &deleted.addresses {
            // No other Node could take it over, so it will not go by itself.
            assert_eq!(link::lapses(cluster, THIRD, address)?, None);
        }
        deleted.delete()?;
        fixed.delete()?;
        agent.restart()?;
        deleted.comes_to_be_held_by(&[])?;
        kept.settles_all_on(THIRD)?;
        kept.delete()?;
        kept.comes_to_be_held_by(&[])?;
        for address in foreign {
            assert_eq!(link::lapses(cluster, THIRD, address)?, None);
            node.run(&format!("ip address flush to {address}"))?;
        }
        Ok(())
    })
}

fn rolling_and_killing_the_agents_moves_nothing_and_loses_nothing(cluster: &Cluster) -> Result<()> {
    let (lab, server, asker) = (
        &cluster.lab,
        Server::start(&cluster.outside)?,
        Asker::new(cluster)?,
    );
    let (nodes, pods) = (lab.nodes(), [&cluster.client, &cluster.far]);
    Pool::during(cluster, json!({}), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let (spare, other) = pool.egress_on_one_node(Pods::None, Some(owner))?;
        let held = [(&egress, owner), (&spare, other)];
        let held = held
            .iter()
            .flat_map(|(egress, node)| egress.addresses.iter().map(|&it| (it, *node)));
        let held = Vec::from_iter(held);
        for pod in pods {
            comes_to_leave_from(pod, &server.addresses, &egress.addresses)?;
        }
        let unmoved = || {
            for &(address, node) in &held {
                let answers = asker.ask(address)?;
                ensure!(
                    answers == [node],
                    "{answers:?} answered for {address}, not {node}"
                );
            }
            pods.iter()
                .try_for_each(|pod| leaves_from(pod, &server.addresses, &egress.addresses))
        };
        let lapse = |&(address, node): &(_, _)| {
            link::lapses(cluster, node, address)?.context("no lifetime")
        };
        let disturb = || {
            // Any change of values rolls them, and the next tests need these.
            cluster.configure(settings::VALUES)?;
            nodes
                .iter()
                .try_for_each(|&node| cluster.agent(node).settle())?;

            let api_server = lab.api_server_pid()?;
            kill(api_server, Signal::SIGSTOP)?;
            nodes
                .iter()
                .try_for_each(|&node| cluster.agent(node).freeze())?;
            let lapses = held.iter().map(lapse).collect::<Result<Vec<_>>>()?;
            thread::scope(|scope| {
                let kills = nodes
                    .iter()
                    .map(|&node| scope.spawn(move || cluster.agent(node).kill()));
                let mut kills = Vec::from_iter(kills).into_iter();
                kills.try_for_each(|kill| kill.join().expect("a kill does not panic"))
            })?;
            for (entry, old) in held.iter().zip(lapses) {
                eventually("a renewal without the API server", || {
                    ensure!(
                        lapse(entry)? > old + Duration::from_secs(1),
                        "{entry:?} has had none"
                    );
                    Ok(())
                })?;
            }
            kill(api_server, Signal::SIGCONT)?;
            nodes
                .iter()
                .try_for_each(|&node| cluster.agent(node).settle())?;
            super::gossip::all_are_alive(cluster)?;
            egress.settles_all_on(owner)?;
            spare.settles_all_on(other)
        };
        without_loss_any_way_in(cluster, || repeating(unmoved, disturb))?;
        Ok(lab.wait_ready()?)
    })
}
