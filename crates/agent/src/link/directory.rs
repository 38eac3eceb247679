//! Where the controllers are and whom to trust, from the API server.
//!
//! The addresses are the endpoints of the controller's Service. Its ClusterIP is of no use, since
//! that may need this very agent, and would not tell the leader from a standby.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::pin;

use futures::StreamExt;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::Client;
use kube::runtime::watcher::Config;
use seine_api::protocol::client::Trust;
use seine_api::protocol::{CA_CONFIG_MAP, CA_KEY, SERVICE};
use tokio::sync::watch;
use tracing::{info, warn};

/// Whether each is ready.
type Addresses = BTreeMap<SocketAddr, bool>;

#[derive(Clone, Default)]
pub struct Directory {
    /// `None` until they have been listed.
    addresses: Option<Addresses>,
    trust: Option<Trust>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lack {
    #[error("the API server has not listed the endpoints of Service {SERVICE} yet")]
    Unlisted,
    #[error("Service {SERVICE} has no endpoint; is seine-controller running?")]
    Address,
    #[error("ConfigMap {CA_CONFIG_MAP} is missing or has no CA certificate")]
    Authority,
}

impl Directory {
    /// The means to dial, if there is anyone to dial.
    pub fn usable(&self) -> Result<Trust, Lack> {
        if self.addresses.as_ref().ok_or(Lack::Unlisted)?.is_empty() {
            return Err(Lack::Address);
        }
        self.trust.clone().ok_or(Lack::Authority)
    }

    pub fn lists(&self, address: SocketAddr) -> bool {
        let addresses = self.addresses.as_ref();
        addresses.is_some_and(|addresses| addresses.contains_key(&address))
    }

    /// The likeliest first. A leader that has just died is still listed as ready.
    pub fn in_order(&self, lost: Option<SocketAddr>) -> Vec<SocketAddr> {
        let mut addresses = Vec::from_iter(self.addresses.iter().flatten());
        addresses.sort_by_key(|(address, ready)| (!**ready, Some(**address) == lost));
        addresses.into_iter().map(|(address, _)| *address).collect()
    }
}

pub async fn watch(
    client: Client,
    namespace: &str,
    directory: &watch::Sender<Directory>,
) -> Infallible {
    let mut slice_changes = pin!(seine_kubernetes::watch_in(
        client.clone(),
        namespace,
        Config::default().labels(&format!("kubernetes.io/service-name={SERVICE}")),
        |slice| Some(addresses(&slice)),
    ));
    let mut ca_changes = pin!(seine_kubernetes::watch_in(
        client,
        namespace,
        Config::default().fields(&format!("metadata.name={CA_CONFIG_MAP}")),
        |map: ConfigMap| map.data?.remove(CA_KEY),
    ));
    let mut slices = BTreeMap::new();
    loop {
        tokio::select! {
            Some(changes) = slice_changes.next() => {
                for change in changes {
                    match change.now {
                        Some(addresses) => slices.insert(change.name, addresses),
                        None => slices.remove(&change.name),
                    };
                }
                let all = slices.values().flatten().map(|(address, ready)| (*address, *ready));
                directory.send_if_modified(|directory| set_addresses(directory, all.collect()));
            }
            Some(mut changes) = ca_changes.next() => {
                if let Some(change) = changes.pop() {
                    let trust = change.now.and_then(|pem| Trust::new(&pem));
                    if trust.is_none() {
                        warn!("{}", Lack::Authority);
                    }
                    directory.send_modify(|directory| directory.trust = trust);
                }
            }
        }
    }
}

/// Returns whether that changed anything.
pub fn set_addresses(directory: &mut Directory, now: Addresses) -> bool {
    let before = directory.addresses.as_ref();
    if before.is_none_or(|before| !before.keys().eq(now.keys())) {
        match Vec::from_iter(now.keys()).as_slice() {
            [] => info!("the controller has no address"),
            addresses => info!(?addresses, "the controller's addresses"),
        }
    }
    let changed = before != Some(&now);
    directory.addresses = Some(now);
    changed
}

fn addresses(slice: &EndpointSlice) -> Addresses {
    let mut ports = slice.ports.iter().flatten();
    let port = ports.find_map(|port| u16::try_from(port.port?).ok());
    let address = |endpoint: &Endpoint| {
        let ip = endpoint.addresses.first()?.parse().ok()?;
        let ready = endpoint.conditions.as_ref().and_then(|known| known.ready);
        Some((SocketAddr::new(ip, port?), ready.unwrap_or(true)))
    };
    slice.endpoints.iter().filter_map(address).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn ready_addresses_come_first_and_the_one_just_lost_last_among_them() {
        let slice = json!({
            "metadata": {},
            "addressType": "IPv4",
            "ports": [{"port": 10349}],
            "endpoints": [
                {"addresses": ["192.0.2.1"], "conditions": {"ready": false}},
                {"addresses": ["192.0.2.2"], "conditions": {"ready": true}},
                {"addresses": ["192.0.2.3"]},
                {"addresses": ["nonsense"]},
                {"addresses": []},
            ],
        });
        let mut directory = Directory::default();
        let found = addresses(&serde_json::from_value(slice).unwrap());
        assert!(set_addresses(&mut directory, found.clone()));
        assert!(!set_addresses(&mut directory, found));
        let host = |number| SocketAddr::from(([192, 0, 2, number], 10349));
        assert_eq!(directory.in_order(None), [2, 3, 1].map(host));
        assert_eq!(directory.in_order(Some(host(2))), [3, 2, 1].map(host));
    }

    #[test]
    fn what_is_lacking_is_named() {
        let mut directory = Directory::default();
        assert_eq!(directory.usable().unwrap_err(), Lack::Unlisted);
        set_addresses(&mut directory, Addresses::new());
        assert_eq!(directory.usable().unwrap_err(), Lack::Address);
        set_addresses(&mut directory, [(([192, 0, 2, 1], 1).into(), true)].into());
        directory.trust =
            Trust::new("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n");
        assert_eq!(directory.usable().unwrap_err(), Lack::Authority);
    }
}
