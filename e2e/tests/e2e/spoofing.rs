//! Nobody but a Pod can send with its address, directly or through the tunnel.

use std::net::{SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use seine_e2e::Setup::{Dual, Ipv6, NoEncap};
use seine_e2e::{AWAY, Cluster, HOME, SILENCE, Server, Service, Stack, Suite, packet};
use socket2::Type;

const TUNNEL_PORT: u16 = 4789;

pub fn register(suite: &mut Suite) {
    suite.shared(
        &[Dual, Ipv6, NoEncap],
        a_pod_cannot_send_with_another_pods_address,
    );
    suite.shared(
        &[Dual, Ipv6],
        tunnel_packets_from_outside_are_dropped_and_counted,
    );
    suite.shared(
        &[Dual, Ipv6],
        tunnel_packets_from_a_pod_are_dropped_and_counted,
    );
}

/// A socket in a Pod, for the forged datagrams to miss.
struct Victim {
    socket: UdpSocket,
    address: SocketAddr,
}

impl Victim {
    fn in_each_family(pod: &Stack) -> Result<Vec<Self>> {
        let listen = |&ip| {
            let address = SocketAddr::new(ip, Server::free_port());
            let socket = pod.socket(address, Type::DGRAM, None)?;
            socket.bind(&address.into())?;
            Ok(Self {
                socket: socket.into(),
                address,
            })
        };
        pod.addresses.iter().map(listen).collect()
    }

    fn packet(&self, claimed: &Stack, text: &str) -> Result<Vec<u8>> {
        let from = SocketAddr::new(claimed.address_for(self.address), Server::free_port());
        packet::udp(from, self.address, text.as_bytes())
    }

    /// The genuine one, sent last and in the same way, shows that the forgery was well made.
    fn gets_only_the_genuine_one(&self) -> Result<()> {
        let mut buffer = [0; 16];
        let length = self
            .socket
            .recv(&mut buffer)
            .context("the genuine packet")?;
        assert_eq!(str::from_utf8(&buffer[..length])?, "genuine");
        self.socket.set_read_timeout(Some(SILENCE))?;
        assert!(
            self.socket.recv(&mut buffer).is_err(),
            "a forged packet arrived"
        );
        Ok(())
    }
}

fn tunnel(from: &Stack, to: SocketAddr, inner: &[u8]) -> Result<()> {
    from.flow(to)?.socket.send(&packet::vxlan(inner))?;
    Ok(())
}

fn tunnel_ends(node: &Stack) -> Vec<SocketAddr> {
    let addresses = node.addresses.iter();
    addresses
        .map(|&ip| SocketAddr::new(ip, TUNNEL_PORT))
        .collect()
}

fn a_pod_cannot_send_with_another_pods_address(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client, near, far, ..
    } = cluster;
    let agent = cluster.agent(HOME);
    for (target, claimed) in [(far, near), (near, far)] {
        for victim in Victim::in_each_family(target)? {
            let drops = agent.drops("spoofed_source")?;
            packet::send(client, victim.address, &victim.packet(claimed, "forged")?)?;
            packet::send(client, victim.address, &victim.packet(client, "genuine")?)?;
            victim.gets_only_the_genuine_one()?;
            agent.counts_drops("spoofed_source", drops + 1)?;
        }
    }
    Ok(())
}

fn tunnel_packets_from_outside_are_dropped_and_counted(cluster: &Cluster) -> Result<()> {
    let (agent, ends) = (cluster.agent(HOME), tunnel_ends(&cluster.node(HOME)?));
    for victim in Victim::in_each_family(&cluster.near)? {
        let drops = agent.drops("unknown_tunnel_peer")?;
        for &end in &ends {
            tunnel(
                &cluster.outside,
                end,
                &victim.packet(&cluster.far, "forged")?,
            )?;
        }
        tunnel(
            &cluster.node(AWAY)?,
            ends[0],
            &victim.packet(&cluster.far, "genuine")?,
        )?;
        victim.gets_only_the_genuine_one()?;
        agent.counts_drops("unknown_tunnel_peer", drops + ends.len() as u64)?;
    }
    Ok(())
}

fn tunnel_packets_from_a_pod_are_dropped_and_counted(cluster: &Cluster) -> Result<()> {
    let Cluster {
        client, near, far, ..
    } = cluster;
    let (home, away) = (cluster.node(HOME)?, cluster.node(AWAY)?);
    let counted = || -> Result<usize> {
        let counter = home.run("nft list counter inet seine pods_to_tunnel_port")?;
        let mut words = counter
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        Ok(words.nth(1).context("no count")?.parse()?)
    };
    // Masquerade would make these look like the Node's own. A Service must not hide the target.
    let mut ends = tunnel_ends(&away);
    let service = Service::create(cluster, serde_json::json!({}))?;
    let slice = |end: &SocketAddr| {
        let entry = serde_json::json!({"addresses": [end.ip()]});
        service.slice(0, end.ip(), TUNNEL_PORT, vec![entry])
    };
    cluster.apply(&ends.iter().map(slice).collect::<Vec<_>>())?;
    // An agent that serves a later Service has seen that one.
    Service::of(cluster, &[&Server::start(far)?])?;
    ends.extend(&service.addresses);
    ends.extend(tunnel_ends(&home));

    for victim in Victim::in_each_family(far)? {
        let before = counted()?;
        for &end in &ends {
            tunnel(client, end, &victim.packet(near, "forged")?)?;
        }
        tunnel(&home, ends[0], &victim.packet(near, "genuine")?)?;
        victim.gets_only_the_genuine_one()?;
        assert_eq!(counted()? - before, ends.len());
    }
    Ok(())
}
