//! Reads what the programs report of packets that met a rule with logging on.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};

use libbpf_rs::{ErrorKind, RingBuffer, RingBufferBuilder};
use nix::time::{ClockId, clock_gettime};
use seine_datapath::{Ends, Event, Events, Judged};
use seine_model::policy::RuleId;
use seine_model::{MacAddr, PodLink, WriteError};

use crate::Error;
use crate::encode::socket;
use crate::map::{Map, Plain};
use crate::skeleton::{SwitchMaps, types};

// SAFETY: structs of integers, whose padding `bpf/types.h` spells out.
unsafe impl Plain for types::event {}
// SAFETY: likewise.
unsafe impl Plain for types::log_budget {}

pub struct Reader {
    ring: RingBuffer<'static>,
    records: Receiver<types::event>,
}

impl Reader {
    /// The ring is pinned, so the first events are those that no earlier agent read.
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        let (sender, records) = mpsc::channel();
        let take = move |bytes: &[u8]| {
            if let Some(record) = types::event::from_bytes(bytes) {
                // The receiver lives as long as the ring.
                let _ = sender.send(record);
            }
            0
        };
        let mut builder = RingBufferBuilder::new();
        builder.add(&maps.events, take).map_err(Error::Events)?;
        let ring = builder.build().map_err(Error::Events)?;
        Ok(Self { ring, records })
    }
}

impl Events for Reader {
    fn receive(&mut self, patience: Duration) -> Result<Vec<Event>, WriteError> {
        // libbpf takes milliseconds, in 31 bits.
        let patience = patience.min(Duration::from_millis(i32::MAX as u64));
        match self.ring.poll(patience) {
            Err(error) if error.kind() != ErrorKind::Interrupted => {
                return Err(Error::Events(error).into());
            }
            _ => {}
        }
        let boot = SystemTime::now() - Duration::from(clock_gettime(ClockId::CLOCK_MONOTONIC)?);
        let records = self.records.try_iter();
        Ok(records.filter_map(|record| decode(record, boot)).collect())
    }
}

pub fn lost(maps: &SwitchMaps<'_>) -> Result<u64, Error> {
    let budget = Map::<u32, types::log_budget>::of(&maps.log_budget)?.get(&0)?;
    Ok(budget.map_or(0, |budget| budget.lost))
}

fn decode(record: types::event, boot: SystemTime) -> Option<Event> {
    Some(Event::Logged(Judged {
        at: boot + Duration::from_nanos(record.at_ns),
        rule: RuleId(record.rule),
        subject: PodLink::from_pod_mac(MacAddr(record.subject))?,
        protocol: record.protocol,
        ends: Ends {
            source: socket(record.src, record.sport),
            destination: socket(record.dst, record.dport),
        },
        length: record.length,
    }))
}
