//! A flow, and what it matches.

use std::collections::BTreeMap;
use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use seine_model::{Family, Protocol};

use super::action::write_list;
use super::{Action, Bits, Field, number_of};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Table(pub u8);

/// An OpenFlow port number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Port(pub u16);

impl From<Port> for u128 {
    fn from(port: Port) -> Self {
        port.0.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    pub table: Table,
    pub priority: u16,
    pub matches: Match,
    pub actions: Vec<Action>,
}

impl Table {
    pub fn flow(
        self,
        priority: u16,
        matches: Match,
        actions: impl IntoIterator<Item = Action>,
    ) -> Flow {
        Flow {
            table: self,
            priority,
            matches,
            actions: actions.into_iter().collect(),
        }
    }

    /// Runs this table, and then the actions that follow.
    pub const fn call(self) -> Action {
        Action::Resubmit(self)
    }
}

impl fmt::Display for Flow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "table={},priority={}", self.table.0, self.priority)?;
        write!(f, "{} actions=", self.matches)?;
        match self.actions.as_slice() {
            [] => f.write_str("drop"),
            actions => write_list(f, actions),
        }
    }
}

/// The bits of `ct_state`.
pub struct CtState;

impl CtState {
    pub const NEW: Bits = Field::CtState.bits(0, 1);
    pub const REPLY: Bits = Field::CtState.bits(3, 1);
    pub const RELATED: Bits = Field::CtState.bits(2, 1);
    pub const INVALID: Bits = Field::CtState.bits(4, 1);
    pub const TRACKED: Bits = Field::CtState.bits(5, 1);
}

/// Each field's value and mask. Its user names the fields that another depends on, such as the
/// protocol for a port.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Match(BTreeMap<Field, (u128, u128)>);

pub fn is(bits: impl Into<Bits>, value: impl Into<u128>) -> Match {
    Match::any().is(bits, value)
}

pub fn on(flag: Bits) -> Match {
    is(flag, true)
}

impl Match {
    pub fn any() -> Self {
        Self::default()
    }

    pub fn ip(family: Family) -> Self {
        Self::any().is(Field::EthType, Self::ethertype(family))
    }

    pub const fn ethertype(family: Family) -> u16 {
        match family {
            Family::V4 => 0x0800,
            Family::V6 => 0x86dd,
        }
    }

    pub fn transport(family: Family, protocol: Protocol) -> Self {
        Self::ip(family).is(Field::IpProtocol, protocol.number())
    }

    /// The family's own ICMP.
    pub fn icmp(family: Family) -> Self {
        Self::ip(family).is(Field::IpProtocol, Self::icmp_number(family))
    }

    pub const fn icmp_number(family: Family) -> u8 {
        match family {
            Family::V4 => 1,
            Family::V6 => 58,
        }
    }

    pub fn is(self, bits: impl Into<Bits>, value: impl Into<u128>) -> Self {
        self.masked(bits, value, u128::MAX)
    }

    pub fn masked(
        mut self,
        bits: impl Into<Bits>,
        value: impl Into<u128>,
        mask: impl Into<u128>,
    ) -> Self {
        let bits = bits.into();
        let mask = bits.place(mask.into());
        if mask != 0 {
            let (old_value, old_mask) = self.0.entry(bits.field).or_default();
            *old_value = *old_value & !mask | bits.place(value.into()) & mask;
            *old_mask |= mask;
        }
        self
    }

    /// `bits` is an address field or a wide register. This also matches the address's family.
    pub fn at(self, bits: impl Into<Bits>, address: IpAddr) -> Self {
        self.within(bits, address.into())
    }

    /// As [`Self::at`], for a prefix.
    pub fn within(self, bits: impl Into<Bits>, net: IpNet) -> Self {
        let family = Family::of(net.addr());
        let (value, mask) = (number_of(net.network()), number_of(net.netmask()));
        self.and(Self::ip(family))
            .masked(bits.into().address(family), value, mask)
    }

    /// Conntrack has a tuple for the packet, which a flow needs to say to use that.
    pub fn tracked(self) -> Self {
        self.is(CtState::TRACKED, true).is(CtState::INVALID, false)
    }

    pub fn and(self, other: Self) -> Self {
        let add = |all: Self, (field, (value, mask))| all.masked(Field::all(field), value, mask);
        other.0.into_iter().fold(self, add)
    }
}

/// With a comma before each field.
impl fmt::Display for Match {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (field, (value, mask)) in &self.0 {
            write!(f, ",{field}=")?;
            field.write(f, *value, *mask)?;
        }
        Ok(())
    }
}
