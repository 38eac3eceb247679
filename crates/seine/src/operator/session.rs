//! Where a command runs: with a kubeconfig, or in the Pod of one of Seine's programs.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig};
use seine_api::config::{AgentConfig, ControllerConfig};
use tokio::sync::OnceCell;

use super::Globals;
use super::api::{Api, resource};
use super::fleet::Role;

const USUAL_NAMESPACE: &str = "kube-system";
const MOUNTED_CONFIG: &str = "/etc/seine";

pub struct Session {
    pub globals: Globals,
    /// The program whose Pod this is, if there is no kubeconfig to use.
    pub beside: Option<Role>,
    has_kubeconfig: bool,
    api: OnceCell<Api>,
    namespace: OnceCell<String>,
}

/// A mistyped `KUBECONFIG` counts, or one agent's answer would pass for the cluster's.
fn has_implied_kubeconfig() -> bool {
    env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty())
        || env::home_dir().is_some_and(|home: PathBuf| home.join(".kube/config").exists())
}

impl Session {
    pub fn new(globals: Globals) -> Self {
        let asked = globals.kubeconfig.is_some() || globals.context.is_some();
        let has_kubeconfig = asked || has_implied_kubeconfig();
        let mut roles = [Role::Agent, Role::Controller].into_iter();
        Self {
            beside: roles.find(|role| !has_kubeconfig && Path::new(role.socket()).exists()),
            has_kubeconfig,
            globals,
            api: OnceCell::new(),
            namespace: OnceCell::new(),
        }
    }

    /// In a Pod, it has the rights of that Pod's ServiceAccount.
    pub async fn api(&self) -> Result<&Api> {
        self.api.get_or_try_init(|| self.connect()).await
    }

    async fn connect(&self) -> Result<Api> {
        let globals = &self.globals;
        let mut config = match self.has_kubeconfig {
            true => {
                let file = match &globals.kubeconfig {
                    Some(path) => Kubeconfig::read_from(path),
                    None => Kubeconfig::read(),
                };
                let options = KubeConfigOptions {
                    context: globals.context.clone(),
                    ..KubeConfigOptions::default()
                };
                // Their causes are in their own text already.
                let config = async { Config::from_custom_kubeconfig(file?, &options).await }.await;
                config.map_err(|error| anyhow::anyhow!("cannot use the kubeconfig: {error}"))?
            }
            false => (Config::incluster().ok())
                .context("there is no kubeconfig: give --kubeconfig FILE, or set KUBECONFIG")?,
        };
        if globals.user.is_some() {
            config.auth_info.impersonate = globals.user.clone();
            config.auth_info.impersonate_groups = Some(globals.user_groups.clone());
        }
        Ok(Api {
            url: config.cluster_url.to_string(),
            client: config.try_into().context("cannot use the kubeconfig")?,
            patience: globals.request_timeout,
            remedy: match self.beside {
                Some(_) => {
                    "this Pod's ServiceAccount lacks that right, so run the command with a kubeconfig"
                }
                None => "docs/cli.md lists the rights that each command needs",
            },
        })
    }

    /// The one that Seine is installed in. It is never found by a label, which any tenant could use.
    pub async fn namespace(&self) -> Result<&str> {
        let find = async {
            let own = env::var("POD_NAMESPACE")
                .ok()
                .filter(|_| self.beside.is_some());
            if let Some(namespace) = self.globals.seine_namespace.clone().or(own) {
                return anyhow::Ok(namespace);
            }
            let webhooks = resource::<ValidatingWebhookConfiguration>();
            let webhooks = match self.api().await?.get(&webhooks, None, "seine").await {
                Err(error) if super::api::code_of(&error) == Some(403) => None,
                found => found?,
            };
            let webhooks = webhooks.unwrap_or_default();
            let namespace =
                webhooks["webhooks"][0]["clientConfig"]["service"]["namespace"].as_str();
            Ok(namespace.unwrap_or(USUAL_NAMESPACE).to_owned())
        };
        Ok(self.namespace.get_or_try_init(|| find).await?)
    }

    /// The text of the agents' config file. `None` if Seine is not installed.
    pub async fn agent_config_text(&self) -> Result<Option<String>> {
        self.config_text("antrea-agent.conf").await
    }

    async fn config_text(&self, file: &str) -> Result<Option<String>> {
        if self.beside.is_some() {
            let path = format!("{MOUNTED_CONFIG}/{file}");
            return Ok(Some(std::fs::read_to_string(&path).context(path)?));
        }
        let (api, namespace) = (self.api().await?, self.namespace().await?);
        let map = api
            .get(&resource::<ConfigMap>(), Some(namespace), "seine-config")
            .await?;
        Ok(map.and_then(|map| Some(map["data"][file].as_str()?.to_owned())))
    }

    pub async fn agent_config(&self) -> Result<AgentConfig> {
        let Some(text) = self.agent_config_text().await? else {
            bail!(self.not_installed().await?);
        };
        AgentConfig::parse(text.as_bytes()).context("the ConfigMap seine-config is not valid")
    }

    pub async fn controller_config(&self) -> Result<ControllerConfig> {
        let Some(text) = self.config_text("antrea-controller.conf").await? else {
            bail!(self.not_installed().await?);
        };
        ControllerConfig::parse(text.as_bytes()).context("the ConfigMap seine-config is not valid")
    }

    pub async fn not_installed(&self) -> Result<String> {
        let namespace = self.namespace().await?;
        Ok(format!(
            "Seine is not installed in the Namespace {namespace}; if it is in another, give --seine-namespace"
        ))
    }
}
