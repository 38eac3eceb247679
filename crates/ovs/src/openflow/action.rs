//! What a flow or a bucket does.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use seine_model::Family;

use super::{Bits, GroupId, Port, Table, number_of};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Action {
    Set(Bits, u128),
    Copy {
        from: Bits,
        to: Bits,
    },
    Push(Bits),
    Pop(Bits),
    Resubmit(Table),
    Output(Port),
    /// Its first bytes alone.
    OutputStart(Port, u16),
    /// To the port that it came by.
    OutputBack,
    Group(GroupId),
    /// Runs the actions on a copy of the packet and its registers.
    Clone(Vec<Action>),
    Conntrack(Box<Conntrack>),
    ClearConntrack,
    Learn(Box<Learn>),
    /// `clause` counts from 1.
    Conjunction {
        id: u32,
        clause: u8,
        of: u8,
    },
    /// Fills these bits from a hash of the addresses and ports.
    Hash {
        to: Bits,
        seed: u16,
    },
    Meter(u32),
    /// Does nothing. Read back, it may have zeros at its end.
    Note(Vec<u8>),
}

impl Action {
    pub fn set(bits: impl Into<Bits>, value: impl Into<u128>) -> Self {
        Self::Set(bits.into(), value.into())
    }

    /// `bits` is an address field or a wide register.
    pub fn set_address(bits: impl Into<Bits>, address: IpAddr) -> Self {
        Self::Set(bits.into().address(Family::of(address)), number_of(address))
    }

    pub fn copy(from: impl Into<Bits>, to: impl Into<Bits>) -> Self {
        let (from, to) = (from.into(), to.into());
        Self::Copy { from, to }
    }

    pub fn swap(one: impl Into<Bits>, other: impl Into<Bits>) -> [Self; 3] {
        let (one, other) = (one.into(), other.into());
        [Self::Push(one), Self::copy(other, one), Self::Pop(other)]
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Zone(pub u16);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Conntrack {
    pub zone: Zone,
    pub commit: bool,
    /// Replaces an entry that has the packet as a reply.
    pub force: bool,
    pub nat: Option<Nat>,
    /// Writes to `ct_mark` and `ct_label`.
    pub writes: Vec<Action>,
    /// Where the packet goes on, with its connection's fields. Without one, the actions that follow
    /// get the translated packet, and the switch's tables still see the former one.
    pub then: Option<Table>,
}

impl Conntrack {
    pub fn lookup(zone: Zone) -> Self {
        Self {
            zone,
            commit: false,
            force: false,
            nat: None,
            writes: Vec::new(),
            then: None,
        }
    }

    pub fn commit(zone: Zone) -> Self {
        Self {
            commit: true,
            ..Self::lookup(zone)
        }
    }

    pub fn force(self) -> Self {
        let force = true;
        Self { force, ..self }
    }

    pub fn nat(self, nat: impl Into<Option<Nat>>) -> Self {
        let nat = nat.into();
        Self { nat, ..self }
    }

    pub fn writing(self, writes: impl IntoIterator<Item = Action>) -> Self {
        let writes = writes.into_iter().collect();
        Self { writes, ..self }
    }

    pub fn then(self, table: Table) -> Self {
        let then = Some(table);
        Self { then, ..self }
    }
}

impl From<Conntrack> for Action {
    fn from(conntrack: Conntrack) -> Self {
        Self::Conntrack(conntrack.into())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Nat {
    /// As the entry says.
    Recorded,
    /// The same, for a commit.
    RecordedSource,
    RecordedDestination,
    /// The port changes only after a clash. The unspecified address stands for the packet's own.
    Source(IpAddr),
    /// The same, to a port in this range.
    SourceWithin(IpAddr, Ports),
    Destination(SocketAddr),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ports {
    pub first: u16,
    pub last: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Learn {
    pub table: Table,
    pub priority: u16,
    pub cookie: u64,
    /// In seconds, with zero for none.
    pub idle_timeout: u16,
    pub hard_timeout: u16,
    /// The most flows with this cookie in the table.
    pub limit: Option<u32>,
    /// Whether the learned flows go with the last flow that learns under this cookie.
    pub delete_learned: bool,
    pub specs: Vec<Spec>,
}

/// A part of a learned flow. `from` is read in the packet at hand.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Spec {
    Match { from: Bits, to: Bits },
    MatchValue(Bits, u128),
    Load { from: Bits, to: Bits },
    LoadValue(Bits, u128),
}

pub(super) fn write_list(f: &mut fmt::Formatter<'_>, actions: &[Action]) -> fmt::Result {
    for (index, action) in actions.iter().enumerate() {
        write!(f, "{}{action}", if index == 0 { "" } else { "," })?;
    }
    Ok(())
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Set(bits, value) => {
                f.write_str("set_field:")?;
                bits.field.write(f, bits.place(*value), bits.mask())?;
                write!(f, "->{}", bits.field)
            }
            Self::Copy { from, to } => write!(f, "move:{from}->{to}"),
            Self::Hash { to, seed } => {
                let values = 1_u32 << to.width;
                write!(
                    f,
                    "multipath(symmetric_l3l4,{seed},modulo_n,{values},0,{to})"
                )
            }
            Self::Push(bits) => write!(f, "push:{bits}"),
            Self::Pop(bits) => write!(f, "pop:{bits}"),
            Self::Resubmit(table) => write!(f, "resubmit(,{})", table.0),
            Self::Output(port) => write!(f, "output:{}", port.0),
            Self::OutputStart(port, bytes) => write!(f, "output(port={},max_len={bytes})", port.0),
            Self::OutputBack => f.write_str("in_port"),
            Self::Group(id) => write!(f, "group:{}", id.0),
            Self::Clone(actions) => {
                f.write_str("clone(")?;
                write_list(f, actions)?;
                f.write_str(")")
            }
            Self::Conntrack(conntrack) => conntrack.fmt(f),
            Self::ClearConntrack => f.write_str("ct_clear"),
            Self::Learn(learn) => learn.fmt(f),
            Self::Conjunction { id, clause, of } => write!(f, "conjunction({id},{clause}/{of})"),
            Self::Meter(id) => write!(f, "meter:{id}"),
            Self::Note(bytes) => {
                f.write_str("note:")?;
                bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
            }
        }
    }
}

impl fmt::Display for Conntrack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let commit = if self.commit { "commit," } else { "" };
        let force = if self.force { "force," } else { "" };
        write!(f, "ct({commit}{force}zone={}", self.zone.0)?;
        match self.nat {
            None => {}
            Some(Nat::Recorded) => f.write_str(",nat")?,
            Some(Nat::RecordedSource) => f.write_str(",nat(src)")?,
            Some(Nat::RecordedDestination) => f.write_str(",nat(dst)")?,
            Some(Nat::Source(address)) => write!(f, ",nat(src={address})")?,
            Some(Nat::SourceWithin(address, Ports { first, last })) => {
                write!(f, ",nat(src={}-{last})", SocketAddr::new(address, first))?;
            }
            Some(Nat::Destination(endpoint)) => write!(f, ",nat(dst={endpoint})")?,
        }
        if !self.writes.is_empty() {
            f.write_str(",exec(")?;
            write_list(f, &self.writes)?;
            f.write_str(")")?;
        }
        if let Some(table) = self.then {
            write!(f, ",table={}", table.0)?;
        }
        f.write_str(")")
    }
}

impl fmt::Display for Learn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (table, priority, cookie) = (self.table.0, self.priority, self.cookie);
        write!(
            f,
            "learn(table={table},priority={priority},cookie={cookie:#x}"
        )?;
        for (name, seconds) in [("idle", self.idle_timeout), ("hard", self.hard_timeout)] {
            if seconds != 0 {
                write!(f, ",{name}_timeout={seconds}")?;
            }
        }
        if let Some(limit) = self.limit {
            write!(f, ",limit={limit}")?;
        }
        if self.delete_learned {
            f.write_str(",delete_learned")?;
        }
        for spec in &self.specs {
            match spec {
                Spec::Match { from, to } => write!(f, ",{to}={from}")?,
                Spec::MatchValue(bits, value) => write!(f, ",{bits}={value:#x}")?,
                Spec::Load { from, to } => write!(f, ",load:{from}->{to}")?,
                Spec::LoadValue(bits, value) => write!(f, ",load:{value:#x}->{bits}")?,
            }
        }
        f.write_str(")")
    }
}
