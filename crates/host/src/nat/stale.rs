//! Tells which tracked connections the rules would now send elsewhere. No I/O.
//!
//! The kernel translates a connection once, at its first packet. A UDP flow or a repeated SYN would
//! keep a former translation, or the lack of one, for as long as its client kept sending.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use seine_model::{Alias, Frontend, NodeNetwork, Protocol};

use crate::firewall::{Element, Elements, MappingOwner, Part, mark_of_zone, parts};
use crate::netlink::Flow;
use crate::own_addresses::OwnAddresses;
use crate::routes::internal_range;

/// Which connections to judge.
#[derive(Debug, Default)]
pub struct Doubts {
    pub everything: bool,
    /// Addresses of Pods that are gone, and had a mapping. None of their connections stays.
    pub closed: BTreeSet<IpAddr>,
    frontends: BTreeSet<Frontend>,
    addresses: BTreeSet<IpAddr>,
}

impl Doubts {
    /// Adds what depends on these elements.
    pub fn extend(&mut self, touched: &Elements) {
        for element in touched {
            match *element {
                Element::Port(_, Part::HostPort | Part::Sender) | Element::Hairpin(_) => {}
                Element::Port(frontend, _) => self.frontends.extend([frontend]),
                Element::NodePortAddress(address) => self.addresses.extend([address]),
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.only_unanswered() && self.frontends.is_empty()
    }

    /// Whether the kernel may leave answered connections out of its list, which are nearly all.
    pub fn only_unanswered(&self) -> bool {
        !self.everything
            && self.closed.is_empty()
            && self.addresses.is_empty()
            && self.frontends.iter().all(|f| f.protocol != Protocol::Udp)
    }

    fn cover(&self, dialled: Frontend) -> bool {
        self.everything
            || self.addresses.contains(&dialled.address.ip())
            || self.frontends.contains(&dialled)
            || self.frontends.contains(&dialled.widened())
    }
}

/// An entry does not say which link its first packet came by, so that is told from its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Origin {
    Node,
    Gateway,
    Outside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verdict {
    Translate(SocketAddr),
    Drop,
}

/// All that the chains go by.
pub struct Translations<'a> {
    pub node: &'a NodeNetwork,
    pub own: &'a OwnAddresses,
    pub services: &'a Elements,
    pub mappings: &'a Elements,
    pub retired: &'a Elements,
}

impl Translations<'_> {
    pub fn is_stale(&self, flow: &Flow, doubts: &Doubts) -> bool {
        let ends = [flow.client.ip(), flow.server.ip()];
        let is_closed = |end: &IpAddr| doubts.closed.contains(end) && !self.own.contains(*end);
        if ends.iter().any(is_closed) {
            return true;
        }
        // Without its route and rules, even an established connection has nowhere to go.
        if !self.node.proxy_all && Alias::at(flow.server).is_some() {
            return flow.dialled != flow.server;
        }
        if flow.answered && flow.protocol != Protocol::Udp {
            return false;
        }
        self.leads_elsewhere(flow, doubts) || self.shadows(flow, doubts)
    }

    fn leads_elsewhere(&self, flow: &Flow, doubts: &Doubts) -> bool {
        let dialled = Frontend {
            address: flow.dialled,
            protocol: flow.protocol,
        };
        if !doubts.cover(dialled) {
            return false;
        }
        match self.verdict(self.origin(flow), flow.client.ip(), dialled) {
            Some(verdict) => verdict != Verdict::Translate(flow.server),
            // What another program translates is its own affair.
            None => flow.server != flow.dialled && self.was_ours(dialled, flow.server, doubts),
        }
    }

    fn was_ours(&self, dialled: Frontend, server: SocketAddr, doubts: &Doubts) -> bool {
        let (address, widened) = (dialled.address.ip(), dialled.widened());
        let retired = |key| Element::Port(key, Part::Retired(server));
        let node_port = Element::Port(widened, Part::Endpoint(server));
        let left_node_ports = doubts.addresses.contains(&address);
        Alias::at(server).is_some()
            || self.retired.contains(&retired(dialled))
            || (self.own.contains(address) || left_node_ports)
                && self.retired.contains(&retired(widened))
            || left_node_ports && self.services.contains(&node_port)
    }

    /// Whether a masqueraded flow kept a port from before the Node served it, and so takes what its
    /// peer sends to that port.
    fn shadows(&self, flow: &Flow, doubts: &Doubts) -> bool {
        let left_from = Frontend {
            address: flow.seen_as,
            protocol: flow.protocol,
        };
        let client = flow.client.ip();
        // Any other port it would only take again.
        let node_port = Element::Port(left_from.widened(), Part::NodePort);
        let is_avoided = || self.services.contains(&node_port) || self.mapping(left_from).is_some();
        flow.protocol == Protocol::Udp
            && flow.seen_as.ip() != client
            && flow.seen_as.port() == flow.client.port()
            && doubts.cover(left_from)
            && is_avoided()
            && !self.own.contains(flow.server.ip())
            && flow.server == flow.dialled
            && matches!(
                self.verdict(Origin::Outside, flow.server.ip(), left_from),
                Some(Verdict::Translate(target)) if target.ip() != client
            )
    }

    fn origin(&self, flow: &Flow) -> Origin {
        let client = flow.client.ip();
        let mut behind_gateway = self.node.pod_cidrs.iter().flat_map(|cidr| {
            let turnaround = internal_range(cidr.family());
            [cidr.net(), turnaround]
        });
        if self.own.contains(client) {
            Origin::Node
        } else if mark_of_zone(flow.zone).is_some() || behind_gateway.any(|n| n.contains(&client)) {
            Origin::Gateway
        } else {
            Origin::Outside
        }
    }

    /// What the chains `steer_in` and `steer_out` do with a first packet.
    fn verdict(&self, origin: Origin, client: IpAddr, dialled: Frontend) -> Option<Verdict> {
        self.node.pod_cidrs.get(dialled.family())?;
        let steered = self.node.proxy_all && origin != Origin::Gateway;
        let serves_node_ports = Element::NodePortAddress(dialled.address.ip());
        let node_port = self.services.contains(&serves_node_ports);
        let keys = [Some(dialled), node_port.then(|| dialled.widened())];
        let mut keys = keys.into_iter().flatten().filter(|_| steered);
        keys.find_map(|key| self.service(origin, client, key))
            .or_else(|| self.mapping(dialled).map(Verdict::Translate))
    }

    fn service(&self, origin: Origin, client: IpAddr, key: Frontend) -> Option<Verdict> {
        let (mut alias, mut endpoint, mut restricted, mut admitted) = (None, None, false, false);
        for part in parts(self.services, key) {
            match part {
                Part::Alias(address) => alias = Some(address),
                _ if origin != Origin::Outside => {}
                Part::Endpoint(address) => endpoint = Some(address),
                Part::Restricted => restricted = true,
                Part::Admits(clients) => admitted |= clients.contains(&client),
                _ => {}
            }
        }
        match restricted && !admitted {
            true => Some(Verdict::Drop),
            false => endpoint.or(alias).map(Verdict::Translate),
        }
    }

    fn mapping(&self, dialled: Frontend) -> Option<SocketAddr> {
        let address = dialled.address.ip();
        if address == Ipv6Addr::LOCALHOST || !self.own.contains(address) {
            return None;
        }
        let at_gateway = self.node.pod_cidrs.iter().any(|c| c.gateway() == address);
        let owners = MappingOwner::ALL.into_iter();
        let mut owners = owners.filter(|owner| *owner == MappingOwner::HostPort || !at_gateway);
        owners.find_map(|owner| {
            let keys = [dialled, dialled.widened()].into_iter();
            let mut parts = keys.flat_map(|key| parts(self.mappings, key));
            parts.find_map(|part| match part {
                Part::Mapping(by, target) if by == owner => Some(target),
                _ => None,
            })
        })
    }
}
