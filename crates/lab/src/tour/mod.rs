//! The tour: each feature at work on the running lab, with what was observed.
//!
//! Clients and servers are real sockets in the network namespaces of real Pods.

mod egress;
mod outside;
mod policy;
mod restart;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::echo::{self, Greeting, PORT, Server, TIMEOUT};
use crate::error::Context;
use crate::workload::{Pod, PodSpec, Workload};
use crate::{Error, Host, KubeProxy, Lab, Namespace, Network, Result, chart, process, wait_for};

/// How long a new Service may take to reach a Node.
const PROPAGATION: Duration = Duration::from_secs(30);
/// Enough that a fair choice between two endpoints never misses one.
const SPREAD_CONNECTIONS: usize = 100;

/// Runs the tour, giving `say` a line for each step. Stops at the first step that fails.
pub fn run(lab: &Lab, say: impl Fn(&str)) -> Result<()> {
    let nodes = lab.nodes();
    let &home = nodes
        .first()
        .ok_or_else(|| Error::Invalid("the lab has no Node".into()))?;
    let away = nodes.get(1).copied().unwrap_or(home);
    let values = match lab.options.network {
        Network::Seine => chart::installed_values(lab)?,
        Network::Reference => Value::Null,
    };

    let workload = Workload::new(lab, "tour")?;
    let web = workload.service("web", &[PORT])?;
    let own = workload.service("client", &[PORT])?;
    let empty = workload.service("empty", &[PORT])?;
    let [client, near, far] = workload.pods([
        PodSpec {
            name: "client",
            node: home,
            app: "client",
        },
        PodSpec {
            name: "web-1",
            node: home,
            app: "web",
        },
        PodSpec {
            name: "web-2",
            node: away,
            app: "web",
        },
    ])?;
    let outside = lab.namespace(Host::Outside)?;
    let _servers = [&client, &near, &far]
        .into_iter()
        .map(|pod| Server::start(&pod.network, &pod.name, PORT, &pod.addresses))
        .collect::<Result<Vec<_>>>()?;

    let tour = Tour {
        lab,
        values,
        client,
        say: &say,
    };
    let client = &tour.client;
    tour.step("Pods get addresses", || {
        tour.addresses([client, &near, &far])
    })?;
    tour.each("Pod to Pod on a Node", &near.addresses, |to| {
        tour.pod_to_pod(&near, to)
    })?;
    if away == home {
        tour.skip("Pod to Pod across Nodes", "the lab has one Node");
    } else {
        tour.each("Pod to Pod across Nodes", &far.addresses, |to| {
            tour.pod_to_pod(&far, to)
        })?;
    }
    tour.each("Node to Pod", &far.addresses, |to| {
        let Greeting { server, source } = greet(&lab.namespace(home)?, to)?;
        expect(
            server == far.name,
            format!("{home} reached {server} on {away}, as {source}"),
        )
    })?;
    tour.each("Pod to outside", &lab.addresses(Host::Outside)?, |to| {
        tour.to_outside(&outside, to)
    })?;

    let mut steady = far.addresses[0];
    if tour.has_proxy() {
        tour.each("ClusterIP", &web, |to| tour.spread(to))?;
        if tour.api_is_skipped() {
            tour.skip(
                "The kubernetes Service",
                "skipServices leaves it to kube-proxy, which is off",
            );
        } else {
            tour.step("The kubernetes Service", || tour.api())?;
        }
        tour.each("Hairpin", &own, |to| tour.hairpin(to))?;
        tour.each("No endpoint", &empty, |to| tour.refusal(to))?;
        steady = web[0];
    } else {
        tour.skip("Services", "Seine's proxy and kube-proxy are both off");
    }
    outside::show(&tour, &workload, &web, &far)?;
    if lab.options.network == Network::Reference {
        tour.skip("Policy", "the reference network has none");
    } else if !chart::has_policies(&tour.values) {
        tour.skip("Policy", "the AntreaPolicy gate is off");
    } else {
        policy::show(&tour, &workload, &near, &far)?;
    }
    match lab.options.network {
        Network::Seine => tour.step("Killing the agent", || {
            restart::under_traffic(lab, client, &far, steady)
        })?,
        Network::Reference => tour.skip("Killing the agent", "the reference network has none"),
    }
    if lab.options.network == Network::Reference {
        tour.skip("Egress", "the reference network has none");
    } else if let Some(why) = crate::egress::ruled_out(lab, &tour.values) {
        tour.skip("Egress", why);
    } else {
        egress::show(&tour, &workload, &far)?;
    }
    Ok(())
}

struct Tour<'a> {
    lab: &'a Lab,
    /// The release's Helm values.
    values: Value,
    client: Pod,
    say: &'a dyn Fn(&str),
}

/// What was observed, as a success or a failure.
fn expect(good: bool, observed: String) -> Result<String> {
    if good {
        Ok(observed)
    } else {
        Err(Error::Failed(observed))
    }
}

fn greet(from: &Namespace, to: IpAddr) -> Result<Greeting> {
    greet_at(from, SocketAddr::new(to, PORT))
}

fn greet_at(from: &Namespace, to: SocketAddr) -> Result<Greeting> {
    let (_, greeting) = from
        .run(|| echo::dial(to))?
        .could_not(format_args!("reach {to}"))?;
    Ok(greeting)
}

/// The one of `addresses` in the family of `other`.
fn matching(addresses: &[IpAddr], other: IpAddr) -> Option<IpAddr> {
    addresses
        .iter()
        .copied()
        .find(|address| address.is_ipv4() == other.is_ipv4())
}

impl Tour<'_> {
    fn line(&self, verdict: &str, title: &str, detail: &str) {
        (self.say)(&format!("{verdict:<4}  {title:<24} {detail}"));
    }

    fn skip(&self, title: &str, why: &str) {
        self.line("skip", title, why);
    }

    fn step(&self, title: &str, observe: impl FnOnce() -> Result<String>) -> Result<()> {
        match observe() {
            Ok(observed) => {
                self.line("ok", title, &observed);
                Ok(())
            }
            Err(error) => {
                self.line("FAIL", title, &error.to_string());
                Err(Error::Failed(format!("the tour failed at \"{title}\"")))
            }
        }
    }

    /// A step for each IP family.
    fn each(
        &self,
        title: &str,
        addresses: &[IpAddr],
        observe: impl Fn(IpAddr) -> Result<String>,
    ) -> Result<()> {
        addresses
            .iter()
            .try_for_each(|&address| self.step(title, || observe(address)))
    }

    fn has_proxy(&self) -> bool {
        self.lab.options.kube_proxy != KubeProxy::Off
            || (self.values["antreaProxy"]["enable"] == true
                && self.values["featureGates"]["AntreaProxy"] != false
                && self.values["antreaProxy"]["serviceProxyName"]
                    .as_str()
                    .is_none_or(str::is_empty))
    }

    fn api_is_skipped(&self) -> bool {
        let address = self.lab.options.ip_family.api_cluster_ip().to_string();
        let mut skipped = self.values["antreaProxy"]["skipServices"]
            .as_array()
            .into_iter()
            .flatten();
        self.lab.options.kube_proxy == KubeProxy::Off
            && skipped.any(|entry| entry == "default/kubernetes" || *entry == address)
    }

    fn addresses(&self, pods: [&Pod; 3]) -> Result<String> {
        let families = self.lab.options.ip_family.pod_ranges().len();
        let described = pods.map(|pod| {
            let addresses: Vec<_> = pod.addresses.iter().map(IpAddr::to_string).collect();
            format!("{} {} on {}", pod.name, addresses.join(" "), pod.node)
        });
        expect(
            pods.iter().all(|pod| pod.addresses.len() == families),
            described.join(", "),
        )
    }

    fn pod_to_pod(&self, pod: &Pod, to: IpAddr) -> Result<String> {
        let Greeting { server, source } = greet(&self.client.network, to)?;
        expect(
            server == pod.name && self.client.addresses.contains(&source),
            format!("client reached {server} at {to}, which saw {source}"),
        )
    }

    fn to_outside(&self, outside: &Namespace, to: IpAddr) -> Result<String> {
        let client = &self.client;
        if self.values["noSNAT"] == true {
            // `outside` has no route back to a Pod, so this goes one way.
            let source = self.datagram_source(outside, to)?;
            let observed =
                format!("outside saw {source}; with noSNAT that is the Pod's own address");
            return expect(client.addresses.contains(&source), observed);
        }
        let server = Server::start(outside, "outside", 0, &[to])?;
        let to = server.addresses[0];
        let (_, Greeting { source, .. }) = client
            .network
            .run(|| echo::dial(to))?
            .could_not(format_args!("reach {to}"))?;
        if Some(source) == matching(&self.lab.addresses(client.node)?, source) {
            return Ok(format!(
                "outside saw {source}, the address of {}",
                client.node
            ));
        }
        Err(Error::Failed(format!(
            "outside saw {source}, not the address of {}",
            client.node
        )))
    }

    fn datagram_source(&self, outside: &Namespace, to: IpAddr) -> Result<IpAddr> {
        let action = "send a datagram to outside";
        let from = matching(&self.client.addresses, to).unwrap_or(to);
        let receiver = outside
            .run(|| UdpSocket::bind((to, 0)))?
            .could_not(action)?;
        let sender = self
            .client
            .network
            .run(|| UdpSocket::bind((from, 0)))?
            .could_not(action)?;
        let source = receiver.set_read_timeout(Some(TIMEOUT)).and_then(|()| {
            sender.send_to(b"hello", receiver.local_addr()?)?;
            Ok(receiver.recv_from(&mut [0; 8])?.1.ip())
        });
        source.could_not(action)
    }

    fn spread(&self, to: IpAddr) -> Result<String> {
        let from = &self.client.network;
        for name in ["web-1", "web-2"] {
            wait_for(&format!("{name} to answer at {to}"), PROPAGATION, || {
                let server = greet(from, to)?.server;
                expect(server == name, format!("{server} answered"))
            })?;
        }
        let mut counts = BTreeMap::<String, usize>::new();
        for _ in 0..SPREAD_CONNECTIONS {
            *counts.entry(greet(from, to)?.server).or_default() += 1;
        }
        let shares: Vec<_> = counts
            .iter()
            .map(|(server, count)| format!("{count} to {server}"))
            .collect();
        let observed = format!(
            "{SPREAD_CONNECTIONS} connections to {to}: {}",
            shares.join(", ")
        );
        expect(counts.len() == 2, observed)
    }

    fn api(&self) -> Result<String> {
        let address = SocketAddr::new(self.lab.options.ip_family.api_cluster_ip(), 443);
        let mut get = self.lab.kubectl().command()?;
        get.args(["get", "--raw=/version", "--request-timeout=10s"])
            .arg(format!("--server=https://{address}"))
            .env("NO_PROXY", "*");
        let answer = self.client.network.run(|| process::run(&mut get, ""))??;
        let answer: Value =
            serde_json::from_str(&answer).could_not("parse the API server's version")?;
        let version = answer["gitVersion"].as_str().unwrap_or_default();
        expect(
            !version.is_empty(),
            format!("client asked {address} and Kubernetes {version} answered"),
        )
    }

    fn hairpin(&self, to: IpAddr) -> Result<String> {
        let Greeting { server, source } =
            wait_for(&format!("an answer at {to}"), PROPAGATION, || {
                greet(&self.client.network, to)
            })?;
        expect(
            server == self.client.name,
            format!("client dialled {to} and reached {server}, as {source}"),
        )
    }

    fn refusal(&self, to: IpAddr) -> Result<String> {
        let address = SocketAddr::new(to, PORT);
        wait_for(&format!("a refusal from {to}"), PROPAGATION, || {
            let start = Instant::now();
            match self.client.network.run(|| echo::dial(address))? {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(format!(
                    "{to} refused the connection in {:.1?}",
                    start.elapsed()
                )),
                Err(error) => Err(Error::Failed(error.to_string())),
                Ok((_, greeting)) => Err(Error::Failed(format!("{} answered", greeting.server))),
            }
        })
    }
}
