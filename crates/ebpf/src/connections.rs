//! The agent's part in the connection table: reading it, sweeping it, and moving it when resized.

use seine_datapath::{Connection, ConnectionState, Ends, TableUse};

use crate::Error;
use crate::map::Map;
use crate::pins::Retiring;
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
        Ok(live(&self.slots)?.map(describe).collect())
    }

    pub fn sweep(&mut self, programs: &mut Programs) -> Result<(), Error> {
        let steps = (0..self.slots.capacity()).step_by(SWEEP_STEP as usize);
        self.live = steps
            .map(|first| programs.sweep(first, SWEEP_STEP))
            .sum::<Result<_, _>>()?;
        Ok(())
    }

    pub fn import(&self, programs: &mut Programs, retiring: &Retiring) -> Result<(), Error> {
        let mut lost = 0;
        for old in retiring.named("connections")? {
            for connection in live(&old)? {
                let taken = programs.import(connection)?;
                lost +=
                    u32::from(!taken && describe(connection).state == ConnectionState::Established);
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

fn live(slots: &Slots) -> Result<impl Iterator<Item = types::connection>, Error> {
    let (mask, live) = (
        types::slot_phase::SLOT_PHASE_MASK.0,
        types::slot_phase::SLOT_LIVE.0,
    );
    Ok(slots
        .entries()?
        .map(|(_, slot)| slot)
        .filter(move |slot| slot.version & mask == live))
}

fn describe(connection: types::connection) -> Connection {
    let [client, server] = connection.side;
    let reply = Ends::from(server.flow);
    Connection {
        protocol: client.flow.protocol,
        dialled: client.flow.into(),
        delivered: Ends {
            source: reply.destination,
            destination: reply.source,
        },
        state: if connection.closed != 0 {
            ConnectionState::Closed
        } else if connection.established != 0 {
            ConnectionState::Established
        } else {
            ConnectionState::Opening
        },
    }
}
