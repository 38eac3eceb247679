//! What the controller and the agents make of an Egress and an ExternalIPPool. Both read them here,
//! so that they agree on which addresses are in use.

mod address;
mod ranges;

use std::net::IpAddr;

use seine_policy::{Name, PodSelector, Selector};

pub use self::ranges::Ranges;
use crate::crd::{EgressSpec, ExternalIpPoolSpec};
pub use crate::project::field::Defects;
use crate::project::field::{Field, sound_spec};
use crate::project::selector;

/// The Secret, in Seine's Namespace, that holds the keys of the agents' gossip.
pub const KEY_SECRET: &str = "seine-memberlist-keys";
/// Keys of 32 bytes as base64 text, separated by white space. The first is preferred.
pub const KEY_FIELD: &str = "keys";
/// On a Node, it overrides `egress.maxEgressIPsPerNode`.
pub const MAX_IPS_ANNOTATION: &str = "node.antrea.io/max-egress-ips";

/// The condition that the controller writes, and its reasons.
pub const IP_ALLOCATED: &str = "IPAllocated";
pub const ALLOCATED: &str = "Allocated";
pub const ALLOCATION_ERROR: &str = "AllocationError";

/// The condition that agents write, and its reasons.
pub const IP_ASSIGNED: &str = "IPAssigned";
pub const ASSIGNED: &str = "Assigned";
pub const ASSIGNMENT_ERROR: &str = "AssignmentError";

/// The address that an Egress asks for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Wish {
    /// The operator puts it on a Node.
    Static(IpAddr),
    Pool {
        pool: Name,
        /// `None` asks for any.
        address: Option<IpAddr>,
    },
}

impl Wish {
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Static(address) => Some(*address),
            Self::Pool { address, .. } => *address,
        }
    }
}

/// `appliedTo` has no say: a mistake there does not cost an Egress its address.
impl TryFrom<&EgressSpec> for Wish {
    type Error = Defects;

    fn try_from(spec: &EgressSpec) -> Result<Self, Defects> {
        sound_spec(|field| wish(spec, field))
    }
}

fn wish(spec: &EgressSpec, field: Field) -> Option<Wish> {
    let (addresses, pools) = (
        !spec.egress_ips.is_empty(),
        !spec.external_ip_pools.is_empty(),
    );
    for (used, name, instead) in [
        (spec.bandwidth.is_some(), "bandwidth", "remove it"),
        (addresses, "egressIPs", "set one address in egressIP"),
        (pools, "externalIPPools", "name one pool in externalIPPool"),
    ] {
        if used {
            field.at(name).unsupported(name, instead);
        }
    }
    let address = match spec.egress_ip.as_str() {
        "" => None,
        text => Some(address::source(text, field.at("egressIP"))?),
    };
    match (spec.external_ip_pool.as_str(), address) {
        ("", Some(address)) => Some(Wish::Static(address)),
        ("", None) if addresses || pools => None,
        ("", None) => (field.at("egressIP")).refuse("set egressIP, externalIPPool or both"),
        (pool, address) => Some(Wish::Pool {
            pool: pool.into(),
            address,
        }),
    }
}

/// The Pods that an Egress selects.
pub fn applied_to(spec: &EgressSpec) -> Result<PodSelector, Defects> {
    let namespaces = spec.applied_to.namespace_selector.as_ref();
    let pods = spec.applied_to.pod_selector.as_ref();
    sound_spec(|field| selector::custom_pods(None, namespaces, pods, field.at("appliedTo")))
}

/// A pool whose addresses can be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub ranges: Ranges,
    pub nodes: Selector,
}

impl TryFrom<&ExternalIpPoolSpec> for Pool {
    type Error = Defects;

    fn try_from(spec: &ExternalIpPoolSpec) -> Result<Self, Defects> {
        sound_spec(|field| {
            if spec.subnet_info.is_some() {
                let instead =
                    "remove it, and use free addresses of the Nodes' subnet, not its gateway";
                field.at("subnetInfo").unsupported("subnetInfo", instead);
            }
            let ranges = Ranges::read(spec, field);
            let nodes = selector::custom(Some(&spec.node_selector), field.at("nodeSelector"))?;
            Some(Self { ranges, nodes })
        })
    }
}
