//! The agent's part in the connection table: reading it, sweeping it, and moving it to a new map.

use std::collections::HashMap;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};
use seine_datapath::{Connection, ConnectionState, Ends, TableUse};

use crate::Error;
use crate::map::Map;
use crate::pins::{Former, Retiring};
use crate::programs::Programs;
use crate::skeleton::{SwitchMaps, types};

/// Slots in one run of the sweep, during which its CPU handles no packet.
const SWEEP_STEP: u32 = 2048;

type Slots = Map<u32, types::connection>;

pub struct Connections {
    slots: Slots,
    live: u32,
}

impl Connections {
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        Ok(Self {
            slots: Map::of(&maps.connections)?,
            live: 0,
        })
    }

    pub fn table_use(&self) -> TableUse {
        TableUse {
            entries: self.live,
            capacity: self.slots.capacity(),
        }
    }

    pub fn list(&self) -> Result<Vec<Connection>, Error> {
        // The programs' clock. It fails only for a clock that the kernel lacks.
        let now = clock_gettime(ClockId::CLOCK_MONOTONIC_COARSE).map_or(Duration::ZERO, Into::into);
        Ok((self.slots.entries_where(is_live)?)
            .filter(|(_, slot)| slot.revoked == 0)
            .map(|(_, slot)| describe(slot, now))
            .collect())
    }

    pub fn sweep(&mut self, programs: &mut Programs) -> Result<(), Error> {
        let steps = (0..self.slots.capacity()).step_by(SWEEP_STEP as usize);
        self.live = steps
            .map(|first| programs.sweep(first, SWEEP_STEP))
            .sum::<Result<_, _>>()?;
        Ok(())
    }

    pub fn is_moving(retiring: &Retiring) -> Result<bool, Error> {
        Ok(!retiring_tables(retiring)?.is_empty())
    }

    /// Copies what the retiring tables have gained or changed since the last call with `copied`.
    pub fn import(
        &self,
        programs: &mut Programs,
        retiring: &Retiring,
        copied: &mut Copied,
    ) -> Result<(), Error> {
        let mut lost = 0;
        for (table, old) in retiring_tables(retiring)?.iter().enumerate() {
            for (slot, connection) in old.entries_where(is_live)? {
                let state = state_of(&connection);
                let current = (connection.version, state);
                if copied.0.get(&(table, slot)) != Some(&current) {
                    let taken = programs.import(connection)?;
                    copied.0.insert((table, slot), current);
                    lost += u32::from(!taken && state == ConnectionState::Established);
                }
            }
        }
        if lost > 0 {
            tracing::warn!(
                lost,
                "ebpf.maxConnections is too small for the open connections"
            );
        }
        Ok(())
    }
}

/// The version and state in which each slot of each retiring table was last copied.
#[derive(Default)]
pub struct Copied(HashMap<(usize, u32), (u32, ConnectionState)>);

fn retiring_tables(retiring: &Retiring) -> Result<Vec<Former>, Error> {
    retiring.named("connections")
}

fn is_live(_: &u32, slot: &types::connection) -> bool {
    let (mask, live) = (
        types::slot_phase::SLOT_PHASE_MASK.0,
        types::slot_phase::SLOT_LIVE.0,
    );
    slot.version & mask == live
}

fn state_of(connection: &types::connection) -> ConnectionState {
    if connection.closed != 0 {
        ConnectionState::Closed
    } else if connection.established != 0 {
        ConnectionState::Established
    } else {
        ConnectionState::Opening
    }
}

fn describe(connection: types::connection, now: Duration) -> Connection {
    let [client, server] = connection.side;
    let reply = Ends::from(server.flow);
    Connection {
        protocol: client.flow.protocol,
        dialled: client.flow.into(),
        delivered: Ends {
            source: reply.destination,
            destination: reply.source,
        },
        state: state_of(&connection),
        expires_in: Duration::from_secs(connection.expires.into()).saturating_sub(now),
    }
}
