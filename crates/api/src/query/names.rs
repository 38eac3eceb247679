//! How requests and answers name objects and the words of policy.

use std::fmt;
use std::str::FromStr;

use seine_model::policy::{Action, Direction, PolicyKind, PolicyName};
use serde::{Deserialize, Serialize};

/// Of an object in a Namespace.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }

    /// From `NAMESPACE/NAME`, or from `NAME` in `namespace`.
    pub fn within(namespace: &str, text: &str) -> Result<Self, String> {
        let (namespace, name) = text.split_once('/').unwrap_or((namespace, text));
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
        let is_valid = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(allowed)
        };
        match is_valid(namespace) && is_valid(name) {
            true => Ok(Self::new(namespace, name)),
            false => Err(format!("{text:?} is not NAMESPACE/NAME")),
        }
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::within("", text)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Chooses objects. What is left out matches all.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub namespace: Option<String>,
    pub name: Option<String>,
}

impl Scope {
    /// Only the scope of everything holds what has no name.
    pub fn holds(&self, object: Option<&Name>) -> bool {
        let matches = |wanted: &Option<String>, found| wanted.is_none() || wanted.as_ref() == found;
        matches(&self.namespace, object.map(|it| &it.namespace))
            && matches(&self.name, object.map(|it| &it.name))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PolicyRef {
    #[serde(with = "KindName")]
    pub kind: PolicyKind,
    pub namespace: Option<String>,
    pub name: String,
}

impl From<&PolicyName> for PolicyRef {
    fn from(name: &PolicyName) -> Self {
        Self {
            kind: name.kind,
            namespace: name.namespace.as_deref().map(str::to_owned),
            name: name.name.to_string(),
        }
    }
}

impl From<&PolicyRef> for PolicyName {
    fn from(name: &PolicyRef) -> Self {
        Self {
            kind: name.kind,
            namespace: name.namespace.as_deref().map(Into::into),
            name: name.name.as_str().into(),
        }
    }
}

impl fmt::Display for PolicyRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        PolicyName::from(self).fmt(f)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "PolicyKind")]
pub enum KindName {
    #[serde(rename = "K8sNetworkPolicy")]
    Kubernetes,
    #[serde(rename = "AntreaNetworkPolicy")]
    Namespaced,
    #[serde(rename = "AntreaClusterNetworkPolicy")]
    Cluster,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Direction")]
pub enum DirectionName {
    Ingress,
    Egress,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Action")]
pub enum ActionName {
    Drop,
    Reject,
    Pass,
    Allow,
}
