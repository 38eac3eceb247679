//! The renderers of one kind, and what a switch would hold after them.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::{DesiredState, Kind, RowKey, Update};

use crate::DatapathType;
use crate::openflow::Flow;
use crate::render::{Owner, Part, Renderers, Site};

pub struct Agent {
    state: DesiredState,
    pub renderers: Renderers,
    pub parts: BTreeMap<Owner, Part>,
    kind: Kind,
    limit: usize,
}

impl Agent {
    pub fn new(kind: Kind, limit: usize) -> Self {
        Self {
            state: DesiredState::default(),
            renderers: Renderers::new(limit),
            parts: BTreeMap::new(),
            kind,
            limit,
        }
    }

    /// Returns the rows that failed.
    pub fn render(&mut self, rows: Option<&[RowKey]>) -> Vec<RowKey> {
        let site = Site {
            state: &self.state,
            datapath: DatapathType::System,
            ports: &BTreeMap::new(),
        };
        let rendered = self.renderers.render(site, self.kind, rows);
        for (owner, part) in rendered.parts {
            match part {
                Some(part) => self.parts.insert(owner, part),
                None => self.parts.remove(&owner),
            };
        }
        rendered.failures.iter().map(|it| it.row).collect()
    }

    pub fn apply(&mut self, updates: impl IntoIterator<Item = Update>) -> Vec<RowKey> {
        let mut rows = Vec::new();
        for update in updates {
            rows.push(update.key());
            self.state.update(update);
        }
        self.render(Some(&rows))
    }

    pub fn successor(&self) -> Self {
        let mut next = Self::new(self.kind, self.limit);
        next.state = self.state.clone();
        for (owner, part) in &self.parts {
            next.renderers.adopt(*owner, &part.memo);
        }
        next.render(None);
        next
    }

    pub fn flows(&self) -> BTreeSet<Flow> {
        self.parts
            .values()
            .flat_map(|it| it.flows.clone())
            .collect()
    }
}
