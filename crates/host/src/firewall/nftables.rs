//! Reads nftables over netlink.

use netlink_packet_core::DefaultNla;
use nix::errno::Errno;

use crate::Error;
use crate::error::Context;
use crate::netlink::{Fault, Socket, attribute, attributes, encode};

/// The size of `struct nfgenmsg`.
const HEADER: usize = 4;

// From linux/netfilter/nf_tables.h. Attribute 1 of every request here names the table.
const NFTA_TABLE_FLAGS: u16 = 2;
const NFTA_CHAIN_TABLE: u16 = 1;
const NFTA_CHAIN_HANDLE: u16 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_POLICY: u16 = 5;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;
const NFTA_SET_ELEM_DATA: u16 = 2;
const NFTA_SET_ELEM_FLAGS: u16 = 3;
const NFTA_SET_ELEM_KEY_END: u16 = 10;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_GEN_ID: u16 = 1;
const NFT_TABLE_F_DORMANT: u32 = 1;
const NFT_SET_ELEM_INTERVAL_END: u32 = 1;

#[derive(Clone, Copy, Debug)]
pub struct TableId {
    /// One of `NFPROTO_*`.
    pub family: libc::c_int,
    pub name: &'static str,
}

/// All of a table but its sets' elements. Traffic does not change it; every rewrite does.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub dormant: bool,
    pub sets: Vec<String>,
    pub chains: Vec<Chain>,
    /// As the kernel encodes them, handles included.
    pub rules: Vec<Vec<u8>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chain {
    pub name: String,
    pub handle: u64,
    pub drops_by_default: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Element {
    pub key: Vec<u8>,
    /// The key is the first value after an interval.
    pub ends_interval: bool,
    /// The last key of an interval of concatenations, which is a single element.
    pub key_end: Option<Vec<u8>>,
    /// Empty, unless it is a map's.
    pub value: Vec<u8>,
}

#[derive(Debug)]
pub struct Nftables(Socket);

impl Nftables {
    pub fn open() -> Result<Self, Error> {
        Socket::open(netlink_sys::protocols::NETLINK_NETFILTER).map(Self)
    }

    /// Changes with every transaction in the namespace, whoever makes it.
    pub fn generation(&mut self) -> Result<u32, Error> {
        let reply = self.0.request(kind(libc::NFT_MSG_GETGEN), 0, &[0; HEADER]);
        let reply = reply.to("read nftables, which the kernel must support")?;
        Ok(number(&reply, HEADER, NFTA_GEN_ID).unwrap_or(0))
    }

    /// Empty if there is no such table.
    pub fn layout(&mut self, table: TableId) -> Result<Layout, Error> {
        let Some(reply) = self.get(libc::NFT_MSG_GETTABLE, table, None)? else {
            return Ok(Layout::default());
        };
        let flags = number(&reply, HEADER, NFTA_TABLE_FLAGS).unwrap_or(0);
        let sets = self.dump(libc::NFT_MSG_GETSET, table, None)?;
        // The kernel filters chains by family only.
        let chains = self.dump(libc::NFT_MSG_GETCHAIN, table, None)?;
        let chains = chains
            .iter()
            .filter(|chain| text(chain, NFTA_CHAIN_TABLE).as_deref() == Some(table.name));
        Ok(Layout {
            dormant: flags & NFT_TABLE_F_DORMANT != 0,
            sets: sets.iter().filter_map(|s| text(s, NFTA_SET_NAME)).collect(),
            chains: chains.filter_map(|chain| Chain::parse(chain)).collect(),
            rules: self.rules(table, None)?,
        })
    }

    pub fn has_table(&mut self, table: TableId) -> Result<bool, Error> {
        Ok(self.get(libc::NFT_MSG_GETTABLE, table, None)?.is_some())
    }

    pub fn chain(&mut self, table: TableId, name: &str) -> Result<Option<Chain>, Error> {
        let reply = self.get(libc::NFT_MSG_GETCHAIN, table, Some((NFTA_CHAIN_NAME, name)))?;
        Ok(reply.and_then(|reply| Chain::parse(&reply)))
    }

    /// Those of one chain, or of all.
    pub fn rules(&mut self, table: TableId, chain: Option<&str>) -> Result<Vec<Vec<u8>>, Error> {
        let chain = chain.map(|name| (NFTA_RULE_CHAIN, name));
        let replies = self.dump(libc::NFT_MSG_GETRULE, table, chain)?;
        // The header holds the generation.
        let rules = replies.iter().filter_map(|reply| reply.get(HEADER..));
        Ok(rules.map(<[u8]>::to_vec).collect())
    }

    /// In ascending order. Empty if there is no such set.
    pub fn elements(&mut self, table: TableId, set: &str) -> Result<Vec<Element>, Error> {
        Ok(self.set(table, set)?.unwrap_or_default())
    }

    /// As [`Self::elements`], but `None` if there is no such set.
    pub fn set(&mut self, table: TableId, set: &str) -> Result<Option<Vec<Element>>, Error> {
        let query = query(table, Some((NFTA_SET_ELEM_LIST_SET, set)));
        let replies = self.0.dump(kind(libc::NFT_MSG_GETSETELEM), &query);
        let Some(replies) = found(table, replies)? else {
            return Ok(None);
        };
        let mut elements: Vec<_> = replies
            .iter()
            .filter_map(|reply| attribute(reply, HEADER, NFTA_SET_ELEM_LIST_ELEMENTS))
            .flat_map(|list| attributes(list, 0))
            .filter_map(|item| Element::parse(item.value()))
            .collect();
        elements.sort();
        // A hash set that is resized during a dump repeats elements.
        elements.dedup();
        Ok(Some(elements))
    }

    fn get(
        &mut self,
        message: libc::c_int,
        table: TableId,
        object: Option<(u16, &str)>,
    ) -> Result<Option<Vec<u8>>, Error> {
        found(
            table,
            self.0.request(kind(message), 0, &query(table, object)),
        )
    }

    fn dump(
        &mut self,
        message: libc::c_int,
        table: TableId,
        object: Option<(u16, &str)>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        let replies = self.0.dump(kind(message), &query(table, object));
        Ok(found(table, replies)?.unwrap_or_default())
    }
}

impl Chain {
    fn parse(reply: &[u8]) -> Option<Self> {
        let handle = attribute(reply, HEADER, NFTA_CHAIN_HANDLE)?;
        let policy = number(reply, HEADER, NFTA_CHAIN_POLICY);
        Some(Self {
            name: text(reply, NFTA_CHAIN_NAME)?,
            handle: u64::from_be_bytes(handle.try_into().ok()?),
            drops_by_default: policy == Some(libc::NF_DROP as u32),
        })
    }
}

impl Element {
    fn parse(item: &[u8]) -> Option<Self> {
        let data = |kind| attribute(attribute(item, 0, kind)?, 0, NFTA_DATA_VALUE);
        let flags = number(item, 0, NFTA_SET_ELEM_FLAGS).unwrap_or(0);
        Some(Self {
            key: data(NFTA_SET_ELEM_KEY)?.to_vec(),
            key_end: data(NFTA_SET_ELEM_KEY_END).map(<[u8]>::to_vec),
            value: data(NFTA_SET_ELEM_DATA).unwrap_or_default().to_vec(),
            ends_interval: flags & NFT_SET_ELEM_INTERVAL_END != 0,
        })
    }
}

fn kind(message: libc::c_int) -> u16 {
    (libc::NFNL_SUBSYS_NFTABLES << 8 | message) as u16
}

fn query(table: TableId, object: Option<(u16, &str)>) -> Vec<u8> {
    let mut query = vec![table.family as u8, 0, 0, 0];
    for (kind, name) in [(1, table.name)].into_iter().chain(object) {
        query.extend(encode(&DefaultNla::new(kind, format!("{name}\0").into())));
    }
    query
}

fn found<T>(table: TableId, reply: Result<T, Fault>) -> Result<Option<T>, Error> {
    match reply {
        Err(fault) if fault.errno == Errno::ENOENT => Ok(None),
        reply => reply
            .map(Some)
            .to(format_args!("read nftables table {}", table.name)),
    }
}

fn number(payload: &[u8], header: usize, kind: u16) -> Option<u32> {
    let bytes = attribute(payload, header, kind)?.try_into().ok()?;
    Some(u32::from_be_bytes(bytes))
}

fn text(reply: &[u8], kind: u16) -> Option<String> {
    let text = String::from_utf8_lossy(attribute(reply, HEADER, kind)?);
    Some(text.trim_end_matches('\0').into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_damage_to_a_chain_or_an_element_is_fatal() {
        let nla = |kind, value: &[u8]| encode(&DefaultNla::new(kind, value.to_vec()));
        let chain = [
            vec![0; HEADER],
            nla(NFTA_CHAIN_HANDLE, &7_u64.to_be_bytes()),
            nla(NFTA_CHAIN_NAME, b"forward\0"),
            nla(NFTA_CHAIN_POLICY, &[0; 4]),
        ];
        let data = nla(NFTA_DATA_VALUE, &[10, 244, 2, 0]);
        let element = [NFTA_SET_ELEM_KEY, NFTA_SET_ELEM_KEY_END, NFTA_SET_ELEM_DATA];
        let (chain, element) = (chain.concat(), element.map(|it| nla(it, &data)).concat());
        assert_eq!(Chain::parse(&chain).unwrap().name, "forward");
        assert_eq!(Element::parse(&element).unwrap().key, [10, 244, 2, 0]);
        let chains = seine_damage::bytes(&chain, 2000).filter_map(|it| Chain::parse(&it));
        let elements = seine_damage::bytes(&element, 2000).filter_map(|it| Element::parse(&it));
        assert!(chains.count() > 100 && elements.count() > 100);
    }
}
