//! What an agent leaves in the switch for the next: whose each flow and group is, and the memos.
//!
//! An owner's entry is cut into pages, each the `note` of a flow that no packet reaches. They are
//! in the bundle that they describe, so the two cannot disagree. This is a stored format.

use std::collections::BTreeMap;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{Frontend, PodLink, RowKey};
use serde::{Deserialize, Serialize};

use crate::openflow::{Action, Cookie, Field, Flow, GroupId, Match, Table, digest};
use crate::pipeline::table;
use crate::render::{Owner, Topic};

const FORMAT: u8 = 1;
/// Well within an OpenFlow message.
const PAGE: usize = 16_000;
/// The format, the owner's digest, the page's number and its length.
const PAGE_HEADER: usize = 1 + 8 + 4 + 2;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Entry {
    /// In ascending order.
    pub cookies: Vec<Cookie>,
    /// Each with a digest of its buckets.
    pub groups: Vec<(GroupId, u64)>,
    /// Where the flows put learned ones.
    pub learns: Vec<Table>,
}

/// An entry as it was read back.
pub struct Found {
    pub owner: Owner,
    /// With the cookies of its pages.
    pub entry: Entry,
    pub memo: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Name {
    Node,
    Peer(String),
    EgressIp(IpAddr),
    Exemption(IpNet),
    Pod(PodLink),
    NodePortAddress(IpAddr),
    Service(Frontend),
    Exits(u128),
    Policy(u128),
    Services(u128),
    Watch,
}

impl Name {
    fn of(owner: Owner) -> Option<Self> {
        Some(match owner {
            Owner::Row(RowKey::Node) => Self::Node,
            Owner::Row(RowKey::Peer(cidr)) => Self::Peer(cidr.to_string()),
            Owner::Row(RowKey::EgressIp(address)) => Self::EgressIp(address),
            Owner::Row(RowKey::Exemption(net)) => Self::Exemption(net),
            Owner::Row(RowKey::Pod(link)) => Self::Pod(link),
            Owner::Row(RowKey::NodePortAddress(address)) => Self::NodePortAddress(address),
            Owner::Row(RowKey::Service(frontend)) => Self::Service(frontend),
            Owner::Row(
                RowKey::Member(_) | RowKey::Policy(_) | RowKey::Subject(_) | RowKey::LocalPort(_),
            ) => return None,
            Owner::Piece(Topic::Exits, number) => Self::Exits(number),
            Owner::Piece(Topic::Policy, number) => Self::Policy(number),
            Owner::Piece(Topic::Services, number) => Self::Services(number),
            Owner::Piece(Topic::Watch, _) => Self::Watch,
        })
    }

    fn owner(self) -> Option<Owner> {
        Some(match self {
            Self::Node => Owner::Row(RowKey::Node),
            Self::Peer(cidr) => Owner::Row(RowKey::Peer(cidr.parse().ok()?)),
            Self::EgressIp(address) => Owner::Row(RowKey::EgressIp(address)),
            Self::Exemption(net) => Owner::Row(RowKey::Exemption(net)),
            Self::Pod(link) => Owner::Row(RowKey::Pod(link)),
            Self::NodePortAddress(address) => Owner::Row(RowKey::NodePortAddress(address)),
            Self::Service(frontend) => Owner::Row(RowKey::Service(frontend)),
            Self::Exits(number) => Owner::Piece(Topic::Exits, number),
            Self::Policy(number) => Owner::Piece(Topic::Policy, number),
            Self::Services(number) => Owner::Piece(Topic::Services, number),
            Self::Watch => Owner::WATCH,
        })
    }
}

pub fn pages(owner: Owner, entry: &Entry, memo: &[u8]) -> Vec<Flow> {
    let Some(name) = Name::of(owner).and_then(|name| serde_json::to_string(&name).ok()) else {
        return Vec::new();
    };
    let cookies = entry.cookies.iter().flat_map(|it| it.0.to_be_bytes());
    let groups = entry.groups.iter().flat_map(|(id, digest)| {
        let id = id.0.to_be_bytes();
        id.into_iter().chain(digest.to_be_bytes())
    });
    let learns = Vec::from_iter(entry.learns.iter().map(|table| table.0));
    let (cookies, groups) = (Vec::from_iter(cookies), Vec::from_iter(groups));
    let mut bytes = Vec::new();
    for section in [name.as_bytes(), &learns, memo, &groups, &cookies] {
        bytes.extend((section.len() as u32).to_be_bytes());
        bytes.extend_from_slice(section);
    }

    let key = digest(&name);
    let page = |(number, content): (u32, &[u8])| {
        let length = (content.len() as u16).to_be_bytes();
        let (key_bytes, number_bytes) = (key.to_be_bytes(), number.to_be_bytes());
        let note = [&[FORMAT][..], &key_bytes, &number_bytes, &length, content].concat();
        let place = Match::any().is(Field::Metadata, key);
        let place = place.is(Field::Register(0), number);
        table::LEDGER.flow(0, place, [Action::Note(note)])
    };
    (0..).zip(bytes.chunks(PAGE)).map(page).collect()
}

/// The entries that are whole. The flows of the others are left with no owner.
pub fn read<'a>(notes: impl Iterator<Item = (Cookie, &'a [u8])>) -> Vec<Found> {
    let mut owners = BTreeMap::<u64, BTreeMap<u32, (Cookie, &[u8])>>::new();
    for (cookie, note) in notes {
        if let Some((key, number, content)) = open_page(note) {
            let pages = owners.entry(key).or_default();
            pages.insert(number, (cookie, content));
        }
    }
    let join = |pages: BTreeMap<u32, (Cookie, &[u8])>| {
        let bytes = Vec::from_iter(pages.values().map(|page| page.1)).concat();
        let mut found = decode(&bytes)?;
        let cookies = &mut found.entry.cookies;
        cookies.extend(pages.values().map(|page| page.0));
        cookies.sort();
        Some(found)
    };
    owners.into_values().filter_map(join).collect()
}

fn open_page(note: &[u8]) -> Option<(u64, u32, &[u8])> {
    let (header, rest) = note.split_first_chunk::<PAGE_HEADER>()?;
    let [FORMAT, key @ .., a, b, c, d, high, low] = *header else {
        return None;
    };
    let content = rest.get(..u16::from_be_bytes([high, low]).into())?;
    let number = u32::from_be_bytes([a, b, c, d]);
    Some((u64::from_be_bytes(key), number, content))
}

fn decode(mut bytes: &[u8]) -> Option<Found> {
    let mut section = || {
        let (length, rest) = bytes.split_first_chunk()?;
        let (section, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        bytes = rest;
        Some(section)
    };
    let owner = serde_json::from_slice::<Name>(section()?).ok()?.owner()?;
    let learns = section()?.iter().copied().map(Table).collect();
    let memo = section()?.to_vec();
    let group = |&[a, b, c, d, digest @ ..]: &[u8; 12]| {
        let id = GroupId(u32::from_be_bytes([a, b, c, d]));
        (id, u64::from_be_bytes(digest))
    };
    let groups = section()?.as_chunks().0.iter().map(group).collect();
    let cookies = section()?.as_chunks().0.iter();
    let entry = Entry {
        cookies: cookies.map(|it| Cookie(u64::from_be_bytes(*it))).collect(),
        groups,
        learns,
    };
    Some(Found { owner, entry, memo })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A note a line, in hexadecimal, for each of [`owners`].
    const FIXTURE: &str = include_str!("fixtures/ledger-1.txt");

    fn owners() -> [Owner; 11] {
        let frontend = Frontend {
            address: "[fd5e:96::a]:53".parse().unwrap(),
            protocol: seine_model::Protocol::Udp,
        };
        [
            Owner::Row(RowKey::Node),
            Owner::Row(RowKey::Peer("10.244.2.0/24".parse().unwrap())),
            Owner::Row(RowKey::EgressIp("198.18.0.200".parse().unwrap())),
            Owner::Row(RowKey::Exemption("198.19.0.0/24".parse().unwrap())),
            Owner::Row(RowKey::Pod(PodLink::new([1, 2, 3, 4, 5]))),
            Owner::Row(RowKey::NodePortAddress("fd5e:18::11".parse().unwrap())),
            Owner::Row(RowKey::Service(frontend)),
            Owner::Piece(Topic::Exits, 1),
            Owner::Piece(Topic::Policy, 1 << 120 | 2),
            Owner::Piece(Topic::Services, 3),
            Owner::WATCH,
        ]
    }

    #[test]
    fn a_ledger_of_format_1_is_read_whole() {
        let entry = Entry {
            cookies: vec![Cookie(0), Cookie(5), Cookie(u64::MAX)],
            groups: vec![(GroupId(6), 7)],
            learns: vec![Table(68)],
        };
        assert_eq!(FIXTURE.lines().count(), owners().len());
        for (line, owner) in FIXTURE.lines().zip(owners()) {
            let byte = |at| u8::from_str_radix(&line[at..at + 2], 16).unwrap();
            let note = Vec::from_iter((0..line.len()).step_by(2).map(byte));
            let found = read([(Cookie(0), &note[..])].into_iter()).remove(0);
            assert_eq!((found.owner, &found.entry), (owner, &entry));
            assert_eq!(found.memo, b"memo");
        }
    }

    #[test]
    fn any_note_is_passed_over_or_names_no_more_than_it_holds() {
        let sections: [&[u8]; 5] = [
            &serde_json::to_vec(&Name::Watch).unwrap(),
            &[68],
            b"memo",
            &[1; 24],
            &[2; 16],
        ];
        let sample = sections
            .map(|it| [&(it.len() as u32).to_be_bytes(), it].concat())
            .concat();
        assert!(decode(&sample).is_some());
        for bytes in seine_damage::bytes(&sample, 3000) {
            let cookies = decode(&bytes).map_or(0, |it| it.entry.cookies.len());
            assert!(8 * cookies <= bytes.len());
            assert!(read([(Cookie(1), &bytes[..])].into_iter()).len() <= 1);
        }
    }
}
