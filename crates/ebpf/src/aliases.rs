//! The aliases by which the gateway's traffic finds Services. Each leads to a frontend's entry.
//!
//! The host is told of a new alias after the datapath, and steers to the old one until then. So a
//! frontend keeps its former alias too, until another takes it, the row goes, or the next resync.

use std::collections::{BTreeMap, BTreeSet};

use seine_model::{Alias, DesiredState, Frontend};

use crate::Error;
use crate::map::{Map, Plain};
use crate::skeleton::{SwitchMaps, types};

pub struct Aliases {
    frontends: Map<types::alias_key, types::frontend>,
    /// What each frontend was given. Another may have taken either since.
    given: BTreeMap<Frontend, Given>,
}

#[derive(Clone, Copy)]
struct Given {
    newest: Alias,
    former: Option<Alias>,
}

impl Aliases {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self {
            frontends: Map::of(&maps.aliases)?,
            given: BTreeMap::new(),
        })
    }

    pub fn write(&mut self, frontend: Frontend, alias: Option<Alias>) -> Result<(), Error> {
        if let Some(alias) = alias {
            self.frontends
                .ensure(&key(frontend, alias), &frontend.into())?;
            return self.record(frontend, alias);
        }
        if let Some(given) = self.given.get(&frontend) {
            for alias in given.former.into_iter().chain([given.newest]) {
                self.withdraw(frontend, alias)?;
            }
            self.given.remove(&frontend);
        }
        Ok(())
    }

    fn record(&mut self, frontend: Frontend, newest: Alias) -> Result<(), Error> {
        let last = self.given.get(&frontend).copied();
        if last.is_some_and(|last| last.newest == newest) {
            return Ok(());
        }
        if let Some(oldest) = last.and_then(|last| last.former).filter(|a| *a != newest) {
            self.withdraw(frontend, oldest)?;
        }
        let former = last.map(|last| last.newest);
        self.given.insert(frontend, Given { newest, former });
        Ok(())
    }

    /// Leaves the alias alone if it has gone to another frontend.
    fn withdraw(&self, frontend: Frontend, alias: Alias) -> Result<(), Error> {
        let key = key(frontend, alias);
        match self.frontends.get(&key)? {
            Some(owner) if owner.bytes() == types::frontend::from(frontend).bytes() => {
                self.frontends.remove(&key)
            }
            _ => Ok(()),
        }
    }

    /// Adds the frontends that lack their alias to those that are `dirty`. Aliases that are not
    /// wanted go, but a dirty row's wait for its write.
    pub fn resync(
        &mut self,
        state: &DesiredState,
        dirty: &mut BTreeSet<Frontend>,
    ) -> Result<(), Error> {
        let wanted = |frontend| state.services.get(&frontend)?.alias;
        let (mut right, mut others) = (BTreeMap::new(), Vec::new());
        for (key, owner) in self.frontends.entries()? {
            match decode(key, owner) {
                Some((frontend, alias)) if wanted(frontend) == Some(alias) => {
                    right.insert(frontend, alias);
                }
                found => others.push((key, found)),
            }
        }
        let steered = state.services.iter().filter(|(_, row)| row.alias.is_some());
        let frontends = steered.map(|(frontend, _)| *frontend);
        dirty.extend(frontends.filter(|frontend| !right.contains_key(frontend)));

        self.given.clear();
        for (key, found) in others {
            match found {
                Some((frontend, alias)) if dirty.contains(&frontend) => {
                    self.record(frontend, alias)?;
                }
                _ => self.frontends.remove(&key)?,
            }
        }
        let mut right = right.into_iter();
        right.try_for_each(|(frontend, alias)| self.record(frontend, alias))
    }
}

fn key(frontend: Frontend, alias: Alias) -> types::alias_key {
    let address = alias.address(frontend.family());
    let dialled = Frontend {
        address,
        ..frontend
    };
    types::alias_key {
        length: types::service_constant::ALIAS_KEY_BITS.0,
        frontend: dialled.into(),
    }
}

fn decode(found: types::alias_key, owner: types::frontend) -> Option<(Frontend, Alias)> {
    let frontend = owner.decode()?;
    let alias = Alias::at(found.frontend.decode()?.address)?;
    (key(frontend, alias).bytes() == found.bytes()).then_some((frontend, alias))
}
