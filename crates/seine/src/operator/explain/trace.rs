//! Follows a connection's first packet through the cluster, as the agents would have set it up.
//! No I/O. `docs/architecture.md` and `docs/proxy-all.md` have the rules that it follows.

use std::net::{IpAddr, SocketAddr};

use seine_agent::Served;
use seine_api::query::{Exposure, Verdict};
use seine_model::policy::{Action, Direction};
use seine_model::{Exit, Family, Frontend, Outside, Protocol, WhenEmpty};
use seine_policy::reference::Connection;

use super::route::{Party, Route, Side, Translation};
use super::world::{Need, Node, Pod, Proxy, World};
use crate::operator::words;

const ECHO: u8 = 8;
const ECHO_V6: u8 = 128;

#[derive(Clone, Copy)]
pub enum Client<'a> {
    Pod(&'a Pod, &'a Node),
    /// Or a Pod on its network.
    Node(&'a Node),
    /// With the Node that its packets come to.
    Outside(&'a Node),
}

enum Capture<'a> {
    Held {
        egress: String,
        exit: IpAddr,
        holder: &'a str,
    },
    Ownerless {
        egress: String,
    },
}

/// Of all that is left to kube-proxy, an Egress captures only this.
fn is_left_external_ip((proxy, served): &(Proxy, Served)) -> bool {
    *proxy == Proxy::Other && served.exposure == Exposure::ExternalIp
}

pub struct Tracer<'a> {
    pub world: &'a World,
    /// `None` is an ICMP echo request.
    pub protocol: Option<Protocol>,
}

/// A packet on its way, and what is known of it so far.
#[derive(Clone)]
struct Trip {
    route: Route,
    source: SocketAddr,
    destination: SocketAddr,
    /// What `toServices` goes by.
    service: SocketAddr,
    /// Why the next ingress rules are not asked.
    exemption: Option<&'static str>,
    /// Whose translation it has had.
    proxy: Option<Proxy>,
}

type Routes = Result<Vec<Route>, Need>;

impl Trip {
    fn family(&self) -> Family {
        Family::of(self.destination.ip())
    }

    fn by(mut self, step: impl Into<String>) -> Self {
        self.route.path.push(step.into());
        self
    }

    fn under(mut self, address: Option<IpAddr>) -> Self {
        match address {
            Some(address) => self.source.set_ip(address),
            None => (self.route.notes)
                .push("the Node has no address of this family to send from".to_owned()),
        }
        self
    }

    fn ends(mut self, verdict: Verdict, reason: impl Into<String>) -> Routes {
        (self.route.verdict, self.route.reason) = (verdict, Some(reason.into()));
        Ok(vec![self.route])
    }

    fn arrives(self, at: impl Into<String>) -> Routes {
        let Self {
            mut route, source, ..
        } = self.by(at);
        route.seen_from = Some(source.ip());
        Ok(vec![route])
    }
}

impl Tracer<'_> {
    pub fn protocol_number(&self, family: Family) -> u8 {
        match (self.protocol, family) {
            (Some(protocol), _) => protocol.number(),
            (None, Family::V4) => words::ICMP,
            (None, Family::V6) => words::ICMP_V6,
        }
    }

    pub fn trace(&self, client: Client<'_>, source: SocketAddr, dialled: SocketAddr) -> Routes {
        let route = Route {
            verdict: Verdict::Allowed,
            reason: None,
            source: self.party(source.ip())?,
            dialled,
            translation: None,
            destination: self.party(dialled.ip())?,
            port: dialled.port(),
            egress: None,
            ingress: None,
            path: Vec::new(),
            seen_from: None,
            notes: Vec::new(),
        };
        let trip = Trip {
            route,
            source,
            destination: dialled,
            service: dialled,
            exemption: None,
            proxy: None,
        };
        match client {
            Client::Pod(pod, node) => {
                self.pod_sends(pod, node, trip.by(pod.name.to_string()).by(&node.name))
            }
            Client::Node(node) => self.node_sends(node, trip.by(&node.name)),
            Client::Outside(node) => self.node_receives(node, trip.by("outside").by(&node.name)),
        }
    }

    fn party(&self, address: IpAddr) -> Result<Party, Need> {
        let pod = self.world.pod_at(address)?;
        let node = self.world.node_at(address).map(|it| it.name.clone());
        Ok(Party {
            address,
            node: pod.map(|it| it.facts.node.to_string()).or(node),
            pod: pod.map(|it| it.name.clone()),
        })
    }

    fn frontend(&self, trip: &Trip) -> Option<Frontend> {
        let (address, protocol) = (trip.destination, self.protocol?);
        trip.route
            .translation
            .is_none()
            .then_some(Frontend { address, protocol })
    }

    /// Seine comes first, but serves only Pods without `proxyAll`.
    fn served(
        &self,
        node: &Node,
        trip: &Trip,
        for_pod: bool,
    ) -> Result<Option<(Proxy, Served)>, Need> {
        let Some(dialled) = self.frontend(trip) else {
            return Ok(None);
        };
        let serves_all = self
            .world
            .config
            .proxy
            .as_ref()
            .is_some_and(|it| it.all.is_some());
        let own = (for_pod || serves_all).then_some(Proxy::Seine);
        for proxy in own.into_iter().chain([Proxy::Other]) {
            if let Some(served) = self.world.served(proxy, node, dialled)? {
                return Ok(Some((proxy, served)));
            }
        }
        Ok(None)
    }

    /// Sends the packet to each of `endpoints` in turn.
    fn balance(
        &self,
        node: &Node,
        mut trip: Trip,
        (proxy, served): &(Proxy, Served),
        (endpoints, when_empty): (&[SocketAddr], WhenEmpty),
        onwards: impl Fn(Trip) -> Routes,
    ) -> Routes {
        trip.route.translation = Some(Translation {
            kind: words::exposure(served.exposure),
            service: Some(served.service.clone()),
            by: if *proxy == Proxy::Seine {
                "Seine"
            } else {
                "kube-proxy"
            },
            node: node.name.clone(),
            endpoints: endpoints.len(),
        });
        trip.proxy = Some(*proxy);
        if *proxy == Proxy::Other {
            let note =
                "Seine leaves this address to kube-proxy, which is taken to run with its defaults";
            trip.route.notes.push(note.to_owned());
        }
        if let Some(external) = &served.row.external {
            trip.service = external.cluster_ip;
            let admits =
                |ranges: &[ipnet::IpNet]| ranges.iter().any(|it| it.contains(&trip.source.ip()));
            if !external.sources.as_deref().is_none_or(admits) {
                return trip.ends(
                    Verdict::Dropped,
                    "the client is in none of the Service's loadBalancerSourceRanges",
                );
            }
        }
        match (endpoints, when_empty) {
            ([], WhenEmpty::Refuse) => {
                trip.ends(Verdict::Rejected, "the Service has no ready endpoint")
            }
            ([], WhenEmpty::Drop) => trip.ends(
                Verdict::Dropped,
                format!(
                    "the Service's traffic policy is Local, and {} has no endpoint",
                    node.name
                ),
            ),
            _ => {
                let each = endpoints
                    .iter()
                    .map(|endpoint| onwards(self.turn(trip.clone(), *endpoint)?));
                Ok(each.collect::<Result<Vec<_>, _>>()?.concat())
            }
        }
    }

    fn turn(&self, mut trip: Trip, to: SocketAddr) -> Result<Trip, Need> {
        (trip.destination, trip.route.port) = (to, to.port());
        trip.route.destination = self.party(to.ip())?;
        Ok(trip)
    }

    /// Turns a packet for a hostPort or a port of NodePortLocal to its Pod.
    fn map(&self, node: &Node, trip: &Trip) -> Result<Option<Trip>, Need> {
        let is_here = self
            .world
            .node_at(trip.destination.ip())
            .is_some_and(|it| it.name == node.name);
        let Some(dialled) = self.frontend(trip).filter(|_| is_here) else {
            return Ok(None);
        };
        let Some((kind, to)) = self.world.mapped(node, dialled)? else {
            return Ok(None);
        };
        let mut trip = self.turn(trip.clone(), to)?;
        trip.service = to;
        trip.route.translation = Some(Translation {
            kind,
            service: None,
            by: "Seine",
            node: node.name.clone(),
            endpoints: 1,
        });
        Ok(Some(trip))
    }

    /// Goes on if the Pod's rules allow it.
    fn judge(
        &self,
        pod: &Pod,
        direction: Direction,
        mut trip: Trip,
        onwards: impl FnOnce(Trip) -> Routes,
    ) -> Routes {
        let (id, family) = (Some(pod.facts.id), trip.family());
        let connection = Connection {
            from: id,
            to: id,
            protocol: self.protocol_number(family),
            source: trip.source,
            dialled: trip.service,
            destination: trip.destination,
            icmp_type: if family == Family::V4 { ECHO } else { ECHO_V6 },
            icmp_code: 0,
        };
        let exemption = trip.exemption.filter(|_| direction == Direction::Ingress);
        let (evaluator, policies) = (&self.world.evaluator, &self.world.policies);
        let verdict = match exemption {
            Some(_) => Default::default(),
            None => evaluator.verdict(&connection, direction),
        };
        let mut others = evaluator.matches(&connection, direction);
        others.retain(|it| {
            ![&verdict.decided, &verdict.passed]
                .iter()
                .any(|own| own.as_ref() == Some(it))
        });
        let describe = |rule| policies.describe(rule, direction);
        let side = Some(Side {
            action: verdict.action(),
            rule: verdict.decided.as_ref().map(describe),
            passed: verdict.passed.as_ref().map(describe),
            shadowed: others.iter().map(describe).collect(),
            exemption,
        });
        let judged = trip.source.ip();
        if direction == Direction::Ingress
            && exemption.is_none()
            && judged != trip.route.source.address
        {
            (trip.route.notes).push(format!(
                "ingress rules judge the translated source, {judged}"
            ));
        }
        match direction {
            Direction::Egress => trip.route.egress = side,
            Direction::Ingress => trip.route.ingress = side,
        }
        let reason = format!(
            "{}'s {} policy denies it",
            pod.name,
            direction.name().to_lowercase()
        );
        match verdict.action() {
            Action::Drop => trip.ends(Verdict::Dropped, reason),
            Action::Reject => trip.ends(Verdict::Rejected, reason),
            Action::Allow | Action::Pass => onwards(trip),
        }
    }

    fn pod_sends(&self, pod: &Pod, node: &Node, trip: Trip) -> Routes {
        let hairpin = |mut trip: Trip| match trip.source.ip() == trip.destination.ip() {
            true => {
                trip.exemption = Some("a Pod may reach itself");
                let gateway = node.gateway(trip.family());
                trip.under(gateway)
            }
            false => trip,
        };
        if trip.source.ip() == trip.destination.ip() {
            return trip.arrives("itself, without leaving the Pod");
        }
        let is_captured = |found: &(Proxy, Served)| {
            is_left_external_ip(found)
                && self.world.node_at(trip.destination.ip()).is_none()
                && self.capture(pod, &trip).is_some()
        };
        let found = self.served(node, &trip, true)?;
        if let Some(found @ (proxy, served)) = &found.filter(|it| !is_captured(it)) {
            let outside = served.row.external.as_ref().map(|it| &it.outside);
            let is_masked = *proxy == Proxy::Other && outside == Some(&Outside::Cluster);
            let choice = (&served.row.endpoints[..], served.row.when_empty);
            return self.balance(node, trip, found, choice, |trip| {
                self.judge(pod, Direction::Egress, trip, |trip| match is_masked {
                    true => self.host_forwards(node, trip),
                    false => self.pod_leaves(pod, node, hairpin(trip), *proxy == Proxy::Seine),
                })
            });
        }
        self.judge(pod, Direction::Egress, trip, |trip| {
            match self.map(node, &trip)? {
                // It comes back from the Node for another Pod, and is judged as that.
                Some(trip) if trip.source.ip() != trip.destination.ip() => {
                    self.judge(pod, Direction::Egress, trip, |trip| {
                        self.deliver(node, trip)
                    })
                }
                Some(trip) => {
                    let gateway = node.gateway(trip.family());
                    self.deliver(node, trip.under(gateway))
                }
                None => self.pod_leaves(pod, node, trip, true),
            }
        })
    }

    fn is_for_pods(&self, trip: &Trip) -> bool {
        let address = trip.destination.ip();
        (self.world.node_around(address)).is_some_and(|node| !node.is_gateway(address))
    }

    fn pod_leaves(&self, pod: &Pod, node: &Node, trip: Trip, may_be_captured: bool) -> Routes {
        let (world, address) = (self.world, trip.destination.ip());
        let (config, own) = (&world.config, world.address_of(node, trip.family()));
        if self.is_for_pods(&trip) {
            return self.deliver(node, trip);
        }
        if let Some(reason) = world.unserved(address) {
            return trip.ends(Verdict::Dropped, reason);
        }
        let masquerade = |trip: Trip| trip.by(format!("masquerade on {}", node.name)).under(own);
        if let Some(other) = world.node_at(address) {
            let is_transport = world.address_of(other, trip.family()) == Some(address);
            let is_masked = config.masquerade.is_some() || config.tunnel.is_some() && is_transport;
            return match () {
                () if other.name == node.name => trip.arrives("the Node itself"),
                () if other.is_gateway(address) => {
                    self.cross(node, other, trip).arrives("the Node itself")
                }
                () if is_masked => self.node_receives(other, masquerade(trip).by(&other.name)),
                () => self.node_receives(other, trip.by(&other.name)),
            };
        }
        match self.capture(pod, &trip).filter(|_| may_be_captured) {
            Some(Capture::Held {
                egress,
                exit,
                holder,
            }) => {
                let trip = trip.by(format!("Egress {egress} on {holder}"));
                return self.holder_forwards(holder, trip.under(Some(exit)));
            }
            Some(Capture::Ownerless { egress }) => {
                let reason =
                    format!("no Node holds an address for the Egress {egress}: see its status");
                return trip.ends(Verdict::Dropped, reason);
            }
            None => {}
        }
        match config.masquerade {
            Some(_) => masquerade(trip).arrives("outside"),
            None => trip.arrives("outside"),
        }
    }

    /// What an Egress does with a packet that is for no Pod and no Node.
    fn capture(&self, pod: &Pod, trip: &Trip) -> Option<Capture<'_>> {
        let (world, address) = (self.world, trip.destination.ip());
        let settings = world.config.egress.as_ref()?;
        let is_link_local = match address {
            IpAddr::V4(address) => address.is_link_local(),
            IpAddr::V6(address) => address.is_unicast_link_local(),
        };
        let mut exempt = settings
            .except_cidrs
            .iter()
            .chain(&world.config.service_cidrs);
        if is_link_local || exempt.any(|it| it.contains(&address)) {
            return None;
        }
        let mut egresses = world.evaluator.egresses_of(pod.facts.id).into_iter();
        let (egress, exit) = egresses
            .find_map(|(name, it)| Some((name.to_string(), it.exits.get(trip.family())?)))?;
        match (exit, world.policies.holders.get(&egress)) {
            (Exit::Address(exit), Some(holder)) => Some(Capture::Held {
                egress,
                exit,
                holder,
            }),
            _ if settings.mode.fallback_to_node => None,
            _ => Some(Capture::Ownerless { egress }),
        }
    }

    /// Its kube-proxy still translates an external IP. Only what then leaves the cluster has the Egress IP.
    fn holder_forwards(&self, holder: &str, trip: Trip) -> Routes {
        if let Some(node) = self.world.node(holder)
            && let Some(found) = &self.served(node, &trip, false)?.filter(is_left_external_ip)
        {
            let choice = (&found.1.row.endpoints[..], found.1.row.when_empty);
            return self.balance(node, trip, found, choice, |trip| {
                match self.is_for_pods(&trip) {
                    true => self.host_forwards(node, trip),
                    false => trip.arrives("outside"),
                }
            });
        }
        trip.arrives("outside")
    }

    fn node_sends(&self, node: &Node, trip: Trip) -> Routes {
        let own = |mut trip: Trip| {
            let server = self.world.node_around(trip.destination.ip());
            if server.is_some_and(|it| it.name == node.name) {
                trip.exemption = Some("a Node may reach its own Pods");
            }
            trip
        };
        if let Some(found @ (_, served)) = &self.served(node, &trip, false)? {
            let choice = (&served.row.endpoints[..], served.row.when_empty);
            return self.balance(node, trip, found, choice, |trip| {
                self.host_forwards(node, own(trip))
            });
        }
        match self.map(node, &trip)? {
            Some(trip) => self.deliver(node, own(trip)),
            None => self.host_forwards(node, own(trip)),
        }
    }

    /// For a client that is neither this Node nor one of its Pods.
    fn node_receives(&self, node: &Node, trip: Trip) -> Routes {
        if let Some(found @ (_, served)) = &self.served(node, &trip, false)? {
            let only;
            let (choice, keeps_source) = match served.row.external.as_ref().map(|it| &it.outside) {
                Some(Outside::Local {
                    endpoints,
                    when_empty,
                }) => ((&endpoints[..], *when_empty), true),
                Some(Outside::Host(endpoint)) => {
                    only = [*endpoint];
                    return self.balance(node, trip, found, (&only, WhenEmpty::Drop), |trip| {
                        trip.arrives("the Node itself")
                    });
                }
                _ => ((&served.row.endpoints[..], served.row.when_empty), false),
            };
            return self.balance(node, trip, found, choice, |trip| {
                match keeps_source && self.is_for_pods(&trip) {
                    true => self.deliver(node, trip),
                    false => self.host_forwards(node, trip),
                }
            });
        }
        match self.map(node, &trip)? {
            Some(trip) => self.deliver(node, trip),
            None if self.is_for_pods(&trip) => self.deliver(node, trip),
            None if self.world.node_at(trip.destination.ip()).is_some() => {
                trip.arrives("the Node itself")
            }
            None => trip.ends(
                Verdict::Dropped,
                "nothing in the cluster has that address and port",
            ),
        }
    }

    /// The Node sends it on under an address of its own.
    fn host_forwards(&self, node: &Node, trip: Trip) -> Routes {
        let (world, address, family) = (self.world, trip.destination.ip(), trip.family());
        if let Some(reason) = world.unserved(address) {
            return trip.ends(Verdict::Dropped, reason);
        }
        // kube-proxy masquerades only what leaves the Node.
        if trip.proxy == Some(Proxy::Other)
            && (world.node_at(address)).is_some_and(|it| it.name == node.name)
        {
            return trip.arrives("the Node itself");
        }
        let by_gateway = (world.node_around(address))
            .is_some_and(|it| it.name == node.name || world.config.tunnel.is_some());
        let trip = match by_gateway {
            true => trip.under(node.gateway(family)),
            false => trip.under(world.address_of(node, family)),
        };
        match world.node_at(address) {
            _ if self.is_for_pods(&trip) => self.deliver(node, trip),
            Some(other) if other.name == node.name => trip.arrives("the Node itself"),
            Some(other) => self.node_receives(other, trip.by(&other.name)),
            None => trip.arrives("outside"),
        }
    }

    fn cross(&self, from: &Node, to: &Node, trip: Trip) -> Trip {
        match self.world.config.tunnel {
            _ if from.name == to.name => trip,
            Some(tunnel) => trip.by(format!("{} tunnel", tunnel.kind)).by(&to.name),
            None => trip.by("routed").by(&to.name),
        }
    }

    /// To an address in a Pod CIDR.
    fn deliver(&self, from: &Node, trip: Trip) -> Routes {
        let address = trip.destination.ip();
        let (Some(pod), Some(node)) =
            (self.world.pod_at(address)?, self.world.node_around(address))
        else {
            return trip.ends(Verdict::Dropped, "no Pod has that address");
        };
        let trip = self.cross(from, node, trip);
        self.judge(pod, Direction::Ingress, trip, |trip| {
            trip.arrives(pod.name.to_string())
        })
    }
}
