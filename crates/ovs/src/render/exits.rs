//! The Pods' exits. They are written in one bundle with the policy of the same change.

use std::collections::BTreeMap;
use std::net::IpAddr;

use seine_datapath::EGRESS_VNI;
use seine_model::policy::Subject;
use seine_model::{Exit, Family, PodLink, RowKey};

use super::forwarding::{EXITS, HOLDER, NO_HOLDER, TO_GATEWAY};
use crate::DatapathType;
use crate::openflow::{Action, Flow, Match};
use crate::pipeline::{reg, subject_number};
use crate::render::{Owner, Part, Rendered, Renderer, Site, Topic};

#[derive(Default)]
pub struct Exits {
    /// By subject. An isolated Pod keeps those that it had, also across a restart.
    last: BTreeMap<u128, Vec<Exit>>,
}

impl Exits {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.last.values().flatten().filter_map(|exit| match exit {
            Exit::Address(address) => Some(*address),
            Exit::Closed(_) => None,
        })
    }

    fn part(&mut self, site: Site<'_>, link: PodLink) -> (Owner, Option<Part>) {
        let number = subject_number(link);
        let owner = Owner::Piece(Topic::Exits, number);
        let subject = site.state.policy.subjects.get(&link);
        let is_isolated = subject == Some(&Subject::Isolated);
        let exits = match subject {
            None => {
                self.last.remove(&number);
                return (owner, None);
            }
            Some(Subject::Isolated) => self.last.entry(number).or_default(),
            Some(Subject::Selected(selection)) => {
                let exits = self.last.entry(number).or_default();
                *exits = selection.exits.iter().collect();
                exits
            }
        };
        let flows = Family::ALL.into_iter().filter_map(|family| {
            let exit = exits.iter().find(|exit| exit.family() == family);
            // What an isolated Pod's exit was may be forgotten. Without a flow, it is closed.
            let is_known = exit.is_some() || !is_isolated;
            is_known.then(|| flow(site.datapath, number, family, exit.copied()))
        });
        let mut part = Part::from_iter(flows);
        part.memo = exits.iter().copied().flat_map(encode).collect();
        (owner, Some(part).filter(|it| !it.flows.is_empty()))
    }
}

impl Renderer for Exits {
    fn adopt(&mut self, owner: Owner, memo: &[u8]) {
        if let Owner::Piece(Topic::Exits, number) = owner {
            self.last.insert(number, decode(memo));
        }
    }

    fn render(&mut self, site: Site<'_>, rows: &[RowKey]) -> Rendered {
        let parts = rows.iter().filter_map(|row| match row {
            RowKey::Subject(link) => Some(self.part(site, *link)),
            _ => None,
        });
        Rendered {
            parts: parts.collect(),
            failures: Vec::new(),
        }
    }

    fn render_all(&mut self, site: Site<'_>) -> Rendered {
        let subjects = &site.state.policy.subjects;
        let wanted = subjects.keys().map(|link| subject_number(*link));
        self.last = (wanted.filter_map(|number| self.last.remove_entry(&number))).collect();
        let rows = Vec::from_iter(subjects.keys().copied().map(RowKey::Subject));
        self.render(site, &rows)
    }
}

fn flow(datapath: DatapathType, subject: u128, family: Family, exit: Option<Exit>) -> Flow {
    let actions = match exit {
        None => vec![TO_GATEWAY.call()],
        Some(Exit::Closed(_)) => vec![NO_HOLDER.call()],
        Some(Exit::Address(address)) => {
            let mut actions = datapath.for_tunnel(address, EGRESS_VNI);
            actions.extend([
                Action::set(reg::OUTER_V6, address.is_ipv6()),
                Action::set_address(reg::ADDRESS, address),
                HOLDER.call(),
            ]);
            actions
        }
    };
    EXITS.flow(100, Match::ip(family).is(reg::SUBJECT, subject), actions)
}

const CLOSED_V4: u8 = 1;
const CLOSED_V6: u8 = 2;
const ADDRESS_V4: u8 = 3;
const ADDRESS_V6: u8 = 4;

fn encode(exit: Exit) -> Vec<u8> {
    match exit {
        Exit::Closed(Family::V4) => vec![CLOSED_V4],
        Exit::Closed(Family::V6) => vec![CLOSED_V6],
        Exit::Address(IpAddr::V4(it)) => [&[ADDRESS_V4][..], &it.octets()].concat(),
        Exit::Address(IpAddr::V6(it)) => [&[ADDRESS_V6][..], &it.octets()].concat(),
    }
}

fn decode(mut memo: &[u8]) -> Vec<Exit> {
    fn address<const N: usize>(bytes: &[u8]) -> Option<(Exit, &[u8])>
    where
        IpAddr: From<[u8; N]>,
    {
        let (octets, rest) = bytes.split_first_chunk()?;
        Some((Exit::Address(IpAddr::from(*octets)), rest))
    }
    let next = || {
        let (exit, rest) = match memo.split_first()? {
            (&CLOSED_V4, rest) => (Exit::Closed(Family::V4), rest),
            (&CLOSED_V6, rest) => (Exit::Closed(Family::V6), rest),
            (&ADDRESS_V4, rest) => address::<4>(rest)?,
            (&ADDRESS_V6, rest) => address::<16>(rest)?,
            _ => return None,
        };
        memo = rest;
        Some(exit)
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_memo_is_read_whole_and_a_damaged_one_up_to_the_damage() {
        let memo = [&[1, 2, 3, 198, 18, 0, 200, 4][..], &[0xfd; 16]].concat();
        let exits = [
            Exit::Closed(Family::V4),
            Exit::Closed(Family::V6),
            Exit::Address([198, 18, 0, 200].into()),
            Exit::Address([0xfd_u8; 16].into()),
        ];
        assert_eq!(decode(&memo), exits);
        for bytes in seine_damage::bytes(&memo, 2000) {
            let read = Vec::from_iter(decode(&bytes).into_iter().flat_map(encode));
            assert!(bytes.starts_with(&read));
        }
    }
}
