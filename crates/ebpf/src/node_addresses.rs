//! The Node's addresses at which its Pods find NodePorts.

use std::collections::BTreeSet;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{DesiredState, RowKey};

use crate::Error;
use crate::map::Map;
use crate::skeleton::{SwitchMaps, types};

pub struct NodeAddresses(Map<types::block, u8>);

impl NodeAddresses {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self(Map::of(&maps.node_addresses)?))
    }

    pub fn write(&self, address: IpAddr, state: &DesiredState) -> Result<(), Error> {
        let key = IpNet::from(address).into();
        if state.node_port_addresses.contains(&address) && is_for_pods(&address) {
            self.0.ensure(&key, &1)
        } else {
            self.0.remove(&key)
        }
    }

    pub fn resync(&self, state: &DesiredState) -> Result<Vec<RowKey>, Error> {
        let keys = self.0.entries()?.filter_map(|(key, _)| key.decode());
        let installed = BTreeSet::from_iter(keys.map(|net| net.addr()));
        let wanted = state.node_port_addresses.iter().copied();
        let wanted = BTreeSet::from_iter(wanted.filter(is_for_pods));
        let wrong = installed.symmetric_difference(&wanted).copied();
        Ok(wrong.map(RowKey::NodePortAddress).collect())
    }
}

/// Loopback is the Node's alone.
fn is_for_pods(address: &IpAddr) -> bool {
    !address.is_loopback()
}
