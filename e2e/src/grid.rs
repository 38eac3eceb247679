//! Three Namespaces of two Pods each, which one test at a time may put under policy.
//!
//! | Namespace | Labels | Pod `a` | Pod `b` |
//! |---|---|---|---|
//! | `$x` | `ns=x`, `team=red` | [`HOME`], `role=edge` | [`AWAY`] |
//! | `$y` | `ns=y`, `team=red` | [`AWAY`] | [`HOME`], `role=edge` |
//! | `$z` | `ns=z` | [`HOME`] | [`HOME`] |
//!
//! Each Namespace also has the label `grid=$grid`. A Pod `a` has the label `pod=a`, and a
//! ServiceAccount and a Service named `a`. Every Pod serves [`PORTS`]. Port 80 of `a` and port 81 of
//! `b` are named `web` for TCP and `dns` for UDP.

use std::net::SocketAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use seine_lab::{KubeProxy, Node};
use serde_json::{Value, json};

use crate::cluster::unique;
use crate::matrix::{Matrix, Outcome, Party, Port, SERVICE_OFFSET};
use crate::{AWAY, Cluster, HOME, Object, Objects, PodSpec, Server, Stack, eventually};

const PORTS: [u16; 3] = [80, 81, 82];
const NAMESPACES: [&str; 3] = ["x", "y", "z"];
const PODS: [(&str, &str, Node); 6] = [
    ("x", "a", HOME),
    ("x", "b", AWAY),
    ("y", "a", AWAY),
    ("y", "b", HOME),
    ("z", "a", HOME),
    ("z", "b", HOME),
];

/// The grids that no test is using. Pods are slow to start, so they are used again.
#[derive(Default)]
pub(crate) struct Spares(Mutex<Vec<Standing>>);

impl Spares {
    fn lock(&self) -> MutexGuard<'_, Vec<Standing>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Standing {
    name: String,
    parties: Vec<Party>,
    servers: Vec<Server>,
}

pub struct Grid<'a> {
    pub cluster: &'a Cluster,
    pub objects: &'a Objects<'a>,
    standing: &'a Standing,
}

impl Grid<'_> {
    /// Runs `test` on a grid where everything connects. A label that it sets stays.
    pub fn lend(cluster: &Cluster, test: impl FnOnce(&Grid) -> Result<()>) -> Result<()> {
        let spare = cluster.grids.lock().pop();
        let standing = spare.map_or_else(|| Standing::start(cluster), Ok)?;
        Objects::during(cluster, |objects| {
            let grid = Grid {
                cluster,
                objects,
                standing: &standing,
            };
            grid.wait_until_open().context("before the test")?;
            test(&grid)
        })?;
        cluster.grids.lock().push(standing);
        Ok(())
    }

    fn wait_until_open(&self) -> Result<()> {
        // An Allow that the last test deleted would not show in a matrix.
        for node in [HOME, AWAY] {
            eventually("the last test's policies to go", || {
                let rules = self.cluster.agent(node).rules()?;
                ensure!(
                    !rules.contains(&self.expand("$grid-")),
                    "{node} has\n{rules}"
                );
                Ok(())
            })?;
        }
        self.matrix().becomes(|_| Outcome::Connected)
    }

    /// Puts the Namespaces' names for `$x`, `$y` and `$z`, and the grid's for `$grid`. Names of
    /// cluster-wide objects should start with the last.
    pub fn expand(&self, text: &str) -> String {
        let name = &self.standing.name;
        let expand = |text: String, ns| text.replace(&format!("${ns}"), &format!("{name}-{ns}"));
        NAMESPACES.iter().fold(text.replace("$grid", name), expand)
    }

    /// [`Objects::apply`] after [`expand`](Self::expand).
    pub fn apply(&self, text: &str) -> Result<Vec<Object>> {
        self.objects.apply(&self.expand(text))
    }

    /// [`Cluster::kubectl`] after [`expand`](Self::expand).
    pub fn kubectl(&self, line: &str) -> Result<String> {
        self.cluster.kubectl(&self.expand(line))
    }

    /// Every pair of Pods, on TCP and UDP port 80.
    pub fn matrix(&self) -> Matrix {
        self.matrix_on(&[Port::Tcp(80), Port::Udp(80)])
    }

    pub fn matrix_on(&self, ports: &[Port]) -> Matrix {
        Matrix::among(&self.standing.parties, ports)
    }

    /// By a name such as `x/a`.
    pub fn party(&self, name: &str) -> &Party {
        let mut parties = self.standing.parties.iter();
        let party = parties.find(|party| party.name == name);
        party.unwrap_or_else(|| panic!("the grid has no Pod {name}"))
    }

    pub fn pod(&self, name: &str) -> &Stack {
        &self.party(name).stack
    }

    pub fn server(&self, pod: &str, port: u16) -> &Server {
        let (name, mut servers) = (format!("{pod}:{port}"), self.standing.servers.iter());
        let server = servers.find(|server| server.name == name);
        server.unwrap_or_else(|| panic!("the grid has no server {name}"))
    }

    /// What leads to a Pod's port: its own addresses, then its Service's.
    pub fn addresses(&self, name: &str, port: u16) -> Vec<SocketAddr> {
        let party = self.party(name);
        let own = party.stack.addresses.iter().map(|&ip| (ip, port));
        let cluster_ips = party.cluster_ips.iter();
        let service = cluster_ips.map(|&ip| (ip, port + SERVICE_OFFSET));
        own.chain(service).map(SocketAddr::from).collect()
    }
}

impl Standing {
    fn start(cluster: &Cluster) -> Result<Self> {
        let name = unique("grid");
        let protocols = match cluster.lab.options().kube_proxy {
            KubeProxy::Off => &["TCP", "UDP", "SCTP"][..],
            // It writes no rule at all if the kernel cannot match SCTP.
            _ => &["TCP", "UDP"],
        };
        let mut objects = Vec::from(NAMESPACES.map(|ns| namespace(&name, ns)));
        for (ns, pod, _) in PODS {
            let metadata = json!({"namespace": format!("{name}-{ns}"), "name": pod});
            objects
                .push(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}));
            objects.push(service(metadata, pod, protocols));
        }
        cluster.apply(&objects)?;
        let stacks = cluster.pods(PODS.map(|(ns, pod, node)| pod_spec(&name, ns, pod, node)))?;

        let (mut parties, mut servers) = (Vec::new(), Vec::new());
        for ((ns, pod, _), mut stack) in PODS.into_iter().zip(stacks) {
            stack.name = format!("{ns}/{pod}");
            let mut service = cluster.get(&format!("--namespace={name}-{ns} service/{pod}"))?;
            parties.push(Party {
                cluster_ips: serde_json::from_value(service["spec"]["clusterIPs"].take())?,
                ..Party::new(&stack.name, &stack)
            });
            for port in PORTS {
                servers.push(Server::on_port(&stack, port)?);
            }
        }
        Ok(Self {
            name,
            parties,
            servers,
        })
    }
}

fn namespace(grid: &str, ns: &str) -> Value {
    let mut labels = json!({"grid": grid, "ns": ns});
    if ns != "z" {
        labels["team"] = "red".into();
    }
    let metadata = json!({"name": format!("{grid}-{ns}"), "labels": labels});
    json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
}

fn service(metadata: Value, pod: &str, protocols: &[&str]) -> Value {
    let port = |protocol: &str, port: u16| {
        json!({
            "name": format!("{}-{port}", protocol.to_lowercase()),
            "protocol": protocol,
            "port": port + SERVICE_OFFSET,
            "targetPort": port,
        })
    };
    let ports = protocols
        .iter()
        .flat_map(|protocol| PORTS.map(|number| port(protocol, number)));
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": metadata,
        "spec": {
            "ipFamilyPolicy": "PreferDualStack",
            "selector": {"pod": pod},
            "ports": Vec::from_iter(ports),
        },
    })
}

fn pod_spec(grid: &str, ns: &str, pod: &str, node: Node) -> PodSpec {
    let mut labels = json!({"pod": pod});
    if matches!((ns, pod), ("x", "a") | ("y", "b")) {
        labels["role"] = "edge".into();
    }
    let named = if pod == "a" { 80 } else { 81 };
    PodSpec::new(pod, node)
        .in_namespace(&format!("{grid}-{ns}"))
        .with(json!({
            "metadata": {"name": pod, "labels": labels},
            "spec": {"serviceAccountName": pod},
        }))
        .container(json!({"ports": [
            {"name": "web", "protocol": "TCP", "containerPort": named},
            {"name": "dns", "protocol": "UDP", "containerPort": named},
        ]}))
}
