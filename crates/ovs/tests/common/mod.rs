//! The backend for the behavioural suite, on the datapath that the test program names.

mod daemons;
pub mod switch;

use seine_datapath::suite::{Backend, Difference, log_rate};
use seine_datapath::{ConnectionLimits, Datapath};
use seine_host::Host;
use seine_model::WriteError;
use seine_ovs::daemon::RunDir;
use seine_ovs::{Options, Ovs};

use crate::DATAPATH;

const BRIDGE: &str = "br-int";

pub const fn backend(differences: &'static [Difference]) -> Backend {
    Backend {
        start_daemons: || Box::new(daemons::Running::start()),
        open_host: || Ok(Box::new(Host::open(DATAPATH.needs())?)),
        open_datapath: |connections| open(connections, 250_000),
        differences,
        slowness: 4,
        partner: None,
    }
}

/// Each Node has a `/run` of its own.
pub fn run_dir() -> RunDir {
    RunDir::new("/run/seine/ovs")
}

fn open(
    connections: ConnectionLimits,
    max_policy_flows: u32,
) -> Result<Box<dyn Datapath>, WriteError> {
    Ok(Box::new(Ovs::open(Options {
        run_dir: run_dir(),
        bridge: BRIDGE.into(),
        datapath: DATAPATH,
        connections,
        max_policy_flows,
        log_rate: log_rate(),
    })?))
}
