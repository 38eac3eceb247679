//! The name that a flow has in the switch.

use std::fmt;

use seine_model::Kind;
use sha2::{Digest, Sha256};

/// A kind of row in the upper four bits, and a digest of the whole flow in the others. So the
/// cookies alone say whether the switch has a flow, and whose resync may remove it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Cookie(pub u64);

impl Cookie {
    pub const KIND_MASK: u64 = 0xf << 60;

    pub fn of(kind: Kind, flow: &str) -> Self {
        Self(Self::first(kind).0 | digest(flow) & !Self::KIND_MASK)
    }

    /// The numbers are a stored format.
    pub fn first(kind: Kind) -> Self {
        let number: u64 = match kind {
            Kind::Node => 1,
            Kind::Peer => 2,
            Kind::Egress => 3,
            Kind::Policy => 4,
            Kind::Pod => 5,
            Kind::Service | Kind::LocalPort => 6,
        };
        Self(number << 60)
    }

    /// `None` if no agent made it.
    pub fn kind(self) -> Option<Kind> {
        let mut kinds = Kind::ALL.into_iter();
        kinds.find(|kind| Self::first(*kind).0 == self.0 & Self::KIND_MASK)
    }
}

impl fmt::Display for Cookie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

pub fn digest(text: &str) -> u64 {
    let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = Sha256::digest(text).into();
    u64::from_be_bytes([a, b, c, d, e, f, g, h])
}
