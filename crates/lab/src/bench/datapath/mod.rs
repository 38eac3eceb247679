//! The datapath benchmark: Seine, the reference network and a bare veth pair, in turns.
//!
//! The reference network runs in a second cluster beside the lab, so neither network's rules
//! touch the other's packets. Every round measures every path, so that a change in the machine's
//! speed falls on all of them alike.

mod report;

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

pub use self::report::Report;
use self::report::{Carrier, Route, Samples};
use super::Labelled;
use super::borrowed::Borrowed;
use super::load::{Ends, Measure};
use crate::site::{Lock, Site};
use crate::wait::PATIENCE;
use crate::workload::{PodSpec, Workload};
use crate::{
    Datapath, Error, IpFamily, KubeProxy, Lab, Namespace, Network, Options, Result, wait_for,
};

/// Many short turns, because a machine's speed wanders from one second to the next.
const ROUNDS: usize = 35;
const SLICE: Duration = Duration::from_millis(100);
/// Separate ports, so that one path's closed connections never stand in another's way.
const POD_PORT: u16 = 5001;
const SERVICE_PORT: u16 = 5002;

/// Measures the running lab, or else one that it starts and removes.
pub fn run(datapath: Option<Datapath>, progress: impl Fn(&str) + Sync) -> Result<Labelled<Report>> {
    let mut borrowed = Borrowed::default();
    let (lab, reference) = {
        let _lock = Lock::take()?;
        let lab = borrowed.lab(2, datapath, &progress)?;
        progress("Starting the reference network beside the lab");
        // An interrupted run leaves one.
        Site::Peer.destroy()?;
        let options = Options {
            nodes: 2,
            network: Network::Reference,
            kube_proxy: KubeProxy::Iptables,
            ip_family: lab.options.ip_family,
            mtu: lab.options.mtu,
            ..Options::default()
        };
        (lab, borrowed.start(Site::Peer, &options)?)
    };

    let workloads = [
        Workload::new(&lab, "bench")?,
        Workload::new(&reference, "bench")?,
    ];
    let mut paths = vec![veth(&lab.options)?];
    paths.extend(cluster_paths(&lab, &workloads[0], Carrier::Seine)?);
    paths.extend(cluster_paths(
        &reference,
        &workloads[1],
        Carrier::Reference,
    )?);
    // Puts the two networks' turns on a route next to each other.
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
                let rate = path.ends.measure(measure, SLICE);
                let rate =
                    rate.map_err(|error| Error::Failed(format!("{}: {error}", path.name())))?;
                samples.push(measure, path.carrier, path.route, rate);
            }
        }
        // Neither network always goes first.
        paths.reverse();
    }
    Labelled::new(&lab, samples.report(SLICE))
}

struct Path {
    carrier: Carrier,
    /// None for the veth pair.
    route: Option<Route>,
    ends: Ends,
}

impl Path {
    fn name(&self) -> String {
        match self.route {
            Some(route) => format!("{:?}, {route}", self.carrier),
            None => "the veth pair".into(),
        }
    }
}

fn veth(options: &Options) -> Result<Path> {
    let (client, server) = (Namespace::anonymous()?, Namespace::anonymous()?);
    let (near, far, suffix): (IpAddr, IpAddr, _) = match options.ip_family {
        IpFamily::Ipv6 => (
            [0xfd5e, 0, 0, 0x19, 0, 0, 0, 1].into(),
            [0xfd5e, 0, 0, 0x19, 0, 0, 0, 2].into(),
            "/64 nodad",
        ),
        _ => ([198, 19, 0, 1].into(), [198, 19, 0, 2].into(), "/24"),
    };
    let mtu = options.mtu;
    client.ip(&format!(
        "link add eth0 mtu {mtu} type veth peer name eth0 mtu {mtu} netns {}",
        server.path()
    ))?;
    for (namespace, address) in [(&client, near), (&server, far)] {
        namespace.ip(&format!(
            "address add {address}{suffix} dev eth0\nlink set eth0 up"
        ))?;
    }
    let address = SocketAddr::new(far, POD_PORT);
    let ends = Ends {
        client,
        server,
        listen: address,
        dial: address,
    };
    Ok(Path {
        carrier: Carrier::Veth,
        route: None,
        ends,
    })
}

fn cluster_paths(lab: &Lab, workload: &Workload, carrier: Carrier) -> Result<Vec<Path>> {
    let nodes = lab.nodes();
    let [client, near, far] = workload.pods([
        PodSpec {
            name: "client",
            node: nodes[0],
            app: "client",
        },
        PodSpec {
            name: "near",
            node: nodes[0],
            app: "near",
        },
        PodSpec {
            name: "far",
            node: nodes[1],
            app: "far",
        },
    ])?;
    let mut paths = Vec::new();
    for (server, direct, balanced) in [
        (near, Route::SameNodePod, Route::SameNodeService),
        (far, Route::AcrossNodesPod, Route::AcrossNodesService),
    ] {
        let own = server.addresses[0];
        let cluster_ip = workload.service(&server.name, &[SERVICE_PORT])?[0];
        for (route, address, port) in [
            (direct, own, POD_PORT),
            (balanced, cluster_ip, SERVICE_PORT),
        ] {
            let ends = Ends {
                client: client.network.clone(),
                server: server.network.clone(),
                listen: SocketAddr::new(own, port),
                dial: SocketAddr::new(address, port),
            };
            paths.push(Path {
                carrier,
                route: Some(route),
                ends,
            });
        }
    }
    Ok(paths)
}
