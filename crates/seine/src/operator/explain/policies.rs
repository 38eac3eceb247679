//! The cluster's policies as the reference evaluator has them, with any from files on top.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use seine_api::query::{PolicyRef, RuleName, RuleRef};
use seine_controller::offline::{Kind, Objects};
use seine_controller::project;
use seine_model::policy::{Direction, PolicyKind, PolicyName, Rank, RuleId};
use seine_policy::reference::{Cluster, Match};
use seine_policy::{Input, NamespacedName, Placement};
use serde::Serialize;
use serde_json::Value;

use crate::operator::api::Among;
use crate::operator::manifests::{self, title};
use crate::operator::output::complain;
use crate::operator::session::Session;

#[derive(Default)]
pub struct Policies {
    pub objects: Objects,
    /// By Egress, the Node that its status names.
    pub holders: BTreeMap<String, String>,
    pub nodes: Vec<core::Node>,
    pub services: Vec<core::Service>,
    namespaces: Vec<core::Namespace>,
}

#[derive(Clone, Debug, Serialize)]
pub struct RankedRule {
    #[serde(flatten)]
    pub named: RuleRef,
    /// A Kubernetes policy has neither.
    pub tier: Option<String>,
    pub priority: Option<f64>,
}

/// The objects in files, as `kubectl apply` would store them.
pub fn proposals(paths: &[PathBuf], home: &str) -> Result<Vec<(Kind, Value)>> {
    let mut proposals = Vec::new();
    for path in manifests::files(paths, &manifests::EXTENSIONS)? {
        let objects = manifests::objects(&path)?;
        ensure!(!objects.is_empty(), "{} has no object", path.display());
        for mut object in objects {
            let place = format!("{}: {}", path.display(), title(&object));
            let kind =
                Kind::of(&object).filter(|it| !matches!(it, Kind::Egress | Kind::ExternalIpPool));
            let Some(kind) = kind else {
                bail!(
                    "{place} of {}: -f takes only the policies, Tiers and groups that Seine serves",
                    object["apiVersion"]
                );
            };
            ensure!(
                object["metadata"]["name"].is_string(),
                "{place}: it has no metadata.name"
            );
            let metadata = &mut object["metadata"];
            if kind.is_namespaced() && metadata["namespace"].as_str().is_none_or(str::is_empty) {
                metadata["namespace"] = home.into();
            }
            object["metadata"]["uid"] = format!("{kind:?} {}", title(&object)).into();
            if let Some(field) = kind.unknown_field(&object) {
                bail!("{place}: {field} is not a field of this kind");
            }
            let mut alone = Objects::default();
            let read = alone.add(kind, &object).map_err(anyhow::Error::msg);
            read.with_context(|| place.clone())?;
            for defect in alone.policies.values().flat_map(|it| &it.defects) {
                complain(format_args!(
                    "{place} would be refused: {}: {}",
                    defect.field, defect.reason
                ));
            }
            proposals.push((kind, object));
        }
    }
    Ok(proposals)
}

impl Policies {
    pub async fn load(session: &Session, proposals: &[(Kind, Value)]) -> Result<Self> {
        let (api, all) = (session.api().await?, Among::default());
        let (nodes, services, namespaces) =
            tokio::try_join!(api.list(all), api.list(all), api.list(all))?;
        let mut this = Self {
            nodes,
            services,
            namespaces,
            ..Self::default()
        };
        let gates = session.controller_config().await?;
        let is_served = |kind: &Kind| match kind {
            Kind::Policy(PolicyKind::Kubernetes) => true,
            Kind::Egress | Kind::ExternalIpPool => gates.egress,
            _ => gates.antrea_policy,
        };
        ensure!(
            proposals.iter().all(|(kind, _)| is_served(kind)),
            "the AntreaPolicy gate is off, so only Kubernetes NetworkPolicies can be applied"
        );
        let lists = (Kind::ALL.into_iter().filter(is_served))
            .map(async |kind| anyhow::Ok((kind, api.list_json(&kind.resource(), all).await?)));
        for (kind, objects) in futures::future::try_join_all(lists).await? {
            objects.iter().for_each(|object| this.add(kind, object));
        }
        proposals
            .iter()
            .for_each(|(kind, object)| this.add(*kind, object));
        Ok(this)
    }

    fn add(&mut self, kind: Kind, object: &Value) {
        // One that cannot be read stands as the controller has it.
        let _ = self.objects.add(kind, object);
        let holder = object["status"]["egressNode"]
            .as_str()
            .filter(|it| !it.is_empty());
        if let Some((name, holder)) = object["metadata"]["name"].as_str().zip(holder) {
            self.holders.insert(name.to_owned(), holder.to_owned());
        }
    }

    /// It has no Pod yet.
    pub fn evaluator(&self) -> Cluster {
        let mut cluster = Cluster::default();
        let namespaces = (self.namespaces.iter())
            .map(|it| Input::Namespace(it.name_any().into(), Some(project::namespace(it))));
        let nodes = (self.nodes.iter())
            .map(|it| Input::Node(it.name_any().into(), Some(project::node(it))));
        let services = (self.services.iter())
            .map(|it| Input::Service(namespaced(it), Some(project::service(it))));
        let inputs = namespaces
            .chain(nodes)
            .chain(services)
            .chain(self.objects.inputs());
        inputs.for_each(|input| cluster.update(input));
        cluster
    }

    pub fn rank(&self, policy: &PolicyName, rule: RuleName) -> RankedRule {
        let (tier, priority) = match self.objects.policies.get(policy).map(|it| &it.placement) {
            Some(Placement::Tier { name, priority }) => {
                (Some(name.to_string()), Some(priority.get()))
            }
            _ => (None, None),
        };
        let policy = PolicyRef::from(policy);
        RankedRule {
            named: RuleRef { policy, rule },
            tier,
            priority,
        }
    }

    pub fn describe(&self, rule: &Match, direction: Direction) -> RankedRule {
        let index = match rule.rank {
            Rank::Tiered { index, .. } | Rank::Baseline { index, .. } => Some(index),
            Rank::Isolation => None,
            Rank::Kubernetes => self.objects.policies.get(&rule.policy).and_then(|policy| {
                let mut indexes = (0..).take(policy.rules.len());
                indexes
                    .find(|it: &u32| RuleId::of(policy.id, direction, &it.to_string()) == rule.id)
            }),
        };
        let is_kubernetes = rule.policy.kind == PolicyKind::Kubernetes;
        let name = RuleName {
            direction,
            name: rule
                .name
                .as_deref()
                .filter(|_| !is_kubernetes)
                .map(str::to_owned),
            index,
            isolation: rule.rank == Rank::Isolation,
            action: rule.action,
        };
        self.rank(&rule.policy, name)
    }
}

pub fn namespaced(object: &impl ResourceExt) -> NamespacedName {
    NamespacedName {
        namespace: object.namespace().unwrap_or_default().into(),
        name: object.name_any().into(),
    }
}
