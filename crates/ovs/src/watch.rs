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
    surplus: i64,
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
            surplus: 0,
            _running: running,
        }
    }

    pub fn report(&self) {
        (self.resync_all)();
    }

    /// Reports once that the switch has more or fewer flows than were written.
    pub fn note_surplus(&mut self, surplus: i64) {
        if surplus != 0 && surplus != self.surplus {
            self.report();
        }
        self.surplus = surplus;
    }
}
