//! `seine explain`. It works from the API's objects, with the code that the controller and the
//! agents read them by, so it asks no Node and can answer for policies that do not exist yet.

pub mod policies;
pub mod route;
mod target;
mod trace;
mod world;

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use k8s_openapi::api::core::v1 as core;
use seine_api::query::{Name, Verdict};
use seine_controller::project;
use seine_model::{DualStack, Family, Protocol};

use self::policies::Policies;
use self::route::{Explanation, Route};
use self::target::{Carrier, Destination, Port, Target};
use self::trace::{Client, Tracer};
use self::world::{Need, World};
use super::api::{Among, Api};
use super::session::Session;
use super::{Ending, Misuse, progress, words};

#[derive(clap::Args)]
pub struct Args {
    /// NAMESPACE/POD, svc/NAMESPACE/NAME for each of its endpoints, or an address
    source: String,
    /// NAMESPACE/POD, svc/NAMESPACE/NAME or an address, and then :PORT or :PORT/PROTOCOL
    #[arg(value_name = "DESTINATION:PORT")]
    destination: String,
    /// Answer as if the policies, Tiers and groups in this file or folder were applied
    #[arg(short, long, value_name = "FILE")]
    filename: Vec<PathBuf>,
    /// [default: tcp]
    #[arg(long, ignore_case = true)]
    protocol: Option<Carrier>,
    /// The client's port, which matters to a rule that names source ports
    #[arg(long, value_name = "PORT", default_value_t = 49152)]
    source_port: u16,
    /// Use IPv6 where both ends have both families
    #[arg(short = '6', long)]
    ipv6: bool,
}

pub async fn find_pod(api: &Api, name: &Name) -> Result<core::Pod> {
    let found = api
        .list(Among::namespace(&name.namespace).named(&name.name))
        .await?;
    let found = found.into_iter().next();
    found.with_context(|| format!("there is no Pod {name}; write a Pod as NAMESPACE/NAME, and a Service as svc/NAMESPACE/NAME"))
}

/// A target, with its object if it is a Pod.
struct End {
    target: Target,
    pod: Option<core::Pod>,
}

impl End {
    async fn find(api: &Api, target: Target) -> Result<Self> {
        let pod = match &target {
            Target::Pod(name) => Some(find_pod(api, name).await?),
            _ => None,
        };
        Ok(Self { target, pod })
    }

    fn service<'a>(&self, world: &'a World) -> Result<Option<&'a core::Service>> {
        let Target::Service(name) = &self.target else {
            return Ok(None);
        };
        Ok(Some(
            world
                .service(name)
                .with_context(|| format!("there is no Service {name}"))?,
        ))
    }

    /// Those that it is dialled at.
    fn addresses(&self, world: &World) -> Result<Vec<IpAddr>> {
        let addresses = match (&self.target, self.service(world)?, &self.pod) {
            (Target::Address(address), ..) => vec![*address],
            (_, Some(service), _) => {
                let frontends = project::service(service).frontends.into_iter();
                Vec::from_iter(DualStack::from_iter(frontends.map(|it| it.address.ip())).iter())
            }
            (.., pod) => {
                let status = pod.iter().flat_map(|it| &it.status);
                let running = status
                    .filter(|it| !matches!(it.phase.as_deref(), Some("Succeeded" | "Failed")));
                let listed = running.flat_map(|it| it.pod_ips.iter().flatten());
                listed.filter_map(|it| it.ip.parse().ok()).collect()
            }
        };
        match &self.target {
            _ if !addresses.is_empty() => Ok(addresses),
            Target::Service(name) => {
                bail!("the Service {name} has no ClusterIP and port; name one of its Pods")
            }
            target => bail!("the Pod {target} has no address, as it is not running"),
        }
    }

    fn port(&self, world: &World, port: &Port, protocol: Protocol) -> Result<u16> {
        let known: Vec<(Option<&String>, i32)> = match (self.service(world)?, &self.pod, port) {
            (Some(service), ..) => {
                let ports = service.spec.iter().flat_map(|it| it.ports.iter().flatten());
                let ports =
                    ports.filter(|it| it.protocol.as_deref().unwrap_or("TCP") == protocol.name());
                ports.map(|it| (it.name.as_ref(), it.port)).collect()
            }
            (.., Port::Number(number)) => return Ok(*number),
            (_, pod, _) => {
                let ports = pod
                    .iter()
                    .flat_map(|pod| world::container_ports(pod, protocol));
                ports
                    .map(|it| (it.name.as_ref(), it.container_port))
                    .collect()
            }
        };
        let found = known.iter().find(|(name, number)| match port {
            Port::Name(wanted) => *name == Some(wanted),
            Port::Number(wanted) => *number == i32::from(*wanted),
        });
        found
            .and_then(|(_, number)| (*number).try_into().ok())
            .ok_or_else(|| {
                let known = known.iter().map(|(name, number)| match name {
                    Some(name) => format!("{number} ({name})"),
                    None => number.to_string(),
                });
                let known = Some(Vec::from_iter(known).join(", ")).filter(|it| !it.is_empty());
                anyhow!(
                    "{} has no such {protocol} port; it has {}",
                    self.target,
                    known.as_deref().unwrap_or("none")
                )
            })
    }
}

/// Without one it is an echo request.
type Dialled = Option<(Port, Protocol)>;

struct Question<'a> {
    source: End,
    destination: End,
    port: Dialled,
    args: &'a Args,
    /// Where an outside client's packets come in, if the address does not say.
    entry: Option<&'a String>,
}

impl Question<'_> {
    fn client<'w>(
        &self,
        world: &'w World,
        source: IpAddr,
        dialled: IpAddr,
    ) -> Result<(Client<'w>, Option<String>)> {
        if let Some(pod) = world.pod_at(source)? {
            let node = world.node(&pod.facts.node);
            let node = node.with_context(|| format!("the Node of {} does not exist", pod.name))?;
            return Ok((Client::Pod(pod, node), None));
        }
        if let Some(node) = world.node_at(source) {
            return Ok((Client::Node(node), None));
        }
        ensure!(
            world.node_around(source).is_none(),
            "{source} is in a Pod CIDR, but no Pod has it"
        );
        if let Some(node) = world.node_at(dialled).or(world.node_around(dialled)) {
            return Ok((Client::Outside(node), None));
        }
        match self.entry {
            Some(name) => Ok((
                Client::Outside(
                    world
                        .node(name)
                        .with_context(|| format!("there is no Node {name}"))?,
                ),
                None,
            )),
            None => {
                let node = world.nodes.first().context("the cluster has no Node")?;
                let note = format!(
                    "the packet is taken to come to {}; choose another with --node",
                    node.name
                );
                Ok((Client::Outside(node), Some(note)))
            }
        }
    }

    fn answer(&self, world: &World) -> Result<Explanation> {
        let sources = match &self.source.target {
            Target::Service(name) if self.source.service(world)?.is_some() => {
                world.endpoints_of(name)?
            }
            _ => self.source.addresses(world)?,
        };
        ensure!(
            !sources.is_empty(),
            "{} has no endpoint to dial from",
            self.source.target
        );
        let destinations = DualStack::from_iter(self.destination.addresses(world)?);
        let families = if self.args.ipv6 {
            &[Family::V6][..]
        } else {
            &Family::ALL
        };
        let mut shared = families
            .iter()
            .filter(|family| sources.iter().any(|it| Family::of(*it) == **family));
        let Some(dialled) = shared.find_map(|family| destinations.get(*family)) else {
            let what = if self.args.ipv6 {
                "IPv6"
            } else {
                "one IP family"
            };
            bail!(
                "{} and {} do not both have addresses of {what}",
                self.source.target,
                self.destination.target
            );
        };
        let (source_port, port) = match &self.port {
            Some((port, protocol)) => (
                self.args.source_port,
                self.destination.port(world, port, *protocol)?,
            ),
            None => (0, 0),
        };
        let protocol = self.port.as_ref().map(|(_, protocol)| *protocol);
        let (tracer, family) = (Tracer { world, protocol }, Family::of(dialled));
        let mut routes = Vec::<Route>::new();
        for source in sources.into_iter().filter(|it| Family::of(*it) == family) {
            let (client, note) = self.client(world, source, dialled)?;
            let (source, dialled) = (
                SocketAddr::new(source, source_port),
                SocketAddr::new(dialled, port),
            );
            routes.extend(
                tracer
                    .trace(client, source, dialled)?
                    .into_iter()
                    .map(|mut route| {
                        route.notes.extend(note.clone());
                        route
                    }),
            );
        }
        let first = routes.first().map(|it| it.verdict);
        Ok(Explanation {
            verdict: first.filter(|first| routes.iter().all(|it| it.verdict == *first)),
            protocol: words::protocol(tracer.protocol_number(family)),
            routes,
        })
    }
}

fn parse(args: &Args, home: &str) -> Result<(Target, Target, Dialled), String> {
    let source = Target::parse(&args.source, home)?;
    let Destination {
        target,
        port,
        carrier,
    } = Destination::parse(&args.destination, home)?;
    if carrier
        .zip(args.protocol)
        .is_some_and(|(one, other)| one != other)
    {
        return Err("--protocol and the destination name two protocols".to_owned());
    }
    match (port, carrier.or(args.protocol).unwrap_or(Carrier::Tcp).with_ports()) {
        (Some(port), Some(protocol)) => Ok((source, target, Some((port, protocol)))),
        (None, None) if matches!(target, Target::Service(_)) => Err("a Service carries no ICMP".to_owned()),
        (None, None) => Ok((source, target, None)),
        (Some(_), None) => Err("ICMP has no ports".to_owned()),
        (None, Some(_)) => Err("give the destination's port, as in shop/web:80 or [2001:db8::1]:80, or --protocol icmp".to_owned()),
    }
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let globals = &session.globals;
    let (source, destination, port) = parse(&args, globals.home()).map_err(Misuse)?;
    let proposals = policies::proposals(&args.filename, globals.home())?;

    let progress = progress::waiting("Reading the cluster");
    let api = session.api().await?;
    let (source, destination, config, policies) = tokio::try_join!(
        End::find(api, source),
        End::find(api, destination),
        session.agent_config(),
        Policies::load(session, &proposals),
    )?;
    let mut world = World::new(config, policies);
    (source.pod.iter().chain(&destination.pod)).for_each(|pod| world.add_pod(pod.clone()));
    let question = Question {
        source,
        destination,
        port,
        args: &args,
        entry: globals.nodes.first(),
    };
    let explanation = loop {
        match question.answer(&world) {
            Ok(explanation) => break explanation,
            Err(error) => world.fetch(api, error.downcast::<Need>()?).await?,
        }
    };
    drop(progress);
    globals.output.show(&explanation, Explanation::text)?;
    Ok(Ending::bad_if(
        explanation.verdict != Some(Verdict::Allowed),
    ))
}
