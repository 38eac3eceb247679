//! Egress as one Node knows it: where each Pod leaves the cluster, and which addresses are held here.
//!
//! A Pod's connection to the outside is tunnelled to its Egress IP, whichever Node holds that, so a
//! failover changes no row on the Pod's Node. The holder's datapath marks what arrives at the
//! address, and its host translates by that mark.

use std::fmt;
use std::net::IpAddr;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::wiring::EGRESS_MARK_MASK;
use crate::{Family, InterfaceName};

/// How a Pod's connections of one IP family leave the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Exit {
    Address(IpAddr),
    /// An Egress selects the Pod, and has no address that it may use.
    Closed(Family),
}

impl Exit {
    pub fn family(self) -> Family {
        match self {
            Self::Address(address) => Family::of(address),
            Self::Closed(family) => family,
        }
    }
}

/// The part of the Node's row that is about Egress.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EgressMode {
    /// Whether a Pod whose exit is closed or ownerless leaves as other Pods do. If not, it is dropped.
    pub fallback_to_node: bool,
    pub fully_random_ports: bool,
}

/// The row of one Egress IP. A Pod's exit that has no row counts as [`Self::Elsewhere`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EgressIp {
    Held {
        mark: EgressMark,
        tenure: Tenure,
    },
    /// Another Node holds it, or is about to.
    Elsewhere,
    /// No Node can hold it.
    Ownerless,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tenure {
    /// The operator put it on a link of this Node. It is never added, filtered or removed.
    Static,
    /// The host puts it on `interface`.
    Pool {
        interface: InterfaceName,
        /// When the kernel is to let it lapse; a renewal is a later value. Once that has passed the
        /// address is not written, since another Node may have it. `None` is for ever.
        until: Option<Instant>,
    },
}

/// Tells the addresses that one Node holds apart, in the [`EGRESS_MARK_MASK`] bits of a packet's mark.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "u32", into = "u32")]
pub struct EgressMark(u32);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:#x} is not the mark of an Egress IP")]
pub struct InvalidEgressMark(u32);

impl EgressMark {
    pub fn all() -> impl Iterator<Item = Self> {
        (1..=EGRESS_MARK_MASK).map(Self)
    }
}

impl TryFrom<u32> for EgressMark {
    type Error = InvalidEgressMark;

    fn try_from(bits: u32) -> Result<Self, Self::Error> {
        match bits {
            1..=EGRESS_MARK_MASK => Ok(Self(bits)),
            _ => Err(InvalidEgressMark(bits)),
        }
    }
}

impl From<EgressMark> for u32 {
    fn from(mark: EgressMark) -> Self {
        mark.0
    }
}

impl fmt::Display for EgressMark {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}
