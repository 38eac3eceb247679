//! Where clients learn the CAs: the agents' ConfigMap, and the webhook configurations.

use std::fmt::Debug;

use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, ValidatingWebhookConfiguration,
};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, Client, Resource, ResourceExt};
use seine_api::protocol::{CA_CONFIG_MAP, CA_KEY};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::{Error, REQUEST_LIMIT};
use crate::request::{Failure, within};

pub const WEBHOOKS: &str = "seine";

/// Those objects as they were found. They are read before the Secret, and written only if they have
/// not changed since, so a slow replica never replaces a newer bundle with an older.
pub struct Copies {
    client: Client,
    config_maps: Api<ConfigMap>,
    config_map: Found<ConfigMap>,
    mutating: Found<MutatingWebhookConfiguration>,
    validating: Found<ValidatingWebhookConfiguration>,
}

type Found<K> = Result<Option<K>, Failure>;

impl Copies {
    pub async fn read(client: &Client, namespace: &str) -> Self {
        let config_maps = Api::namespaced(client.clone(), namespace);
        let (mutating, validating) = (Api::all(client.clone()), Api::all(client.clone()));
        let (config_map, mutating, validating) = tokio::join!(
            within(REQUEST_LIMIT, config_maps.get_opt(CA_CONFIG_MAP)),
            within(REQUEST_LIMIT, mutating.get_opt(WEBHOOKS)),
            within(REQUEST_LIMIT, validating.get_opt(WEBHOOKS)),
        );
        Self {
            client: client.clone(),
            config_maps,
            config_map,
            mutating,
            validating,
        }
    }

    /// One that fails holds back no other.
    pub async fn publish(self, bundle: &str) -> Result<(), Error> {
        let (config_map, mutating, validating) = tokio::join!(
            fill_config_map(&self.config_maps, self.config_map, bundle),
            fill_webhooks(&self.client, self.mutating, bundle, |found| {
                let hooks = found.webhooks.into_iter().flatten();
                hooks.map(|hook| (hook.name, hook.client_config.ca_bundle))
            }),
            fill_webhooks(&self.client, self.validating, bundle, |found| {
                let hooks = found.webhooks.into_iter().flatten();
                hooks.map(|hook| (hook.name, hook.client_config.ca_bundle))
            }),
        );
        config_map.map_err(|failure| Error::Request("the CA's ConfigMap", failure))?;
        let webhooks = mutating.and(validating);
        webhooks.map_err(|failure| Error::Request("a webhook configuration", failure))
    }
}

async fn fill_config_map(
    api: &Api<ConfigMap>,
    found: Found<ConfigMap>,
    bundle: &str,
) -> Result<(), Failure> {
    let found = found?;
    let exists = found.is_some();
    let mut map = found.unwrap_or_default();
    map.metadata.name = Some(CA_CONFIG_MAP.to_owned());
    let data = map.data.get_or_insert_default();
    if data.insert(CA_KEY.to_owned(), bundle.to_owned()).as_deref() == Some(bundle) {
        return Ok(());
    }
    let params = PostParams::default();
    match exists {
        true => within(REQUEST_LIMIT, api.replace(CA_CONFIG_MAP, &params, &map)).await?,
        false => within(REQUEST_LIMIT, api.create(&params, &map)).await?,
    };
    tracing::info!(kind = "ConfigMap", "published the CA bundle");
    Ok(())
}

/// The configurations are the chart's, so one that is absent stays so.
async fn fill_webhooks<K, I>(
    client: &Client,
    found: Found<K>,
    bundle: &str,
    bundles_by_name: impl FnOnce(K) -> I,
) -> Result<(), Failure>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    I: Iterator<Item = (String, Option<ByteString>)>,
{
    let Some(found) = found? else { return Ok(()) };
    let version = found.resource_version();
    let bundle = Some(ByteString(bundle.into()));
    let stale: Vec<_> = bundles_by_name(found)
        .filter(|(_, held)| *held != bundle)
        .map(|(name, _)| json!({"name": name, "clientConfig": {"caBundle": bundle}}))
        .collect();
    if stale.is_empty() {
        return Ok(());
    }
    let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": stale});
    let (patch, params) = (Patch::Strategic(patch), PatchParams::default());
    let api = Api::<K>::all(client.clone());
    within(REQUEST_LIMIT, api.patch(WEBHOOKS, &params, &patch)).await?;
    tracing::info!(kind = &*K::kind(&()), "published the CA bundle");
    Ok(())
}
