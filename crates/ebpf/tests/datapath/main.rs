//! The behavioural suite against the eBPF datapath, and the tests of what only this backend has.

#![allow(clippy::unwrap_used, reason = "these are tests")]

mod capacity;
mod drift;

use std::fs;

use seine_datapath::suite::Backend;
use seine_ebpf::{Ebpf, Options};
use seine_host::Host;

const BPFFS: &str = "/run/bpf";
const EBPF: Backend = sized::<4096, 32768>();

const fn sized<const SERVICES: u32, const ENDPOINTS: u32>() -> Backend {
    Backend {
        open_host: || Ok(Box::new(Host::open()?)),
        open_datapath: |connections| {
            // A failed test's output then has the verifier's log. Only the first call succeeds.
            let _ = tracing_subscriber::fmt().with_test_writer().try_init();
            fs::create_dir_all(BPFFS)?;
            Ok(Box::new(Ebpf::open(&Options {
                bpffs: BPFFS.into(),
                connections,
                max_services: SERVICES,
                max_endpoints: ENDPOINTS,
                max_policy_entries: 524_288,
                log_rate: 5000,
            })?))
        },
    }
}

seine_datapath::suite!(EBPF);
