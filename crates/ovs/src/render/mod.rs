//! Rows in, flows and groups out. Nothing here reads or writes the switch.

pub mod exits;
pub mod forwarding;
pub mod neighbours;
pub mod policy;
pub mod services;
#[cfg(test)]
mod tests;
pub mod trap;

use std::collections::BTreeMap;

use seine_model::{DesiredState, Failure, Kind, PodLink, RowKey};

use self::exits::Exits;
use self::forwarding::Forwarding;
use self::policy::{Numbers, Policy};
use self::services::Services;
use crate::DatapathType;
use crate::openflow::{Flow, Group, Port};

/// All that flows depend on.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub state: &'a DesiredState,
    pub datapath: DatapathType,
    /// A Pod that has no port gets no flow.
    pub ports: &'a BTreeMap<PodLink, Port>,
}

/// Flows and groups that come and go together.
///
/// Parts may have equal flows, which stay until the last lets go. Two flows that differ in their
/// actions alone must never be wanted at once. Neither must two groups with one id.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Part {
    pub flows: Vec<Flow>,
    /// A group comes after those that it leads to.
    pub groups: Vec<Group>,
    /// Kept in the switch for the next agent's [`Renderer::adopt`]: ids that must not change.
    pub memo: Vec<u8>,
}

impl FromIterator<Flow> for Part {
    fn from_iter<I: IntoIterator<Item = Flow>>(flows: I) -> Self {
        Self {
            flows: flows.into_iter().collect(),
            ..Self::default()
        }
    }
}

/// Whose a part is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Owner {
    /// A resync returns this row if its part is missing, different or left over. Not for policy.
    Row(RowKey),
    /// One that no single row has. Its renderer gives it a number that a restart does not change.
    Piece(Topic, u128),
}

/// The renderer of a piece.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Exits,
    Policy,
    Services,
    Watch,
}

impl Owner {
    pub const WATCH: Self = Self::Piece(Topic::Watch, 0);

    pub fn kind(self) -> Kind {
        match self {
            Self::Row(row) => row.kind(),
            Self::Piece(Topic::Exits | Topic::Policy, _) => Kind::Policy,
            Self::Piece(Topic::Services, _) => Kind::Service,
            Self::Piece(Topic::Watch, _) => Kind::Node,
        }
    }
}

#[derive(Debug, Default)]
pub struct Rendered {
    /// `None` removes a part. One that has not changed may be listed, and costs no write.
    pub parts: Vec<(Owner, Option<Part>)>,
    pub failures: Vec<Failure>,
}

/// Renders one kind of row. All that a kind's renderers return from one call is one bundle.
///
/// A renderer never rolls back. The parts of a bundle that has failed go with the next of their kind.
pub trait Renderer: Send {
    /// Tells of each part with a memo that an earlier agent left, before any other call. A renderer
    /// passes over owners that are not its own, and memos that it cannot read.
    fn adopt(&mut self, _owner: Owner, _memo: &[u8]) {}

    /// The parts that may have changed with these rows.
    fn render(&mut self, site: Site<'_>, rows: &[RowKey]) -> Rendered;

    /// Every part. Those of the kind that no renderer lists are leftovers.
    fn render_all(&mut self, site: Site<'_>) -> Rendered;
}

/// Those of every kind.
pub struct Renderers {
    pub numbers: Numbers,
    pub policy: Policy,
    pub exits: Exits,
    pub services: Services,
    pub is_watched: bool,
}

impl Renderers {
    pub fn new(most_policy_flows: usize) -> Self {
        let numbers = Numbers::default();
        Self {
            policy: Policy::new(most_policy_flows, numbers.clone()),
            numbers,
            exits: Exits::default(),
            services: Services::default(),
            is_watched: false,
        }
    }

    pub fn adopt(&mut self, owner: Owner, memo: &[u8]) {
        self.policy.adopt(owner, memo);
        self.exits.adopt(owner, memo);
        self.services.adopt(owner, memo);
    }

    /// These rows of `kind`, or all.
    pub fn render(&mut self, site: Site<'_>, kind: Kind, rows: Option<&[RowKey]>) -> Rendered {
        let renderers: &mut [&mut dyn Renderer] = match kind {
            Kind::Policy => &mut [&mut self.policy, &mut self.exits],
            Kind::Service => &mut [&mut self.services],
            _ => &mut [&mut Forwarding(kind)],
        };
        let mut all = Rendered::default();
        for renderer in renderers {
            let rendered = match rows {
                Some(rows) => renderer.render(site, rows),
                None => renderer.render_all(site),
            };
            all.parts.extend(rendered.parts);
            all.failures.extend(rendered.failures);
        }
        if kind == Kind::Node && rows.is_none() && self.is_watched {
            all.parts.push((Owner::WATCH, self.watch()));
        }
        all
    }

    pub fn watch(&self) -> Option<Part> {
        self.is_watched.then(|| Part::from_iter(trap::watching()))
    }
}
