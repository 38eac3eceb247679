//! Keeps the table `inet seine` as the Node and Peer rows want it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipnet::IpNet;
use netlink_packet_core::parse_ip;
use seine_model::numeric::before;
use seine_model::{Family, NodeNetwork, Peer, PodCidr};

use super::chains::{self, Chain};
use super::egress_sets::Set;
use super::egress_table::Record;
use super::fields::prefix;
use super::nat_sets;
use super::nat_table;
use super::nftables::{Element, Layout, Nftables, TableId};
use super::peer_sets::{Change, Elements, PeerSets};
use super::program;
use super::script::Script;
use super::words::words;
use crate::Error;
use crate::mode::Mode;

pub const SEINE: TableId = TableId {
    family: libc::NFPROTO_INET,
    name: "seine",
};

#[derive(Debug)]
pub struct Table {
    pub(super) nftables: Nftables,
    /// The chains last written, and what the kernel made of them.
    written: Option<(Vec<Chain>, Layout)>,
    peers: PeerSets,
    /// Unset until `peers` has been read from the kernel, and again after a failed write.
    peers_are_current: bool,
    /// Unset until the Egress sets have been read from the kernel.
    pub(super) egress: Option<Record>,
    /// Likewise, for each of [`nat_sets::Group::ALL`].
    pub(super) nat: [Option<nat_table::Record>; 2],
}

/// What the peer sets hold.
#[derive(Default)]
struct Found {
    elements: Elements,
    /// There are also elements that no row could have put there.
    strays: bool,
}

impl Table {
    pub fn open() -> Result<Self, Error> {
        Ok(Self {
            nftables: Nftables::open()?,
            written: None,
            peers: PeerSets::default(),
            peers_are_current: false,
            egress: None,
            nat: [None, None],
        })
    }

    /// Keeps the peer sets' elements, because the Node row is written before peers are in sync.
    /// Only if a set is gone do the `known` peers go in, so that no rule ever sees it empty.
    /// All other sets likewise keep their elements, or get back those last written.
    pub fn ensure(
        &mut self,
        mode: Mode,
        node: &NodeNetwork,
        own: Option<&BTreeSet<IpAddr>>,
        known: impl Iterator<Item = (PodCidr, Peer)>,
    ) -> Result<(), Error> {
        let chains = chains::chains(node, own);
        let layout = self.nftables.layout(SEINE)?;
        if !matches!(&self.written, Some((c, l)) if *c == chains && *l == layout) {
            mode.change("table inet seine")?;
        } else if mode == Mode::Compare {
            return Ok(());
        }
        self.written = None;

        let mut sets = Family::ALL.map(words).into_iter();
        let has = |set: &str| layout.sets.iter().any(|name| name == set);
        let whole = !layout.dormant
            && sets.all(|w| has(w.peer_cidrs) && has(w.peer_nodes) && has(w.egress_stuck))
            && Set::ALL.into_iter().all(|set| has(set.name()))
            && nat_sets::Set::all().all(|set| has(&set.to_string()));
        match whole.then(|| self.refill(&chains, &layout)) {
            Some(done @ (Ok(()) | Err(Error::Stalled { .. }))) => done?,
            Some(Err(error)) => {
                tracing::warn!(%error, "replacing table inet seine");
                self.replace(&chains, known)?;
            }
            None => self.replace(&chains, known)?,
        }

        // What is read back becomes the standard, so it must not be damaged already.
        let layout = self.nftables.layout(SEINE)?;
        if layout.rules.len() != chains.iter().map(|chain| chain.rules.len()).sum::<usize>() {
            let cause = "something else changed it at the same moment";
            return Err(Error::system("write table inet seine", cause));
        }
        self.written = Some((chains, layout));
        Ok(())
    }

    fn refill(&self, chains: &[Chain], layout: &Layout) -> Result<(), Error> {
        let mut script = Script::default();
        script.fill_table(chains);
        for found in &layout.chains {
            if !chains.iter().any(|chain| chain.name == found.name) {
                script.delete_chain(found.handle);
            }
        }
        commit(&script)
    }

    /// For a table that is missing, or has objects whose definitions cannot be changed in place.
    fn replace(
        &mut self,
        chains: &[Chain],
        known: impl Iterator<Item = (PodCidr, Peer)>,
    ) -> Result<(), Error> {
        let found = self.read_peers()?.elements;
        let mut rows: Vec<_> = known.map(|(cidr, peer)| (cidr, Some(peer))).collect();
        // Of rows that overlap, the one that was written before must win again.
        rows.sort_by_key(|(cidr, _)| self.peers.address_of(*cidr).is_none());
        let mut peers = PeerSets::adopt(&found, |_| None);
        peers.update(rows.into_iter());

        let mut script = Script::default();
        script.delete_table();
        script.fill_table(chains);
        self.restore_egress(&mut script)?;
        self.restore_nat(&mut script)?;
        self.commit_peers(script, &peers.change_from(&Elements::default()))?;
        self.peers = peers;
        self.peers_are_current = true;
        Ok(())
    }

    /// Writes rows in one transaction. Returns those left out, each with the CIDR that it overlaps.
    pub fn write_peers(
        &mut self,
        rows: &BTreeMap<PodCidr, Option<Peer>>,
    ) -> Result<Vec<(PodCidr, PodCidr)>, Error> {
        if !self.peers_are_current {
            let found = self.read_peers()?.elements;
            self.peers = PeerSets::adopt(&found, |cidr| self.peers.address_of(cidr));
        }
        let (change, refused) = self.peers.update(rows.iter().map(|(c, p)| (*c, *p)));
        if change != Change::default() {
            match self.commit_peers(Script::default(), &change) {
                Ok(()) => {}
                Err(error @ Error::Stalled { .. }) => return Err(error),
                // The sets may not be as we left them.
                Err(_) => {
                    let found = self.read_peers()?.elements;
                    self.commit_peers(Script::default(), &self.peers.change_from(&found))?;
                }
            }
        }
        self.peers_are_current = true;
        Ok(refused)
    }

    /// Returns the rows whose elements are wrong, and deletes the elements that no row names.
    pub fn resync_peers(
        &mut self,
        wanted: &BTreeMap<PodCidr, Peer>,
    ) -> Result<BTreeSet<PodCidr>, Error> {
        let Found {
            mut elements,
            strays,
        } = self.read_peers()?;
        let addresses: BTreeSet<_> = wanted.values().map(|peer| peer.address).collect();
        let mut change = Change::default();
        let unwanted = elements.nodes.extract_if(.., |n| !addresses.contains(n));
        change.deleted.nodes = unwanted.collect();
        let mut script = Script::default();
        if strays {
            script.flush_peers();
            change.deleted = Elements::default();
            change.added = elements.clone();
        }
        if strays || change != Change::default() {
            self.commit_peers(script, &change)?;
        }

        self.peers = PeerSets::adopt(&elements, |cidr| Some(wanted.get(&cidr)?.address));
        self.peers_are_current = true;
        let rows = wanted.keys().chain(&elements.cidrs).copied();
        Ok(rows
            .filter(|cidr| self.peers.address_of(*cidr).is_none())
            .collect())
    }

    fn commit_peers(&mut self, mut script: Script, change: &Change) -> Result<(), Error> {
        let committed = self.nftables.generation().and_then(|revision| {
            script.change_peers(change, revision);
            commit(&script)
        });
        self.peers_are_current &= committed.is_ok();
        committed
    }

    fn read_peers(&mut self) -> Result<Found, Error> {
        let mut found = Found::default();
        for words in Family::ALL.map(words) {
            for cidr in intervals(&self.nftables.elements(SEINE, words.peer_cidrs)?) {
                found.strays |= cidr.is_none();
                found.elements.cidrs.extend(cidr);
            }
            let nodes = self.nftables.elements(SEINE, words.peer_nodes)?;
            let nodes = nodes.iter().filter_map(|node| parse_ip(&node.key).ok());
            found.elements.nodes.extend(nodes);
        }
        Ok(found)
    }
}

pub fn delete_table() -> Result<(), Error> {
    let mut script = Script::default();
    script.delete_table();
    commit(&script)
}

pub(super) fn commit(script: &Script) -> Result<(), Error> {
    program::run("nft", &["-f", "-"], script.text())
}

/// Pairs sorted starts with their ends. `None` stands for an interval that is not a Pod CIDR.
fn intervals(elements: &[Element]) -> impl Iterator<Item = Option<PodCidr>> {
    let starts = elements
        .iter()
        .enumerate()
        .filter(|(_, e)| !e.ends_interval);
    starts.map(|(position, start)| {
        let mut later = elements[position..].iter();
        // An interval that reaches the family's last address has no end.
        let end = later.find(|other| other.ends_interval && other.key > start.key);
        let first = parse_ip(&start.key).ok()?;
        let last = match end {
            Some(end) => before(parse_ip(&end.key).ok()?)?,
            None => IpNet::new(first, 0).ok()?.broadcast(),
        };
        PodCidr::try_from(prefix(first, last)?).ok()
    })
}
