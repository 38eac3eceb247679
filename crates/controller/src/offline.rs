//! Reads objects as a controller would, for commands that ask what it makes of them. No I/O.

use std::collections::BTreeMap;

use k8s_openapi::api::networking::v1 as networking;
use kube::api::{ApiResource, ObjectMeta};
use seine_api::crd;
use seine_kubernetes::{Guarded, Unreadable};
use seine_model::policy::{PolicyKind, PolicyName};
use seine_policy::{GroupName, GroupSpec, Input, Name, PolicySpec};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::egress::objects::{Egress, Pool};
use crate::egress::standing::{self, Standing};
use crate::project;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Policy(PolicyKind),
    Tier,
    ClusterGroup,
    Group,
    Egress,
    ExternalIpPool,
}

impl Kind {
    pub const ALL: [Self; 8] = [
        Self::Policy(PolicyKind::Kubernetes),
        Self::Policy(PolicyKind::Cluster),
        Self::Policy(PolicyKind::Namespaced),
        Self::Tier,
        Self::ClusterGroup,
        Self::Group,
        Self::Egress,
        Self::ExternalIpPool,
    ];

    pub fn resource(self) -> ApiResource {
        let erase = match self {
            Self::Policy(PolicyKind::Kubernetes) => ApiResource::erase::<networking::NetworkPolicy>,
            Self::Policy(PolicyKind::Cluster) => ApiResource::erase::<crd::ClusterNetworkPolicy>,
            Self::Policy(PolicyKind::Namespaced) => ApiResource::erase::<crd::NetworkPolicy>,
            Self::Tier => ApiResource::erase::<crd::Tier>,
            Self::ClusterGroup => ApiResource::erase::<crd::ClusterGroup>,
            Self::Group => ApiResource::erase::<crd::Group>,
            Self::Egress => ApiResource::erase::<crd::Egress>,
            Self::ExternalIpPool => ApiResource::erase::<crd::ExternalIpPool>,
        };
        erase(&())
    }

    /// By an object's `apiVersion` and `kind`.
    pub fn of(object: &Value) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| {
            let resource = kind.resource();
            object["apiVersion"] == resource.api_version && object["kind"] == resource.kind
        })
    }

    /// The first field of an object's spec that the API server would not know, as a misspelt one.
    pub fn unknown_field(self, object: &Value) -> Option<String> {
        fn beyond_schema(value: &Value, schema: &Value, path: &str) -> Option<String> {
            match (value, schema["properties"].as_object()) {
                (Value::Array(items), _) => (items.iter().enumerate()).find_map(|(index, it)| {
                    beyond_schema(it, &schema["items"], &format!("{path}[{index}]"))
                }),
                (Value::Object(fields), Some(known)) => fields.iter().find_map(|(name, it)| {
                    let path = format!("{path}.{name}");
                    known
                        .get(name)
                        .map_or(Some(path.clone()), |known| beyond_schema(it, known, &path))
                }),
                _ => None,
            }
        }
        fn lost(value: &Value, kept: &Value, path: &str) -> Option<String> {
            match value {
                Value::Null => None,
                _ if kept.is_null() => Some(path.to_owned()),
                Value::Array(items) => (items.iter().enumerate())
                    .find_map(|(index, it)| lost(it, &kept[index], &format!("{path}[{index}]"))),
                Value::Object(fields) => (fields.iter())
                    .find_map(|(name, it)| lost(it, &kept[name], &format!("{path}.{name}"))),
                _ => None,
            }
        }
        let mut fields = object.as_object()?.keys();
        let known = ["apiVersion", "kind", "metadata", "spec", "status"];
        if let Some(field) = fields.find(|it| !known.contains(&it.as_str())) {
            return Some(field.clone());
        }
        if self == Self::Policy(PolicyKind::Kubernetes) {
            let read = networking::NetworkPolicy::deserialize(object).ok()?;
            return lost(
                &object["spec"],
                &serde_json::to_value(read).ok()?["spec"],
                "spec",
            );
        }
        let kind = self.resource().kind;
        let mut definitions = crd::definitions().into_iter();
        let definition = definitions.find(|it| it["spec"]["names"]["kind"] == kind)?;
        let schema = &definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
        beyond_schema(&object["spec"], &schema["properties"]["spec"], "spec")
    }

    pub fn is_namespaced(self) -> bool {
        use PolicyKind::{Kubernetes, Namespaced};
        matches!(self, Self::Policy(Kubernetes | Namespaced) | Self::Group)
    }
}

#[derive(Debug, Default)]
pub struct Objects {
    pub policies: BTreeMap<PolicyName, PolicySpec>,
    pub groups: BTreeMap<GroupName, GroupSpec>,
    pub tiers: BTreeMap<Name, u8>,
    egress: standing::Cluster,
}

fn read<K: DeserializeOwned>(object: &Value) -> Result<K, Box<Unreadable>> {
    let guarded = Guarded::deserialize(object).map_err(|error| Unreadable {
        metadata: ObjectMeta::default(),
        json: object.clone(),
        error: error.to_string(),
    });
    guarded?.into_inner()
}

impl Objects {
    /// Replaces any of that name. One that cannot be read stands as a controller would have it,
    /// and the error says why.
    pub fn add(&mut self, kind: Kind, object: &Value) -> Result<(), String> {
        let text = |key| object["metadata"][key].as_str().map(Name::from);
        let name = text("name").unwrap_or_default();
        let namespace = text("namespace").filter(|_| kind.is_namespaced());
        let mut result = Ok(());
        let mut note = |unreadable: Box<Unreadable>| {
            result = Err(unreadable.error.clone());
            *unreadable
        };
        match kind {
            Kind::Policy(kind) => {
                let spec = match kind {
                    PolicyKind::Kubernetes => {
                        read(object).map(|it| project::kubernetes_policy(&it))
                    }
                    PolicyKind::Cluster => read(object).map(|it| project::cluster_policy(&it)),
                    PolicyKind::Namespaced => {
                        read(object).map(|it| project::namespaced_policy(&it))
                    }
                };
                let spec = spec.map_err(note).map_or_else(
                    |it| {
                        let spec = || project::unreadable_policy(&it.metadata, &it.json["spec"]);
                        (kind != PolicyKind::Kubernetes).then(spec)
                    },
                    Some,
                );
                let name = PolicyName {
                    kind,
                    namespace,
                    name,
                };
                self.policies.extend(spec.map(|spec| (name, spec)));
            }
            Kind::Tier => {
                let tier = read(object).map_err(note).ok();
                self.tiers.extend(tier.map(|it| (name, project::tier(&it))));
            }
            Kind::ClusterGroup | Kind::Group => {
                let spec = match kind {
                    Kind::Group => read(object).map(|it| project::group(&it)),
                    _ => read(object).map(|it| project::cluster_group(&it)),
                };
                let spec = spec.unwrap_or_else(|it| project::unreadable_group(&note(it).error));
                self.groups.insert(GroupName { namespace, name }, spec);
            }
            Kind::Egress => {
                let egress = read(object).map_err(note);
                (self.egress.egresses)
                    .insert(name, egress.map_or_else(Egress::salvage, Egress::read));
            }
            Kind::ExternalIpPool => {
                let pool = read(object).map_err(note);
                (self.egress.pools).insert(name, pool.map_or_else(Pool::salvage, Pool::read));
            }
        }
        result
    }

    pub fn inputs(&self) -> Vec<Input> {
        let policies = self.policies.clone().into_iter();
        let groups = self.groups.clone().into_iter();
        let tiers = self.tiers.clone().into_iter();
        let standing = Standing::new(&self.egress);
        let egresses = self.egress.egresses.iter();
        (policies.map(|(name, it)| Input::Policy(name, Some(it))))
            .chain(groups.map(|(name, it)| Input::Group(name, Some(it))))
            .chain(tiers.map(|(name, it)| Input::Tier(name, Some(it))))
            .chain(
                egresses.map(|(name, it)| {
                    Input::Egress(name.clone(), Some(standing.projection(name, it)))
                }),
            )
            .collect()
    }

    /// The Egresses that can have no address, and the pools that give none, each with why.
    pub fn egress_obstacles(&self) -> Vec<(Kind, Name, String)> {
        let standing = Standing::new(&self.egress);
        let pools =
            self.egress.pools.keys().filter_map(|name| {
                Some((Kind::ExternalIpPool, name, standing.ranges(name).err()?))
            });
        let egresses = self.egress.egresses.iter().filter_map(|(name, egress)| {
            Some((Kind::Egress, name, standing.obstacle(name, egress)?))
        });
        let all = pools.chain(egresses);
        Vec::from_iter(all.map(|(kind, name, why)| (kind, name.clone(), why.to_string())))
    }
}
