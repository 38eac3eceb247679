//! Packet sizes: the Pods' MTU, fragments, and a narrow link on the way.

use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use seine_e2e::Setup::{Dual, Iptables, Ipv6, Nftables, NoEncap, SmallRange, Tuned};
use seine_e2e::packet::{self, udp_overhead};
use seine_e2e::{AWAY, Cluster, Flow, HOME, PodSpec, Server, Service, Stack, Suite, TIMEOUT};
use seine_lab::Datapath;
use seine_lab::Namespace;
use serde_json::json;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, Iptables, Nftables, SmallRange],
        the_pods_mtu_is_the_links_less_the_tunnels_headers,
    );
    suite.shared(&[NoEncap], without_a_tunnel_the_pods_mtu_is_the_links);
    suite.shared(&[Dual, Ipv6, NoEncap], datagrams_of_any_size_return_whole);
    suite.shared(&[Dual, Ipv6, NoEncap], fragments_may_come_in_reverse);
    suite.alone(&[Dual], a_narrow_link_on_the_way_out_is_discovered);
    suite.alone(
        &[Nftables, SmallRange],
        full_packets_pass_whole_with_and_without_checksum_offload,
    );
    suite
        .with_values(
            &[Tuned],
            &["defaultMTU=1300", "disableTXChecksumOffload=true"],
            new_pods_get_the_configured_mtu_and_offload,
        )
        .extended();
}

fn the_pods_mtu_is_the_links_less_the_tunnels_headers(cluster: &Cluster) -> Result<()> {
    let node = cluster.node(HOME)?;
    let ipv6 = node.addresses.iter().any(IpAddr::is_ipv6);
    let headers = if ipv6 { 70 } else { 50 };
    let expected = usize::from(cluster.lab.options().mtu) - headers;
    assert_eq!(cluster.client.mtu("eth0")?, expected);
    assert_eq!(node.mtu("seine-gw0")?, expected);
    Ok(())
}

fn without_a_tunnel_the_pods_mtu_is_the_links(cluster: &Cluster) -> Result<()> {
    assert_eq!(cluster.client.mtu("eth0")?, 1500);
    Ok(())
}

/// A server on each stack, and the addresses that lead to them: their own, and a Service's each.
fn targets(cluster: &Cluster, stacks: &[&Stack]) -> Result<(Vec<Server>, Vec<SocketAddr>)> {
    let (mut servers, mut addresses) = (Vec::new(), Vec::new());
    for stack in stacks {
        let server = Server::start(stack)?;
        addresses.extend(Service::of(cluster, &[&server])?.addresses);
        if stack.name != cluster.client.name {
            addresses.extend(&server.addresses);
        }
        servers.push(server);
    }
    Ok((servers, addresses))
}

/// Every size around the Pods' `mtu` and the link's, and some far from them.
pub fn any_size_returns_whole(
    cluster: &Cluster,
    client: &Stack,
    to: SocketAddr,
    mtu: usize,
) -> Result<()> {
    let (flow, mut sizes) = (
        client.flow(to)?,
        (mtu - 100..mtu + 100).chain([0, 1, 4000, cluster.huge_datagram()]),
    );
    Ok(sizes.try_for_each(|size| flow.echo(size))?)
}

fn datagrams_of_any_size_return_whole(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let (_servers, addresses) = targets(cluster, &[near, far, client])?;
    let mtu = client.mtu("eth0")?;
    for to in addresses {
        any_size_returns_whole(cluster, client, to, mtu)?;
    }
    let (_servers, addresses) = targets(cluster, &[outside])?;
    for to in addresses {
        // `outside` cuts its reply for a wider link than the Pod's. No router may cut IPv6 again, so
        // the first reply can be lost to teach it the path's MTU.
        if to.is_ipv6() {
            let mut lesson = client.flow(to)?;
            lesson.socket.send(&[0; 4000])?;
            lesson.ask(TIMEOUT)?;
        }
        client.flow(to)?.echo(4000)?;
    }
    Ok(())
}

fn fragments_may_come_in_reverse(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client, near, far, ..
    } = cluster;
    let (_servers, addresses) = targets(cluster, &[near, far])?;
    let mut addresses = addresses.into_iter();
    addresses.try_for_each(|to| reversed_fragments_return_whole(cluster, client, to))
}

pub fn reversed_fragments_return_whole(
    cluster: &Cluster,
    client: &Stack,
    to: SocketAddr,
) -> Result<()> {
    for size in [1300, 4000, cluster.huge_datagram()] {
        let flow = client.flow(to)?;
        flow.echo_with(size, |payload| in_fragments(client, &flow, payload, true))?;
    }
    Ok(())
}

pub fn in_fragments(client: &Stack, flow: &Flow, payload: &[u8], reversed: bool) -> io::Result<()> {
    let (from, to) = (flow.socket.local_addr()?, flow.socket.peer_addr()?);
    let mut fragments = packet::fragments(from, to, payload).map_err(io::Error::other)?;
    if reversed {
        fragments.reverse();
    }
    let mut fragments = fragments.iter();
    fragments.try_for_each(|fragment| packet::send(client, to, fragment))
}

fn a_narrow_link_on_the_way_out_is_discovered(cluster: &Cluster) -> Result<()> {
    transfers_over_a_narrow_link(cluster, &cluster.client).map(drop)
}

/// Runs `test` with a host in 198.19.16.0/24 and fd5e:0:0:20::/64, on a 1280-byte link of `outside`.
pub fn behind_a_narrow_link<T>(
    cluster: &Cluster,
    test: impl FnOnce(&Stack) -> Result<T>,
) -> Result<T> {
    let outside = &cluster.outside;
    let beyond = Stack {
        name: "beyond".into(),
        node: None,
        addresses: vec!["198.19.16.2".parse()?, "fd5e:0:0:20::2".parse()?],
        namespace: Namespace::anonymous()?,
    };
    outside.wire(&beyond, "narrow", 1280)?;
    for (net, bits) in [("198.19.16.", 24), ("fd5e:0:0:20::", 64)] {
        outside.add_address(format!("{net}1/{bits}"), "narrow")?;
        beyond.add_address(format!("{net}2/{bits}"), "narrow")?;
        // It asks for large segments, as a host that is not itself on the narrow link would.
        beyond.run(&format!("ip route add default via {net}1 advmss 1440"))?;
    }
    let forward = |on| {
        outside.sysctl("ipv4/ip_forward", on)?;
        outside.sysctl("ipv6/conf/all/forwarding", on)
    };
    forward(1)?;
    let value = test(&beyond)?;
    outside.run("ip link delete narrow")?;
    forward(0)?;
    Ok(value)
}

/// Checks that an ICMP error has told `sender` of the narrow link on the way to `peer`.
pub fn knows_the_narrow_link(sender: &Stack, peer: IpAddr) -> Result<()> {
    let route = sender.run(&format!("ip route get {peer}"))?;
    ensure!(route.contains("mtu 1280"), "{} has {route}", sender.name);
    Ok(())
}

/// Moves 10 MB each way with a host behind a narrow link, also by ClusterIP. Returns the sources
/// that it saw.
pub fn transfers_over_a_narrow_link(cluster: &Cluster, client: &Stack) -> Result<BTreeSet<IpAddr>> {
    behind_a_narrow_link(cluster, |beyond| {
        let server = seine_e2e::eventually("the new addresses", || Server::start(beyond))?;
        let service = Service::create(cluster, json!({}))?;
        service.set_servers(&[&server])?;
        service.gives(client, &[&server])?;
        let mut sources = BTreeSet::new();
        for &to in service.addresses.iter().chain(&server.addresses) {
            let connection = client.connect(to)?;
            connection.echo(10 << 20)?;
            sources.insert(connection.greeting.source);
            knows_the_narrow_link(client, to.ip())?;
        }
        Ok(sources)
    })
}

/// Sends packets as large as the client's MTU, which nothing on the way may cut or lose.
fn full_packets_pass_whole(
    cluster: &Cluster,
    client: &Stack,
    addresses: &[SocketAddr],
) -> Result<()> {
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let mishaps = || {
        let mut counts = vec![client.counter("TcpExtTCPSynRetrans")?];
        for stack in [
            client,
            &home,
            &away,
            &cluster.near,
            &cluster.far,
            &cluster.outside,
        ] {
            for name in [
                "IpReasmReqds",
                "Ip6ReasmReqds",
                "TcpInCsumErrors",
                "UdpInCsumErrors",
                "Udp6InCsumErrors",
            ] {
                counts.push(stack.counter(name)?);
            }
        }
        anyhow::Ok(counts)
    };
    let (before, mtu) = (mishaps()?, client.mtu("eth0")?);
    for &to in addresses {
        let flow = client.flow(to)?;
        // IPv4 sets "don't fragment" by itself on a datagram that fits.
        if to.is_ipv6() {
            setsockopt(&flow.socket, sockopt::Ipv6DontFrag, &true)?;
        }
        flow.echo(mtu - udp_overhead(to))?;
        client.connect(to)?.echo(1 << 20)?;
    }
    assert_eq!(mishaps()?, before);
    Ok(())
}

fn full_packets_pass_whole_with_and_without_checksum_offload(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client,
        near,
        far,
        outside,
        ..
    } = cluster;
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let stacks = [client, near, far, outside, &home, &away];
    let (_servers, addresses) = targets(cluster, &stacks)?;
    full_packets_pass_whole(cluster, client, &addresses)?;
    // With the offload on, a veth never computes a checksum and so never checks one. Turning it off
    // on the Nodes alone has the kernel finish the Pods' checksums after Seine has changed them.
    for group in [&stacks[3..], &stacks[..3]] {
        for stack in group {
            stack.run("ethtool --offload eth0 tx off")?;
        }
        full_packets_pass_whole(cluster, client, &addresses)?;
    }
    // Open vSwitch's userspace datapath needs it off in Pods, as it was.
    let were_on = match cluster.datapath() {
        Datapath::Ebpf => &stacks[..],
        Datapath::Ovs => &stacks[3..],
    };
    for stack in were_on {
        stack.run("ethtool --offload eth0 tx on")?;
    }
    Ok(())
}

fn new_pods_get_the_configured_mtu_and_offload(cluster: &Cluster) -> Result<()> {
    let [here, there] = cluster.pods([PodSpec::new("here", HOME), PodSpec::new("there", AWAY)])?;
    for (stack, link) in [(&here, "eth0"), (&cluster.node(HOME)?, "seine-gw0")] {
        assert_eq!(stack.mtu(link)?, 1300);
        let features = stack.run(&format!("ethtool --show-offload {link}"))?;
        assert!(features.contains("tx-checksumming: off"), "{features}");
    }
    let (_servers, addresses) = targets(cluster, &[&there, &cluster.outside])?;
    full_packets_pass_whole(cluster, &here, &addresses)
}
