//! The tables of ports, each kept once however many pairs lead to it.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use super::digest::TableId;
use super::ports::{Built, Content};
use super::prefix::Prefix;

#[derive(Default)]
pub struct Tables {
    tables: HashMap<TableId, Table>,
    /// The contents that the kernel has yet to get. They are not kept after that.
    unwritten: HashMap<TableId, Content>,
    /// Those with no user, which a pair may still come back to before the transaction.
    unused: BTreeSet<TableId>,
    /// Of the tables in use.
    entries: usize,
}

struct Table {
    users: usize,
    /// To delete it by.
    prefixes: Box<[Prefix]>,
    /// It uses these for as long as it is used itself.
    sources: Box<[TableId]>,
}

impl Tables {
    pub fn entries(&self) -> usize {
        self.entries
    }

    /// The table is unused until [`Self::acquire`].
    pub fn add(&mut self, built: Built) {
        let sources = built.sources.keys().copied().collect();
        self.add_one(built.id, built.content, sources);
        for (id, content) in built.sources {
            self.add_one(id, content, Box::default());
        }
    }

    fn add_one(&mut self, id: TableId, content: Content, sources: Box<[TableId]>) {
        self.tables.entry(id).or_insert_with(|| {
            let prefixes = content.iter().map(|(prefix, _)| *prefix).collect();
            self.unwritten.insert(id, content);
            self.unused.insert(id);
            Table {
                users: 0,
                prefixes,
                sources,
            }
        });
    }

    pub fn acquire(&mut self, id: TableId) {
        let Some(table) = self.tables.get_mut(&id) else {
            return;
        };
        table.users += 1;
        if table.users == 1 {
            self.entries += table.prefixes.len();
            self.unused.remove(&id);
            for source in table.sources.clone() {
                self.acquire(source);
            }
        }
    }

    pub fn release(&mut self, id: TableId) {
        let Some(table) = self.tables.get_mut(&id) else {
            return;
        };
        table.users -= 1;
        if table.users == 0 {
            self.entries -= table.prefixes.len();
            self.unused.insert(id);
            for source in table.sources.clone() {
                self.release(source);
            }
        }
    }

    /// Forgets the unused tables that the kernel never had.
    pub fn discard_drafts(&mut self) {
        self.unused.retain(|id| {
            let is_draft = self.unwritten.remove(id).is_some();
            if is_draft {
                self.tables.remove(id);
            }
            !is_draft
        });
    }

    pub fn take_unwritten(&mut self) -> Vec<(TableId, Content)> {
        let mut tables = Vec::from_iter(mem::take(&mut self.unwritten));
        tables.sort_unstable_by_key(|(id, _)| *id);
        tables
    }

    pub fn take_unused(&mut self) -> Vec<(TableId, Box<[Prefix]>)> {
        mem::take(&mut self.unused)
            .into_iter()
            .filter_map(|id| Some((id, self.tables.remove(&id)?.prefixes)))
            .collect()
    }
}
