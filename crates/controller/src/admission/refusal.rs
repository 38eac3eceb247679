//! Why a request is refused, and what to do about it.

use std::net::IpAddr;

use seine_policy::{Defect, Name};

pub const MAX_TIERS: usize = 20;
const DEFECTS_SHOWN: usize = 10;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error(
        "the AntreaPolicy feature gate is off, so this would have no effect: \
        turn it on in featureGates of antrea-controller.conf"
    )]
    GateOff,
    #[error(
        "the Egress feature gate is off, so this would have no effect: turn it on in featureGates \
        of antrea-controller.conf and antrea-agent.conf, with a trafficEncapMode other than noEncap"
    )]
    EgressOff,
    #[error("spec does not fit the CRD's schema: {0}")]
    Unreadable(String),
    #[error("{}", list(.0))]
    Defects(Vec<Defect>),
    #[error(
        "spec.tier: there is no Tier {0:?}: create it first, or choose one from `kubectl get tiers`"
    )]
    UnknownTier(Name),

    #[error("this is the name of a default Tier, which has a fixed priority: choose another name")]
    DefaultTierName,
    #[error("this priority is reserved: choose one below 250, other than 50, 100, 150 and 200")]
    ReservedPriority,
    #[error("another Tier has priority {0}: choose one that `kubectl get tiers` does not show")]
    TakenPriority(u8),
    #[error("a cluster has at most {MAX_TIERS} Tiers, the default ones included: delete one first")]
    TooManyTiers,
    #[error("a Tier's priority cannot change: create another Tier and move the policies to it")]
    ChangedPriority,
    #[error("a default Tier cannot be deleted: leave it, since without policies it has no effect")]
    DeletedDefaultTier,
    #[error(
        "policies are in this Tier: move or delete them first; `kubectl get acnp,annp -A` lists them"
    )]
    TierInUse,

    #[error("a group cannot be its own child: remove its name from childGroups")]
    OwnChild,
    #[error(
        "spec.childGroups: {0:?} has children, and groups nest one level deep: \
        list its children in its place"
    )]
    ChildHasChildren(String),
    #[error(
        "spec.childGroups: this group is a child of another, and groups nest one level deep: \
        add the children to that one"
    )]
    HasParent,

    #[error(
        "spec.ipRanges: they overlap another ExternalIPPool's, first at {0}: \
        choose addresses that `kubectl get externalippools -o yaml` does not show"
    )]
    OverlappingPool(IpAddr),
    #[error(
        "spec.ipRanges: a pool cannot shrink, since its addresses may be in use: \
        keep all that it has, or delete it and create it anew"
    )]
    ShrunkPool,
    #[error(
        "spec.egressIP: {0} is not an address of ExternalIPPool {1}: \
        choose one that is, add it to the pool first, or remove this field to get any"
    )]
    OutsidePool(IpAddr, Name),
    #[error(
        "spec.egressIP: another Egress has {0}: choose one that `kubectl get egresses -o yaml` \
        does not show, or add these Pods to that Egress"
    )]
    TakenAddress(IpAddr),

    #[error("cannot check this against the cluster's other objects, so try again: {0}")]
    Unchecked(String),
}

fn list(defects: &[Defect]) -> String {
    let shown = defects.iter().take(DEFECTS_SHOWN);
    let mut parts = Vec::from_iter(shown.map(|it| format!("{}: {}", it.field, it.reason)));
    if defects.len() > DEFECTS_SHOWN {
        parts.push(format!("and {} more", defects.len() - DEFECTS_SHOWN));
    }
    parts.join("; ")
}
