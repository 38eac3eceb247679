//! Polls the firewall for changes that concern Seine.
//!
//! Subscribing to nftables' events would have the kernel encode every rule that kube-proxy writes,
//! and iptables-legacy has no events.

use seine_model::{Family, Kind};

use super::forward::{Backend, Forward};
use super::nftables::{Element, Layout, Nftables};
use super::script::{REVISION, words};
use super::table::SEINE;
use crate::Error;

#[derive(Debug)]
pub struct Watch {
    nftables: Nftables,
    generation: Option<u32>,
    seen: Snapshot,
    legacy: Vec<Forward>,
}

/// What concerns us in nftables.
#[derive(Debug, Default)]
struct Snapshot {
    layout: Layout,
    forward: Vec<Forward>,
    elements: Vec<Vec<Element>>,
}

impl Watch {
    pub fn open() -> Result<Self, Error> {
        let mut watch = Self {
            nftables: Nftables::open()?,
            generation: None,
            seen: Snapshot::default(),
            legacy: Vec::new(),
        };
        watch.poll()?;
        Ok(watch)
    }

    /// The kinds of row whose part of the firewall has changed since the last call.
    pub fn poll(&mut self) -> Result<Vec<Kind>, Error> {
        let legacy = self.forward(Backend::Legacy)?;
        let (mut node, mut peers) = (legacy != self.legacy, false);
        let generation = Some(self.nftables.generation()?);
        if generation != self.generation {
            let now = self.snapshot()?;
            // A table with no rules looks the same after it was repaired and emptied again.
            node |= now.layout.rules.is_empty()
                || now.layout != self.seen.layout
                || now.forward != self.seen.forward;
            peers = now.elements != self.seen.elements;
            self.seen = now;
        }
        self.generation = generation;
        self.legacy = legacy;
        let kinds = [node.then_some(Kind::Node), peers.then_some(Kind::Peer)];
        Ok(kinds.into_iter().flatten().collect())
    }

    fn snapshot(&mut self) -> Result<Snapshot, Error> {
        let sets = Family::ALL.map(words).into_iter();
        let sets = sets.flat_map(|words| [words.peer_cidrs, words.peer_nodes]);
        Ok(Snapshot {
            layout: self.nftables.layout(SEINE)?,
            forward: self.forward(Backend::Nft)?,
            elements: sets
                .chain([REVISION])
                .map(|set| self.nftables.elements(SEINE, set))
                .collect::<Result<_, _>>()?,
        })
    }

    fn forward(&mut self, backend: Backend) -> Result<Vec<Forward>, Error> {
        let read = |family| Forward::read(&mut self.nftables, backend, family);
        Family::ALL.into_iter().map(read).collect()
    }
}
