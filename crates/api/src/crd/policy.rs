//! The spec of a ClusterNetworkPolicy or a NetworkPolicy. Each CRD offers a part of these fields.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::json::object;
use super::{AppliedTo, L7Protocol, OtherProtocol, Peer, PeerService, Port};

object! {
    #[schemars(extend("required" = ["priority"]))]
    pub struct PolicySpec {
        /// The name of an existing Tier. The default is application.
        pub tier: String,
        /// The policy's place in its Tier. The lowest comes first.
        #[schemars(range(min = 1, max = 10_000), extend("format" = "float"))]
        pub priority: f64,
        /// The Pods that all rules apply to. Set it either here or in every rule.
        pub applied_to: Vec<AppliedTo>,
        /// Rules for the connections that the Pods receive. The first that matches decides.
        pub ingress: Vec<Rule>,
        /// Rules for the connections that the Pods open. The first that matches decides.
        pub egress: Vec<Rule>,
    }
}

object! {
    #[schemars(extend("required" = ["action"]))]
    pub struct Rule {
        /// Unique in the policy. One is made up if it is left out.
        pub name: String,
        /// Drop is silent, and Reject answers. Pass skips to Kubernetes policies and the baseline Tier.
        pub action: Option<Action>,
        /// The Pods that this rule applies to, where the policy has no appliedTo.
        pub applied_to: Vec<AppliedTo>,
        /// Any of these sources. With none, every source matches.
        pub from: Vec<Peer>,
        /// Any of these destinations. With none, every destination matches.
        pub to: Vec<Peer>,
        /// Any of these Services, when dialled by ClusterIP. Not with to, ports or protocols.
        pub to_services: Option<Vec<PeerService>>,
        /// Any of these ports. With neither ports nor protocols, all traffic matches.
        pub ports: Vec<Port>,
        /// Any of these protocols that have no ports.
        pub protocols: Vec<OtherProtocol>,
        /// Not supported yet.
        pub l7_protocols: Vec<L7Protocol>,
        /// Whether the Node logs the connections that the rule decides.
        pub enable_logging: bool,
        /// A word to add to those log lines.
        #[schemars(pattern(r"^(([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9])?$"))]
        pub log_label: String,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    Allow,
    Drop,
    Reject,
    Pass,
}
