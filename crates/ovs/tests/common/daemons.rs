//! Open vSwitch on a Node of the test bed, kept running as its container keeps it.

use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use seine_ovs::daemon::{Stopper, Supervisor};

use super::{BRIDGE, run_dir};
use crate::DATAPATH;

pub struct Running {
    stopper: Stopper,
    has_failed: Sender<bool>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    /// In the calling thread's namespaces.
    pub fn start() -> Self {
        // A failed test's output then has the daemons' logs. Only the first call succeeds.
        let _ = tracing_subscriber::fmt().with_test_writer().try_init();
        let (started, stopper) = mpsc::channel();
        let (has_failed, outcome) = mpsc::channel();
        let thread = thread::spawn(move || {
            let mut supervisor = Supervisor::start(run_dir(), DATAPATH).unwrap();
            started.send(supervisor.stopper()).unwrap();
            supervisor.watch().unwrap();
            if outcome.recv() == Ok(true) {
                describe();
            }
        });
        Self {
            stopper: stopper.recv().unwrap(),
            has_failed,
            thread: Some(thread),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.has_failed.send(thread::panicking()).ok();
        self.stopper.stop();
        self.thread.take().map(JoinHandle::join);
    }
}

/// Prints the flows that were used, and the connections.
fn describe() {
    let flows = run_dir().run("ovs-ofctl", &["-O", "OpenFlow15", "dump-flows", BRIDGE], "");
    let flows = flows.unwrap_or_else(|error| format!("s, {error}"));
    let used = flows.lines().filter(|it| !it.contains("n_packets=0,"));
    for (_, flow) in used.filter_map(|line| line.split_once("s, ")) {
        println!("{flow}");
    }
    let connections = run_dir().call("dpctl/dump-conntrack", &["-m"]);
    println!(
        "{}",
        connections.unwrap_or_else(|error| format!("s, {error}"))
    );
}
