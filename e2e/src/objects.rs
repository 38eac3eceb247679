//! Objects that a test applies as a user would, and that go when it ends.

use std::cell::RefCell;
use std::fmt;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Cluster, eventually};

/// An object as the API server stored it.
#[derive(Clone, Debug)]
pub struct Object {
    /// With its API group, since two groups have a NetworkPolicy.
    kind: String,
    namespace: Option<String>,
    pub name: String,
    pub generation: i64,
}

impl Object {
    fn of(object: &Value) -> Result<Self> {
        let text = |value: &Value| value.as_str().map(String::from);
        let kind = text(&object["kind"]).context("no kind")?.to_lowercase();
        let version = text(&object["apiVersion"]).context("no apiVersion")?;
        let metadata = &object["metadata"];
        Ok(Self {
            kind: match version.split_once('/') {
                Some((group, _)) => format!("{kind}.{group}"),
                None => kind,
            },
            namespace: text(&metadata["namespace"]),
            name: text(&metadata["name"]).context("no name")?,
            generation: metadata["generation"].as_i64().unwrap_or_default(),
        })
    }

    fn is_policy(&self) -> bool {
        self.kind.contains("networkpolicy.")
    }
}

/// The words that name it to kubectl.
impl fmt::Display for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(namespace) = &self.namespace {
            write!(f, "--namespace={namespace} ")?;
        }
        write!(f, "{}/{}", self.kind, self.name)
    }
}

/// Whether the condition of this type is True in the object's status.
pub(crate) fn holds(object: &Value, kind: &str) -> bool {
    let conditions = object["status"]["conditions"].as_array();
    let mut conditions = conditions.into_iter().flatten();
    conditions.any(|condition| condition["type"] == kind && condition["status"] == "True")
}

/// What one test has applied.
pub struct Objects<'a> {
    cluster: &'a Cluster,
    /// In the order of creation.
    applied: RefCell<Vec<Object>>,
}

impl<'a> Objects<'a> {
    /// Runs `test`, then deletes what it applied, whether or not it passed.
    pub fn during<T>(cluster: &'a Cluster, test: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let objects = Self {
            cluster,
            applied: RefCell::default(),
        };
        let result = test(&objects);
        let cleared = objects.clear();
        result.and_then(|value| cleared.map(|()| value))
    }

    /// Creates or replaces the objects in YAML or JSON, and waits for each that has a status.
    ///
    /// A policy can be Realized before the controller has seen a group of the same call.
    pub fn apply(&self, text: &str) -> Result<Vec<Object>> {
        let objects = self.submit(text)?;
        objects.iter().try_for_each(|object| self.wait(object))?;
        Ok(objects)
    }

    /// The same without the wait. A refusal is an error that holds the API server's message.
    pub fn submit(&self, text: &str) -> Result<Vec<Object>> {
        // The server refuses an unknown field by itself, and quicker.
        let apply = "apply --server-side --validate=false --filename=- --output=json";
        let kubectl = self.cluster.lab.kubectl();
        let stored: Value = serde_json::from_str(&kubectl.run_with_input(apply.split(' '), text)?)?;
        let objects = match stored["items"].as_array() {
            Some(items) => items.iter().map(Object::of).collect::<Result<_>>()?,
            None => vec![Object::of(&stored)?],
        };
        let mut applied = self.applied.borrow_mut();
        for object in &objects {
            let words = object.to_string();
            if applied.iter().all(|old| old.to_string() != words) {
                applied.push(object.clone());
            }
        }
        Ok(objects)
    }

    /// Waits until an Antrea policy is Realized at that generation, or a group has its members.
    pub fn wait(&self, object: &Object) -> Result<()> {
        let is_done: fn(&Value, i64) -> bool = match object.kind.strip_suffix(".crd.antrea.io") {
            Some("clusternetworkpolicy" | "networkpolicy") => |stored, generation| {
                let status = &stored["status"];
                status["phase"] == "Realized" && status["observedGeneration"] == generation
            },
            Some("clustergroup" | "group") => |stored, _| holds(stored, "GroupMembersComputed"),
            _ => return Ok(()),
        };
        eventually(&format!("the status of {object}"), || {
            let stored = self.cluster.get(&object.to_string())?;
            let done = is_done(&stored, object.generation);
            ensure!(done, "it is {}", stored["status"]);
            Ok(())
        })
    }

    /// Returns when the API server has deleted it, which is before the Nodes know.
    pub fn delete(&self, object: &Object) -> Result<()> {
        self.cluster.store.delete(&object.to_string())
    }

    /// Deletes everything so far: policies first, since a Tier in use cannot go.
    pub fn clear(&self) -> Result<()> {
        let applied = self.applied.take().into_iter().rev();
        let (policies, others): (Vec<_>, Vec<_>) = applied.partition(Object::is_policy);
        for object in policies.iter().chain(&others) {
            eventually(&format!("{object} to go"), || self.delete(object))?;
        }
        Ok(())
    }
}
