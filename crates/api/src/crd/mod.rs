//! The custom resources of `crd.antrea.io/v1beta1`, with the fields that Seine lacks as well.
//!
//! These types read whatever the schemas let be stored, valid or not: an object that could not be
//! read would be a lost deny. Comments on their fields become the descriptions in the CRDs.

mod checks;
mod definition;
mod egress;
mod group;
mod info;
mod json;
mod peer;
mod policy;
mod pool;
mod resource;
mod schema;
mod selector;
mod status;
mod tier;
mod traffic;

pub use definition::{definitions, info_definitions};
pub use egress::{Bandwidth, EgressSpec, EgressStatus};
pub use group::GroupSpec;
pub use info::{
    AgentInfo, CONTROLLER_INFO_NAME, ControllerInfo, Heartbeat, InfoReference, NetworkInfo,
    OvsInfo, PolicyCounts,
};
pub use json::Integer;
pub use peer::{
    AppliedTo, IpBlock, NamespaceMatch, ObjectReference, Peer, PeerNamespaces, PeerService, Scope,
};
pub use policy::{Action, PolicySpec, Rule};
pub use pool::{ExternalIpPoolSpec, IpRange, PoolStatus, PoolUsage, SubnetInfo};
pub use resource::{
    ClusterGroup, ClusterNetworkPolicy, Egress, ExternalIpPool, Group, NetworkPolicy, Tier,
};
pub use selector::{Expression, LabelSelector, MatchLabels, Operator};
pub use status::{Condition, GroupStatus, Phase, PolicyStatus};
pub use tier::TierSpec;
pub use traffic::{
    Http, HttpMethod, Icmp, Igmp, L7Protocol, OtherProtocol, Port, PortProtocol, PortValue, Tls,
};
