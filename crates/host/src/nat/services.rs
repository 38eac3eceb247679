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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use seine_model::{External, NodeNetwork, PodCidr, Protocol, Service, Transport, Update};

    use super::*;

    fn steering() -> DesiredState {
        let node = NodeNetwork {
            pod_cidrs: ["10.244.1.0/24".parse::<PodCidr>().unwrap()]
                .into_iter()
                .collect(),
            gateway: "gw".parse().unwrap(),
            transport: Transport {
                interface: "eth0".parse().unwrap(),
                addresses: [address(11)].into_iter().collect(),
                mtu: 1500.try_into().unwrap(),
            },
            mtu: 1500.try_into().unwrap(),
            tunnel: None,
            masquerade: None,
            tx_checksum_offload: true,
            kube_proxy_cidrs: Vec::new(),
            egress: None,
            proxy_all: true,
            local_port_range: None,
        };
        DesiredState {
            node: Some(node),
            ..DesiredState::default()
        }
    }

    fn address(last: u8) -> IpAddr {
        match last {
            0 => [0; 4].into(),
            _ => [198, 18, 0, last].into(),
        }
    }

    fn update() -> impl Strategy<Value = Update> {
        let range = (0..4u8, 30..=32u8)
            .prop_map(|(last, length)| IpNet::new_assert(address(last + 4), length).trunc());
        let sources = prop::option::of(prop::collection::vec(range, 0..4));
        let external = (80..82u16, sources).prop_map(|(port, sources)| External {
            cluster_ip: (address(9), 80).into(),
            outside: Outside::Host((address(11), port).into()),
            sources: sources.map(Into::into),
        });
        let service = (any::<bool>(), prop::option::of(external));
        let row = (0..3u8, 80..82u16, prop::option::of(service)).prop_map(|(last, port, row)| {
            let frontend = Frontend {
                address: (address(last), port).into(),
                protocol: Protocol::Tcp,
            };
            let service = row.map(|(steered, external)| Service {
                alias: steered.then(|| Alias::preferred(frontend)),
                external: external.map(Box::new),
                ..Service::default()
            });
            Update::Service(frontend, service)
        });
        let served = (1..3u8, any::<bool>());
        prop_oneof![
            row,
            served.prop_map(|(last, is)| Update::NodePortAddress(address(last), is))
        ]
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn changes_add_up_to_what_a_first_write_of_the_same_rows_gives(
            batches in prop::collection::vec(prop::collection::vec(update(), 1..5), 1..8),
        ) {
            let (mut state, mut held, none) = (steering(), Elements::new(), Elements::new());
            for batch in batches {
                let rows = Vec::from_iter(batch.iter().map(Update::key));
                for update in batch {
                    state.update(update);
                }
                let (change, _) = plan(&held, &state, &rows);
                prop_assert_eq!(&change, &plan(&held, &state, &dirty(&held, &state)).0);
                prop_assert!(change.deleted.is_subset(&held) && change.added.is_disjoint(&held));
                change.apply_to(&mut held);
                prop_assert_eq!(dirty(&held, &state), []);
                prop_assert_eq!(&held, &plan(&none, &state, &dirty(&none, &state)).0.added);
            }
        }
    }
}
