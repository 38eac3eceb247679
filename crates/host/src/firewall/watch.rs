//! Polls the firewall for changes that concern Seine.
//!
//! Subscribing to nftables' events would have the kernel encode every rule that kube-proxy writes,
//! and iptables-legacy has no events.

use seine_model::{Family, Kind};

use super::egress_sets::Set;
use super::egress_stuck::read_stuck;
use super::forward::{Backend, Forward};
use super::nat_sets::{Group, digest};
use super::nat_table::{read_digest, read_sets};
use super::nftables::{Element, Layout, Nftables};
use super::table::SEINE;
use super::words::{EGRESS_REVISION, EGRESS_ZONES, REVISION, words};
use crate::Error;

#[derive(Debug)]
pub struct Watch {
    nftables: Nftables,
    generation: Option<u32>,
    seen: Snapshot,
    legacy: Vec<Forward>,
    audits: [Audit; 2],
}

/// How many elements one poll pays for reading. Larger sets are read that much less often.
const ELEMENTS_PER_POLL: usize = 2000;

/// Compares a group of sets with the digest that Seine wrote beside them, so that its own writes,
/// which come with every Service, are no reason to resync thousands of rows.
#[derive(Debug, Default)]
struct Audit {
    /// At the last comparison.
    generation: Option<u32>,
    polls_to_skip: usize,
}

impl Audit {
    fn finds_damage(
        &mut self,
        nftables: &mut Nftables,
        group: Group,
        generation: u32,
    ) -> Result<bool, Error> {
        if self.polls_to_skip > 0 {
            self.polls_to_skip -= 1;
            return Ok(false);
        }
        if self.generation == Some(generation) {
            return Ok(false);
        }
        let stored = read_digest(nftables, group)?;
        let found = read_sets(nftables, group.roles())?;
        self.polls_to_skip = found.elements.len() / ELEMENTS_PER_POLL;
        self.generation = Some(generation);
        let differs = found.strays || digest(&found.elements) != stored;
        // A write of ours in between has moved the generation, so there will be another look.
        Ok(differs && read_digest(nftables, group)? == stored)
    }
}

/// What concerns us in nftables.
#[derive(Debug, Default)]
struct Snapshot {
    layout: Layout,
    forward: Vec<Forward>,
    peers: Vec<Vec<Element>>,
    egress: Vec<Vec<Element>>,
    holds_egress_ips: bool,
}

impl Watch {
    pub fn open() -> Result<Self, Error> {
        let mut watch = Self {
            nftables: Nftables::open()?,
            generation: None,
            seen: Snapshot::default(),
            legacy: Vec::new(),
            audits: Default::default(),
        };
        watch.poll()?;
        Ok(watch)
    }

    /// The kinds of row whose part of the firewall has changed since the last call.
    pub fn poll(&mut self) -> Result<Vec<Kind>, Error> {
        // What an audit found before the error has not been reported.
        self.compare()
            .inspect_err(|_| self.audits = Default::default())
    }

    fn compare(&mut self) -> Result<Vec<Kind>, Error> {
        let legacy = self.forward(Backend::Legacy)?;
        let (mut node, mut peers, mut egress) = (legacy != self.legacy, false, false);
        let generation = self.nftables.generation()?;
        let [services, mappings] = &mut self.audits;
        let services = services.finds_damage(&mut self.nftables, Group::Services, generation)?;
        let mappings = mappings.finds_damage(&mut self.nftables, Group::Mappings, generation)?;
        if Some(generation) != self.generation {
            let now = self.snapshot()?;
            // A table with no rules looks the same after it was repaired and emptied again.
            node |= now.layout.rules.is_empty()
                || now.layout != self.seen.layout
                || now.forward != self.seen.forward;
            peers = now.peers != self.seen.peers;
            egress = now.egress != self.seen.egress;
            self.seen = now;
        }
        self.generation = Some(generation);
        self.legacy = legacy;
        let kinds = [
            node.then_some(Kind::Node),
            peers.then_some(Kind::Peer),
            egress.then_some(Kind::Egress),
            // Repairs the mappings of NodePortLocal too.
            mappings.then_some(Kind::Pod),
            services.then_some(Kind::Service),
        ];
        Ok(kinds.into_iter().flatten().collect())
    }

    /// As of the last poll.
    pub fn holds_egress_ips(&self) -> bool {
        self.seen.holds_egress_ips
    }

    /// Packets fill these sets, so the generation says nothing about them.
    pub fn has_stuck_connections(&mut self) -> Result<bool, Error> {
        Ok(!read_stuck(&mut self.nftables)?.is_empty())
    }

    fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let sets = Family::ALL.map(words).into_iter();
        let sets = sets.flat_map(|words| [words.peer_cidrs, words.peer_nodes]);
        Ok(Snapshot {
            layout: self.nftables.layout(SEINE)?,
            forward: self.forward(Backend::Nft)?,
            peers: self.elements(sets.chain([REVISION]))?,
            egress: self.elements(Set::ALL.map(Set::name).into_iter().chain([EGRESS_REVISION]))?,
            holds_egress_ips: !self.nftables.elements(SEINE, EGRESS_ZONES)?.is_empty(),
        })
    }

    fn elements(
        &mut self,
        sets: impl Iterator<Item = &'static str>,
    ) -> Result<Vec<Vec<Element>>, Error> {
        sets.map(|set| self.nftables.elements(SEINE, set)).collect()
    }

    fn forward(&mut self, backend: Backend) -> Result<Vec<Forward>, Error> {
        let read = |family| Forward::read(&mut self.nftables, backend, family);
        Family::ALL.into_iter().map(read).collect()
    }
}
