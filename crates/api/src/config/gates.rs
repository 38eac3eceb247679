//! Every feature gate, and how each is treated.
//!
//! Antrea gives the agent and the controller one set of gates, so each file may name any of them.

use super::error::lacks;
use super::scalar::Parsed;
use crate::query::{FeatureGate, GateStatus};

pub const SECTION: &str = "featureGates";

pub enum Gate {
    /// Seine has the feature, and the switch. It is among the `Settings::GATES` of one program or both.
    Read,
    /// Asks for nothing either way: true is Antrea's default, false turns off what Seine lacks.
    Idle,
    /// Off in Antrea by default. True asks for a feature that Seine lacks.
    Missing,
    /// Always on, in Antrea too.
    Locked,
    /// Seine's proxy has the feature and no switch for it.
    PartOfProxy,
}

use Gate::{Idle, Locked, Missing, PartOfProxy, Read};

pub const GATES: &[(&str, Gate)] = &[
    ("AntreaPolicy", Read),
    ("AntreaProxy", Read),
    ("Egress", Read),
    ("NodePortLocal", Read),
    ("PreferSameTrafficDistribution", Read),
    ("CleanupStaleUDPSvcConntrack", PartOfProxy),
    ("EndpointSlice", Locked),
    ("ServiceTrafficDistribution", Locked),
    ("TopologyAwareHints", Locked),
    ("AllBeta", Idle),
    ("AntreaNodeConfig", Idle),
    ("EgressSeparateSubnet", Idle),
    ("Multicast", Idle),
    ("NetworkPolicyStats", Idle),
    ("NodeIPAM", Idle),
    ("ServiceExternalIP", Idle),
    ("Traceflow", Idle),
    // Off in Antrea by default, but it only permits nftables, which Seine always uses.
    ("NFTablesHostNetworkMode", Idle),
    ("AdminNetworkPolicy", Missing),
    ("AllAlpha", Missing),
    ("AntreaIPAM", Missing),
    ("BGPPolicy", Missing),
    ("ClusterNetworkPolicy", Missing),
    ("EgressTrafficShaping", Missing),
    ("ExternalNode", Missing),
    ("FlowExporter", Missing),
    ("IPsecCertAuth", Missing),
    ("L7NetworkPolicy", Missing),
    ("LoadBalancerModeDSR", Missing),
    ("Multicluster", Missing),
    ("NodeLatencyMonitor", Missing),
    ("NodeNetworkPolicy", Missing),
    ("PacketCapture", Missing),
    ("SecondaryNetwork", Missing),
    ("SupportBundleCollection", Missing),
    ("TrafficControl", Missing),
];

/// The gates that concern one program, by name. `own` says whether each of its switches is on.
pub fn list(own: &[(&str, bool)], has_proxy: Option<bool>) -> Vec<FeatureGate> {
    let switch = |on| match on {
        true => GateStatus::Enabled,
        false => GateStatus::Disabled,
    };
    let gates = GATES.iter().filter_map(|(name, gate)| {
        let status = match gate {
            Read => switch(own.iter().find(|(own, _)| own == name)?.1),
            PartOfProxy | Locked => switch(has_proxy?),
            Idle => GateStatus::NoEffect,
            Missing => GateStatus::Unsupported,
        };
        let name = (*name).to_owned();
        Some(FeatureGate { name, status })
    });
    let mut gates = Vec::from_iter(gates);
    gates.sort_by(|a, b| a.name.cmp(&b.name));
    gates
}

impl Gate {
    /// Whether Seine can do as the gate says.
    pub fn check(&self, on: bool, has_proxy: bool) -> Parsed<()> {
        match (self, on) {
            (Missing, true) => Err(lacks("what this gate turns on")),
            (Locked, false) => Err("this gate is locked to true, as in Antrea".to_owned()),
            (PartOfProxy, false) if has_proxy => {
                Err("Seine's proxy always does this; it cannot be turned off".to_owned())
            }
            _ => Ok(()),
        }
    }
}
