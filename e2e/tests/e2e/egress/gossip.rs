//! The agents' cluster: partitions, its key, and datagrams that are not its own.

use std::io::Read;
use std::net::SocketAddr;
use std::{fs, iter};

use anyhow::{Result, ensure};
use seine_e2e::{AWAY, Cluster, HOME, Server, Setup, Suite, eventually, packet, repeating};
use seine_lab::Node;
use serde_json::json;
use socket2::{Protocol, Type};

use super::THIRD;
use super::link::{Asker, mislead_outside, outside_learns};
use super::objects::Pods;
use super::ownership::other_than;
use super::pool::{Pool, on};
use super::sources::{comes_to_leave_from, leaves_from};

const PORT: u16 = 10351;

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Setup::Egress],
        an_isolated_node_rejoins_and_one_owner_remains_and_announces,
    );
    suite.alone(&[Setup::Egress], junk_and_replayed_datagrams_change_nothing);
    suite.alone(&[Setup::Egress], the_key_is_rotated_without_a_partition);
}

fn counts(cluster: &Cluster, node: Node, state: &str, expected: u64) -> Result<()> {
    let members = cluster
        .agent(node)
        .metric(&format!("seine_gossip_members{{state=\"{state}\"}}"))?;
    ensure!(members == expected, "{node} counts {members} as {state}");
    Ok(())
}

fn comes_to_count(cluster: &Cluster, node: Node, state: &str, expected: u64) -> Result<()> {
    eventually(&format!("{node} to count {expected} as {state}"), || {
        counts(cluster, node, state, expected)
    })
}

/// Waits until every agent says so.
pub fn all_are_alive(cluster: &Cluster) -> Result<()> {
    let mut nodes = cluster.lab.nodes().into_iter();
    nodes.try_for_each(|node| comes_to_count(cluster, node, "alive", 3))
}

/// The sum of a metric over the Nodes.
fn total(cluster: &Cluster, nodes: &[Node], metric: &str) -> Result<u64> {
    nodes
        .iter()
        .map(|&node| cluster.agent(node).metric(metric))
        .sum()
}

/// Waits until the Nodes' sum of a metric has grown by that much.
fn grows(cluster: &Cluster, nodes: &[Node], metric: &str, by: u64) -> Result<()> {
    let wanted = total(cluster, nodes, metric)? + by;
    eventually(&format!("{metric} to reach {wanted}"), || {
        let count = total(cluster, nodes, metric)?;
        ensure!(count >= wanted, "it is {count}");
        Ok(())
    })
}

/// The Node is the owner of one Egress and not of the other. No state comes after `gone`.
fn an_isolated_node_rejoins_and_one_owner_remains_and_announces(cluster: &Cluster) -> Result<()> {
    let (server, asker) = (Server::start(&cluster.outside)?, Asker::new(cluster)?);
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (own, isolated) = pool.egress_on_one_node(Pods::All, None)?;
        let (others, other) = pool.egress_on_one_node(Pods::None, Some(isolated))?;
        comes_to_leave_from(&cluster.client, &server.addresses, &own.addresses)?;

        cluster.lab.cut(isolated)?;
        comes_to_count(cluster, isolated, "gone", 2)?;
        for node in [HOME, other] {
            comes_to_count(cluster, node, "gone", 1)?;
        }
        // Each side now holds everything.
        own.comes_to_be_held_by(&[AWAY, THIRD])?;
        others.comes_to_be_held_by(&[AWAY, THIRD])?;
        outside_learns(cluster, &own.addresses, other)?;
        // As if the wrong holder had been the last to answer.
        mislead_outside(cluster, &others.addresses, isolated)?;

        cluster.lab.heal(isolated)?;
        all_are_alive(cluster)?;
        for (egress, owner) in [(&own, isolated), (&others, other)] {
            egress.settles_all_on(owner)?;
            outside_learns(cluster, &egress.addresses, owner)?;
            for &address in &egress.addresses {
                assert_eq!(asker.ask(address)?, [owner]);
            }
        }
        leaves_from(&cluster.client, &server.addresses, &own.addresses)
    })
}

/// The payloads of the next datagrams that one agent sends to another.
fn overhear(cluster: &Cluster, from: Node, to: Node, count: usize) -> Result<Vec<Vec<u8>>> {
    let sender = SocketAddr::new(cluster.lab.addresses(from)?[0], 0);
    let socket = cluster
        .node(to)?
        .socket(sender, Type::RAW, Some(Protocol::UDP))?;
    socket.connect(&sender.into())?;
    let (mut heard, mut buffer) = (Vec::new(), [0; 2048]);
    while heard.len() < count {
        let length = (&socket).read(&mut buffer)?;
        let (header, payload) = packet::raw_payload(&buffer[..length], false).split_at(8);
        if header[2..4] == PORT.to_be_bytes() {
            heard.push(payload.into());
        }
    }
    Ok(heard)
}

fn junk_and_replayed_datagrams_change_nothing(cluster: &Cluster) -> Result<()> {
    let server = Server::start(&cluster.outside)?;
    let refused = |reason| format!("seine_gossip_refused_total{{reason=\"{reason}\"}}");
    Pool::during(cluster, on(&[AWAY, THIRD]), |pool| {
        let (egress, owner) = pool.egress_on_one_node(Pods::All, None)?;
        let successor = other_than(owner);
        comes_to_leave_from(&cluster.client, &server.addresses, &egress.addresses)?;
        let (pid, heard) = (
            cluster.lab.agent_pid(successor)?,
            overhear(cluster, owner, successor, 4)?,
        );
        let to = SocketAddr::new(cluster.lab.addresses(successor)?[0], PORT);
        let (flow, mut random) = (cluster.outside.flow(to)?, fastrand::Rng::with_seed(4));
        let mut turns = heard.iter().cycle();
        let noise = || {
            let genuine = turns.next().expect("some were heard");
            let mut altered = genuine.clone();
            altered[random.usize(..genuine.len())] ^= 1 << random.u8(..8);
            let length = random.usize(..1400);
            let junk = Vec::from_iter(iter::repeat_with(|| random.u8(..)).take(length));
            for datagram in [genuine, &altered, &junk, &genuine[..length % genuine.len()]] {
                flow.socket.send(datagram)?;
            }
            Ok(())
        };
        repeating(noise, || {
            let deaths = total(cluster, &[successor], "seine_gossip_deaths_total")?;
            for reason in ["malformed", "unauthentic", "replayed"] {
                grows(cluster, &[successor], &refused(reason), 20)?;
            }
            counts(cluster, successor, "alive", 3)?;
            assert_eq!(
                total(cluster, &[successor], "seine_gossip_deaths_total")?,
                deaths
            );
            assert_eq!(egress.agreed()?, [Some(owner); 2]);

            // Its old words neither keep a Node alive nor bring it back.
            cluster.lab.cut(owner)?;
            outside_learns(cluster, &egress.addresses, successor)?;
            repeating(
                || counts(cluster, successor, "gone", 1),
                || grows(cluster, &[successor], &refused("replayed"), 20),
            )?;
            leaves_from(&cluster.client, &server.addresses, &egress.addresses)?;
            cluster.lab.heal(owner)?;
            egress.settles_all_on(owner)
        })?;
        assert_eq!(cluster.lab.agent_pid(successor)?, pid);
        Ok(())
    })
}

fn the_key_is_rotated_without_a_partition(cluster: &Cluster) -> Result<()> {
    let nodes = cluster.lab.nodes();
    let readings = |node| {
        cluster
            .agent(node)
            .log()
            .matches("read the gossip keys")
            .count()
    };
    let reads_again = |node, before| {
        eventually(&format!("{node} to read the key"), || {
            ensure!(readings(node) > before, "it has not");
            Ok(())
        })
    };
    let talk = || grows(cluster, &nodes, "seine_gossip_sent_total", 60);
    Pool::during(cluster, json!({}), |pool| {
        let egress = pool.egress(Pods::None)?;
        let owners = egress.owners()?;
        all_are_alive(cluster)?;
        let [home, away, third] = [HOME, AWAY, THIRD].map(readings);
        let (mut turns, late) = (nodes.iter().cycle(), cluster.node(THIRD)?);
        let united = || {
            turns
                .next()
                .map_or(Ok(()), |&node| counts(cluster, node, "alive", 3))
        };
        repeating(united, || {
            // One Node hears of the new key well after the others.
            late.run(
                "nft add table inet late ; \
                 add chain inet late late { type filter hook input priority 0 ; } ; \
                 add rule inet late late tcp sport 6443 drop",
            )?;
            let key = String::from_iter(iter::repeat_with(fastrand::alphanumeric).take(42)) + "A=";
            let secret = "--namespace=kube-system secret/seine-memberlist-keys";
            cluster.patch(secret, &json!({"stringData": {"keys": key}}))?;
            reads_again(HOME, home)?;
            reads_again(AWAY, away)?;
            talk()?;
            assert_eq!(readings(THIRD), third);
            late.run("nft delete table inet late")?;
            reads_again(THIRD, third)?;
            talk()
        })?;

        // An agent that has never had the old key is one of them.
        cluster.agent(THIRD).freeze()?;
        fs::remove_file(
            cluster
                .lab
                .node_root(THIRD)?
                .join("var/lib/seine/egress.json"),
        )?;
        cluster.agent(THIRD).restart()?;
        talk()?;
        all_are_alive(cluster)?;
        egress.settles_on(&owners)
    })
}
