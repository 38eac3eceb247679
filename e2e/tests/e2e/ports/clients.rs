//! Who reaches a Pod through its Node's port, under which address, and what policy makes of it.

use std::io::ErrorKind;
use std::net::{IpAddr, Ipv4Addr};

use anyhow::{Result, ensure};
use ipnet::IpNet;
use seine_e2e::Setup::{Dual, Iptables, Ipv6, Nftables, NoEncap};
use seine_e2e::{
    AWAY, Arrivals, Cluster, Entrance, HOME, Objects, PodSpec, SILENCE, Server, Stack, Suite,
    packet, unique,
};
use serde_json::json;

use super::published::{Published, publishing, service_ports};
use super::ways::{behind_a_host_port, deny_by_default, rule_ports};

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap, Iptables, Nftables],
        published_ports_and_host_ports_serve_every_client_under_its_own_address,
    );
    suite.with_policy(&[Dual], ingress_policy_judges_the_client_and_the_pods_port);
}

type Reachable = (Server, Vec<Entrance>);

/// A Pod on [`HOME`] with two servers: one behind a hostPort, and one published.
fn backend(cluster: &Cluster, app: &str) -> Result<(Stack, [Reachable; 2])> {
    let (pod, mapped, host_ports) =
        behind_a_host_port(cluster, PodSpec::new("backend", HOME).app(app))?;
    let server = Server::start(&pod)?;
    publishing(cluster, app, service_ports(&[server.port]))?;
    let published = Published::entrances(cluster, &pod, server.port)?;
    Ok((pod, [(mapped, host_ports), (server, published)]))
}

fn published_ports_and_host_ports_serve_every_client_under_its_own_address(
    cluster: &Cluster,
) -> Result<()> {
    let Cluster {
        client,
        far,
        outside,
        ..
    } = cluster;
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let (pod, servers) = backend(cluster, &unique("app"))?;
    let [(_, host_ports), _] = &servers;
    let first = |cidr: &IpNet| cidr.hosts().find(|&host| host != cidr.network());
    let gateway = Stack {
        addresses: cluster.pod_cidrs(HOME)?.iter().filter_map(first).collect(),
        ..home.clone()
    };
    let seen_as = [
        (outside, outside),
        (&home, &home),
        (&away, &away),
        (client, client),
        // Its own Node masquerades it.
        (far, &away),
        // It would not take a packet from its own address.
        (&pod, &gateway),
    ];

    for (server, entrances) in &servers {
        for &entrance in entrances {
            for (from, source) in seen_as {
                for (protocol, to) in entrance.frontends() {
                    let seen = from.is_answered_by(server, protocol, to)?.source;
                    assert_eq!(
                        seen,
                        source.address_for(to),
                        "{protocol:?} from {} to {to}",
                        from.name
                    );
                }
                from.connect(entrance.tcp)?.echo(100_000)?;
            }

            // NodePortLocal is not served at the gateway's address.
            if host_ports.iter().any(|port| port.tcp == entrance.tcp) {
                let also_at = entrance.at(gateway.address_for(entrance.tcp));
                client.enters(&[also_at], server)?;
            }
            if entrance.tcp.is_ipv4() {
                home.enters(&[entrance.at(Ipv4Addr::LOCALHOST.into())], server)?;
            }
            // The same number at another host is that host's.
            let namesake = entrance.at(outside.address_for(entrance.tcp));
            for from in [client, &home] {
                let refusal = from.connect(namesake.tcp).err().map(|error| error.kind());
                assert_eq!(
                    refusal,
                    Some(ErrorKind::ConnectionRefused),
                    "from {}",
                    from.name
                );
            }
        }
    }
    Ok(())
}

fn ingress_policy_judges_the_client_and_the_pods_port(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client, outside, ..
    } = cluster;
    let (app, home, away) = (unique("app"), cluster.node(HOME)?, cluster.node(AWAY)?);
    let (pod, servers) = backend(cluster, &app)?;
    let block = |&address: &IpAddr| json!({"ipBlock": {"cidr": IpNet::from(address)}});

    Objects::during(cluster, |objects| {
        for (turn, allowed) in [outside, client].into_iter().enumerate() {
            let from = Vec::from_iter(allowed.addresses.iter().map(block));
            for (index, (open, entrances)) in servers.iter().enumerate() {
                deny_by_default(
                    objects,
                    &app,
                    json!({"from": from, "ports": rule_ports(open.port)}),
                )?;
                let (closed, other_entrances) = &servers[1 - index];
                let arrivals = [
                    Arrivals::at(&pod, open.port)?,
                    Arrivals::at(&pod, closed.port)?,
                ];
                let (stranger, port) = ([client, outside][turn], Server::free_port());
                for (from, entrances) in [
                    (stranger, entrances),
                    (&away, entrances),
                    (allowed, other_entrances),
                ] {
                    knock(from, port, entrances)?;
                }
                // Its silence is also the time for the knocks to arrive.
                let silence = stranger.flow(entrances[0].udp)?.ask(SILENCE);
                ensure!(silence.is_err(), "{} got {silence:?}", stranger.name);
                for arrivals in arrivals {
                    // The last round's connections may still be closing.
                    let senders = arrivals.take()?;
                    let knocked = senders.iter().any(|sender| sender.port() == port);
                    ensure!(!knocked, "{senders:?} arrived");
                }

                let arrivals = Arrivals::at(&pod, open.port)?;
                knock(allowed, port, entrances)?;
                allowed.enters(entrances, open)?;
                let knocked = arrivals.take()?.iter().any(|sender| sender.port() == port);
                ensure!(knocked, "not even an allowed knock arrives");
                // A Node may always reach its Pods.
                home.enters(other_entrances, closed)?;
            }
        }
        Ok(())
    })
}

/// Sends the first packet of a connection and of a flow to each entrance.
fn knock(client: &Stack, port: u16, entrances: &[Entrance]) -> Result<()> {
    for &Entrance { tcp, udp } in entrances {
        let from = (client.address_for(tcp), port).into();
        packet::send(client, tcp, &packet::syn(from, tcp)?)?;
        packet::send(client, udp, &packet::udp(from, udp, b"knock")?)?;
    }
    Ok(())
}
