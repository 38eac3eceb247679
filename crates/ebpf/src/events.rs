//! Reads what the programs report of single packets: for the log, and for whoever watches.

use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, SystemTime};

use libbpf_rs::{ErrorKind, RingBuffer, RingBufferBuilder};
use nix::time::{ClockId, clock_gettime};
use seine_datapath::{Ends, Event, Events, Fate, Judged, Sighting};
use seine_model::policy::RuleId;
use seine_model::{MacAddr, PodLink, WriteError};

use crate::Error;
use crate::encode::socket;
use crate::map::{Map, Plain};
use crate::programs::drop_reason;
use crate::skeleton::{SwitchMaps, types};

// SAFETY: structs of integers, whose padding `bpf/types.h` spells out.
unsafe impl Plain for types::event {}
// SAFETY: likewise.
unsafe impl Plain for types::log_budget {}
// SAFETY: likewise.
unsafe impl Plain for types::sighting {}

enum Record {
    Logged(types::event),
    Seen(types::sighting),
}

pub struct Reader {
    ring: RingBuffer<'static>,
    records: Receiver<Record>,
}

impl Reader {
    /// The ring is pinned, so the first events are those that no earlier agent read.
    pub fn open(maps: &SwitchMaps<'_>) -> Result<Self, Error> {
        let (sender, records) = mpsc::channel();
        let take = |read: fn(&[u8]) -> Option<Record>| {
            let sender = sender.clone();
            move |bytes: &[u8]| {
                if let Some(record) = read(bytes) {
                    // The receiver lives as long as the ring.
                    let _ = sender.send(record);
                }
                0
            }
        };
        let logged = take(|bytes| types::event::from_bytes(bytes).map(Record::Logged));
        let seen = take(|bytes| types::sighting::from_bytes(bytes).map(Record::Seen));
        let mut builder = RingBufferBuilder::new();
        builder.add(&maps.events, logged).map_err(Error::Events)?;
        builder.add(&maps.sightings, seen).map_err(Error::Events)?;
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
        let decode = |record| match record {
            Record::Logged(record) => logged(record, boot),
            Record::Seen(record) => Some(seen(record, boot)),
        };
        Ok(self.records.try_iter().filter_map(decode).collect())
    }
}

pub fn lost(maps: &SwitchMaps<'_>) -> Result<u64, Error> {
    let budget = Map::<u32, types::log_budget>::of(&maps.log_budget)?.get(&0)?;
    Ok(budget.map_or(0, |budget| budget.lost))
}

pub fn watch(maps: &SwitchMaps<'_>, on: bool) -> Result<u64, Error> {
    Map::<u32, u32>::of(&maps.watched)?.set(&0, &on.into())?;
    let budget = Map::<u32, types::log_budget>::of(&maps.watch_budget)?.get(&0)?;
    Ok(budget.map_or(0, |budget| budget.lost))
}

fn seen(record: types::sighting, boot: SystemTime) -> Event {
    let destination = socket(record.dst, record.dport);
    let rule = |id| (id != 0).then_some(RuleId(id));
    Event::Seen(Sighting {
        at: boot + Duration::from_nanos(record.at_ns),
        protocol: record.protocol,
        ends: Ends {
            source: socket(record.src, record.sport),
            destination,
        },
        endpoint: Some(socket(record.server, record.server_port)).filter(|it| *it != destination),
        fate: match (drop_reason(record.reason.into()), record.refused) {
            (None, _) => Fate::Forwarded,
            (Some(reason), 0) => Fate::Dropped(reason),
            (Some(reason), _) => Fate::Refused(reason),
        },
        egress_rule: rule(record.egress_rule),
        ingress_rule: rule(record.ingress_rule),
    })
}

fn logged(record: types::event, boot: SystemTime) -> Option<Event> {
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
