//! Pod rows: the link that each address is behind, and the program on that link.
//!
//! An entry's hardware address says which row it belongs to.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use nix::errno::Errno;
use seine_model::{DesiredState, MacAddr, Pod, PodLink, RowKey};

use crate::Error;
use crate::map::{Map, Plain};
use crate::programs::{Link, Programs, Role};
use crate::skeleton::{SwitchMaps, types};

pub struct Pods {
    addresses: Map<types::addr, types::pod>,
}

impl Pods {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self {
            addresses: Map::of(&maps.pods)?,
        })
    }

    pub fn write(
        &self,
        name: PodLink,
        pod: Option<&Pod>,
        programs: &Programs,
    ) -> Result<(), Error> {
        let mut kept = Vec::new();
        if let Some(pod) = pod
            && let Some(link) = find(name)?
        {
            programs.attach(Role::Pod, &link)?;
            for address in pod.addresses.iter() {
                self.addresses
                    .ensure(&address.into(), &entry(name, &link))?;
                kept.push(address);
            }
        }
        self.addresses.retain(|address, entry| {
            entry.mac != name.pod_mac().0 || kept.contains(&(*address).into())
        })
    }

    /// Puts this process's program on every Pod's link, whether or not Pod rows are in sync.
    pub fn attach_all(&self, programs: &Programs) -> Result<(), Error> {
        let names: BTreeSet<_> = self
            .addresses
            .entries()?
            .filter_map(|(_, entry)| owner(&entry))
            .collect();
        for name in names {
            // One link must not hold back the Node. The resync of Pods fails its row alone.
            if let Ok(Some(link)) = find(name) {
                drop(programs.attach(Role::Pod, &link));
            }
        }
        Ok(())
    }

    pub fn resync(&self, state: &DesiredState, programs: &Programs) -> Result<Vec<RowKey>, Error> {
        let mut installed: HashMap<IpAddr, types::pod> = self
            .addresses
            .entries()?
            .map(|(address, entry)| (address.into(), entry))
            .collect();
        let mut wrong = BTreeSet::new();
        for (name, pod) in &state.pods {
            let Some(link) = find(*name)? else { continue };
            let wanted = entry(*name, &link);
            let mut is_right = programs.is_attached(Role::Pod, &link);
            for address in pod.addresses.iter() {
                is_right &= installed
                    .remove(&address)
                    .is_some_and(|entry| entry.bytes() == wanted.bytes());
            }
            if !is_right {
                wrong.insert(*name);
            }
        }
        wrong.extend(installed.values().filter_map(owner));
        Ok(wrong.into_iter().map(RowKey::Pod).collect())
    }
}

/// A link vanishes with its Pod's namespace, at any time. Its row then has nothing to install.
fn find(name: PodLink) -> Result<Option<Link>, Error> {
    match Link::named(name) {
        Err(Error::Link {
            source: Errno::ENODEV,
            ..
        }) => Ok(None),
        result => result.map(Some),
    }
}

fn entry(name: PodLink, link: &Link) -> types::pod {
    types::pod {
        ifindex: link.index,
        mac: name.pod_mac().0,
        zero: [0; 2],
    }
}

fn owner(entry: &types::pod) -> Option<PodLink> {
    PodLink::from_pod_mac(MacAddr(entry.mac))
}
