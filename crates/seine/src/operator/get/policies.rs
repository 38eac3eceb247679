//! Policies with their counters.

use std::collections::BTreeMap;

use anyhow::Result;
use clap::ValueEnum;
use seine_api::crd::{Phase, PolicyStatus};
use seine_api::query::{Lag, Name, NetworkPolicy, PolicyRef, PolicyRule, Request};
use seine_controller::offline::Kind;
use seine_controller::project::tier_name;
use seine_model::policy::PolicyKind;
use seine_policy::{DEFAULT_TIERS, TIER_BASELINE};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{sort_by_field, unless_missing};
use crate::operator::api::{Among, code_of};
use crate::operator::fleet::{Program, Role};
use crate::operator::output::{Table, clean, complain, or_blank, some};
use crate::operator::session::Session;
use crate::operator::{Ending, Misuse, words};

#[derive(clap::Args)]
pub struct Args {
    /// Only those of this name or UID
    name: Option<String>,
    /// The same
    #[arg(short = 'S', long, value_name = "NAME", conflicts_with = "name")]
    source: Option<String>,
    /// Only those that apply to this Pod
    #[arg(short, long, value_name = "NAME")]
    pod: Option<String>,
    /// Only those of this kind
    #[arg(short = 'T', long = "type", value_name = "TYPE", ignore_case = true)]
    type_: Option<Type>,
    /// effectivePriority, or a field of the JSON such as .name
    #[arg(long, value_name = "FIELD")]
    sort_by: Option<String>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Type {
    #[value(name = "K8sNP")]
    Kubernetes,
    #[value(name = "ACNP")]
    Cluster,
    #[value(name = "ANNP")]
    Namespaced,
}

impl Type {
    pub fn kind(self) -> PolicyKind {
        match self {
            Self::Kubernetes => PolicyKind::Kubernetes,
            Self::Cluster => PolicyKind::Cluster,
            Self::Namespaced => PolicyKind::Namespaced,
        }
    }
}

#[derive(Serialize)]
struct Policy {
    #[serde(flatten)]
    name: PolicyRef,
    generation: i64,
    /// Not known in an agent's Pod.
    #[serde(flatten)]
    object: Option<Object>,
    /// Those that have its rules.
    nodes: Vec<String>,
    /// With the sums of those Nodes' counters.
    rules: Vec<PolicyRule>,
    lagging: Vec<Lagging>,
}

#[derive(Serialize)]
struct Object {
    uid: String,
    tier: Option<String>,
    priority: Option<f64>,
    /// A Kubernetes policy has none.
    phase: Option<Phase>,
    /// Why it cannot be enforced as written.
    obstacle: Option<String>,
}

#[derive(Serialize)]
struct Lagging {
    node: String,
    reason: String,
}

impl Policy {
    fn new(name: PolicyRef, generation: i64) -> Self {
        let (nodes, rules, lagging) = Default::default();
        Self {
            name,
            generation,
            object: None,
            nodes,
            rules,
            lagging,
        }
    }

    fn of(kind: PolicyKind, object: &Value) -> Self {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        let generation = metadata["generation"].as_i64().unwrap_or_default();
        let status = PolicyStatus::deserialize(&object["status"]).unwrap_or_default();
        let phase = status
            .phase
            .filter(|_| status.observed_generation == Some(generation));
        let mut conditions = status.conditions.into_iter();
        let obstacle = conditions.find(|it| it.type_ == "Realizable" && it.status == "False");
        let is_tiered = kind != PolicyKind::Kubernetes;
        let name = PolicyRef {
            kind,
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]).unwrap_or_default(),
        };
        let object = Object {
            uid: text(&metadata["uid"]).unwrap_or_default(),
            tier: is_tiered
                .then(|| tier_name(spec["tier"].as_str().unwrap_or_default()).to_string()),
            priority: spec["priority"].as_f64(),
            phase: is_tiered.then(|| phase.unwrap_or(Phase::Realizing)),
            obstacle: obstacle.map(|it| it.message),
        };
        Self {
            object: Some(object),
            ..Self::new(name, generation)
        }
    }

    fn add(&mut self, node: String, own: NetworkPolicy) {
        // No status tells of a Kubernetes policy.
        if own.name.kind == PolicyKind::Kubernetes && own.generation < self.generation {
            let reason = format!(
                "it enforces generation {}, not {}",
                own.generation, self.generation
            );
            self.lagging.push(Lagging {
                node: node.clone(),
                reason,
            });
        }
        self.nodes.push(node);
        for rule in own.rules {
            match self.rules.iter_mut().find(|it| it.rule == rule.rule) {
                Some(sum) => {
                    sum.connections = sum.connections.saturating_add(rule.connections);
                    sum.packets = sum.packets.saturating_add(rule.packets);
                    sum.bytes = sum.bytes.saturating_add(rule.bytes);
                }
                None => self.rules.push(rule),
            }
        }
    }

    fn phase(&self) -> Option<Phase> {
        self.object.as_ref()?.phase
    }
}

async fn stored(session: &Session, namespace: Option<&str>) -> Result<BTreeMap<PolicyRef, Policy>> {
    let mut all = BTreeMap::new();
    for kind in [
        PolicyKind::Kubernetes,
        PolicyKind::Namespaced,
        PolicyKind::Cluster,
    ] {
        if kind == PolicyKind::Cluster && namespace.is_some() {
            continue;
        }
        let mut add = |object: Value| {
            let policy = Policy::of(kind, &object);
            all.insert(policy.name.clone(), policy);
        };
        let (resource, among) = (
            Kind::Policy(kind).resource(),
            Among {
                namespace,
                ..Among::default()
            },
        );
        session
            .api()
            .await?
            .visit(&resource, among, &mut add)
            .await?;
    }
    Ok(all)
}

async fn add_lags(session: &Session, all: &mut BTreeMap<PolicyRef, Policy>) -> Result<Ending> {
    if all
        .values()
        .all(|it| it.phase().is_none_or(|phase| phase == Phase::Realized))
    {
        return Ok(Ending::Fine);
    }
    let controllers = session.all_programs(Role::Controller).await?;
    let (lags, ending) = match session.gather::<Lag>(&controllers, &Request::Lags).await {
        Ok(answer) if !controllers.is_empty() => answer,
        _ => {
            complain("no controller answers, so no policy can become Realized; see `seine status`");
            (Vec::new(), Ending::Incomplete)
        }
    };
    for (
        _,
        Lag {
            policy,
            node,
            reason,
        },
    ) in lags
    {
        if let Some(policy) = all.get_mut(&policy) {
            policy.lagging.push(Lagging { node, reason });
        }
    }
    Ok(ending)
}

pub async fn policies(session: &Session, args: Args) -> Result<Ending> {
    let globals = &session.globals;
    let pod = args.pod.as_ref().map(|it| Name::within(globals.home(), it));
    let pod = pod.transpose().map_err(Misuse)?;
    // With a Pod, -n is that Pod's.
    let namespace = globals.namespace().filter(|_| pod.is_none());
    let only_installed = pod.is_some() || !globals.nodes.is_empty();
    let mut all = match session.beside {
        Some(Role::Agent) => BTreeMap::new(),
        _ => stored(session, namespace).await?,
    };
    let mut ending = Ending::Fine;
    if session.beside != Some(Role::Controller) || only_installed {
        let (agents, request) = (session.agents().await?, Request::NetworkPolicies { pod });
        let has_objects = !all.is_empty();
        let add = |agent: &Program, item: NetworkPolicy| {
            let new = || Policy::new(item.name.clone(), item.generation);
            let policy = all.entry(item.name.clone()).or_insert_with(new);
            policy.add(agent.node.clone(), item);
        };
        ending = match session.fold(&agents, &request, add).await {
            // The controller may still say why those Nodes lag.
            Err(error) if has_objects && !matches!(code_of(&error), Some(401 | 403)) => {
                complain(format_args!("{error:#}"));
                Ending::Incomplete
            }
            ending => ending?,
        };
    }
    let name = args.name.or(args.source);
    all.retain(|_, it| {
        let uid = it.object.as_ref().map(|it| &it.uid);
        name.as_ref()
            .is_none_or(|name| *name == it.name.name || Some(name) == uid)
            && namespace.is_none_or(|wanted| it.name.namespace.as_deref() == Some(wanted))
            && args
                .type_
                .is_none_or(|wanted| wanted.kind() == it.name.kind)
    });
    ending = ending.max(add_lags(session, &mut all).await?);
    let is_chosen = |it: &Lagging| args.pod.is_none() && globals.nodes.contains(&it.node);
    all.retain(|_, it| !only_installed || !it.nodes.is_empty() || it.lagging.iter().any(is_chosen));

    let mut all = Vec::from_iter(all.into_values());
    for policy in &mut all {
        policy
            .rules
            .sort_by_key(|it| (it.rule.direction, it.rule.isolation, it.rule.index));
        policy.nodes.sort();
        policy.lagging.sort_by(|a, b| a.node.cmp(&b.node));
    }
    match args.sort_by.as_deref() {
        Some("effectivePriority") => sort_by_priority(session, &mut all).await?,
        field => sort_by_field(&mut all, field)?,
    }
    match all.is_empty() {
        true => globals.output.list(&all, |_| Table::default())?,
        false => globals.output.show(&all, |all| text(all))?,
    }
    Ok(unless_missing(ending, name.as_ref(), &all))
}

async fn sort_by_priority(session: &Session, all: &mut [Policy]) -> Result<()> {
    let tiers = session
        .api()
        .await?
        .list_json(&Kind::Tier.resource(), Among::default())
        .await?;
    let stored = tiers.iter().filter_map(|it| {
        Some((
            it["metadata"]["name"].as_str()?,
            it["spec"]["priority"].as_u64()?,
        ))
    });
    let tiers =
        BTreeMap::from_iter(stored.chain(DEFAULT_TIERS.map(|(name, it)| (name, it.into()))));
    all.sort_by_key(|policy| {
        let object = policy.object.as_ref();
        let tier = match object.and_then(|it| it.tier.as_deref()) {
            Some(TIER_BASELINE) => u64::MAX,
            None => u64::MAX - 1,
            Some(name) => *tiers
                .get(name)
                .unwrap_or(&tiers[seine_policy::TIER_APPLICATION]),
        };
        // Positive floats order as their bits do.
        (tier, object.and_then(|it| it.priority).map(f64::to_bits))
    });
    Ok(())
}

fn text(all: &[Policy]) -> String {
    #[rustfmt::skip]
    let headings = ["POLICY", "STATUS", "NODES", "DIRECTION", "RULE", "ACTION", "CONNECTIONS", "PACKETS", "BYTES"];
    let rules = Table::of(&headings, all, |table, policy| {
        let (name, nodes) = (&policy.name, policy.nodes.len());
        let phase = or_blank(policy.phase().map(|it| format!("{it:?}")));
        if policy.rules.is_empty() {
            table.row(&[name, &phase, &nodes]);
        }
        for PolicyRule {
            rule,
            connections,
            packets,
            bytes,
        } in &policy.rules
        {
            let (direction, action) = (rule.direction.name(), rule.action.name());
            table.row(&[
                name,
                &phase,
                &nodes,
                &direction,
                &words::rule(rule),
                &action,
                connections,
                packets,
                bytes,
            ]);
        }
    });
    let mut text = rules.to_string();
    for policy in all {
        let obstacle = policy.object.iter().filter_map(|it| it.obstacle.clone());
        let mut nodes = BTreeMap::<_, Vec<_>>::new();
        for lag in &policy.lagging {
            nodes.entry(&lag.reason).or_default().push(&lag.node);
        }
        let lags = nodes
            .into_iter()
            .map(|(reason, nodes)| format!("{}: {reason}", some(nodes)));
        let reasons =
            String::from_iter(obstacle.chain(lags).map(|it| format!("  {}\n", clean(&it))));
        if !reasons.is_empty() {
            text += &format!("\n{} is not in force as written:\n{reasons}", policy.name);
        }
    }
    text
}
