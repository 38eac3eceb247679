//! The record that an Egress has been given its address. It is an annotation, so one write stores it
//! with `spec.egressIP`, and it outlives an overwritten status.

use std::net::IpAddr;

use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub const ANNOTATION: &str = "seine.internal/allocation";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Of the Egress, so that a copy of its manifest has no claim.
    pub uid: String,
    pub address: IpAddr,
    /// The controller chose the address, and so may take it back.
    pub automatic: bool,
}

impl Grant {
    pub fn of(metadata: &ObjectMeta) -> Option<Self> {
        let annotations = metadata.annotations.as_ref()?;
        let mut grant: Self = serde_json::from_str(annotations.get(ANNOTATION)?).ok()?;
        // Adding the chosen address to the manifest asks for it, yet leaves the spec as it is.
        let applied = annotations.get(LAST_APPLIED);
        let applied = applied.and_then(|text| serde_json::from_str::<Value>(text).ok());
        grant.automatic &= applied.and_then(|it| address_in(&it["spec"])) != Some(grant.address);
        (metadata.uid.as_ref() == Some(&grant.uid)).then_some(grant)
    }

    pub fn encode(&self) -> String {
        json!(self).to_string()
    }
}

/// Whatever else the spec holds.
pub fn address_in(spec: &Value) -> Option<IpAddr> {
    spec["egressIP"].as_str()?.parse().ok()
}

pub fn pool_in(spec: &Value) -> Option<&str> {
    spec["externalIPPool"].as_str().filter(|it| !it.is_empty())
}
