//! Which row each alias leads to.
//!
//! An alias is a piece of its own, as it may pass to another row before the first has given it up.
//! A row also keeps its former alias until the next resync, as the host changes over a moment later.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use seine_model::Frontend;

use super::layout::{ALIASES, FRONTENDS, ON_NODE};
use super::row::{dialled, load};
use crate::openflow::{Action, number_of};
use crate::pipeline::reg;
use crate::render::{Owner, Part, Topic};

#[derive(Default)]
pub struct Aliases {
    /// By the alias, as it is dialled.
    rows: BTreeMap<Frontend, Frontend>,
    /// Each row's newest, and the one before.
    held: BTreeMap<Frontend, (Frontend, Option<Frontend>)>,
}

impl Aliases {
    /// Returns the aliases whose pieces may have changed.
    pub fn set(&mut self, row: Frontend, alias: Option<SocketAddr>) -> Vec<Frontend> {
        let before = self.held.remove(&row);
        let had = before.iter().flat_map(|it| [Some(it.0), it.1]).flatten();
        let mut touched = Vec::from_iter(had);
        let mut kept = None;
        if let Some(address) = alias {
            let newest = Frontend { address, ..row };
            kept = touched.iter().copied().find(|it| *it != newest);
            self.held.insert(row, (newest, kept));
        }
        for old in touched.iter().filter(|old| Some(**old) != kept) {
            if self.rows.get(old) == Some(&row) {
                self.rows.remove(old);
            }
        }
        if let Some(&(newest, _)) = self.held.get(&row) {
            self.rows.insert(newest, row);
            touched.push(newest);
        }
        touched
    }

    pub fn piece(&self, alias: Frontend) -> (Owner, Option<Part>) {
        let part = self.rows.get(&alias).map(|row| {
            let name = match row.is_on_node() {
                true => vec![
                    Action::set(ON_NODE, true),
                    Action::set(reg::DIALLED_PORT, row.address.port()),
                ],
                false => load(row.address).into(),
            };
            let actions = name.into_iter().chain([FRONTENDS.call()]);
            Part::from_iter([ALIASES.flow(100, dialled(alias), actions)])
        });
        (Owner::Piece(Topic::Services, piece_number(alias)), part)
    }
}

/// The aliases of a family differ only in the end of their address.
fn piece_number(Frontend { address, protocol }: Frontend) -> u128 {
    let end = number_of(address.ip()) & u128::from(u32::MAX);
    let kind = u128::from(address.is_ipv6()) << 8 | u128::from(protocol.number());
    kind << 48 | end << 16 | u128::from(address.port())
}
