//! The Services benchmark: Seine and kube-proxy with many Services, in turns.
//!
//! Each has a cluster of its own, so that neither works on a write that the other is timed for.

mod catalog;
mod figures;
mod proxy;

use std::net::SocketAddr;

use serde_json::json;

use self::catalog::Catalog;
use self::figures::{Contest, Samples, Size};
use self::proxy::Proxy;
use super::Report;
use super::borrowed::Borrowed;
use super::load::{self, Ends, Measure, SLICE};
use super::probe::{self, Outcome};
use super::series::Series;
use crate::usage::{MIB, settle};
use crate::wait::PATIENCE;
use crate::workload::{PodSpec, Workload};
use crate::{Datapath, KubeProxy, Network, Node, Result, wait_for};

const NODE: Node = Node(1);
const FEW: usize = 10;
const ROUNDS: usize = 3;
const MOVES_A_ROUND: usize = 7;
/// With more, kube-proxy's nftables mode has locked a CPU in the kernel for most of a minute.
const MOST_FOR_NFTABLES: usize = 1000;
/// A mode that takes so many times longer to start than an earlier one gets no second round.
const HOPELESS: f64 = 10.0;

pub fn run(datapath: Option<Datapath>, services: u16, progress: impl Fn(&str)) -> Result<Report> {
    let mut borrowed = Borrowed::default();
    progress("Starting three clusters");
    let mut few = Catalog::new(borrowed.single(Network::Seine, datapath)?)?;
    let mut seine = Catalog::new(borrowed.single(Network::Seine, datapath)?)?;
    let mut reference = Catalog::new(borrowed.single(Network::Reference, None)?)?;
    few.grow_to(FEW)?;

    let mut measure = |services: usize| {
        progress(&format!("Creating {services} Services, twice"));
        Proxy::Seine.stop(&seine.lab)?;
        seine.grow_to(services)?;
        reference.grow_to(services)?;
        let mut contests: Vec<Contest> = Vec::new();
        for mode in [
            KubeProxy::IptablesLegacy,
            KubeProxy::Nftables,
            KubeProxy::Iptables,
        ] {
            if mode == KubeProxy::Nftables && services > MOST_FOR_NFTABLES {
                continue;
            }
            progress(&format!("Taking turns with kube-proxy's {mode} mode"));
            let starts = contests
                .iter()
                .map(|earlier| earlier.kube_proxy.start_seconds[0]);
            let give_up_at = HOPELESS * starts.fold(f64::INFINITY, f64::min);
            contests.push(contest(mode, [&mut seine, &mut reference], give_up_at)?);
        }
        progress("Measuring the time to connect");
        Ok::<_, crate::Error>(Size {
            services,
            contests,
            connect_microseconds: connect_microseconds([&few, &seine])?,
        })
    };
    let (tenth, all) = (
        measure(usize::from(services) / 10)?,
        measure(services.into())?,
    );
    let note = format!(
        "Each proxy takes {ROUNDS} turns of a cold start and {MOVES_A_ROUND} writes; a mode that is far slower to start, one.\n\
         kube-proxy has no minimum sync period, and its nftables mode is left out above {MOST_FOR_NFTABLES} Services."
    );
    Report::new(Some(&seine.lab), figures::of(&tenth, &all), note)
}

fn contest(mode: KubeProxy, catalogs: [&mut Catalog; 2], give_up_at: f64) -> Result<Contest> {
    let proxies = [Proxy::Seine, Proxy::Kube(mode)];
    let mut samples = [Samples::default(), Samples::default()];
    for round in 0..ROUNDS {
        for side in load::alternating(round) {
            take_turn(proxies[side], catalogs[side], &mut samples[side])?;
            // Its periodic full syncs would slow the other's turn.
            if let Proxy::Kube(_) = proxies[side] {
                proxies[side].stop(&catalogs[side].lab)?;
            }
        }
        if samples[1].start_seconds[0] > give_up_at {
            break;
        }
    }
    let [seine, kube_proxy] = samples;
    Ok(Contest {
        mode,
        seine,
        kube_proxy,
    })
}

fn take_turn(proxy: Proxy, catalog: &mut Catalog, samples: &mut Samples) -> Result<()> {
    proxy.start_cold(&catalog.lab)?;
    let programmed = catalog.await_all()?;
    let process = proxy.process(&catalog.lab)?;
    samples
        .start_seconds
        .push((programmed - process.started()?).as_secs_f64());
    for _ in 0..MOVES_A_ROUND {
        settle()?;
        samples
            .write_milliseconds
            .push(catalog.move_one()?.as_secs_f64() * 1e3);
    }
    let resident = match proxy {
        Proxy::Seine => process.peak_resident_bytes(),
        Proxy::Kube(_) => process.resident_bytes(),
    };
    samples.resident_mib.push(resident? as f64 / MIB);
    samples.maps_mib.push(process.map_bytes()? as f64 / MIB);
    Ok(())
}

/// From a Pod through one more Service to another Pod, under a policy, in each of two clusters.
fn connect_microseconds(catalogs: [&Catalog; 2]) -> Result<[Series; 2]> {
    const PORT: u16 = 5001;
    let prepare = |workload: &Workload| {
        let specs = ["client", "server"].map(|name| PodSpec {
            name,
            node: NODE,
            app: name,
        });
        workload.create(&probe::policy_allowing(PORT, json!({})))?;
        let [client, server] = workload.pods(specs)?;
        probe::expect(Outcome::Dropped, &client, &server, PORT + 1)?;
        let ends = Ends {
            dial: SocketAddr::new(workload.service("server", &[PORT])?[0], PORT),
            listen: SocketAddr::new(server.addresses[0], PORT),
            client: client.network,
            server: server.network,
        };
        wait_for("the Service", PATIENCE, || {
            ends.measure(Measure::Exchanges, SLICE / 10)
        })?;
        Ok::<_, crate::Error>(ends)
    };
    let [few, many] = catalogs.map(|catalog| Workload::new(&catalog.lab, "pods"));
    let (few, many) = (few?, many?);
    let paths = [&prepare(&few)?, &prepare(&many)?];
    settle()?;
    let rates = load::connection_rates(paths)?;
    Ok(rates.map(|rates| rates.rounds.iter().map(|rate| 1e6 / rate).collect()))
}
