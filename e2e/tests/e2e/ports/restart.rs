//! Published ports and hostPorts outlive the agent, and come back after a reboot.

use std::io::ErrorKind;

use anyhow::{Result, anyhow, ensure};
use seine_e2e::Setup::{Dual, NoEncap};
use seine_e2e::{
    AWAY, Api, Cluster, Entrance, PodSpec, Server, Stack, Suite, eventually, repeating, unique,
    with_port,
};
use serde_json::Value;

use super::published::{Published, both, publishing, service_ports};
use super::range::is_reserved;
use super::ways::{self, free_host_port, kill_sandbox, mapping, next_sandbox};

pub fn register(suite: &mut Suite) {
    suite.alone(
        &[Dual],
        a_new_agent_keeps_the_survivors_ports_and_follows_what_it_missed,
    );
    suite.last(&[NoEncap], a_rebooted_node_gives_each_pod_its_old_ports);
}

/// A Pod on [`AWAY`] with one port published and another behind a hostPort.
struct Backend {
    pod: Stack,
    servers: [Server; 2],
    object: Value,
    published: Published,
    host_ports: Vec<Entrance>,
}

impl Backend {
    fn start<const N: usize>(cluster: &Cluster, stems: [&str; N]) -> Result<[Self; N]> {
        let (app, ports) = (unique("app"), [(); 2].map(|()| Server::free_port()));
        publishing(cluster, &app, service_ports(&ports[..1]))?;
        let numbers = stems.map(|stem| (stem, free_host_port()));
        let spec = |(stem, number)| {
            PodSpec::new(stem, AWAY)
                .app(&app)
                .container(mapping(number, ports[1]))
        };
        let mut backends = Vec::new();
        for (pod, (_, number)) in cluster.pods(numbers.map(spec))?.into_iter().zip(numbers) {
            let backend = Self {
                servers: [
                    Server::on_port(&pod, ports[0])?,
                    Server::on_port(&pod, ports[1])?,
                ],
                published: Published::becomes(cluster, &pod, &both(&ports[..1]))?,
                object: cluster.get(&format!("pod/{}", pod.name))?,
                host_ports: Entrance::each(&with_port(&cluster.lab.addresses(AWAY)?, number)),
                pod,
            };
            backend.answers(cluster)?;
            backends.push(backend);
        }
        backends
            .try_into()
            .map_err(|_| anyhow!("a backend is missing"))
    }

    fn answers(&self, cluster: &Cluster) -> Result<()> {
        self.published
            .works(&cluster.outside, &[&self.servers[0]])?;
        cluster.outside.enters(&self.host_ports, &self.servers[1])
    }

    /// Waits until it answers at its old ports from a new sandbox.
    fn comes_back(&mut self, cluster: &Cluster) -> Result<()> {
        self.pod = next_sandbox(cluster, &self.pod)?;
        for server in &mut self.servers {
            *server = Server::on_port(&self.pod, server.port)?;
        }
        eventually(&format!("{} to answer", self.pod.name), || {
            let now = Published::read(cluster, &self.pod)?;
            ensure!(now == self.published, "it has {:?}", now.text);
            self.answers(cluster)
        })
    }

    /// The annotations that it has had since it started, however briefly.
    fn history(&self, cluster: &Cluster) -> Result<Vec<Published>> {
        let versions = Api::connect(cluster)?.versions_since(&self.object)?;
        versions.iter().map(Published::on).collect()
    }

    fn closes(&self, cluster: &Cluster) -> Result<()> {
        self.published.closes(&cluster.outside)?;
        let refused = ErrorKind::ConnectionRefused;
        let mut frontends = self
            .host_ports
            .iter()
            .flat_map(|entrance| entrance.frontends());
        frontends
            .try_for_each(|(protocol, to)| cluster.outside.settles_on_error(protocol, to, refused))
    }
}

fn a_new_agent_keeps_the_survivors_ports_and_follows_what_it_missed(
    cluster: &Cluster,
) -> Result<()> {
    let agent = cluster.agent(AWAY);
    let [deleted, survivor, mut changed] =
        Backend::start(cluster, ["deleted", "survivor", "changed"])?;
    repeating(
        || survivor.answers(cluster),
        || {
            agent.freeze()?;
            // Only by force does the object go while its sandbox cannot.
            cluster.kubectl(&format!("delete pod {} --force", deleted.pod.name))?;
            kill_sandbox(cluster, &changed.pod)?;
            agent.restart()?;
            changed.comes_back(cluster)?;
            deleted.closes(cluster)
        },
    )?;
    for version in survivor.history(cluster)? {
        assert_eq!(version, survivor.published);
    }
    let node = cluster.node(AWAY)?;
    is_reserved(&node, &survivor.published)?;
    is_reserved(&node, &changed.published)
}

fn a_rebooted_node_gives_each_pod_its_old_ports(cluster: &Cluster) -> Result<()> {
    // With a gap before them, ports that were given out afresh would differ.
    let [gap] = Backend::start(cluster, ["gap"])?;
    let mut backends = Backend::start(cluster, ["a", "b", "c"])?;
    ways::delete(cluster, &gap.pod)?;
    gap.closes(cluster)?;

    cluster.lab.reboot(AWAY)?;
    cluster.lab.wait_ready()?;
    for backend in &mut backends {
        backend.comes_back(cluster)?;
        is_reserved(&cluster.node(AWAY)?, &backend.published)?;
        // It may be withdrawn while the ports do not work, but never names others.
        for version in backend.history(cluster)? {
            assert!(
                version == backend.published || version.text.is_none(),
                "{version:?}"
            );
        }
    }
    gap.closes(cluster)
}
