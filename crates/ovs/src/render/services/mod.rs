//! Services: finds what a packet dials, and picks or reviews its endpoint.
//!
//! A row's part has all that decides its connections, and one pass through the tables reads it. So
//! a packet meets the old row or the new, never some of each.

mod affinity;
mod aliases;
mod balance;
mod layout;
mod numbers;
mod row;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use seine_model::{DesiredState, Failure, Frontend, Kind, RowKey, Service};
use serde::{Deserialize, Serialize};

use self::aliases::Aliases;
pub use self::layout::fixed;
use self::numbers::{Number, Numbers};
use crate::render::{Owner, Part, Rendered, Renderer, Site};

#[derive(Default)]
pub struct Services {
    numbers: Numbers,
    aliases: Aliases,
    entries: BTreeMap<Frontend, usize>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("Open vSwitch's groups cannot hold {0} endpoints of one Service port")]
    TooManyEndpoints(usize),
    #[error("Open vSwitch's tables hold no more than {} frontends", Number::COUNT)]
    TooManyFrontends,
}

pub const MOST_FRONTENDS: u32 = Number::COUNT;

/// A stored format.
#[derive(Serialize, Deserialize)]
struct Memo {
    number: Number,
    alias: Option<SocketAddr>,
}

impl Services {
    /// The frontends that are rendered, and their endpoints and source ranges.
    pub fn table_use(&self) -> (usize, usize) {
        (self.entries.len(), self.entries.values().sum())
    }

    fn part(&mut self, frontend: Frontend, service: &Service) -> Result<Part, Error> {
        let number = self.numbers.of(frontend).ok_or(Error::TooManyFrontends)?;
        let alias = alias_of(frontend, service);
        let mut part = row::of_service(frontend, service, number)?;
        part.memo = serde_json::to_vec(&Memo { number, alias }).unwrap_or_default();
        self.entries.insert(frontend, row::entries(service));
        Ok(part)
    }

    fn render_rows(&mut self, state: &DesiredState, rows: BTreeSet<RowKey>) -> Rendered {
        let mut rendered = Rendered::default();
        let mut aliases = BTreeSet::new();
        for row in rows {
            let part = match row {
                RowKey::NodePortAddress(address) => {
                    let is_wanted = state.node_port_addresses.contains(&address);
                    Ok(is_wanted.then(|| row::of_node_port_address(address)))
                }
                RowKey::Service(frontend) => {
                    let service = state.services.get(&frontend);
                    let alias = service.and_then(|it| alias_of(frontend, it));
                    aliases.extend(self.aliases.set(frontend, alias));
                    if service.is_none() {
                        self.numbers.release(frontend);
                        self.entries.remove(&frontend);
                    }
                    service.map(|it| self.part(frontend, it)).transpose()
                }
                _ => continue,
            };
            match part {
                Ok(part) => rendered.parts.push((Owner::Row(row), part)),
                Err(error) => {
                    let error = error.into();
                    rendered.failures.push(Failure { row, error });
                }
            }
        }
        let pieces = aliases.into_iter().map(|alias| self.aliases.piece(alias));
        rendered.parts.extend(pieces.chain([balance::hasher()]));
        rendered
    }
}

fn alias_of(frontend: Frontend, service: &Service) -> Option<SocketAddr> {
    service.alias.map(|alias| alias.address(frontend.family()))
}

impl Renderer for Services {
    fn adopt(&mut self, owner: Owner, memo: &[u8]) {
        if let Owner::Row(RowKey::Service(frontend)) = owner
            && let Ok(Memo { number, alias }) = serde_json::from_slice(memo)
        {
            self.numbers.adopt(frontend, number);
            self.aliases.set(frontend, alias);
        }
    }

    fn render(&mut self, site: Site<'_>, rows: &[RowKey]) -> Rendered {
        self.render_rows(site.state, rows.iter().copied().collect())
    }

    fn render_all(&mut self, Site { state, .. }: Site<'_>) -> Rendered {
        self.aliases = Aliases::default();
        self.entries.clear();
        let rendered = self.render_rows(state, state.rows(Kind::Service).into_iter().collect());
        // Only now, so that no new row shares a number with one that is still in the switch.
        self.numbers.retain(|it| state.services.contains_key(it));
        rendered
    }
}
