//! The host's part of Service and NodePortAddress rows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{Alias, DesiredState, Family, Frontend, Outside, RowKey};

use super::Refusals;
use crate::Error;
use crate::firewall::{Change, Element, Elements, Nftables, Part, Role, parts, read_sets};

pub fn find(nftables: &mut Nftables) -> Result<BTreeMap<Frontend, Alias>, Error> {
    let found = read_sets(nftables, &[Role::Aliases])?.elements.into_iter();
    let aliases = found.filter_map(|element| match element {
        Element::Port(frontend, Part::Alias(address)) => Some((frontend, Alias::at(address)?)),
        _ => None,
    });
    // Only an edit by hand could give two frontends one alias.
    let mut taken = BTreeSet::new();
    Ok(aliases.filter(|(_, alias)| taken.insert(*alias)).collect())
}

/// A refused row is written as absent, so that nothing of its earlier value stays.
pub fn plan(held: &Elements, state: &DesiredState, rows: &[RowKey]) -> (Change, Refusals) {
    let (mut old, mut new, mut refusals) = (Elements::new(), Elements::new(), Vec::new());
    for &row in rows {
        match row {
            RowKey::Service(frontend) => {
                let element = |part| Element::Port(frontend, part);
                old.extend(parts(held, frontend).map(element));
                match wanted(state, frontend) {
                    Ok(parts) => new.extend(parts.into_iter().map(element)),
                    Err(error) => refusals.push((row, error)),
                }
            }
            RowKey::NodePortAddress(address) => {
                let element = Element::NodePortAddress(address);
                old.extend(held.get(&element));
                new.extend(serves(state, address).then_some(element));
            }
            _ => {}
        }
    }
    (Change::between(&old, &new), refusals)
}

pub fn dirty(held: &Elements, state: &DesiredState) -> Vec<RowKey> {
    let found = held.iter().filter_map(|element| match *element {
        Element::Port(frontend, _) => Some(RowKey::Service(frontend)),
        Element::NodePortAddress(address) => Some(RowKey::NodePortAddress(address)),
        Element::Hairpin(_) => None,
    });
    let leftovers: BTreeSet<_> = found.filter(|row| !state.contains(row)).collect();
    let addresses = state.node_port_addresses.iter().copied();
    let addresses = addresses.filter(|&address| {
        serves(state, address) != held.contains(&Element::NodePortAddress(address))
    });
    let frontends = state.services.keys().copied().filter(|&frontend| {
        !wanted(state, frontend).is_ok_and(|wanted| parts(held, frontend).eq(wanted))
    });
    let rows = addresses.map(RowKey::NodePortAddress);
    let rows = rows.chain(frontends.map(RowKey::Service));
    rows.chain(leftovers).collect()
}

fn steers(state: &DesiredState) -> bool {
    state.node.as_ref().is_some_and(|node| node.proxy_all)
}

fn serves(state: &DesiredState, address: IpAddr) -> bool {
    steers(state) && state.node_port_addresses.contains(&address)
}

/// In ascending order.
fn wanted(state: &DesiredState, frontend: Frontend) -> Result<Vec<Part>, Error> {
    let service = state.services.get(&frontend).filter(|_| steers(state));
    let Some((service, alias)) = service.and_then(|service| Some((service, service.alias?))) else {
        return Ok(Vec::new());
    };
    let family = frontend.family();
    let mut parts = Vec::from_iter(frontend.is_on_node().then_some(Part::NodePort));
    parts.push(Part::Alias(alias.address(family)));
    if let Some(external) = &service.external
        && let Outside::Host(endpoint) = external.outside
    {
        if Family::of(endpoint.ip()) != family {
            return Err(Error::OtherFamily { frontend, endpoint });
        }
        parts.push(Part::Endpoint(endpoint));
        if let Some(sources) = &external.sources {
            // The kernel would refuse the whole batch for ranges that overlap.
            let mut sources = IpNet::aggregate(&sources.to_vec());
            sources.retain(|range| Family::of(range.addr()) == family);
            parts.push(Part::Restricted);
            parts.extend(sources.into_iter().map(Part::Admits));
        }
    }
    parts.sort_unstable();
    Ok(parts)
}
