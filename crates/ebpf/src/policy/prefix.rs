//! Prefixes of protocol and port, which are the keys within a table of `policy_ports`.

use seine_model::policy::PortRange;

use super::digest::TableId;
use crate::skeleton::types::{policy_constant, port_key};

/// Of a protocol and a port.
const BITS: u8 = 24;
const TABLE_BITS: u32 = policy_constant::PORT_KEY_BITS.0 - BITS as u32;

/// Bits beyond `length` are zero, so a prefix sorts right before those inside it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Prefix {
    protocol: u8,
    port: u16,
    length: u8,
}

impl Prefix {
    pub const ALL: Self = Self {
        protocol: 0,
        port: 0,
        length: 0,
    };

    pub fn split(protocol: u8, ports: PortRange) -> impl Iterator<Item = Self> {
        ports.prefixes().map(move |prefix| Self {
            protocol,
            port: prefix.first,
            length: BITS - prefix.mask.count_zeros() as u8,
        })
    }

    pub fn covers(self, other: Self) -> bool {
        self.length <= other.length && (self.bits() ^ other.bits()) >> (BITS - self.length) == 0
    }

    fn bits(self) -> u32 {
        u32::from(self.protocol) << 16 | u32::from(self.port)
    }

    pub fn key(self, table: TableId) -> port_key {
        port_key {
            length: TABLE_BITS + u32::from(self.length),
            table: table.to_ne_bytes(),
            protocol: self.protocol,
            port: self.port.to_be_bytes(),
            zero: 0,
        }
    }

    /// `None` for a key that [`Self::key`] cannot have made.
    pub fn decode(key: port_key) -> Option<(TableId, Self)> {
        let prefix = Self {
            protocol: key.protocol,
            port: u16::from_be_bytes(key.port),
            length: key.length.checked_sub(TABLE_BITS)?.try_into().ok()?,
        };
        let free_bits = BITS.checked_sub(prefix.length)?;
        (prefix.bits().trailing_zeros() >= free_bits.into())
            .then_some((u64::from_ne_bytes(key.table), prefix))
    }
}
