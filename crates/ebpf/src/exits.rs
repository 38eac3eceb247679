//! The part of a subject's row that is no policy: the Egress IP by which the Pod leaves.
//!
//! Exits are written before the policy transaction of the same rows, and removed after it. So no
//! Pod leaves under the Node's address between two states that both rule that out. An isolated Pod
//! keeps those that it had, for the connections that outlast its isolation.

use seine_model::policy::{PolicyRows, Subject};
use seine_model::{Exit, Family, MacAddr, PodLink};

use crate::Error;
use crate::map::Map;
use crate::skeleton::{SwitchMaps, types};

pub struct Exits {
    entries: Map<types::exit_key, types::addr>,
}

impl Exits {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self {
            entries: Map::of(&maps.exits)?,
        })
    }

    /// Adds and replaces exits, and removes none.
    pub fn write(&self, link: PodLink, rows: &PolicyRows) -> Result<(), Error> {
        let Some(Subject::Selected(selection)) = rows.subjects.get(&link) else {
            return Ok(());
        };
        selection.exits.iter().try_for_each(|exit| {
            let address = match exit {
                Exit::Address(address) => address.into(),
                Exit::Closed(_) => types::addr::default(),
            };
            self.entries.ensure(&key(link, exit.family()), &address)
        })
    }

    /// Removes those that the link no longer has.
    pub fn trim(&self, link: PodLink, rows: &PolicyRows) -> Result<(), Error> {
        Family::ALL
            .into_iter()
            .filter(|family| !stays(link, *family, rows))
            .try_for_each(|family| self.entries.remove(&key(link, family)))
    }

    pub fn trim_all(&self, rows: &PolicyRows) -> Result<(), Error> {
        self.entries.retain(|key, _| {
            let family = if key.ipv6 == 0 {
                Family::V4
            } else {
                Family::V6
            };
            PodLink::from_pod_mac(MacAddr(key.mac)).is_some_and(|link| stays(link, family, rows))
        })
    }
}

fn stays(link: PodLink, family: Family, rows: &PolicyRows) -> bool {
    match rows.subjects.get(&link) {
        Some(Subject::Selected(selection)) => selection.exits.get(family).is_some(),
        Some(Subject::Isolated) => true,
        None => false,
    }
}

fn key(link: PodLink, family: Family) -> types::exit_key {
    types::exit_key {
        length: types::egress_constant::EXIT_KEY_BITS.0,
        mac: link.pod_mac().0,
        ipv6: (family == Family::V6).into(),
        zero: 0,
    }
}
