//! AntreaAgentInfo and AntreaControllerInfo, in which each program says how it is. They have no
//! spec, and Seine only writes them. The fields that it leaves empty are in the schemas all the same.

use std::collections::BTreeMap;

use k8s_openapi::jiff::Timestamp;
use kube::api::{ApiResource, GroupVersionKind};

use super::json::object;

/// The name of the one AntreaControllerInfo.
pub const CONTROLLER_INFO_NAME: &str = "antrea-controller";

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("crd.antrea.io", "v1beta1", kind))
}

object! {
    /// How the agent on one Node is. It has the Node's name, and is written at least once a minute.
    pub struct AgentInfo {
        pub version: String,
        pub pod_ref: InfoReference,
        pub node_ref: InfoReference,
        pub node_subnets: Vec<String>,
        pub ovs_info: OvsInfo,
        pub network_policy_controller_info: PolicyCounts,
        pub local_pod_num: usize,
        /// AgentHealthy and ControllerConnectionUp. With Open vSwitch, OpenflowConnectionUp too.
        pub agent_conditions: Vec<Heartbeat>,
        pub api_port: u16,
        #[serde(rename = "apiCABundle")]
        pub api_ca_bundle: String,
        pub node_port_local_port_range: String,
        pub network_info: NetworkInfo,
    }
}

impl AgentInfo {
    pub fn resource() -> ApiResource {
        resource("AntreaAgentInfo")
    }
}

object! {
    /// How the leading controller is. It is written at least once a minute.
    pub struct ControllerInfo {
        pub version: String,
        pub pod_ref: InfoReference,
        pub node_ref: InfoReference,
        pub service_ref: InfoReference,
        pub network_policy_controller_info: PolicyCounts,
        pub connected_agent_num: usize,
        /// ControllerHealthy.
        pub controller_conditions: Vec<Heartbeat>,
        pub api_port: u16,
    }
}

impl ControllerInfo {
    pub fn resource() -> ApiResource {
        resource("AntreaControllerInfo")
    }
}

object! {
    pub struct InfoReference {
        pub kind: String,
        pub namespace: String,
        pub name: String,
        pub uid: String,
        pub api_version: String,
        pub resource_version: String,
        pub field_path: String,
    }
}

impl InfoReference {
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self {
            kind: kind.to_owned(),
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            ..Self::default()
        }
    }
}

object! {
    pub struct OvsInfo {
        pub version: String,
        pub bridge_name: String,
        pub flow_table: BTreeMap<String, i32>,
    }
}

object! {
    pub struct PolicyCounts {
        pub network_policy_num: usize,
        pub address_group_num: usize,
        pub applied_to_group_num: usize,
    }
}

object! {
    pub struct NetworkInfo {
        pub transport_interface: String,
        #[serde(rename = "transportInterfaceMTU")]
        pub transport_interface_mtu: u32,
        #[serde(rename = "podMTU")]
        pub pod_mtu: u32,
        #[serde(rename = "transportInterfaceIPs")]
        pub transport_interface_ips: Vec<String>,
    }
}

object! {
    pub struct Heartbeat {
        #[serde(rename = "type")]
        pub type_: String,
        /// True or False.
        pub status: String,
        /// In the form of RFC 3339.
        pub last_heartbeat_time: String,
        pub reason: String,
        pub message: String,
    }
}

impl Heartbeat {
    /// It is yet to be [dated](Self::date).
    pub fn new(type_: &str, holds: bool) -> Self {
        Self {
            type_: type_.to_owned(),
            status: if holds { "True" } else { "False" }.to_owned(),
            ..Self::default()
        }
    }

    pub fn date(all: &mut [Self]) {
        for condition in all {
            condition.last_heartbeat_time = format!("{:.0}", Timestamp::now());
        }
    }
}
