//! Services for the Node and for outside clients, and Pods' use of their external frontends.
//!
//! Most tests play the host: they dial aliases on the gateway, with packets of their own making.

pub mod changes;
pub mod node_ports;
pub mod paths;
pub mod policy;
pub mod sockets;
pub mod sources;

use std::net::{IpAddr, SocketAddr};

use seine_model::wiring::{FROM_NODE_MARK, TURNAROUND_V4, TURNAROUND_V6};
use seine_model::{Family, Outside, Protocol, Service};

use super::Backend;
use super::bed::packet::Packet;
use super::bed::steering::alias_of;
use super::bed::wire::Wire;
use super::bed::{Bed, Node, Plan, Pod, Stack};
use super::policy::{datagram, init, init_ack, syn, syn_ack};
use crate::DropReason;

/// The first Node's switch, with no kernel behind its gateway or in the Pods.
struct Stage {
    bed: Bed,
    gateway: Wire,
    client: (Pod, Wire),
    /// One on each Node.
    servers: Vec<(Pod, Wire)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Client {
    Pod,
    Node,
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    LocalPod,
    RemotePod,
    /// The Node's own network.
    Host,
    /// Outside the cluster.
    Beyond,
}

impl Client {
    const ALL: [Self; 3] = [Self::Pod, Self::Node, Self::Outside];
    const STEERED: [Self; 2] = [Self::Node, Self::Outside];
}

impl Place {
    const ALL: [Self; 4] = [Self::LocalPod, Self::RemotePod, Self::Host, Self::Beyond];
}

/// An endpoint, and where its packets appear.
#[derive(Clone, Copy)]
struct End<'a> {
    address: SocketAddr,
    wire: &'a Wire,
    /// The source that it sees of a steered client which does not keep its own.
    masked: IpAddr,
}

/// One connection of a client.
#[derive(Clone, Copy)]
struct Call<'a> {
    node: &'a Node,
    wire: &'a Wire,
    mark: u32,
    protocol: Protocol,
    from: SocketAddr,
    dialled: SocketAddr,
}

fn turnaround(family: Family) -> IpAddr {
    match family {
        Family::V4 => TURNAROUND_V4.into(),
        Family::V6 => TURNAROUND_V6.into(),
    }
}

impl Stage {
    fn new(backend: Backend, plan: Plan) -> Self {
        let bed = Bed::with(backend, plan);
        let (client, servers) = bed.pods();
        let deafen = |pod: Pod| {
            let wire = pod.take_over();
            (pod, wire)
        };
        Self {
            gateway: bed.nodes[0].take_over_gateway(),
            client: deafen(client),
            servers: servers.into_iter().map(deafen).collect(),
            bed,
        }
    }

    fn node(&self) -> &Node {
        &self.bed.nodes[0]
    }

    /// With a new port.
    fn end(&self, place: Place, family: Family) -> End<'_> {
        let (stack, wire): (&Stack, _) = match place {
            Place::LocalPod => (&self.servers[0].0, Some(&self.servers[0].1)),
            Place::RemotePod => {
                let (pod, wire) = &self.servers[1];
                (pod, self.node().network.tunnel.map(|_| wire))
            }
            Place::Host => (self.node(), None),
            Place::Beyond => (&self.bed.outside, None),
        };
        End {
            address: stack.unused(family),
            wire: wire.unwrap_or(&self.gateway),
            masked: wire.map_or(turnaround(family), |_| self.node().gateway(family)),
        }
    }

    fn external(&self, ends: &[End<'_>], outside: Outside) -> Service {
        let addresses = Vec::from_iter(ends.iter().map(|end| end.address));
        let family = Family::of(addresses[0].ip());
        self.bed.external(family, &addresses, outside)
    }

    /// At a new external address.
    fn publish(&self, family: Family, service: Service) -> SocketAddr {
        let frontend = self.bed.external_ip(family);
        self.node().publish(frontend, Some(service));
        frontend
    }

    /// From a new port.
    fn call(&self, client: Client, frontend: SocketAddr, protocol: Protocol) -> Call<'_> {
        let family = Family::of(frontend.ip());
        let steered = |from, mark| (&self.gateway, from, alias_of(frontend, protocol), mark);
        let (wire, from, dialled, mark) = match client {
            Client::Pod => (&self.client.1, self.client.0.unused(family), frontend, 0),
            Client::Node => steered(self.node().unused(family), FROM_NODE_MARK),
            Client::Outside => steered(self.bed.outside.unused(family), 0),
        };
        Call {
            node: self.node(),
            wire,
            mark,
            protocol,
            from,
            dialled,
        }
    }

    /// Every packet and every drop has been accounted for.
    #[track_caller]
    fn assert_quiet(&self) {
        self.bed.assert_no_drops();
        let pods = self.servers.iter().chain([&self.client]);
        for wire in pods.map(|(_, wire)| wire).chain([&self.gateway]) {
            assert_eq!(wire.drain(), []);
        }
    }
}

impl Call<'_> {
    fn question(&self, from: SocketAddr, to: SocketAddr) -> Packet {
        match self.protocol {
            Protocol::Tcp => syn(from, to),
            Protocol::Udp => datagram(from, to),
            Protocol::Sctp => init(from, to),
        }
    }

    fn answer(&self, from: SocketAddr, to: SocketAddr) -> Packet {
        match self.protocol {
            Protocol::Tcp => syn_ack(from, to),
            Protocol::Udp => datagram(from, to),
            Protocol::Sctp => init_ack(from, to),
        }
    }

    fn send(&self, packet: &Packet) {
        self.wire.send_marked(&packet.bytes(), self.mark);
    }

    fn ask(&self) {
        self.send(&self.question(self.from, self.dialled));
    }

    /// Asks, and is answered. Returns the client as the endpoint saw it.
    #[track_caller]
    fn reaches(&self, end: End<'_>) -> SocketAddr {
        self.ask();
        let arrived = end.wire.receive();
        let seen = arrived.from();
        assert_eq!(arrived, self.question(seen, end.address));
        self.hears(end, seen);
        seen
    }

    #[track_caller]
    fn hears(&self, end: End<'_>, seen: SocketAddr) {
        end.wire.send(&self.answer(end.address, seen));
        assert_eq!(self.wire.receive(), self.answer(self.dialled, self.from));
    }

    /// Asks, and returns which of the endpoints behind `wire` got it.
    #[track_caller]
    fn lands(&self, wire: &Wire) -> SocketAddr {
        self.ask();
        wire.receive().to()
    }

    #[track_caller]
    fn is_dropped(&self, reason: DropReason) {
        self.ask();
        self.node.assert_drops(&[(reason, 1)]);
    }
}
