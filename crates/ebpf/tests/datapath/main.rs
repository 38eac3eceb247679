//! The behavioural suite against the eBPF datapath, and the tests of what only this backend has.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod capacity;
mod drift;
mod fast_path;
mod layouts;
mod policy_capacity;
mod renewal;
mod tally;
mod vanishing;

use std::fs;

use seine_datapath::suite::{Backend, log_rate};
use seine_datapath::{ConnectionLimits, Datapath};
use seine_ebpf::{Ebpf, Options};
use seine_host::Host;
use seine_model::WriteError;
use seine_model::wiring::Needs;

const BPFFS: &str = "/run/bpf";
const EBPF: Backend = sized::<4096, 32768>();

const fn sized<const SERVICES: u32, const ENDPOINTS: u32>() -> Backend {
    Backend {
        start_daemons: || Box::new(()),
        open_host: || Ok(Box::new(Host::open(Needs::PLAIN)?)),
        open_datapath: |connections| open(connections, SERVICES, ENDPOINTS, 524_288),
        differences: &[],
        slowness: 1,
        partner: None,
    }
}

fn open(
    connections: ConnectionLimits,
    max_services: u32,
    max_endpoints: u32,
    max_policy_entries: u32,
) -> Result<Box<dyn Datapath>, WriteError> {
    open_with(Options {
        max_services,
        max_endpoints,
        max_policy_entries,
        ..options(connections)
    })
}

fn options(connections: ConnectionLimits) -> Options {
    Options {
        bpffs: BPFFS.into(),
        connections,
        max_services: 4096,
        max_endpoints: 32768,
        max_policy_entries: 524_288,
        log_rate: log_rate(),
        tunnel_fast_path: true,
    }
}

fn open_with(options: Options) -> Result<Box<dyn Datapath>, WriteError> {
    // A failed test's output then has the verifier's log. Only the first call succeeds.
    let _ = tracing_subscriber::fmt().with_test_writer().try_init();
    fs::create_dir_all(BPFFS)?;
    Ok(Box::new(Ebpf::open(&options)?))
}

seine_datapath::suite!(EBPF);
