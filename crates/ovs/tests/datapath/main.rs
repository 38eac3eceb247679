//! The behavioural suite against Open vSwitch, and the tests of what only this backend has.
//!
//! `SEINE_TEST_OVS=system` chooses the kernel's datapath.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod daemons;

use std::env;

use seine_datapath::suite::{Backend, LOG_RATE};
use seine_datapath::{ConnectionLimits, Datapath};
use seine_host::Host;
use seine_model::WriteError;
use seine_ovs::daemon::RunDir;
use seine_ovs::{DatapathType, Options, Ovs};

const BRIDGE: &str = "br-int";

const OVS: Backend = Backend {
    start_daemons: || Box::new(daemons::Running::start()),
    open_host: || Ok(Box::new(Host::open(datapath_type().needs())?)),
    open_datapath: |connections| open(connections, 250_000),
    differences: &[],
    slowness: 4,
    partner: None,
};

fn datapath_type() -> DatapathType {
    match env::var("SEINE_TEST_OVS").as_deref() {
        Ok("system") => DatapathType::System,
        _ => DatapathType::Netdev,
    }
}

/// Each Node has a `/run` of its own.
fn run_dir() -> RunDir {
    RunDir::new("/run/seine/ovs")
}

fn open(
    connections: ConnectionLimits,
    max_policy_flows: u32,
) -> Result<Box<dyn Datapath>, WriteError> {
    Ok(Box::new(Ovs::open(Options {
        run_dir: run_dir(),
        bridge: BRIDGE.into(),
        datapath: datapath_type(),
        connections,
        max_policy_flows,
        log_rate: LOG_RATE,
    })?))
}

seine_datapath::suite!(OVS);
