//! The rules for Egresses and ExternalIPPools. No I/O.
//!
//! Two requests that race can both pass. The allocator then gives the address to one Egress only.

use std::net::IpAddr;

use kube::core::DynamicObject;
use seine_api::crd::{EgressSpec, ExternalIpPoolSpec};
use seine_api::egress::{Defects, Pool, Ranges, Wish, applied_to};
use seine_policy::{Defect, Name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Refusal;
use super::defects::refuse_new;
use super::question::{Other, Question};
use super::validation::Verdict;
use crate::egress::grant::{ANNOTATION, Grant, address_in, pool_in};

/// An address that an Egress newly asks for.
#[derive(Debug, PartialEq, Eq)]
pub struct Claim {
    pub egress: String,
    pub address: IpAddr,
    /// `None` for a static address.
    pub pool: Option<Name>,
}

/// The ranges that a pool is to have.
#[derive(Debug, PartialEq, Eq)]
pub struct Growth {
    pub pool: String,
    pub before: Ranges,
    pub after: Ranges,
}

fn defects<T>(read: Result<T, Defects>) -> Vec<Defect> {
    read.err().map_or_else(Vec::new, |defects| defects.0)
}

/// `chosen` is an address that the controller chose for it, and so will replace if it does not fit.
pub fn egress(
    name: &str,
    new: &EgressSpec,
    old: Option<&EgressSpec>,
    chosen: Option<IpAddr>,
) -> Verdict {
    refuse_new(new, old, |spec| {
        [defects(Wish::try_from(spec)), defects(applied_to(spec))].concat()
    })?;
    let claim = |spec: &EgressSpec| {
        let pool = Some(spec.external_ip_pool.as_str()).filter(|it| !it.is_empty());
        Some(Claim {
            egress: name.to_owned(),
            address: spec.egress_ip.parse().ok()?,
            pool: pool.map(Into::into),
        })
    };
    let new = claim(new).filter(|new| Some(new) != old.and_then(claim).as_ref());
    let new = new.filter(|new| Some(new.address) != chosen);
    Ok(new.map(Question::AddressFits))
}

pub fn pool(name: &str, new: &ExternalIpPoolSpec, old: Option<&ExternalIpPoolSpec>) -> Verdict {
    refuse_new(new, old, |spec| defects(Pool::try_from(spec)))?;
    // Ranges with a defect give no address, so nothing is lost by replacing them.
    let before = old.and_then(|old| Ranges::try_from(old).ok());
    let before = before.unwrap_or_default();
    match Ranges::try_from(new) {
        Ok(after) if !after.covers(&before) => Err(Refusal::ShrunkPool),
        Ok(after) if after != before => Ok(Some(Question::RangesFit(Growth {
            pool: name.to_owned(),
            before,
            after,
        }))),
        _ => Ok(None),
    }
}

fn ranges_of(pool: &Other<Value>) -> Option<Ranges> {
    let spec = ExternalIpPoolSpec::deserialize(pool.spec.as_ref()?).ok()?;
    Ranges::try_from(&spec).ok()
}

impl Growth {
    /// An overlap that the stored pool already has does not stand in the way of its other ranges.
    pub fn avoids(&self, pool: &Other<Value>) -> Result<(), Refusal> {
        let theirs = ranges_of(pool).filter(|_| pool.name() != self.pool);
        let theirs = theirs.filter(|theirs| !self.before.overlaps(theirs));
        let shared = theirs.and_then(|theirs| self.after.first_shared(&theirs));
        shared.map_or(Ok(()), |it| Err(Refusal::OverlappingPool(it)))
    }
}

impl Claim {
    /// Its pool need not exist yet.
    pub fn is_within(&self, pool: &Other<Value>) -> Result<(), Refusal> {
        let ours = self.pool.as_ref().filter(|ours| ***ours == *pool.name());
        match ours.and_then(|name| Some((name, ranges_of(pool)?))) {
            Some((name, ranges)) if !ranges.contains(self.address) => {
                Err(Refusal::OutsidePool(self.address, name.clone()))
            }
            _ => Ok(()),
        }
    }

    /// Only static Egresses may share an address.
    pub fn avoids(&self, egress: &Other<Value>) -> Result<(), Refusal> {
        let clashes = egress.spec.as_ref().is_some_and(|spec| {
            address_in(spec) == Some(self.address)
                && (self.pool.is_some() || pool_in(spec).is_some())
        });
        match clashes && egress.name() != self.egress {
            true => Err(Refusal::TakenAddress(self.address)),
            false => Ok(()),
        }
    }
}

/// A JSON patch that carries an allocation over a user's update. The grant stays the stored one, so
/// an old manifest brings back no claim. An address that is left out is put back while the pool is
/// the same, and from then on counts as the controller's choice.
pub fn keep_allocation(new: &DynamicObject, old: &DynamicObject) -> Vec<Value> {
    let (spec, stored) = (&new.data["spec"], &old.data["spec"]);
    let mut patch = Vec::new();
    let mut record = annotation(old).cloned();
    if let Some(mut grant) = Grant::of(&old.metadata)
        && address_in(stored) == Some(grant.address)
        && (spec["egressIP"].is_null() || spec["egressIP"] == "")
        && pool_in(spec).is_some_and(|pool| Some(pool) == pool_in(stored))
    {
        patch.push(json!({"op": "add", "path": "/spec/egressIP", "value": stored["egressIP"]}));
        grant.automatic = true;
        record = Some(grant.encode());
    }
    if record.as_ref() != annotation(new) {
        let all = "/metadata/annotations";
        let path = format!("{all}/{}", ANNOTATION.replace('/', "~1"));
        patch.push(match (record, &new.metadata.annotations) {
            (Some(text), None) => json!({"op": "add", "path": all, "value": {ANNOTATION: text}}),
            (Some(text), Some(_)) => json!({"op": "add", "path": path, "value": text}),
            (None, _) => json!({"op": "remove", "path": path}),
        });
    }
    patch
}

fn annotation(object: &DynamicObject) -> Option<&String> {
    object.metadata.annotations.as_ref()?.get(ANNOTATION)
}
