//! `seine watch`.

use std::collections::HashMap;
use std::net::IpAddr;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use clap::ValueEnum;
use futures::stream::{self, LocalBoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use kube::runtime::watcher;
use seine_api::query::{Name, Packet, Request, Scope, Verdict, Watched};
use seine_controller::project;
use seine_kubernetes::{Change, ObjectName};
use seine_model::DualStack;
use tokio::time::sleep;

use super::api::code_of;
use super::fleet::OnNode;
use super::output::{Format, clean, complain, print, yaml};
use super::session::Session;
use super::{Ending, Misuse, duration, get, interruption, progress, words};

/// Each is a connection that the API server holds open.
const MOST_NODES: usize = 200;
const RETRY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Args {
    /// Only what this Pod sends or is sent
    #[arg(short, long, value_name = "NAME")]
    pod: Option<String>,
    /// Only these verdicts
    #[arg(
        long,
        value_name = "VERDICT",
        value_delimiter = ',',
        ignore_case = true
    )]
    verdict: Vec<Wanted>,
    /// Stop after this many packets
    #[arg(long, value_name = "NUMBER", value_parser = clap::value_parser!(u64).range(1..))]
    count: Option<u64>,
    /// Stop after this long
    #[arg(long, value_name = "TIME", value_parser = duration)]
    duration: Option<Duration>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Wanted {
    #[value(aliases = ["allow", "forwarded"])]
    Allowed,
    /// Rejected ones too
    #[value(aliases = ["drop", "denied"])]
    Dropped,
    #[value(alias = "reject")]
    Rejected,
}

impl Wanted {
    fn holds(self, verdict: Verdict) -> bool {
        match self {
            Self::Allowed => verdict == Verdict::Allowed,
            Self::Dropped => verdict != Verdict::Allowed,
            Self::Rejected => verdict == Verdict::Rejected,
        }
    }
}

/// An agent names only its own Node's Pods. These are the cluster's.
#[derive(Default)]
struct Pods {
    addresses: HashMap<ObjectName, DualStack<IpAddr>>,
    names: HashMap<IpAddr, ObjectName>,
}

type PodChanges = LocalBoxStream<'static, Vec<Change<DualStack<IpAddr>>>>;

impl Pods {
    /// It has no changes for a caller who may not follow Pods.
    async fn follow(session: &Session) -> Result<(Self, PodChanges)> {
        let mut pods = Self::default();
        if session.beside.is_some() {
            return Ok((pods, stream::pending().boxed_local()));
        }
        let api = session.api().await?;
        let (all, one) = (
            kube::Api::<Pod>::all(api.client.clone()),
            ListParams::default().limit(1),
        );
        match api.call(all.list_metadata(&one)).await {
            Err(error) if code_of(&error) == Some(403) => {
                complain("you may not list all Pods, so each Node names only its own");
                return Ok((pods, stream::pending().boxed_local()));
            }
            listed => drop(listed?),
        }
        let _progress = progress::waiting("Listing the Pods");
        let project = |pod: Pod| project::pod(&pod).map(|it| it.addresses);
        let changes =
            seine_kubernetes::watch(api.client.clone(), watcher::Config::default(), project);
        let mut changes = changes.boxed_local();
        if let Ok(first) = tokio::time::timeout(api.patience, changes.next()).await {
            pods.apply(first.unwrap_or_default());
        }
        Ok((pods, changes))
    }

    fn apply(&mut self, changes: Vec<Change<DualStack<IpAddr>>>) {
        for Change { name, now } in changes {
            for address in self
                .addresses
                .remove(&name)
                .iter()
                .flat_map(DualStack::iter)
            {
                if self.names.get(&address) == Some(&name) {
                    self.names.remove(&address);
                }
            }
            if let Some(now) = now {
                self.names.extend(now.iter().map(|it| (it, name.clone())));
                self.addresses.insert(name, now);
            }
        }
    }

    fn name(&self, packet: &mut Packet) {
        let is_forged = matches!(
            packet.reason.as_deref(),
            Some("spoofed_source" | "unknown_tunnel_peer")
        );
        let parties = &mut packet.parties;
        let source = (!is_forged).then_some(&mut parties.source);
        for end in source.into_iter().chain([&mut parties.destination]) {
            let known = self.names.get(&end.address.ip());
            let known = known.map(|it| Name::new(it.namespace().unwrap_or_default(), it.name()));
            end.pod = end.pod.take().or(known);
        }
    }
}

fn is_wanted(packet: &Packet, scope: &Scope, verdicts: &[Wanted]) -> bool {
    let parties = &packet.parties;
    let service = parties.service.as_ref().filter(|_| scope.name.is_none());
    let names = [
        parties.source.pod.as_ref(),
        parties.destination.pod.as_ref(),
        service,
    ];
    names.into_iter().any(|name| scope.holds(name))
        && (verdicts.is_empty() || verdicts.iter().any(|it| it.holds(packet.verdict)))
}

fn line(packet: &OnNode<Packet>, node_width: usize) -> String {
    let OnNode { node, item } = packet;
    let parties = &item.parties;
    let mut line = format!(
        "{}  {node:node_width$}  {:8}  {:6}  {} -> ",
        item.time.strftime("%H:%M:%S%.3fZ"),
        format!("{:?}", item.verdict).to_uppercase(),
        words::protocol(parties.protocol),
        words::end(&parties.source),
    );
    if parties.service.is_some() || parties.dialled.is_some() {
        line += &format!("svc/{} -> ", words::service(parties));
    }
    line += &words::end(&parties.destination);
    if let Some(reason) = &item.reason {
        line += &format!("  {reason}");
    }
    for named in &item.rules {
        let (direction, action) = (named.rule.direction.name(), named.rule.action.name());
        line += &format!("  [{direction} {action}: {}]", words::rule_of_policy(named));
    }
    clean(&line) + "\n"
}

/// One Node's news, through any restart of its agent.
fn follow<'a>(
    session: &'a Session,
    node: &'a str,
) -> LocalBoxStream<'a, (&'a str, Result<Watched>)> {
    let attempt = move |number: u64| async move {
        if number > 0 {
            sleep(RETRY).await;
        }
        // Its Pod may be a new one.
        match session.agent_on(node).await? {
            Some(agent) => session.follow::<Watched>(&agent, &Request::Watch).await,
            None => bail!("it has no agent's Pod"),
        }
    };
    let news = stream::iter(0..).then(attempt).try_flatten();
    news.map(move |news| (node, news)).boxed_local()
}

pub async fn run(session: &Session, args: Args) -> Result<Ending> {
    let nodes = Vec::from_iter(session.agents().await?.into_iter().map(|it| it.node));
    if nodes.len() > MOST_NODES {
        let message = format!("there are more than {MOST_NODES} Nodes; choose some with --node");
        return Err(Misuse(message).into());
    }
    let scope = get::scope(session, args.pod.clone());
    let (mut pods, mut changes) = Pods::follow(session).await?;
    let mut news = stream::select_all(nodes.iter().map(|node| follow(session, node)));
    let width = nodes.iter().map(String::len).max().unwrap_or(0);
    let mut stop = pin!(interruption()?);
    let mut limit = pin!(sleep(Duration::from_hours(24 * 365)));
    // Whether each Node that has said anything is being watched.
    let mut live = HashMap::new();
    let (mut shown, mut ending) = (0, Ending::Fine);
    while args.count != Some(shown) {
        let (node, news) = tokio::select! {
            biased;
            () = &mut stop => break,
            () = &mut limit, if args.duration.is_some() => break,
            Some(changes) = changes.next() => {
                pods.apply(changes);
                continue;
            }
            Some(news) = news.next() => news,
        };
        let was_live = live.insert(node, news.is_ok());
        match news {
            Ok(Watched::Packet(mut packet)) => {
                pods.name(&mut packet);
                if is_wanted(&packet, &scope, &args.verdict) {
                    shown += 1;
                    let packet = OnNode {
                        node: node.to_owned(),
                        item: *packet,
                    };
                    print(&match session.globals.output {
                        Format::Table => line(&packet, width),
                        Format::Json => serde_json::to_string(&packet)? + "\n",
                        Format::Yaml => format!("---\n{}", yaml(&packet)?),
                    })?;
                }
            }
            Ok(Watched::Live {
                missed: missed @ 1..,
            }) => {
                complain(format_args!(
                    "{node} left out {missed} packets, of any Pod: it reports up to packetInRate a second"
                ));
            }
            Ok(Watched::Live { .. }) if was_live == Some(false) => {
                complain(format_args!("watching {node} again"))
            }
            Ok(Watched::Live { .. }) => {}
            Err(error) if matches!(code_of(&error), Some(401 | 403)) => return Err(error),
            Err(error) if was_live != Some(false) => {
                complain(format_args!(
                    "not watching {node}, but will retry: {error:#}"
                ));
                ending = Ending::Incomplete;
            }
            Err(_) => {}
        }
        if was_live.is_none() && live.len() == nodes.len() {
            let count = live.values().filter(|it| **it).count();
            eprintln!("Watching {count} of {} Nodes.", nodes.len());
            if let Some(duration) = args.duration {
                limit.set(sleep(duration));
            }
        }
    }
    Ok(ending)
}
