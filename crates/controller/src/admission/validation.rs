//! All that the request alone decides. No I/O.

use std::collections::BTreeSet;

use seine_api::crd::{GroupSpec, PolicySpec, TierSpec};
use seine_policy::{DEFAULT_TIERS, TIER_APPLICATION};

use super::defects::refuse_new;
use super::mutation::named;
use super::question::Question;
use super::{Gates, Refusal, Request, egress, keeps_spec, spec_of};
use crate::egress::grant::Grant;
use crate::project::{group_defects, policy_defects, tier_name};

/// `Ok` with a question admits the request only if the cluster's other objects do too.
pub type Verdict = Result<Option<Question>, Refusal>;

pub struct Validator {
    gates: Gates,
    /// The user name of the controller's ServiceAccount.
    controller: String,
}

impl Validator {
    pub fn new(gates: Gates, namespace: &str) -> Self {
        Self {
            gates,
            controller: format!("system:serviceaccount:{namespace}:seine-controller"),
        }
    }

    pub fn judge(&self, request: &Request) -> Verdict {
        let (new, old) = (request.object.as_ref(), request.old_object.as_ref());
        // The request has no name where one is generated, or a collection is deleted.
        let metadata = new.or(old).map(|object| &object.metadata);
        let name = metadata.and_then(|metadata| metadata.name.as_deref());
        let name = name.unwrap_or(&request.name);
        let kind = request.kind.kind.as_str();
        if request.sub_resource.is_some() {
            return Ok(None);
        }
        let (gate, off) = match kind {
            "Egress" | "ExternalIPPool" => (self.gates.egress, Refusal::EgressOff),
            _ => (self.gates.antrea_policy, Refusal::GateOff),
        };
        if new.is_none() {
            return match gate && kind == "Tier" {
                true => deleted_tier(name),
                false => Ok(None),
            };
        }
        // A deletion ends with the update that removes the last finalizer.
        let deleting = old.is_some_and(|old| old.metadata.deletion_timestamp.is_some());
        if keeps_spec(request) && (gate || deleting) {
            return Ok(None);
        }
        if !gate {
            return Err(off);
        }
        let by_controller = request.user_info.username.as_ref() == Some(&self.controller);
        match kind {
            "ClusterNetworkPolicy" | "NetworkPolicy" => {
                let (new, old) = specs(request)?;
                policy(named(new), old.map(named))
            }
            "Tier" => match specs(request)? {
                (new, None) => created_tier(name, &new),
                (new, Some(old)) => edited_tier(name, &new, &old, by_controller),
            },
            "ClusterGroup" | "Group" => {
                let (new, old) = specs(request)?;
                let namespace = request.namespace.clone().filter(|_| kind == "Group");
                group(namespace, name, &new, old.as_ref())
            }
            // Checking each allocation against every Egress would take quadratic time.
            "Egress" if by_controller => Ok(None),
            "Egress" => {
                let (new, old) = specs(request)?;
                let grant = metadata.and_then(Grant::of).filter(|it| it.automatic);
                egress::egress(name, &new, old.as_ref(), grant.map(|it| it.address))
            }
            "ExternalIPPool" => {
                let (new, old) = specs(request)?;
                egress::pool(name, &new, old.as_ref())
            }
            _ => Ok(None),
        }
    }
}

/// The new spec and the stored one. One that cannot be read must not stand in the way of its repair.
fn specs<S>(request: &Request) -> Result<(S, Option<S>), Refusal>
where
    S: serde::de::DeserializeOwned + Default,
{
    let new = spec_of(request.object.as_ref())?.unwrap_or_default();
    Ok((new, spec_of(request.old_object.as_ref()).unwrap_or(None)))
}

pub fn default_priority(tier: &str) -> Option<u8> {
    let default = DEFAULT_TIERS.iter().find(|(name, _)| *name == tier);
    default.map(|(_, priority)| *priority)
}

fn policy(new: PolicySpec, old: Option<PolicySpec>) -> Verdict {
    refuse_new(&new, old.as_ref(), policy_defects)?;
    let tier = tier_name(&new.tier);
    let settled = default_priority(&tier).is_some() || old.is_some_and(|old| old.tier == new.tier);
    Ok((!settled).then_some(Question::TierExists(tier)))
}

fn created_tier(name: &str, tier: &TierSpec) -> Verdict {
    let priority = tier.priority;
    // Only the baseline Tier comes after `application`.
    let reserved = Some(priority) >= default_priority(TIER_APPLICATION)
        || DEFAULT_TIERS.iter().any(|(_, taken)| *taken == priority);
    match default_priority(name) {
        Some(fixed) if fixed == priority => Ok(None),
        Some(_) => Err(Refusal::DefaultTierName),
        None if reserved => Err(Refusal::ReservedPriority),
        None => Ok(Some(Question::TierFits {
            name: name.into(),
            priority,
        })),
    }
}

fn edited_tier(name: &str, new: &TierSpec, old: &TierSpec, by_controller: bool) -> Verdict {
    match default_priority(name) {
        Some(fixed) if by_controller && new.priority == fixed => Ok(None),
        _ if new.priority != old.priority => Err(Refusal::ChangedPriority),
        _ => Ok(None),
    }
}

fn deleted_tier(name: &str) -> Verdict {
    match default_priority(name) {
        Some(_) => Err(Refusal::DeletedDefaultTier),
        None => Ok(Some(Question::TierUnused(name.into()))),
    }
}

fn group(
    namespace: Option<String>,
    name: &str,
    new: &GroupSpec,
    old: Option<&GroupSpec>,
) -> Verdict {
    refuse_new(new, old, group_defects)?;
    let mut added = BTreeSet::from_iter(new.child_groups.iter().flatten().cloned());
    for child in old.iter().flat_map(|old| old.child_groups.iter().flatten()) {
        added.remove(child);
    }
    if added.contains(name) {
        return Err(Refusal::OwnChild);
    }
    Ok((!added.is_empty()).then(|| Question::GroupNests {
        namespace,
        name: name.into(),
        added,
    }))
}
