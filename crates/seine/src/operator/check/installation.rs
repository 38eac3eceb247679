//! `seine check installation`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use k8s_openapi::api::core::v1::{Namespace, Service};
use regex::bytes::{Regex, RegexBuilder};
use seine_agent::port_annotation;
use seine_api::config::AgentConfig;
use seine_api::crd;
use seine_model::Protocol;
use serde_json::json;

use super::probe::{Dialled, Greeting, How, SMALL};
use super::stage::{Actor, Cast, OTHER_PORT, PORT, SERVICE_PORT, Stage, suffix};
use super::{Check, Outcome, installed_image, within};
use crate::operator::api::{code_of, resource};
use crate::operator::output::complain;
use crate::operator::session::Session;
use crate::operator::{Misuse, duration, interruption, progress, status};

/// Many packets of TCP, and several fragments of UDP.
const LARGE: usize = 8000;

#[derive(clap::Args)]
pub struct Args {
    /// Only the checks whose names match this regular expression
    #[arg(long, value_name = "REGEX", value_parser = |text: &str| RegexBuilder::new(text).unicode(false).build())]
    run: Option<Regex>,
    /// Seine's image, for the Pods [default: the agents']
    #[arg(long, value_name = "IMAGE")]
    test_image: Option<String>,
    /// How long a policy, a Service or an Egress may take to work
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = duration)]
    network_policy_delay: Duration,
    /// How long the Pods may take to start, and to go
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = duration)]
    timeout: Duration,
    /// A host beyond the cluster, with no NAT on the way, that runs `seine probe serve PORT`
    #[arg(long, value_name = "ADDRESS:PORT")]
    outside: Option<SocketAddr>,
}

#[derive(Clone, Copy)]
enum Feature {
    SameNode,
    AcrossNodes,
    LargePackets,
    NodeToPod,
    ClusterIp,
    ApiServer,
    NodePort,
    NodePortLocal,
    Outside,
    Egress,
    KubernetesPolicy,
    AntreaPolicy,
}

/// Those that change what the others would see come last.
const FEATURES: [(&str, Feature); 12] = [
    ("pod-to-pod-intranode", Feature::SameNode),
    ("pod-to-pod-internode", Feature::AcrossNodes),
    ("pod-to-pod-large-packets", Feature::LargePackets),
    ("node-to-pod", Feature::NodeToPod),
    ("pod-to-service", Feature::ClusterIp),
    ("pod-to-api-server", Feature::ApiServer),
    ("node-port", Feature::NodePort),
    ("node-port-local", Feature::NodePortLocal),
    ("pod-to-outside", Feature::Outside),
    ("egress", Feature::Egress),
    ("kubernetes-network-policy", Feature::KubernetesPolicy),
    ("antrea-network-policy", Feature::AntreaPolicy),
];

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Skip(&'static str);

struct Trial<'a> {
    stage: &'a Stage<'a>,
    cast: Cast,
    config: &'a AgentConfig,
    args: &'a Args,
}

fn at(addresses: &[IpAddr], port: u16) -> Vec<SocketAddr> {
    addresses
        .iter()
        .map(|it| SocketAddr::new(*it, port))
        .collect()
}

fn like(addresses: &[IpAddr], other: SocketAddr) -> Option<IpAddr> {
    addresses
        .iter()
        .copied()
        .find(|it| it.is_ipv4() == other.is_ipv4())
}

impl Trial<'_> {
    /// Dials until the result is as wanted.
    async fn until(
        &self,
        from: &Actor,
        how: How,
        to: SocketAddr,
        size: usize,
        wanted: impl Fn(&Dialled) -> bool,
    ) -> Result<Dialled> {
        within(self.args.network_policy_delay, async || {
            let dialled = self.stage.dial(from, how, to, size).await?;
            let result = match &dialled {
                _ if wanted(&dialled) => return Ok(dialled),
                Dialled::Reached(Greeting { server, saw }) => {
                    format!("reached {server}, which saw {saw}")
                }
                Dialled::Connected => "connected".to_owned(),
                Dialled::Refused => "was refused".to_owned(),
                Dialled::Silence => "got no answer".to_owned(),
                Dialled::Failed(error) => format!("failed: {error}"),
            };
            let how = if how == How::Udp { "UDP" } else { "TCP" };
            bail!(
                "{how} from {} on {} to {to} {result}; `seine watch` shows any drop",
                from.name,
                from.node
            )
        })
        .await
    }

    /// Over TCP and UDP, at each address. `keeps_address` is whether the server must see the client's.
    async fn reach(
        &self,
        from: &Actor,
        addresses: &[SocketAddr],
        size: usize,
        keeps_address: bool,
    ) -> Result<String> {
        let mut first = None;
        for (to, how) in addresses
            .iter()
            .flat_map(|to| [(*to, How::Tcp), (*to, How::Udp)])
        {
            let is_right = |it: &Dialled| matches!(it, Dialled::Reached(it) if !keeps_address || from.addresses.contains(&it.saw));
            first.get_or_insert((to, self.until(from, how, to, size, is_right).await?));
        }
        let Some((to, Dialled::Reached(Greeting { server, saw }))) = first else {
            bail!("there is no address to dial");
        };
        Ok(format!(
            "{} on {} dialled {to} and reached {server}, which saw {saw}",
            from.name, from.node
        ))
    }

    fn two_nodes(&self) -> Result<(), Skip> {
        match self.cast.far.node == self.cast.client.node {
            true => Err(Skip("it needs two Nodes")),
            false => Ok(()),
        }
    }

    fn outside(&self) -> Result<SocketAddr, Skip> {
        (self.args.outside).ok_or(Skip("it needs a host beyond the cluster: see --outside"))
    }

    async fn check(&self, feature: Feature) -> Result<String> {
        let Cast {
            client,
            near,
            far,
            host,
            cluster_ips,
            node_port,
        } = &self.cast;
        match feature {
            Feature::SameNode => {
                self.reach(client, &at(&near.addresses, PORT), SMALL, true)
                    .await
            }
            Feature::AcrossNodes => {
                self.two_nodes()?;
                self.reach(client, &at(&far.addresses, PORT), SMALL, true)
                    .await
            }
            Feature::LargePackets => {
                self.reach(client, &at(&far.addresses, PORT), LARGE, true)
                    .await?;
                Ok(format!(
                    "{LARGE} bytes went to {} and back, over TCP and UDP",
                    far.node
                ))
            }
            Feature::NodeToPod => {
                let both = at(&[&near.addresses[..], &far.addresses].concat(), PORT);
                self.reach(host, &both, SMALL, false).await
            }
            Feature::ClusterIp => {
                self.reach(client, &at(cluster_ips, SERVICE_PORT), SMALL, true)
                    .await
            }
            Feature::ApiServer => self.api_server().await,
            Feature::NodePort => {
                let served = cluster_ips
                    .iter()
                    .filter_map(|it| like(&far.node_addresses, (*it, 0).into()));
                self.reach(host, &at(&Vec::from_iter(served), *node_port), SMALL, false)
                    .await
            }
            Feature::NodePortLocal => self.node_port_local().await,
            Feature::Outside => self.reach(client, &[self.outside()?], SMALL, false).await,
            Feature::Egress => self.egress().await,
            Feature::KubernetesPolicy => self.kubernetes_policy().await,
            Feature::AntreaPolicy => self.antrea_policy().await,
        }
    }

    async fn api_server(&self) -> Result<String> {
        let service = self
            .stage
            .api
            .get(&resource::<Service>(), Some("default"), "kubernetes")
            .await?;
        let spec = &service.context("there is no Service default/kubernetes")?["spec"];
        let address = spec["clusterIP"].as_str().unwrap_or_default().parse()?;
        let to = SocketAddr::new(
            address,
            spec["ports"][0]["port"]
                .as_u64()
                .unwrap_or(443)
                .try_into()?,
        );
        self.until(&self.cast.client, How::Connect, to, 0, |it| {
            *it == Dialled::Connected
        })
        .await?;
        Ok(format!("client connected to {to}"))
    }

    async fn node_port_local(&self) -> Result<String> {
        ensure!(
            self.config.node_port_local.is_some(),
            Skip("nodePortLocal.enable is off")
        );
        let Cast { far, host, .. } = &self.cast;
        let annotated = within(self.args.network_policy_delay, async || {
            let pod = self.stage.pod(far.name).await?;
            let text = pod["metadata"]["annotations"][port_annotation::KEY].as_str();
            let entries =
                port_annotation::parse(text.context("the Pod got no annotation: see its Events")?);
            let entry = entries.iter().find(|it| it.protocol == Protocol::Tcp);
            let entry = entry.context("its annotation has no TCP port")?;
            Ok(SocketAddr::new(entry.node_ip, entry.node_port))
        });
        let to = annotated.await?;
        self.until(
            host,
            How::Tcp,
            to,
            SMALL,
            |it| matches!(it, Dialled::Reached(it) if it.server == far.name),
        )
        .await?;
        Ok(format!(
            "{} dialled {to}, from the annotation of far, and reached it",
            host.node
        ))
    }

    /// A static Egress with the other Node's own address, so that it needs no pool.
    async fn egress(&self) -> Result<String> {
        ensure!(self.config.egress.is_some(), Skip("Egress is off"));
        self.two_nodes()?;
        let (outside, Stage { api, namespace, .. }) = (self.outside()?, self.stage);
        let Cast { client, far, .. } = &self.cast;
        let address =
            like(&far.node_addresses, outside).context("the Node has no address of that family")?;
        let owner = api
            .get(&resource::<Namespace>(), None, namespace)
            .await?
            .unwrap_or_default();
        let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace, "uid": owner["metadata"]["uid"]});
        let applied_to = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}}});
        api.create(&json!({
            "apiVersion": "crd.antrea.io/v1beta1",
            "kind": "Egress",
            "metadata": {"name": namespace, "ownerReferences": [owner]},
            "spec": {"appliedTo": applied_to, "egressIP": address},
        }))
        .await?;
        let seen = self
            .until(
                client,
                How::Tcp,
                outside,
                SMALL,
                |it| matches!(it, Dialled::Reached(it) if it.saw == address),
            )
            .await;
        api.delete(&resource::<crd::Egress>(), None, namespace)
            .await?;
        seen.map(|_| {
            format!(
                "client on {} left from {address} on {}",
                client.node, far.node
            )
        })
    }

    async fn kubernetes_policy(&self) -> Result<String> {
        let Cast { client, far, .. } = &self.cast;
        let (open, shut) = (at(&far.addresses, PORT), at(&far.addresses, OTHER_PORT));
        self.reach(client, &shut, SMALL, true).await?;
        let ports = ["TCP", "UDP"].map(|protocol| json!({"protocol": protocol, "port": PORT}));
        let spec = json!({"podSelector": {"matchLabels": {"name": far.name}}, "ingress": [{"ports": ports}]});
        let metadata = self.stage.metadata("one-port");
        let policy = json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
        self.stage.api.create(&policy).await?;
        for to in shut {
            self.until(client, How::Tcp, to, SMALL, |it| *it == Dialled::Silence)
                .await?;
        }
        self.reach(client, &open, SMALL, true).await?;
        Ok(format!(
            "port {OTHER_PORT} stopped answering, and port {PORT} did not"
        ))
    }

    async fn antrea_policy(&self) -> Result<String> {
        let (Cast { client, near, .. }, Stage { api, namespace, .. }) = (&self.cast, self.stage);
        let (open, shut) = (at(&near.addresses, PORT), at(&near.addresses, OTHER_PORT));
        self.reach(client, &shut, SMALL, true).await?;
        let spec = json!({
            "priority": 1,
            "appliedTo": [{"podSelector": {"matchLabels": {"name": near.name}}}],
            "ingress": [{"action": "Reject", "ports": [{"port": OTHER_PORT}]}],
        });
        let metadata = self.stage.metadata("reject");
        let policy = json!({"apiVersion": "crd.antrea.io/v1beta1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec});
        match api.create(&policy).await {
            Err(error) if error.to_string().contains("AntreaPolicy") => {
                bail!(Skip("the AntreaPolicy gate is off"))
            }
            created => drop(created?),
        }
        within(self.args.network_policy_delay, async || {
            let policy = api
                .get(&resource::<crd::NetworkPolicy>(), Some(namespace), "reject")
                .await?;
            let status = &policy.unwrap_or_default()["status"];
            ensure!(
                status["phase"] == "Realized",
                "the policy did not become Realized: {status}"
            );
            Ok(())
        })
        .await?;
        for to in shut {
            let first = self.stage.dial(client, How::Tcp, to, SMALL).await?;
            ensure!(
                first == Dialled::Refused,
                "the policy is Realized, but dialling {to} gave {first:?}"
            );
        }
        self.reach(client, &open, SMALL, true).await?;
        Ok(format!(
            "once it was Realized, port {OTHER_PORT} was refused and port {PORT} was not"
        ))
    }
}

async fn perform(
    trial: Trial<'_>,
    features: &[(&str, Feature)],
    progress: &ProgressBar,
) -> Vec<Check> {
    let mut checks = Vec::new();
    for (name, feature) in features {
        progress.set_message(format!("Checking {name}"));
        checks.push(match trial.check(*feature).await {
            Err(error) if error.is::<Skip>() => {
                Check::new(name, Outcome::Skipped, error.to_string())
            }
            finding => Check::of(name, finding.map_err(|error| format!("{error:#}"))),
        });
        progress.inc(1);
    }
    checks
}

pub async fn run(session: &Session, args: Args) -> Result<Vec<Check>> {
    let is_wanted = |name: &str| {
        args.run
            .as_ref()
            .is_none_or(|it| it.is_match(name.as_bytes()))
    };
    let features = Vec::from_iter(FEATURES.into_iter().filter(|(name, _)| is_wanted(name)));
    if features.is_empty() && !is_wanted("status") {
        let names = FEATURES.map(|(name, _)| name).join(", ");
        return Err(Misuse(format!("--run matches no check; they are status, {names}")).into());
    }
    ensure!(
        session.beside.is_none(),
        "this command makes Pods, so run it with a kubeconfig"
    );
    let (api, config) = (session.api().await?, session.agent_config().await?);
    let mut status = status::gather(session).await?;
    if is_wanted("status") && !status.healthy {
        // Just after a rollout, agents are still finding the new leader.
        let settled = within(args.network_policy_delay, async || {
            let now = status::gather(session).await?;
            ensure!(now.healthy, "it has problems");
            Ok(now)
        });
        status = settled.await.unwrap_or(status);
    }
    let mut checks = Vec::from_iter(is_wanted("status").then(|| {
        Check::of(
            "status",
            match status.problems.first() {
                None => Ok(format!(
                    "the controllers and {} agents are well",
                    status.agents.len()
                )),
                Some(first) => Err(format!("{first}; `seine status` has all problems")),
            },
        )
    }));
    if features.is_empty() {
        return Ok(checks);
    }
    let ready = status
        .agents
        .iter()
        .filter(|it| it.status.as_ref().is_some_and(|it| it.ready));
    let nodes = Vec::from_iter(ready.map(|it| it.node.as_str()));
    let home = nodes
        .first()
        .context("no agent is ready; see `seine status`")?;
    let image = args.test_image.clone().or(installed_image(session).await?);
    let stage = Stage {
        api,
        namespace: format!("seine-check-{}", suffix()),
        image: image.context("the agents have no image")?,
        patience: args.timeout,
    };

    let progress = progress::counting("Starting the Pods", features.len());
    let work = async {
        let cast = stage.open(home, nodes.get(1).unwrap_or(home)).await?;
        anyhow::Ok(
            perform(
                Trial {
                    stage: &stage,
                    cast,
                    config: &config,
                    args: &args,
                },
                &features,
                &progress,
            )
            .await,
        )
    };
    let interrupted = interruption()?;
    let done = tokio::select! {
        done = work => Some(done),
        () = interrupted => None,
    };
    progress.set_message(format!("Deleting the Namespace {}", stage.namespace));
    let interrupted = interruption()?;
    let closed = tokio::select! {
        closed = stage.close() => closed,
        () = interrupted => bail!("interrupted; the Namespace {} may remain", stage.namespace),
    };
    let closed = closed.with_context(|| format!("the Namespace {} remains", stage.namespace));
    let Some(done) = done else {
        closed.context("interrupted")?;
        bail!("interrupted; its Namespace is deleted");
    };
    match done {
        Ok(done) => checks.extend(done),
        Err(error) if code_of(&error) == Some(403) => {
            // A caller who could not make it cannot delete it either.
            if let Some(left) = closed.err().filter(|it| code_of(it) != Some(403)) {
                complain(format_args!("{left:#}"));
            }
            return Err(error);
        }
        Err(error) => checks.push(Check::new(
            "pods-start",
            Outcome::Failed,
            format!("{error:#}"),
        )),
    }
    if let Err(error) = closed {
        checks.push(Check::new(
            "clean-up",
            Outcome::Failed,
            format!("{error:#}"),
        ));
    }
    Ok(checks)
}
