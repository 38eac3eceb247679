//! The datapath benchmark: Seine, the reference network and a bare veth pair, in turns.
//!
//! The reference network runs in a cluster for each mode of kube-proxy, beside the lab, so no
//! network's rules touch another's packets. Every round measures every path, so that a change in the
//! machine's speed falls on all of them alike.

mod paths;
mod samples;

use self::samples::{Carrier, Samples};
use super::Report;
use super::borrowed::Borrowed;
use super::load::{Measure, SLICE};
use crate::site::Lock;
use crate::wait::PATIENCE;
use crate::workload::Workload;
use crate::{Datapath, Error, KubeProxy, Network, Options, Result, wait_for};

/// Many short turns, because a machine's speed wanders from one second to the next.
const ROUNDS: usize = 35;

/// Measures the running lab, or else one that it starts and removes.
pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str) + Sync) -> Result<Report> {
    let mut borrowed = Borrowed::default();
    let lock = Lock::take()?;
    let lab = borrowed.lab(2, datapath, &progress)?;
    let mut clusters = vec![(Carrier::Seine, lab.clone())];
    for mode in KubeProxy::MODES {
        progress(&format!("Starting the reference network with {mode}"));
        let options = Options {
            nodes: 2,
            network: Network::Reference,
            kube_proxy: mode,
            ip_family: lab.options.ip_family,
            mtu: lab.options.mtu,
            ..Options::default()
        };
        let reference = borrowed.peer(&options)?;
        clusters.push((Carrier::Reference(mode), reference));
    }
    drop(lock);

    let (mut workloads, mut paths) = (Vec::new(), vec![paths::veth(&lab.options)?]);
    for (carrier, cluster) in &clusters {
        let workload = Workload::new(cluster, "bench")?;
        paths.extend(paths::in_cluster(cluster, &workload, *carrier)?);
        workloads.push(workload);
    }
    // Puts the networks' turns on a route next to each other.
    paths.sort_by_key(|path| path.route);
    for path in &paths {
        wait_for(&path.name(), PATIENCE, || {
            path.ends.measure(Measure::Exchanges, SLICE / 10)
        })?;
    }

    let mut samples = Samples::default();
    for round in 1..=ROUNDS {
        progress(&format!("Round {round} of {ROUNDS}"));
        for measure in Measure::ALL {
            for path in &paths {
                if path.route.is_some_and(|route| !route.takes(measure)) {
                    continue;
                }
                let rate = path.ends.measure(measure, SLICE);
                let rate =
                    rate.map_err(|error| Error::Failed(format!("{}: {error}", path.name())))?;
                samples.push(measure, path.carrier, path.route, rate);
            }
        }
        // No network always goes first.
        paths.reverse();
    }
    let note = format!(
        "{ROUNDS} interleaved rounds of {SLICE:?}, with both ends on one core.\n\
         The reference is the CNI bridge plugin, kernel VXLAN and kube-proxy. Only Seine enforces a policy."
    );
    Report::new(Some(&lab), samples.figures(), note)
}
