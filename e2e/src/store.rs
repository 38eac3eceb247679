//! Reads and writes objects over one shared connection. Starting kubectl for each would take a
//! quarter of the CPU that the tests use.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::discovery::{Discovery, Scope};
use kube::{Client, core::Request};
use seine_lab::Lab;
use serde_json::Value;
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

const PATIENCE: Duration = Duration::from_secs(60);
const SHORT_NAMES: [(&str, &str); 2] = [
    ("acnp", "clusternetworkpolicy"),
    ("annp", "networkpolicy.crd.antrea.io"),
];

#[derive(Clone)]
struct Resource {
    /// The path up to the API's version.
    root: String,
    plural: String,
    namespaced: bool,
}

/// The words that name objects to kubectl.
#[derive(Default)]
struct Words<'a> {
    namespace: Option<&'a str>,
    all_namespaces: bool,
    subresource: Option<&'a str>,
    selection: ListParams,
    kind: &'a str,
    name: Option<&'a str>,
}

impl<'a> Words<'a> {
    fn parse(line: &'a str) -> Result<Self> {
        let mut words = Self::default();
        for word in line.split_whitespace() {
            match word.split_once('=') {
                Some(("--namespace", name)) => words.namespace = Some(name),
                Some(("--subresource", name)) => words.subresource = Some(name),
                Some(("--selector", text)) => words.selection.label_selector = Some(text.into()),
                Some(("--field-selector", text)) => {
                    words.selection.field_selector = Some(text.into());
                }
                None if word == "--all-namespaces" => words.all_namespaces = true,
                _ if word.starts_with('-') || words.name.is_some() => {
                    bail!("{word:?} in {line:?} needs kubectl")
                }
                _ if !words.kind.is_empty() => words.name = Some(word),
                _ => match word.split_once('/') {
                    Some((kind, name)) => (words.kind, words.name) = (kind, Some(name)),
                    None => words.kind = word,
                },
            }
        }
        Ok(words)
    }

    fn name(&self) -> Result<&'a str> {
        self.name.with_context(|| format!("which {}?", self.kind))
    }
}

pub(crate) struct Store {
    client: Client,
    runtime: Arc<Runtime>,
    /// By kind and by plural, in lower case, with and without the group.
    resources: HashMap<String, Resource>,
    /// Keeps the thread that serves the connections between requests.
    _running: oneshot::Sender<()>,
}

impl Store {
    pub fn connect(lab: &Lab) -> Result<Self> {
        let runtime = Arc::new(Builder::new_current_thread().enable_all().build()?);
        let (_running, stopped) = oneshot::channel();
        let driver = runtime.clone();
        thread::spawn(move || driver.block_on(stopped));
        let client = runtime.block_on(seine_kubernetes::connect(Some(&lab.kubeconfig()), &[]));
        let client = client.map_err(|error| anyhow!(error))?;
        let discovery = runtime.block_on(Discovery::new(client.clone()).run())?;

        let mut resources = HashMap::new();
        for group in discovery.groups_alphabetical() {
            for (found, capabilities) in group.resources_by_stability() {
                let prefix = if found.group.is_empty() {
                    "api"
                } else {
                    "apis"
                };
                let resource = Resource {
                    root: format!("/{prefix}/{}", found.api_version),
                    plural: found.plural.clone(),
                    namespaced: capabilities.scope == Scope::Namespaced,
                };
                for name in [found.kind.to_lowercase(), found.plural] {
                    resources.insert(format!("{name}.{}", found.group), resource.clone());
                    // As in kubectl, a bare name means Kubernetes' own kind where there is one.
                    if found.group == "networking.k8s.io" || !resources.contains_key(&name) {
                        resources.insert(name, resource.clone());
                    }
                }
            }
        }
        Ok(Self {
            client,
            runtime,
            resources,
            _running,
        })
    }

    /// An object, or a list if `what` has no name.
    pub fn get(&self, what: &str) -> Result<Value> {
        let words = Words::parse(what)?;
        let collection = self.collection(&words)?;
        let request = match words.name {
            Some(name) => collection.get(name, &GetParams::default()),
            None => collection.list(&words.selection),
        };
        self.send(request?).with_context(|| format!("get {what}"))
    }

    pub fn merge_patch(&self, what: &str, patch: &Value) -> Result<Value> {
        let words = Words::parse(what)?;
        let (collection, name) = (self.collection(&words)?, words.name()?);
        let (params, patch) = (PatchParams::default(), Patch::Merge(patch));
        let request = match words.subresource {
            Some(part) => collection.patch_subresource(part, name, &params, &patch),
            None => collection.patch(name, &params, &patch),
        };
        self.send(request?).with_context(|| format!("patch {what}"))
    }

    /// It need not exist, and may still be terminating afterwards.
    pub fn delete(&self, what: &str) -> Result<()> {
        let words = Words::parse(what)?;
        let collection = self.collection(&words)?;
        match self.send(collection.delete(words.name()?, &DeleteParams::background())?) {
            Err(error) if !is_not_found(&error) => Err(error.context(format!("delete {what}"))),
            _ => Ok(()),
        }
    }

    pub fn create(&self, object: &Value) -> Result<Value> {
        let body = object.to_string().into_bytes();
        self.send(self.home(object)?.create(&PostParams::default(), body)?)
    }

    /// Server-side, as the same manager as kubectl.
    pub fn apply(&self, object: &Value) -> Result<Value> {
        let name = object["metadata"]["name"].as_str().context("no name")?;
        let (params, patch) = (PatchParams::apply("kubectl"), Patch::Apply(object));
        self.send(self.home(object)?.patch(name, &params, &patch)?)
    }

    fn home(&self, object: &Value) -> Result<Request> {
        let version = object["apiVersion"].as_str().context("no apiVersion")?;
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let kind = object["kind"].as_str().context("no kind")?.to_lowercase();
        self.collection(&Words {
            namespace: object["metadata"]["namespace"].as_str(),
            kind: &format!("{kind}.{group}"),
            ..Words::default()
        })
    }

    fn collection(&self, words: &Words) -> Result<Request> {
        let long = SHORT_NAMES.iter().find(|(short, _)| *short == words.kind);
        let kind = long.map_or(words.kind, |(_, long)| long);
        let resource = self.resources.get(kind);
        let resource = resource.with_context(|| format!("the API server has no {kind}"))?;
        let mut path = resource.root.clone();
        if resource.namespaced && !words.all_namespaces {
            path += &format!("/namespaces/{}", words.namespace.unwrap_or("default"));
        }
        Ok(Request::new(format!("{path}/{}", resource.plural)))
    }

    fn send(&self, request: hyper::Request<Vec<u8>>) -> Result<Value> {
        let answer = async { tokio::time::timeout(PATIENCE, self.client.request(request)).await };
        let mut answer: Value = self.runtime.block_on(answer)??;
        if let Some(metadata) = answer["metadata"].as_object_mut() {
            metadata.remove("managedFields");
        }
        Ok(answer)
    }
}

fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(kube::Error::Api(status)) if status.code == 404)
}
