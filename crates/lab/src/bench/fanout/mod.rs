//! The fan-out benchmark: a real controller and API server, and many simulated agents.

mod crowd;
mod members;

use std::net::SocketAddr;

use seine_api::open_files;
use seine_api::protocol::client::Trust;
use seine_api::protocol::{CA_CONFIG_MAP, CA_KEY};
use serde_json::{Value, json};

use self::crowd::{Controller, Crowd};
use self::members::{Member, PEERS};
use super::borrowed::Borrowed;
use super::report::{Figure, Report, Target::AtMost};
use super::series::Series;
use super::writer::Writer;
use crate::api::Session;
use crate::component::{Component, Components};
use crate::error::Context;
use crate::usage::{MIB, Process, settle};
use crate::{Datapath, Host, Lab, Network, Node, Result};

const NODE: Node = Node(1);
const NAMESPACE: &str = "kube-system";
const ROUNDS: usize = 5;
const WRITES_A_ROUND: usize = 5;

#[derive(Default)]
struct Samples {
    write_seconds: Vec<f64>,
    reconnect_seconds: Vec<f64>,
    resident_mib: Vec<f64>,
}

pub fn run(datapath: Option<Datapath>, agents: u16, progress: impl Fn(&str)) -> Result<Report> {
    open_files::raise_limit().could_not("raise the limit on open files")?;
    let mut borrowed = Borrowed::default();
    progress("Starting a cluster");
    let lab = borrowed.single(Network::Seine, datapath)?;
    // They would fill the simulated Nodes with Pods, and then evict them.
    for program in ["kube-controller-manager", "kube-scheduler"] {
        lab.machine(Host::ControlPlane).stop(program)?;
    }
    let (session, mut members) = (Session::open(&lab)?, Vec::new());
    let sizes = [usize::from(agents) / 10, agents.into()];
    let mut samples = Vec::new();
    for size in sizes {
        progress(&format!("Measuring {size} agents"));
        members::grow_to(&session, &mut members, size)?;
        samples.push(measure(&lab, &session, &members)?);
    }

    let figure = |title, unit, of: fn(&Samples) -> &[f64], most: Option<f64>| {
        let [tenth, all] = [0, 1].map(|size| Series::of(of(&samples[size])));
        Figure::new(title, unit)
            .growth("growth", &tenth, &all)
            .with(format!("{} agents", sizes[0]), tenth, None)
            .with(format!("{} agents", sizes[1]), all, most.map(AtMost))
    };
    let figures = vec![
        figure(
            "From a write to Realized on every Node",
            "s",
            |it| &it.write_seconds,
            Some(1.0),
        ),
        figure(
            "All reconnect at once",
            "s",
            |it| &it.reconnect_seconds,
            Some(10.0),
        ),
        figure(
            "The controller's peak memory",
            "MiB",
            |it| &it.resident_mib,
            None,
        ),
    ];
    let note = format!(
        "{ROUNDS} rounds of a reconnection and {WRITES_A_ROUND} writes, to a policy with up to {PEERS} peers.\n\
         The agents write no kernel, and share the machine with the controller and the API server."
    );
    Report::new(Some(&lab), figures, note)
}

fn measure(lab: &Lab, session: &Session, members: &[Member]) -> Result<Samples> {
    let controller = find_controller(lab, session)?;
    let process = Process(Component::Controller.pid(lab, NODE)?);
    let connect = |before: Option<Crowd>| {
        let agents = members
            .iter()
            .cloned()
            .zip(members::tokens(session, members)?);
        settle()?;
        drop(before);
        Crowd::connect(lab.namespace(Host::Outside)?, &controller, agents.collect())
    };
    let (mut crowd, _) = connect(None)?;
    let mut writer = Writer::connect(lab, NAMESPACE, members.len())?;
    let (name, mut ports) = (&format!("spans-{}", members.len()), 1000..);
    writer.create(name, &allowing(ports.next()))?;

    let mut samples = Samples::default();
    for _ in 0..ROUNDS {
        let time;
        (crowd, time) = connect(Some(crowd))?;
        samples.reconnect_seconds.push(time.as_secs_f64());
        for _ in 0..WRITES_A_ROUND {
            settle()?;
            samples
                .write_seconds
                .push(writer.edit(name, &allowing(ports.next()))?.as_secs_f64());
        }
    }
    samples
        .resident_mib
        .push(process.peak_resident_bytes()? as f64 / MIB);
    writer.delete(name)?;
    Ok(samples)
}

fn find_controller(lab: &Lab, session: &Session) -> Result<Controller> {
    let map = session.get(&format!(
        "/api/v1/namespaces/{NAMESPACE}/configmaps/{CA_CONFIG_MAP}"
    ))?;
    let trust = map["data"][CA_KEY].as_str().and_then(Trust::new);
    let components = Components::fetch(lab)?;
    let port = components
        .on(Component::Controller, NODE)
        .map(|it| it.api_port as u16);
    let (trust, port) = trust
        .zip(port)
        .ok_or("it has no Pod or no CA")
        .could_not("find the controller")?;
    Ok(Controller {
        address: SocketAddr::new(lab.addresses(NODE)?[0], port),
        trust,
    })
}

fn allowing(port: Option<u16>) -> Value {
    json!({
        "priority": 1,
        "appliedTo": [{"podSelector": {"matchLabels": {"app": "simulated"}}}],
        "ingress": [{
            "action": "Allow",
            "from": [{"podSelector": {"matchLabels": {"peer": "true"}}}],
            "ports": [{"protocol": "TCP", "port": port}],
        }],
    })
}
