//! Egress rows: the addresses that this Node holds or that none can, and the exempt destinations.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{DesiredState, EgressIp, RowKey};

use crate::Error;
use crate::map::Map;
use crate::skeleton::{SwitchMaps, types};

pub struct Egress {
    addresses: Map<types::block, types::egress_ip>,
    exemptions: Map<types::block, u8>,
    /// A copy of both tries, which can be asked only for the longest match.
    installed: Installed,
    /// Whether something was written that open connections have not been told of.
    pub unannounced: bool,
}

#[derive(Default)]
struct Installed {
    marks: BTreeMap<IpAddr, u32>,
    exemptions: BTreeSet<IpNet>,
}

impl Egress {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        let mut egress = Self {
            addresses: Map::of(&maps.egress_ips)?,
            exemptions: Map::of(&maps.exemptions)?,
            installed: Installed::default(),
            unannounced: false,
        };
        egress.read()?;
        Ok(egress)
    }

    /// A row's tenure is the host's concern, so a renewal writes nothing.
    pub fn write_address(&mut self, address: IpAddr, state: &DesiredState) -> Result<(), Error> {
        let wanted = mark_of(address, state);
        if self.installed.marks.get(&address) == wanted.as_ref() {
            return Ok(());
        }
        let key = IpNet::from(address).into();
        if let Some(mark) = wanted {
            self.addresses.set(&key, &types::egress_ip { mark })?;
            self.installed.marks.insert(address, mark);
        } else {
            self.addresses.remove(&key)?;
            self.installed.marks.remove(&address);
        }
        self.unannounced = true;
        Ok(())
    }

    pub fn write_exemption(&mut self, net: IpNet, state: &DesiredState) -> Result<(), Error> {
        let wanted = state.exemptions.contains(&net);
        if self.installed.exemptions.contains(&net) == wanted {
            return Ok(());
        }
        if wanted {
            self.exemptions.set(&net.into(), &1)?;
            self.installed.exemptions.insert(net);
        } else {
            self.exemptions.remove(&net.into())?;
            self.installed.exemptions.remove(&net);
        }
        self.unannounced = true;
        Ok(())
    }

    pub fn resync(&mut self, state: &DesiredState) -> Result<Vec<RowKey>, Error> {
        self.read()?;
        let Installed { marks, exemptions } = &self.installed;
        let addresses: BTreeSet<_> = state.egress_ips.keys().chain(marks.keys()).collect();
        let addresses = addresses
            .into_iter()
            .filter(|address| marks.get(address).copied() != mark_of(**address, state))
            .map(|address| RowKey::EgressIp(*address));
        let nets = exemptions.symmetric_difference(&state.exemptions);
        Ok(addresses
            .chain(nets.map(|net| RowKey::Exemption(*net)))
            .collect())
    }

    fn read(&mut self) -> Result<(), Error> {
        let (addresses, exemptions) = (self.addresses.entries()?, self.exemptions.entries()?);
        self.installed = Installed {
            marks: addresses
                .filter_map(|(key, row)| Some((key.decode()?.addr(), row.mark)))
                .collect(),
            exemptions: exemptions.filter_map(|(key, _)| key.decode()).collect(),
        };
        Ok(())
    }
}

/// As `struct egress_ip` has it. An address that another Node holds needs no entry.
fn mark_of(address: IpAddr, state: &DesiredState) -> Option<u32> {
    match state.egress_ips.get(&address)? {
        EgressIp::Held { mark, .. } => Some((*mark).into()),
        EgressIp::Ownerless => Some(0),
        EgressIp::Elsewhere => None,
    }
}
