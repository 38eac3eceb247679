//! Losing the owner: its Node, or only its agent.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_e2e::{AWAY, Cluster, Server, Setup, Suite, TIMEOUT, eventually};
use seine_lab::Datapath::Ovs;

use super::THIRD;
use super::link::{self, Asker, outside_learns};
use super::objects::Pods;
use super::ownership::other_than;
use super::pool::{Pool, on};
use super::sources::{comes_to_leave_from, keeping_connections, leaves_from, never_leaking};

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Setup::Egress],
        the_successor_of_a_cut_owner_announces_itself_whatever_arp_ignore_is,
    );
    suite.alone(
        &[Setup::Egress],
        a_connection_survives_a_failover_with_no_api_server_or_controller,
    );
    suite.alone(
        &[Setup::Egress],
        a_frozen_agents_node_forwards_until_its_addresses_lapse,
    );
    suite
        .alone(
            &[Setup::Egress],
            a_node_without_its_switch_gives_its_addresses_up,
        )
        .only_on(Ovs);
}

fn a_node_without_its_switch_gives_its_addresses_up(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let works = || comes_to_leave_from(client, &server.addresses, &egress.addresses);
        let (agent, supervisor) = (cluster.agent(owner), cluster.lab.switch_pid(owner)?);
        works()?;
        assert_eq!(agent.metric("seine_datapath_up")?, 1);

        kill(supervisor, Signal::SIGSTOP)?;
        kill(cluster.switch(owner).pid("ovs-vswitchd")?, Signal::SIGKILL)?;
        egress.settles_all_on(other_than(owner))?;
        works()?;
        assert_eq!(agent.metric("seine_datapath_up")?, 0);

        kill(supervisor, Signal::SIGCONT)?;
        egress.settles_all_on(owner)?;
        works()?;
        Ok(cluster.lab.wait_ready()?)
    })
}

fn the_successor_of_a_cut_owner_announces_itself_whatever_arp_ignore_is(
    cluster: &Cluster,
) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let (successor, addresses) = (other_than(owner), &egress.addresses);
        for arp_ignore in [1, 0] {
            for node in cluster.lab.nodes() {
                cluster
                    .node(node)?
                    .sysctl("ipv4/conf/all/arp_ignore", arp_ignore)?;
            }
            comes_to_leave_from(client, &server.addresses, addresses)?;
            outside_learns(cluster, addresses, owner)?;

            cluster.lab.cut(owner)?;
            // There is no traffic, so only an announcement can teach it.
            outside_learns(cluster, addresses, successor)?;
            leaves_from(client, &server.addresses, addresses)?;
            for &address in addresses {
                assert_eq!(Asker::new(cluster)?.ask(address)?, [successor]);
            }
            eventually("the status to name the successor", || {
                let named = egress.named()?;
                ensure!(named == [Some(successor); 2], "it names {named:?}");
                Ok(())
            })?;

            cluster.lab.heal(owner)?;
            egress.settles_all_on(owner)?;
        }
        Ok(())
    })
}

fn a_connection_survives_a_failover_with_no_api_server_or_controller(
    cluster: &Cluster,
) -> Result<()> {
    let (lab, client, server) = (
        &cluster.lab,
        &cluster.client,
        Server::start(&cluster.outside)?,
    );
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let works = || comes_to_leave_from(client, &server.addresses, &egress.addresses);
        works()?;
        comes_to_leave_from(&cluster.far, &server.addresses, &egress.addresses)?;
        let mut control = Vec::from_iter(lab.controllers()?.iter().map(|it| it.pid));
        control.push(lab.api_server_pid()?);
        let signal = |signal: Signal| control.iter().try_for_each(|&pid| kill(pid, signal));

        signal(Signal::SIGSTOP)?;
        let moved = never_leaking(cluster, &[client, &cluster.far], &egress.addresses, || {
            keeping_connections(client, &server, || {
                lab.cut(owner)?;
                outside_learns(cluster, &egress.addresses, other_than(owner))?;
                // This one moves once, from a Node that has never had it. The outer one moves twice.
                keeping_connections(client, &server, || {
                    lab.heal(owner)?;
                    egress.comes_to_be_held_by(&[owner])?;
                    outside_learns(cluster, &egress.addresses, owner)?;
                    works()
                })
            })
        });
        signal(Signal::SIGCONT)?;
        moved?;
        lab.wait_ready()?;
        egress.settles_all_on(owner)
    })
}

fn a_frozen_agents_node_forwards_until_its_addresses_lapse(cluster: &Cluster) -> Result<()> {
    let (client, server) = (&cluster.client, Server::start(&cluster.outside)?);
    let asker = Asker::new(cluster)?;
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        // So that `far` is on the frozen Node, whose agent cannot tell it of the move.
        let (egress, owner) = pool.egress_on_one_node(Pods::All, Some(THIRD))?;
        let (pods, addresses) = ([client, &cluster.far], &egress.addresses);
        let works = |pod| comes_to_leave_from(pod, &server.addresses, addresses);
        pods.into_iter().try_for_each(works)?;

        cluster.agent(owner).freeze()?;
        let lapse = |&address| link::lapses(cluster, owner, address)?.context("it has no lifetime");
        let lapses = addresses.iter().map(lapse).collect::<Result<Vec<_>>>()?;
        let watch = |family: usize| {
            let (address, to) = (addresses[family], server.addresses[family]);
            let (mut flow, mut pods) = (client.flow(to)?, pods.iter().cycle());
            loop {
                let answers = asker.ask(address)?;
                ensure!(answers.len() < 2, "{answers:?} answered for {address}");
                if answers == [THIRD] {
                    return Ok(());
                }
                let left = lapses[family].saturating_duration_since(Instant::now());
                ensure!(
                    Instant::now() < lapses[family] + 4 * TIMEOUT,
                    "{address} has not moved"
                );
                // The lifetime is known only to the second.
                if left.as_secs() >= 2 {
                    ensure!(
                        answers == [owner],
                        "{answers:?} answered for {address}, with {left:?} left"
                    );
                    assert_eq!(flow.ask(TIMEOUT)?.source, address);
                    pods.next()
                        .map_or(Ok(()), |pod| leaves_from(pod, &[to], &[address]))?;
                }
            }
        };
        never_leaking(cluster, &pods, addresses, || {
            std::thread::scope(|scope| {
                let second = scope.spawn(|| watch(1));
                watch(0).and(second.join().expect("the watch has not panicked"))
            })?;
            pods.into_iter().try_for_each(works)?;
            egress.settles_all_on(THIRD)?;

            // It wakes believing that it is the owner.
            let single = || {
                addresses.iter().try_for_each(|&address| {
                    let answers = asker.ask(address)?;
                    ensure!(answers.len() < 2, "{answers:?} answered for {address}");
                    Ok(())
                })
            };
            seine_e2e::repeating(single, || {
                kill(cluster.lab.agent_pid(owner)?, Signal::SIGCONT)?;
                egress.settles_all_on(owner)
            })?;
            pods.into_iter().try_for_each(works)
        })?;
        Ok(cluster.lab.wait_ready()?)
    })
}
