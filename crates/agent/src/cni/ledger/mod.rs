//! Which attachment holds which address, and which address goes next. No I/O.
//!
//! A record is made before its link and released after it, so the ledger holds every address that
//! is in the kernel. It may hold more, never less.

mod host_ports;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::net::IpAddr;

use seine_api::cni::{Attachment, PodIdentity};
use seine_model::{DualStack, HostPort, PodCidr, PodLink};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::policy::{AddressAdvice, Identity, Occupant};
pub use host_ports::{Footprint, Named};

/// How many freed addresses are passed over while there are others.
const RESTING: usize = 128;

/// The complete Pod veths in the kernel, with their addresses.
pub type Links = BTreeMap<PodLink, DualStack<IpAddr>>;

/// Its serialized form is the format of the state file.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    records: BTreeMap<PodLink, Record>,
    /// Where the round robin stands: the addresses last handed out.
    last: DualStack<IpAddr>,
    /// Oldest first. The round robin alone would reuse one that was freed just ahead of it.
    freed: VecDeque<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub addresses: DualStack<IpAddr>,
    /// `None` for a link that was adopted from the kernel.
    pub owner: Option<Owner>,
    /// Higher than that of any other record that the Pod had when this one was made.
    #[serde(default, skip_serializing_if = "is_zero")]
    serial: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_ports: Vec<HostPort>,
}

fn is_zero(number: &u32) -> bool {
    *number == 0
}

impl Record {
    pub fn occupant(&self) -> Occupant {
        Occupant {
            pod: match &self.owner {
                Some(owner) => owner
                    .pod
                    .clone()
                    .map_or(Identity::Nameless, Identity::Named),
                None => Identity::Lost,
            },
            addresses: self.addresses,
            serial: self.serial,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    pub network: String,
    pub attachment: Attachment,
    pub pod: Option<PodIdentity>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("all {} Pod addresses of {} are in use", .0.capacity(), .0)]
    Full(PodCidr),
    #[error(
        "other Nodes know each free address of {0} as another Pod's, and no controller answers to \
         tell them otherwise"
    )]
    Barred(PodCidr),
    #[error("link {0} belongs to another attachment")]
    Taken(PodLink),
    #[error("{port} is already in use by {holder}")]
    PortInUse { port: Named, holder: String },
}

/// Must never change: it is how DEL finds a link whose record was lost.
pub fn link_of(attachment: &Attachment) -> PodLink {
    let (container, interface) = (attachment.container.as_str(), &attachment.interface);
    let hash: [u8; 32] = Sha256::digest(format!("{container}/{interface}")).into();
    let [a, b, c, d, e, ..] = hash;
    PodLink::new([a, b, c, d, e])
}

impl Ledger {
    /// `None` too where the link's record is of another attachment with the same hash.
    pub fn find(&self, attachment: &Attachment) -> Option<&Record> {
        let record = self.records.get(&link_of(attachment))?;
        let owner = record.owner.as_ref();
        owner
            .is_none_or(|owner| owner.attachment == *attachment)
            .then_some(record)
    }

    pub fn get(&self, link: PodLink) -> Option<&Record> {
        self.records.get(&link)
    }

    /// Takes an address from each of `cidrs`, or none at all.
    pub fn allocate(
        &mut self,
        owner: &Owner,
        cidrs: DualStack<PodCidr>,
        advice: &AddressAdvice,
    ) -> Result<Record, Refusal> {
        let link = link_of(&owner.attachment);
        if self.records.contains_key(&link) {
            return Err(Refusal::Taken(link));
        }
        let addresses = self.next(cidrs, advice)?;
        // An address that a Pod gets back is out of turn.
        let in_turn = addresses
            .iter()
            .filter(|taken| advice.own.iter().all(|own| own != *taken));
        self.last = in_turn.chain(self.last.iter()).collect();
        self.freed
            .retain(|freed| addresses.iter().all(|taken| taken != *freed));
        let serials = self
            .of_same_pod(owner)
            .map(|(_, older)| older.serial.saturating_add(1));
        let record = Record {
            addresses,
            owner: Some(owner.clone()),
            serial: serials.max().unwrap_or_default(),
            host_ports: Vec::new(),
        };
        self.records.insert(link, record.clone());
        Ok(record)
    }

    /// The records of other sandboxes of `owner`'s Pod that hold any of `addresses`.
    pub fn own_holders(&self, owner: &Owner, addresses: DualStack<IpAddr>) -> Vec<PodLink> {
        let wanted = |held| addresses.iter().any(|address| address == held);
        self.of_same_pod(owner)
            .filter(|(_, record)| record.addresses.iter().any(wanted))
            .map(|(link, _)| *link)
            .collect()
    }

    fn of_same_pod(&self, owner: &Owner) -> impl Iterator<Item = (&PodLink, &Record)> {
        self.records.iter().filter(|(_, record)| {
            let other = record.owner.as_ref();
            owner.pod.is_some() && other.is_some_and(|other| other.pod == owner.pod)
        })
    }

    /// The addresses that the next allocation would get.
    pub fn next(
        &self,
        cidrs: DualStack<PodCidr>,
        advice: &AddressAdvice,
    ) -> Result<DualStack<IpAddr>, Refusal> {
        let records = self.records.values();
        let held: BTreeSet<_> = records.flat_map(|record| record.addresses.iter()).collect();
        let next = |cidr: PodCidr| {
            let last = self.last.get(cidr.family());
            let start = last
                .and_then(|last| cidr.pod_index(last))
                .map_or(0, |index| index + 1);
            // However large the range, this stops within `held` + `barred` + `RESTING` steps.
            let in_turn = (0..cidr.capacity())
                .map(|step| cidr.pod_address(start + step))
                .filter(|address| !self.freed.contains(address));
            let in_range = |address: &IpAddr| cidr.pod_index(*address).is_some();
            let own = advice.own.iter().filter(in_range);
            let rested = self.freed.iter().copied().filter(in_range);
            let candidates = own.chain(in_turn).chain(rested);
            let mut free = candidates
                .filter(|address| !held.contains(address))
                .peekable();
            free.peek().ok_or(Refusal::Full(cidr))?;
            free.find(|address| !advice.barred.contains(address))
                .ok_or(Refusal::Barred(cidr))
        };
        cidrs.iter().map(next).collect()
    }

    /// Only for a link that is not in the kernel, and that no row asks for.
    pub fn release(&mut self, link: PodLink) -> Option<Record> {
        let record = self.records.remove(&link)?;
        self.freed.extend(record.addresses.iter());
        self.freed.drain(..self.freed.len().saturating_sub(RESTING));
        Some(record)
    }

    /// The records that have no link in the kernel.
    pub fn orphans(&self, links: &Links) -> Vec<PodLink> {
        let recorded = self.records.keys().copied();
        recorded.filter(|link| !links.contains_key(link)).collect()
    }

    /// The records that a GC of `network` removes. An adopted link counts as of every network.
    pub fn unlisted(&self, network: &str, valid: &[Attachment]) -> Vec<PodLink> {
        let valid: BTreeSet<_> = valid.iter().map(link_of).collect();
        let unlisted = self.records.iter().filter(|(link, record)| {
            let owner = record.owner.as_ref();
            !valid.contains(link) && owner.is_none_or(|owner| owner.network == network)
        });
        unlisted.map(|(link, _)| *link).collect()
    }

    /// For a ledger that was lost: other Nodes may still take these addresses for the Pods that had
    /// them, and after a reboot the kernel has none. So they come last.
    pub fn recall(&mut self, known: impl FnOnce() -> BTreeSet<IpAddr>) {
        if self.last.is_empty() {
            let known = known();
            self.last = known.iter().rev().copied().collect();
            self.freed = known.into_iter().take(RESTING).collect();
        }
    }

    /// Makes a ledger that may be empty or out of date agree with the kernel, which is never wrong
    /// about an address being in use. Returns the links that had no record.
    pub fn adopt(&mut self, links: &Links) -> Vec<PodLink> {
        let mut adopted = Vec::new();
        let mut holders = BTreeMap::new();
        for (link, addresses) in links {
            holders.extend(addresses.iter().map(|address| (address, *link)));
            let record = self.records.entry(*link).or_insert_with(|| {
                adopted.push(*link);
                Record {
                    addresses: *addresses,
                    owner: None,
                    serial: 0,
                    host_ports: Vec::new(),
                }
            });
            record.addresses = *addresses;
        }
        self.records.retain(|link, record| {
            let addresses = record.addresses.iter();
            record.addresses = addresses
                .filter(|address| holders.entry(*address).or_insert(*link) == link)
                .collect();
            links.contains_key(link) || !record.addresses.is_empty()
        });
        // With no memory of the round robin, the addresses below the highest are the likeliest to
        // have been freed lately.
        self.last = self.last.iter().chain(holders.into_keys().rev()).collect();
        adopted
    }
}
