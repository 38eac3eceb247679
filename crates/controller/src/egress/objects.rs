//! What the controller keeps of Egresses and pools.

use std::net::IpAddr;
use std::time::SystemTime;

use kube::api::ObjectMeta;
use seine_api::crd::{self, Condition, EgressSpec, EgressStatus, PoolStatus};
use seine_api::egress::{self, ALLOCATED, ALLOCATION_ERROR, IP_ALLOCATED, Ranges, Wish};
use seine_kubernetes::Unreadable;
use seine_policy::{Name, PodSelector};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::grant::Grant;
use super::standing::Obstacle;
use crate::status::{condition, dated};

#[derive(Clone, Debug)]
pub struct Egress {
    pub uid: String,
    pub version: String,
    /// Seconds since 1970.
    pub created: i64,
    pub applied_to: Option<PodSelector>,
    /// This and `address` are read from a defective spec too, so that it keeps what it has.
    pub pool: Option<Name>,
    pub address: Option<IpAddr>,
    pub defect: Option<String>,
    pub grant: Option<Grant>,
    /// The address that its status says it was given. It stands in for a grant that was removed, or
    /// that Antrea never wrote.
    pub vouched: Option<IpAddr>,
    conditions: Vec<Condition>,
}

impl Egress {
    pub fn read(object: crd::Egress) -> Self {
        let (metadata, spec) = (object.metadata, object.spec);
        let status = object.status.unwrap_or_default();
        let applied_to = egress::applied_to(&spec).inspect_err(|error| {
            let egress = metadata.name.as_deref().unwrap_or_default();
            tracing::warn!(egress, %error, "the Egress selects no Pod");
        });
        let pool = Some(spec.external_ip_pool.as_str()).filter(|it| !it.is_empty());
        Self {
            created: created(&metadata),
            grant: Grant::of(&metadata),
            uid: metadata.uid.unwrap_or_default(),
            version: metadata.resource_version.unwrap_or_default(),
            applied_to: applied_to.ok(),
            pool: pool.map(Into::into),
            address: spec.egress_ip.parse().ok(),
            defect: Wish::try_from(&spec).err().map(|it| it.to_string()),
            vouched: vouched(&status),
            conditions: status.conditions,
        }
    }

    /// It keeps its address, and the exits of its Pods are closed.
    pub fn salvage(object: Unreadable) -> Self {
        let (spec, status) = (&object.json["spec"], &object.json["status"]);
        let conditions = status["conditions"].as_array().into_iter().flatten();
        let readable = crd::Egress {
            metadata: salvage_metadata(&object),
            spec: EgressSpec {
                applied_to: piece(&spec["appliedTo"]).unwrap_or_default(),
                egress_ip: piece(&spec["egressIP"]).unwrap_or_default(),
                external_ip_pool: piece(&spec["externalIPPool"]).unwrap_or_default(),
                ..EgressSpec::default()
            },
            status: Some(EgressStatus {
                egress_ip: piece(&status["egressIP"]).unwrap_or_default(),
                conditions: conditions.filter_map(piece).collect(),
                ..EgressStatus::default()
            }),
        };
        Self {
            defect: Some(unreadable(&object)),
            ..Self::read(readable)
        }
    }

    pub fn granted(&self) -> Option<IpAddr> {
        self.grant.as_ref().map(|grant| grant.address)
    }

    /// Whether its spec asks a pool for that address.
    pub fn claims(&self, address: IpAddr) -> bool {
        self.pool.is_some() && self.address == Some(address)
    }

    /// Whether any state of the other objects would make a leader send this version a grant.
    pub fn may_be_granted(&self) -> bool {
        self.pool.is_some() && (self.address.is_none() || self.address != self.granted())
    }

    /// Whether the message of its `IPAllocated` starts so.
    pub fn says(&self, words: &str) -> bool {
        let mut conditions = self.conditions.iter();
        conditions.any(|it| it.type_ == IP_ALLOCATED && it.message.starts_with(words))
    }

    /// Its conditions with `IPAllocated` telling of `result`, unless they already do. The others
    /// keep their places, so an agent finds nothing to repair.
    pub fn conditions_with(
        &self,
        result: Option<Result<IpAddr, Obstacle>>,
        now: SystemTime,
    ) -> Option<Vec<Condition>> {
        let ours = result.map(|result| {
            let cause = match &result {
                Ok(address) => (ALLOCATED, format!("{address} is allocated")),
                Err(obstacle) => (ALLOCATION_ERROR, obstacle.to_string()),
            };
            condition(IP_ALLOCATED, result.is_ok(), Some(cause))
        });
        let mut all = self.conditions.clone();
        let place = all.iter().position(|it| it.type_ == IP_ALLOCATED);
        all.retain(|it| it.type_ != IP_ALLOCATED);
        for ours in dated(Vec::from_iter(ours), &self.conditions, now) {
            all.insert(place.unwrap_or(all.len()), ours);
        }
        (all != self.conditions).then_some(all)
    }
}

/// Our message starts with the address. Antrea's has none, and there the holder's word counts.
fn vouched(status: &EgressStatus) -> Option<IpAddr> {
    let allocated = status.condition(IP_ALLOCATED);
    let message = &allocated.filter(|it| it.status == "True")?.message;
    let named = message.split(' ').next().and_then(|it| it.parse().ok());
    named.or_else(|| status.egress_ip.parse().ok())
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub version: String,
    /// Seconds since 1970.
    pub created: i64,
    /// The error is why the pool cannot be used.
    pub ranges: Result<Ranges, String>,
    pub status: Option<PoolStatus>,
}

impl Pool {
    pub fn read(object: crd::ExternalIpPool) -> Self {
        let pool = egress::Pool::try_from(&object.spec);
        Self {
            created: created(&object.metadata),
            version: object.metadata.resource_version.unwrap_or_default(),
            ranges: pool.map(|it| it.ranges).map_err(|it| it.to_string()),
            status: object.status,
        }
    }

    pub fn salvage(object: Unreadable) -> Self {
        Self {
            created: created(&salvage_metadata(&object)),
            ranges: Err(unreadable(&object)),
            status: piece(&object.json["status"]),
            version: object.metadata.resource_version.unwrap_or_default(),
        }
    }
}

fn created(metadata: &ObjectMeta) -> i64 {
    let time = metadata.creation_timestamp.as_ref();
    time.map_or(0, |time| time.0.as_second())
}

fn piece<T: DeserializeOwned>(json: &Value) -> Option<T> {
    T::deserialize(json).ok()
}

fn salvage_metadata(object: &Unreadable) -> ObjectMeta {
    let json = &object.json["metadata"];
    ObjectMeta {
        annotations: piece(&json["annotations"]),
        creation_timestamp: piece(&json["creationTimestamp"]),
        ..object.metadata.clone()
    }
}

fn unreadable(object: &Unreadable) -> String {
    format!("Seine cannot read this object: {}", object.error)
}
