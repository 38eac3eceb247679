//! The flows and groups of one row.

use std::net::{IpAddr, SocketAddr};
use std::slice;

use seine_model::{Frontend, Outside, Service, WhenEmpty};

use super::balance::{Balancer, HASHER};
use super::layout::{
    DONE, FOUND, FRONTENDS, HASHED, LISTED, ON_NODE, OUTSIDE, PICK, RANGES, RECALL, ROW, STICKY,
    from_pod,
};
use super::numbers::Number;
use super::{Error, affinity};
use crate::openflow::{Action, Match, Nat};
use crate::pipeline::{Outcome, commit, reg, table};
use crate::render::Part;

/// The endpoints of one kind of client.
struct List<'a> {
    /// It is for outside clients, which keep their address.
    local: bool,
    endpoints: &'a [SocketAddr],
    when_empty: WhenEmpty,
}

pub fn of_service(frontend: Frontend, service: &Service, number: Number) -> Result<Part, Error> {
    let mut part = Part::default();
    let external = service.external.as_deref();
    let mut found = vec![Action::set(ROW, number.get())];
    if let Some(sources) = external.and_then(|it| it.sources.as_deref()) {
        found.extend([
            Action::set(reg::OUTCOME, Outcome::NotAdmitted),
            table::LOAD_CLIENT.call(),
            RANGES.call(),
        ]);
        part.flows.extend(sources.iter().map(|range| {
            let client = Match::any().within(reg::ADDRESS, *range);
            let admit = Action::set(reg::OUTCOME, Outcome::NotAService);
            RANGES.flow(100, client.is(ROW, number.get()), [admit])
        }));
    }
    found.extend(external.iter().flat_map(|it| load(it.cluster_ip)));

    let mut needs_hash = false;
    for list in lists(service) {
        found.extend(list.local.then_some(OUTSIDE.call()));
        needs_hash |= list.render(number, service.affinity.is_some(), &mut part)?;
    }
    found.push(FOUND.call());

    let here = match frontend.is_on_node() {
        true => Match::ip(frontend.family()).and(port_of(frontend)),
        false => dialled(frontend),
    };
    let here = here.is(ON_NODE, frontend.is_on_node());
    if needs_hash {
        let unhashed = here.clone().is(reg::FRESH, true).is(HASHED, false);
        let flow = FRONTENDS.flow(200, unhashed, [Action::Group(HASHER)]);
        part.flows.push(flow);
    }
    part.flows.push(FRONTENDS.flow(100, here, found));

    if let Some(timeout) = service.affinity {
        let address = external.map_or(frontend.address, |it| it.cluster_ip);
        let cluster_ip = Frontend {
            address,
            ..frontend
        };
        part.flows.extend(affinity::flows(cluster_ip, timeout));
    }
    Ok(part)
}

/// A frontend at the address itself comes first. Loopback is the Node's alone, which dials aliases.
pub fn of_node_port_address(address: IpAddr) -> Part {
    let here = from_pod().at(reg::ADDRESS, address).is(ON_NODE, false);
    let flow = FRONTENDS.flow(50, here, [Action::set(ON_NODE, true), FRONTENDS.call()]);
    Part::from_iter((!address.is_loopback()).then_some(flow))
}

/// Its endpoints and source ranges.
pub fn entries(service: &Service) -> usize {
    let sources = service.external.iter().flat_map(|it| &it.sources);
    let endpoints = lists(service).map(|list| list.endpoints.len());
    endpoints.chain(sources.map(|ranges| ranges.len())).sum()
}

pub fn dialled(frontend: Frontend) -> Match {
    port_of(frontend).at(reg::ADDRESS, frontend.address.ip())
}

fn port_of(frontend: Frontend) -> Match {
    let protocol = Match::any().is(reg::PROTOCOL, frontend.protocol.number());
    protocol.is(reg::DIALLED_PORT, frontend.address.port())
}

/// Has the tables that follow take this for what was dialled.
pub fn load(address: SocketAddr) -> [Action; 2] {
    [
        Action::set_address(reg::ADDRESS, address.ip()),
        Action::set(reg::DIALLED_PORT, address.port()),
    ]
}

fn lists(service: &Service) -> impl Iterator<Item = List<'_>> {
    let common = List {
        local: false,
        endpoints: &service.endpoints,
        when_empty: service.when_empty,
    };
    let local = match service.external.as_ref().map(|it| &it.outside) {
        None | Some(Outside::Cluster) => None,
        Some(Outside::Local {
            endpoints,
            when_empty,
        }) => Some((&endpoints[..], *when_empty)),
        Some(Outside::Host(only)) => Some((slice::from_ref(only), WhenEmpty::Drop)),
    };
    let local = local.map(|(endpoints, when_empty)| List {
        local: true,
        endpoints,
        when_empty,
    });
    [common].into_iter().chain(local)
}

impl List<'_> {
    /// Returns whether the datapath has to hash a packet before it is balanced.
    fn render(&self, row: Number, sticky: bool, part: &mut Part) -> Result<bool, Error> {
        let ours = Match::any().is(ROW, row.get());
        let ours = ours.is(reg::KEEPS_SOURCE, self.local);
        if self.endpoints.is_empty() {
            let outcome = match self.when_empty {
                WhenEmpty::Refuse => Outcome::Refused,
                WhenEmpty::Drop => Outcome::Ignored,
            };
            let actions = [Action::set(reg::OUTCOME, outcome), DONE.call()];
            part.flows.push(PICK.flow(100, ours, actions));
            return Ok(false);
        }

        for endpoint in self.endpoints {
            let server = Match::any().at(reg::SERVER, endpoint.ip());
            let server = server.is(reg::SERVER_PORT, endpoint.port());
            let listed = Action::set(reg::OUTCOME, Outcome::Endpoint);
            let translate = commit(Some(Nat::Destination(*endpoint)));
            part.flows.extend([
                LISTED.flow(100, server.clone().and(ours.clone()), [listed]),
                table::TRANSLATE.flow(100, server, [translate]),
            ]);
        }
        if sticky {
            let untried = ours.clone().is(STICKY, false);
            part.flows.push(PICK.flow(200, untried, [RECALL.call()]));
        }
        let balancer = Balancer::new(row, self.local, self.endpoints, !sticky)?;
        let needs_hash = balancer.needs_hash();
        part.flows.push(PICK.flow(100, ours, balancer.actions));
        part.groups.extend(balancer.groups);
        Ok(needs_hash)
    }
}
