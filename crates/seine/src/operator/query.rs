//! `seine query`: antctl's two questions about Pods and policies.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use clap::Subcommand;
use seine_api::query::{Name, PolicyRef, RuleName};
use seine_controller::project;
use seine_model::Family;
use seine_model::policy::{Action, Direction};
use seine_policy::reference::{Cluster, Connection};
use seine_policy::{Input, Pod, TrafficSpec};
use serde::Serialize;

use super::explain::find_pod;
use super::explain::policies::{Policies, RankedRule, namespaced};
use super::output::{Table, or_blank};
use super::session::Session;
use super::{Ending, Misuse, progress, words};

#[derive(Subcommand)]
pub enum Command {
    /// The policies that apply to a Pod, and the rules that select it as a peer
    #[command(visible_alias = "endpoints")]
    Endpoint {
        /// The Pod, in the Namespace of -n or in `default`
        #[arg(short, long, value_name = "NAME")]
        pod: String,
    },
    /// The rule that decides between two Pods, whatever the port
    #[command(
        name = "networkpolicyevaluation",
        visible_alias = "netpoleval",
        aliases = ["networkpoliciesevaluation", "networkpolicyeval", "networkpolicieseval"]
    )]
    Evaluation {
        /// The Pod that opens the connection
        #[arg(short = 'S', long, value_name = "NAMESPACE/POD")]
        source: String,
        /// The Pod that receives it
        #[arg(short = 'D', long, value_name = "NAMESPACE/POD")]
        destination: String,
    },
}

async fn add_pod(session: &Session, evaluator: &mut Cluster, name: &Name) -> Result<Pod> {
    let object = find_pod(session.api().await?, name).await?;
    let pod = project::pod(&object).with_context(|| {
        format!(
            "no policy concerns {name}, which is on the host network, not scheduled, or finished"
        )
    })?;
    evaluator.update(Input::Pod(namespaced(&object), Some(pod.clone())));
    Ok(pod)
}

async fn load(session: &Session) -> Result<Policies> {
    let _progress = progress::waiting("Reading the cluster");
    Policies::load(session, &[]).await
}

pub async fn run(session: &Session, command: Command) -> Result<Ending> {
    let name = |text: &str| Name::within(session.globals.home(), text).map_err(Misuse);
    match command {
        Command::Endpoint { pod } => endpoint(session, name(&pod)?).await?,
        Command::Evaluation {
            source,
            destination,
        } => evaluate(session, name(&source)?, name(&destination)?).await?,
    }
    Ok(Ending::Fine)
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Endpoint {
    #[serde(flatten)]
    pod: Name,
    applied_policies: Vec<PolicyRef>,
    /// The rules that have it as a destination.
    egress_rules: Vec<RankedRule>,
    /// Those that have it as a source.
    ingress_rules: Vec<RankedRule>,
}

async fn endpoint(session: &Session, name: Name) -> Result<()> {
    let policies = load(session).await?;
    let mut evaluator = policies.evaluator();
    let pod = add_pod(session, &mut evaluator, &name).await?;
    let relations = evaluator.relations(pod.id);
    let rules = |direction| {
        let mentions = relations
            .mentions
            .iter()
            .filter(|it| it.direction == direction);
        Vec::from_iter(mentions.map(|it| {
            let rule = RuleName {
                direction,
                name: it.name.as_deref().map(str::to_owned),
                index: Some(it.index),
                isolation: false,
                action: it.action,
            };
            policies.rank(&it.policy, rule)
        }))
    };
    let endpoint = Endpoint {
        pod: name,
        applied_policies: relations.applied.iter().map(PolicyRef::from).collect(),
        egress_rules: rules(Direction::Egress),
        ingress_rules: rules(Direction::Ingress),
    };
    session.globals.output.show(&endpoint, |it| {
        let applied = Table::of(
            &["NAME", "NAMESPACE", "POLICY-TYPE"],
            &it.applied_policies,
            |table, it| {
                table.row(&[&it.name, &or_blank(it.namespace.as_ref()), &it.kind.name()]);
            },
        );
        let sections = [
            ("Applied Policies", it.applied_policies.len(), applied),
            (
                "Egress Rules that have it as a destination",
                it.egress_rules.len(),
                table(&it.egress_rules),
            ),
            (
                "Ingress Rules that have it as a source",
                it.ingress_rules.len(),
                table(&it.ingress_rules),
            ),
        ];
        let sections = sections.map(|(title, count, table)| match count {
            0 => format!("{title}: None\n"),
            _ => format!("{title}:\n{table}"),
        });
        format!("Endpoint {}\n\n{}", it.pod, sections.join("\n"))
    })
}

fn table(rules: &[RankedRule]) -> Table {
    let headings = [
        "NAME",
        "NAMESPACE",
        "POLICY-TYPE",
        "RULE-INDEX",
        "DIRECTION",
        "ACTION",
        "RULE",
    ];
    Table::of(&headings, rules, |table, it| {
        let (policy, rule) = (&it.named.policy, &it.named.rule);
        table.row(&[
            &policy.name,
            &or_blank(policy.namespace.as_ref()),
            &policy.kind.name(),
            &or_blank(rule.index),
            &if rule.direction == Direction::Ingress {
                "In"
            } else {
                "Out"
            },
            &if rule.isolation {
                "Isolate"
            } else {
                rule.action.name()
            },
            &words::rule(rule),
        ]);
    })
}

async fn evaluate(session: &Session, source: Name, destination: Name) -> Result<()> {
    let mut policies = load(session).await?;
    for rule in policies
        .objects
        .policies
        .values_mut()
        .flat_map(|it| &mut it.rules)
    {
        rule.defective |=
            rule.traffic.iter().all(|it| *it == TrafficSpec::Defective) && !rule.traffic.is_empty();
        rule.traffic = Box::default();
    }
    let mut evaluator = policies.evaluator();
    let from = add_pod(session, &mut evaluator, &source).await?;
    let to = add_pod(session, &mut evaluator, &destination).await?;
    let both = Family::ALL
        .into_iter()
        .find_map(|it| from.addresses.get(it).zip(to.addresses.get(it)));
    let (client, server) =
        both.context("both Pods must be running, with addresses of one IP family")?;
    let connection = Connection {
        from: Some(from.id),
        to: Some(to.id),
        protocol: 0,
        source: SocketAddr::new(client, 0),
        dialled: SocketAddr::new(server, 0),
        destination: SocketAddr::new(server, 0),
        icmp_type: 0,
        icmp_code: 0,
    };
    let sides = [Direction::Egress, Direction::Ingress].into_iter();
    let decided = sides.filter_map(|it| Some((it, evaluator.verdict(&connection, it).decided?)));
    // The first denial on the way, or else the Allow that ranks higher.
    let effective =
        decided.min_by_key(|(_, rule)| (rule.action == Action::Allow).then_some(rule.rank));
    let effective = effective.map(|(direction, rule)| policies.describe(&rule, direction));
    session.globals.output.show(&effective, |rule| match rule {
        Some(rule) => table(std::slice::from_ref(rule)).to_string(),
        None => "No rule decides, so the connection is allowed.\n".to_owned(),
    })
}
