//! What only the cluster's other objects can decide, and how each of them bears on it. No I/O.

use std::collections::BTreeSet;

use seine_api::crd::{GroupSpec, TierSpec};
use seine_policy::{DEFAULT_TIERS, Name};
use serde::Deserialize;

use super::egress::{Claim, Growth};
use super::refusal::{MAX_TIERS, Refusal};
use super::validation::default_priority;

#[derive(Debug, PartialEq, Eq)]
pub enum Question {
    TierExists(Name),
    /// Is there room for this new Tier?
    TierFits {
        name: Name,
        priority: u8,
    },
    TierUnused(Name),
    /// May this group gain these children?
    GroupNests {
        /// `None` for a ClusterGroup.
        namespace: Option<String>,
        name: String,
        added: BTreeSet<String>,
    },
    /// Is it in its pool, and no other Egress's?
    AddressFits(Claim),
    /// Are they no other pool's?
    RangesFit(Growth),
}

/// As much of another object as a question needs.
#[derive(Clone, Debug, Deserialize)]
pub struct Other<S> {
    #[serde(default)]
    metadata: Named,
    pub spec: Option<S>,
}

/// Not `ObjectMeta`, of which one that cannot be read would fail every question.
#[derive(Clone, Debug, Default, Deserialize)]
struct Named {
    name: Option<String>,
}

impl<S> Other<S> {
    pub fn name(&self) -> &str {
        self.metadata.name.as_deref().unwrap_or_default()
    }
}

/// Of a policy's spec, which may run to megabytes.
#[derive(Clone, Debug, Deserialize)]
pub struct TierOfPolicy {
    tier: Option<String>,
}

pub fn tier_exists(name: &Name, tiers: &[Other<TierSpec>]) -> Result<(), Refusal> {
    match tiers.iter().any(|tier| *tier.name() == **name) {
        true => Ok(()),
        false => Err(Refusal::UnknownTier(name.clone())),
    }
}

pub fn tier_fits(name: &str, priority: u8, tiers: &[Other<TierSpec>]) -> Result<(), Refusal> {
    // The API server says "already exists", which is what a client that repeats itself expects.
    if tiers.iter().any(|tier| tier.name() == name) {
        return Ok(());
    }
    let priority_of = |tier: &Other<TierSpec>| tier.spec.as_ref().map_or(0, |spec| spec.priority);
    // The default Tiers count whether or not the controller has made them yet.
    let custom = tiers
        .iter()
        .filter(|it| default_priority(it.name()).is_none());
    if tiers.iter().any(|tier| priority_of(tier) == priority) {
        Err(Refusal::TakenPriority(priority))
    } else if custom.count() + DEFAULT_TIERS.len() >= MAX_TIERS {
        Err(Refusal::TooManyTiers)
    } else {
        Ok(())
    }
}

pub fn tier_unused(name: &str, policy: &Other<TierOfPolicy>) -> Result<(), Refusal> {
    match policy.spec.as_ref().and_then(|spec| spec.tier.as_deref()) {
        Some(tier) if tier == name => Err(Refusal::TierInUse),
        _ => Ok(()),
    }
}

/// A child need not exist yet. Whichever of parent and child comes second is refused.
pub fn group_nests(
    name: &str,
    added: &BTreeSet<String>,
    other: &Other<GroupSpec>,
) -> Result<(), Refusal> {
    let children = other
        .spec
        .as_ref()
        .and_then(|it| it.child_groups.as_deref());
    let children = children.unwrap_or_default();
    if other.name() == name || children.is_empty() {
        Ok(())
    } else if added.contains(other.name()) {
        Err(Refusal::ChildHasChildren(other.name().into()))
    } else if children.iter().any(|child| child == name) {
        Err(Refusal::HasParent)
    } else {
        Ok(())
    }
}
