//! Peer rows: which Node a Pod CIDR is tunnelled to, and which Nodes may tunnel to this one.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use seine_model::{DesiredState, PodCidr, RowKey};

use crate::Error;
use crate::map::Map;
use crate::skeleton::{SwitchMaps, types};

pub struct Peers {
    routes: Map<types::prefix, types::addr>,
    senders: Map<types::addr, u8>,
    /// A copy of `routes`, which can be asked only for the longest match.
    installed: BTreeMap<PodCidr, IpAddr>,
}

impl Peers {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        let routes = Map::of(&maps.peers)?;
        Ok(Self {
            installed: read(&routes)?,
            routes,
            senders: Map::of(&maps.peer_nodes)?,
        })
    }

    pub fn write(&mut self, cidr: PodCidr, state: &DesiredState) -> Result<(), Error> {
        let replaced = match tunnel_to(cidr, state) {
            Some(address) => {
                self.senders.ensure(&address.into(), &1)?;
                self.routes.set(&cidr.into(), &address.into())?;
                self.installed.insert(cidr, address)
            }
            None => {
                self.routes.remove(&cidr.into())?;
                self.installed.remove(&cidr)
            }
        };
        match replaced.filter(|old| !self.installed.values().any(|address| address == old)) {
            Some(unused) => self.senders.remove(&unused.into()),
            None => Ok(()),
        }
    }

    pub fn resync(&mut self, state: &DesiredState) -> Result<Vec<RowKey>, Error> {
        self.installed = read(&self.routes)?;
        let in_use: BTreeSet<IpAddr> = self.installed.values().copied().collect();
        self.senders
            .retain(|address, _| in_use.contains(&(*address).into()))?;
        let senders: BTreeSet<IpAddr> = self
            .senders
            .entries()?
            .map(|(address, _)| address.into())
            .collect();

        let is_right = |cidr: &PodCidr| {
            let wanted = tunnel_to(*cidr, state);
            self.installed.get(cidr) == wanted.as_ref()
                && wanted.is_none_or(|address| senders.contains(&address))
        };
        let cidrs: BTreeSet<_> = state
            .peers
            .keys()
            .chain(self.installed.keys())
            .copied()
            .collect();
        Ok(cidrs
            .into_iter()
            .filter(|cidr| !is_right(cidr))
            .map(RowKey::Peer)
            .collect())
    }
}

/// Without a tunnel the switch knows no peers, and leaves them to the Node's routes.
fn tunnel_to(cidr: PodCidr, state: &DesiredState) -> Option<IpAddr> {
    state.node.as_ref()?.tunnel?;
    Some(state.peers.get(&cidr)?.address)
}

fn read(routes: &Map<types::prefix, types::addr>) -> Result<BTreeMap<PodCidr, IpAddr>, Error> {
    Ok(routes
        .entries()?
        .filter_map(|(prefix, address)| Some((prefix.decode()?, address.into())))
        .collect())
}
