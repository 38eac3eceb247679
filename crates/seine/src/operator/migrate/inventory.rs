//! All that bears on a move from Antrea, read from a cluster or from files.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use k8s_openapi::api::batch::v1::CronJob;
use k8s_openapi::api::core::v1::{ConfigMap, Namespace, Node, Pod, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::api::ApiResource;
use serde_json::Value;

use super::findings::{ANNOTATIONS, annotations_of};
use crate::operator::api::{Among, Api, code_of, resource, resource_of};
use crate::operator::{manifests, progress};

pub const AGENT_FILE: &str = "antrea-agent.conf";
pub const CONTROLLER_FILE: &str = "antrea-controller.conf";
pub const CNI_FILE: &str = "antrea-cni.conflist";

#[derive(Default)]
pub struct Inventory {
    pub objects: Vec<Value>,
    pub agent_config: Option<Vec<u8>>,
    pub controller_config: Option<Vec<u8>>,
    /// The types of the plugins in Antrea's CNI config, if that was found.
    pub chain: Option<Result<Vec<String>, String>>,
    /// The CRDs whose objects could not be listed, each with why.
    pub unlisted: Vec<(String, String)>,
    /// Whether an object that is not here does not exist.
    pub is_whole: bool,
    given_namespace: Option<String>,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn name(object: &Value) -> &str {
    text(&object["metadata"]["name"])
}

pub fn group(object: &Value) -> &str {
    text(&object["apiVersion"])
        .split_once('/')
        .map_or("", |(group, _)| group)
}

pub fn is_antreas(group: &str) -> bool {
    group.ends_with(".antrea.io")
}

/// Antrea serves these too, behind a gate.
pub const ADMIN_POLICIES: &str = "policy.networking.k8s.io";

impl Inventory {
    pub fn of_files(paths: &[PathBuf]) -> Result<Self> {
        let mut this = Self::default();
        for path in manifests::files(paths, &[&manifests::EXTENSIONS[..], &["conf"]].concat())? {
            if path.extension().is_none_or(|it| it != "conf") {
                this.objects.extend(manifests::objects(&path)?);
                continue;
            }
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let is_controllers = name.contains("controller");
            ensure!(
                is_controllers || name.contains("agent"),
                "name {name} {AGENT_FILE} or {CONTROLLER_FILE}, to say whose it is"
            );
            let config = if is_controllers {
                &mut this.controller_config
            } else {
                &mut this.agent_config
            };
            ensure!(
                config.is_none(),
                "{} is the second config of its program; give one at a time",
                path.display()
            );
            *config = Some(fs::read(&path).with_context(|| path.display().to_string())?);
        }
        for object in &mut this.objects {
            let kind = seine_controller::offline::Kind::of(object);
            if kind.is_some_and(|it| it.is_namespaced())
                && object["metadata"].is_object()
                && !object["metadata"]["namespace"].is_string()
            {
                object["metadata"]["namespace"] = "default".into();
            }
        }
        this.find_configs()?;
        let is_empty = this.objects.is_empty()
            && this.agent_config.is_none()
            && this.controller_config.is_none();
        ensure!(!is_empty, "the files have no object and no config");
        Ok(this)
    }

    pub async fn of_cluster(api: &Api, namespace: Option<&str>) -> Result<Self> {
        let progress = progress::waiting("Reading the cluster");
        let (mut this, all) = (
            Self {
                is_whole: true,
                given_namespace: namespace.map(str::to_owned),
                ..Self::default()
            },
            Among::default(),
        );
        let definitions = resource_of("apiextensions.k8s.io/v1", "CustomResourceDefinition");
        let mut add = |mut definition: Value| {
            let group = text(&definition["spec"]["group"]);
            if is_antreas(group) || group == ADMIN_POLICIES {
                // Schemas are large, and say nothing here.
                (definition["spec"]["versions"]
                    .as_array_mut()
                    .into_iter()
                    .flatten())
                .for_each(|it| it["schema"] = Value::Null);
                this.objects.push(definition);
            }
        };
        api.visit(&definitions, all, &mut add).await?;
        for definition in this.objects.clone() {
            progress.set_message(format!("Reading {}", name(&definition)));
            match api.list_json(&stored_as(&definition), all).await {
                Ok(objects) => this.objects.extend(objects),
                Err(error) if code_of(&error) == Some(403) => return Err(error),
                Err(error) => this
                    .unlisted
                    .push((name(&definition).to_owned(), format!("{error:#}"))),
            }
        }
        let admission = |kind| resource_of("admissionregistration.k8s.io/v1", kind);
        for (resource, among) in [
            (resource::<Node>(), all),
            (resource::<NetworkPolicy>(), all),
            (resource::<DaemonSet>(), all.named("antrea-agent")),
            (resource::<Deployment>(), all.named("antrea-controller")),
            (admission("MutatingWebhookConfiguration"), all),
            (admission("ValidatingWebhookConfiguration"), all),
            (resource_of("apiregistration.k8s.io/v1", "APIService"), all),
        ] {
            this.objects.extend(api.list_json(&resource, among).await?);
        }
        for resource in [
            resource::<Namespace>(),
            resource::<Service>(),
            resource::<Pod>(),
            // They may have no Pod just now.
            resource::<Deployment>(),
            resource::<StatefulSet>(),
            resource::<CronJob>(),
        ] {
            progress.set_message(format!("Reading {}", resource.plural));
            let mut add = |object: Value| {
                let is_marked = annotations_of(&object)
                    .any(|(key, _)| ANNOTATIONS.iter().any(|it| it.key == key));
                this.objects.extend(is_marked.then_some(object));
            };
            api.visit(&resource, all, &mut add).await?;
        }
        let maps = api
            .list_json(
                &resource::<ConfigMap>(),
                Among::namespace(this.namespace()).named(this.config_map()),
            )
            .await?;
        this.objects.extend(maps);
        this.find_configs()?;
        let has_antrea = this.agent_config.is_some()
            || this.of_kind("CustomResourceDefinition").next().is_some();
        ensure!(
            has_antrea,
            "this cluster has none of Antrea's CRDs or config; to install Seine afresh, see `seine check cluster`"
        );
        Ok(this)
    }

    fn find_configs(&mut self) -> Result<()> {
        let find = |file: &str| {
            let maps = self.of_kind("ConfigMap");
            let mut found = BTreeSet::from_iter(maps.filter_map(|it| it["data"][file].as_str()));
            ensure!(
                found.len() < 2,
                "two ConfigMaps have different {file}; give one at a time"
            );
            Ok(found.pop_first().map(|it| it.as_bytes().to_vec()))
        };
        let (agent, controller) = (find(AGENT_FILE)?, find(CONTROLLER_FILE)?);
        self.chain = find(CNI_FILE)?.map(|bytes| {
            let list: Value = serde_json::from_slice(&bytes).map_err(|it| it.to_string())?;
            let plugins = list["plugins"].as_array().into_iter().flatten();
            Ok(plugins.map(|it| text(&it["type"]).to_owned()).collect())
        });
        self.agent_config = self.agent_config.take().or(agent);
        self.controller_config = self.controller_config.take().or(controller);
        Ok(())
    }

    pub fn of_kind<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.objects.iter().filter(move |it| it["kind"] == kind)
    }

    /// Antrea's objects, but for those that its programs write about themselves, and Kubernetes policies.
    pub fn user_objects(&self) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(|it| {
            let is_info = it["kind"] == "AntreaAgentInfo" || it["kind"] == "AntreaControllerInfo";
            let is_policy = group(it) == ADMIN_POLICIES || it["kind"] == "NetworkPolicy";
            is_policy || is_antreas(group(it)) && !is_info
        })
    }

    fn named_as_agents(&self) -> impl Iterator<Item = &Value> {
        (self.of_kind("DaemonSet")).filter(|it| name(it) == "antrea-agent")
    }

    pub fn agents(&self) -> Option<&Value> {
        self.named_as_agents().find(|it| {
            let namespace = it["metadata"]["namespace"].as_str();
            namespace.is_none_or(|it| it == self.namespace())
        })
    }

    /// The one that Antrea is installed in. Any tenant can name a DaemonSet as Antrea does, so in a
    /// cluster it is the one that an APIService leads to.
    pub fn namespace(&self) -> &str {
        let apis = self.of_kind("APIService").map(|it| &it["spec"]);
        let mut antreas = apis.filter(|it| is_antreas(text(&it["group"])));
        let mut in_files = self.named_as_agents().filter(|_| !self.is_whole);
        (self.given_namespace.as_deref())
            .or_else(|| antreas.find_map(|it| it["service"]["namespace"].as_str()))
            .or_else(|| in_files.find_map(|it| it["metadata"]["namespace"].as_str()))
            .unwrap_or("kube-system")
    }

    fn config_map(&self) -> &str {
        let volumes = self
            .agents()
            .and_then(|it| it["spec"]["template"]["spec"]["volumes"].as_array());
        let mut names = volumes
            .into_iter()
            .flatten()
            .filter_map(|it| it["configMap"]["name"].as_str());
        names
            .find(|it| it.starts_with("antrea-config"))
            .unwrap_or("antrea-config")
    }
}

/// In the version that needs no conversion webhook.
fn stored_as(definition: &Value) -> ApiResource {
    let spec = &definition["spec"];
    let versions = spec["versions"].as_array().into_iter().flatten();
    let served = versions.filter(|it| it["served"] == true);
    let version = served
        .max_by_key(|it| it["storage"] == true)
        .map_or("", |it| text(&it["name"]));
    ApiResource {
        plural: text(&spec["names"]["plural"]).to_owned(),
        ..resource_of(
            &format!("{}/{version}", text(&spec["group"])),
            text(&spec["names"]["kind"]),
        )
    }
}
