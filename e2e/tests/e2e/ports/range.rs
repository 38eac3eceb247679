//! NodePortLocal's range: sharing it with the Node's processes, and running out of it.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use seine_e2e::Setup::Tuned;
use seine_e2e::{
    AWAY, Cluster, PodSpec, Protocol, Server, Stack, Suite, TIMEOUT, eventually, unique,
};
use serde_json::json;
use socket2::{Socket, Type};

use super::published::{Entry, Published, both, publishing, service_ports};
use super::ways::only_pod;

const VALUES: &[&str] = &["nodePortLocal.portRange=63000-63002"];
const RANGE: RangeInclusive<u16> = 63000..=63002;

pub fn register(suite: &mut Suite) {
    suite.with_values(
        &[Tuned],
        VALUES,
        a_port_that_a_process_holds_is_left_to_it_and_a_published_one_is_reserved,
    );
    suite.with_values(
        &[Tuned],
        VALUES,
        a_full_range_is_reported_and_recovers_when_a_port_is_freed,
    );
}

fn wildcard(like: SocketAddr) -> IpAddr {
    if like.is_ipv4() {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    }
}

/// As a server that is willing to share its port would.
fn bind(node: &Stack, protocol: Protocol, at: SocketAddr) -> io::Result<Socket> {
    let kind = if protocol == Protocol::Tcp {
        Type::STREAM
    } else {
        Type::DGRAM
    };
    let socket = node.socket(at, kind, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(true)?;
    if at.is_ipv6() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&at.into())?;
    Ok(socket)
}

/// Checks that no process of the Node can take any of the ports.
pub fn is_reserved(node: &Stack, published: &Published) -> Result<()> {
    for &Entry { protocol, at, .. } in &published.entries {
        for at in [at, (wildcard(at), at.port()).into()] {
            let refusal = bind(node, protocol, at).err().map(|error| error.kind());
            ensure!(
                refusal == Some(ErrorKind::AddrInUse),
                "binding {protocol:?} {at} gave {refusal:?}"
            );
        }
    }
    Ok(())
}

fn a_port_that_a_process_holds_is_left_to_it_and_a_published_one_is_reserved(
    cluster: &Cluster,
) -> Result<()> {
    let (node, outside) = (cluster.node(AWAY)?, &cluster.outside);
    let [ipv4, ipv6] = [0, 1].map(|family| SocketAddr::new(node.addresses[family], *RANGE.start()));
    let hold = |at| bind(&node, Protocol::Udp, at).map(UdpSocket::from);
    let holders = [
        (ipv4, hold((wildcard(ipv4), ipv4.port()).into())?),
        (ipv6, hold(ipv6)?),
    ];
    let is_unharmed = |flows: &[UdpSocket]| {
        for ((_, holder), flow) in holders.iter().zip(flows) {
            flow.send(b"held")?;
            let (_, sender) = holder.recv_from(&mut [0; 4])?;
            holder.send_to(b"still", sender)?;
            assert_eq!(flow.recv(&mut [0; 8])?, 5);
        }
        anyhow::Ok(())
    };
    let flows = || {
        holders
            .iter()
            .map(|&(at, _)| Ok(outside.flow(at)?.socket))
            .collect::<Result<Vec<_>>>()
    };
    let earlier = flows()?;
    is_unharmed(&earlier)?;

    // Two ports, so that the held one comes up wherever in the range the search starts.
    let (pod, app) = only_pod(cluster, AWAY)?;
    let servers = [Server::start(&pod)?, Server::start(&pod)?];
    let ports = servers.each_ref().map(|server| server.port);
    let service = publishing(cluster, &app, service_ports(&ports))?;
    let published = Published::becomes(cluster, &pod, &both(&ports))?;
    for entry in &published.entries {
        assert!(RANGE.contains(&entry.at.port()), "{entry:?}");
    }
    published.works(outside, &servers.each_ref())?;
    published.works(&node, &servers.each_ref())?;
    is_unharmed(&earlier)?;
    is_unharmed(&flows()?)?;
    is_reserved(&node, &published)?;

    service.delete()?;
    for &Entry { protocol, at, .. } in &published.entries {
        eventually(&format!("{protocol:?} {at} to be free"), || {
            Ok(bind(&node, protocol, at)?)
        })?;
    }
    Ok(())
}

fn a_full_range_is_reported_and_recovers_when_a_port_is_freed(cluster: &Cluster) -> Result<()> {
    let (outside, agent) = (&cluster.outside, cluster.agent(AWAY));
    let apps = [unique("early"), unique("late")];
    let [early, late] = cluster.pods(
        apps.each_ref()
            .map(|app| PodSpec::new("pod", AWAY).app(app)),
    )?;
    let servers = RANGE
        .map(|_| Server::start(&early))
        .collect::<Result<Vec<_>>>()?;
    let (ports, servers) = (
        Vec::from_iter(servers.iter().map(|it| it.port)),
        Vec::from_iter(&servers),
    );
    // A port of the Pod takes one for each protocol and family.
    let counts = |taken: u64, lacking: u64| {
        eventually(
            &format!("{taken} ports to be taken and {lacking} to lack"),
            || {
                let taken_now = agent.metric("seine_node_port_local_ports ")?;
                let now = (
                    taken_now,
                    agent.metric("seine_node_port_local_ports_lacking ")?,
                );
                ensure!(now == (4 * taken, 4 * lacking), "the metrics say {now:?}");
                Ok(())
            },
        )
    };
    let filling = publishing(cluster, &apps[0], service_ports(&ports))?;
    let published = Published::becomes(cluster, &early, &both(&ports))?;
    counts(3, 0)?;

    let server = Server::start(&late)?;
    let waiting = publishing(cluster, &apps[1], service_ports(&[server.port]))?;
    counts(3, 1)?;
    let event = eventually("an Event", || {
        let about = format!(
            "events --field-selector=involvedObject.name={},reason=NodePortLocalRangeFull",
            late.name
        );
        let event = cluster.get(&about)?["items"][0].clone();
        ensure!(!event.is_null(), "there is none");
        Ok(event)
    })?;
    let uid = &cluster.get(&format!("pod/{}", late.name))?["metadata"]["uid"];
    assert_eq!(
        (&event["type"], &event["involvedObject"]["uid"]),
        (&"Warning".into(), uid)
    );
    assert!(
        event["message"].to_string().contains("63000-63002"),
        "{event}"
    );
    assert_eq!(Published::read(cluster, &late)?, Published::default());
    assert_eq!(Published::read(cluster, &early)?, published);
    published.works(outside, &servers)?;

    // These flows must follow the port to its next Pod.
    let udp = published
        .entries
        .iter()
        .filter(|entry| entry.protocol == Protocol::Udp);
    let freed = udp
        .filter(|entry| entry.pod_port == ports[0])
        .map(|entry| outside.flow(entry.at));
    let mut flows = freed.collect::<Result<Vec<_>, _>>()?;
    flows.iter().try_for_each(|flow| flow.echo(1))?;
    filling.patch(json!({"spec": {"ports": service_ports(&ports[1..])}}))?;
    Published::becomes(cluster, &late, &both(&[server.port]))?.works(outside, &[&server])?;
    for flow in &mut flows {
        assert_eq!(flow.ask(TIMEOUT)?.server, server.name);
    }
    Published::becomes(cluster, &early, &both(&ports[1..]))?.works(outside, &servers)?;
    counts(3, 0)?;

    filling.delete()?;
    waiting.delete()?;
    counts(0, 0)
}
