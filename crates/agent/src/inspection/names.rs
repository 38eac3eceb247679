//! Puts the names of this Node's Pods and of Services to a packet's addresses.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use seine_api::query::{End, Parties};
use seine_datapath::Ends;
use seine_model::{Alias, DesiredState, Frontend, Protocol};

use super::Inspector;

/// What the rows say of the addresses that stand for a frontend.
#[derive(Default)]
pub struct Steering {
    aliases: HashMap<Alias, Frontend>,
    node_port_addresses: BTreeSet<IpAddr>,
}

impl Steering {
    pub fn of(state: &DesiredState) -> Self {
        let rows = state.services.iter();
        Self {
            aliases: (rows.filter_map(|(frontend, row)| Some((row.alias?, *frontend)))).collect(),
            node_port_addresses: state.node_port_addresses.clone(),
        }
    }
}

impl Inspector<'_> {
    pub(super) fn parties(
        &self,
        steering: &Steering,
        protocol: u8,
        dialled: Ends,
        server: SocketAddr,
    ) -> Parties {
        let alias = Alias::at(dialled.destination).and_then(|it| steering.aliases.get(&it));
        let address = alias.map_or(dialled.destination, |it| it.address);
        let service = Protocol::from_number(protocol).and_then(|protocol| {
            let frontend = Frontend { address, protocol };
            let on_node = steering.node_port_addresses.contains(&address.ip());
            let node_port = || on_node.then(|| self.services.owner(frontend.widened()))?;
            self.services.owner(frontend).or_else(node_port)
        });
        let server = if server == dialled.destination {
            address
        } else {
            server
        };
        let end = |address: SocketAddr| End {
            address,
            pod: self.policy.pod_at(address.ip()),
        };
        Parties {
            protocol,
            source: end(dialled.source),
            destination: end(server),
            dialled: (address != server).then_some(address),
            service: service.map(|(name, _)| name),
        }
    }
}
