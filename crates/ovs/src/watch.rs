//! Notices that the switch has lost flows, so that the agent need not wait for its next resync.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use crate::daemon::{Control, RunDir};

/// A new `ovs-vswitchd` opens no connection until it has its flows, so this adds to an outage.
const INTERVAL: Duration = Duration::from_millis(100);

pub struct Watch {
    resync_all: Arc<dyn Fn() + Send + Sync>,
    surplus: Surplus,
    /// Dropping it ends the thread.
    _running: Sender<()>,
}

impl Watch {
    /// Reports each `ovs-vswitchd` that it finds after the one that runs now.
    pub fn start(run_dir: RunDir, resync_all: Arc<dyn Fn() + Send + Sync>) -> Self {
        let (running, ended) = mpsc::channel();
        let report = resync_all.clone();
        let mut known = run_dir.connect().ok();
        thread::spawn(move || {
            while ended.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                if !known.as_ref().is_some_and(Control::is_alive) {
                    known = run_dir.connect().ok();
                    known.iter().for_each(|_| report());
                }
            }
        });
        Self {
            resync_all,
            surplus: Surplus::default(),
            _running: running,
        }
    }

    pub fn report(&self) {
        (self.resync_all)();
    }

    /// Reports that the switch has more or fewer flows than were written.
    pub fn note_surplus(&mut self, flows: i64) {
        if self.surplus.is_due(flows) {
            self.report();
        }
    }
}

#[derive(Default)]
struct Surplus {
    flows: i64,
    /// In a row.
    sightings: u64,
}

impl Surplus {
    /// The same number again is the same damage done anew, or one that no resync mends. So it is
    /// reported again, ever more rarely.
    fn is_due(&mut self, flows: i64) -> bool {
        if flows != self.flows {
            *self = Self {
                flows,
                sightings: 0,
            };
        }
        self.sightings += 1;
        flows != 0 && self.sightings.is_power_of_two()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_surplus_that_stays_is_reported_ever_more_rarely_and_a_new_one_at_once() {
        let mut surplus = Surplus::default();
        let counts = [0, 0, -3, -3, -3, -3, -3, 1, 0, 1];
        let due = (0..counts.len()).filter(|at| surplus.is_due(counts[*at]));
        assert_eq!(Vec::from_iter(due), [2, 3, 5, 7, 9]);
    }
}
