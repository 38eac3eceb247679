//! Seine on the lab: real Nodes, real Pods, and the chart as users install it.
//!
//! Needs root, the lab's programs, no other lab running, and `cargo build -p seine -p seine-lab`.

mod addresses;
mod affinity;
mod api_client;
mod api_servers;
mod cleanup;
mod cni;
mod config;
mod connections;
mod egress;
mod endpoints;
mod kube_proxy;
mod mtu;
mod node_stack;
mod nodes;
mod operator;
mod permissions;
mod pod_network;
mod policy;
mod ports;
mod proxy_all;
mod restart;
mod security;
mod service_edits;
mod services;
mod spoofing;
mod switch;
mod topology;
mod transport;
mod trust;

use std::process::ExitCode;

use seine_e2e::Suite;

/// The tests that run on Open vSwitch too, unless `SEINE_DATAPATH` is set: as many as one lab gets
/// through in about a minute.
const ON_BOTH: &[&str] = &[
    "dual::pod_network::",
    "dual::operator::listings::flows",
    "dual::security::each_program",
    "dual::policy::outage::switch::a_killed_switch_returns_without",
];

fn main() -> anyhow::Result<ExitCode> {
    let mut suite = Suite::default();
    for register in [
        pod_network::register,
        cni::register,
        addresses::register,
        services::register,
        endpoints::register,
        affinity::register,
        topology::register,
        service_edits::register,
        kube_proxy::register,
        proxy_all::register,
        connections::register,
        spoofing::register,
        permissions::register,
        security::register,
        trust::register,
        mtu::register,
        transport::register,
        node_stack::register,
        config::register,
        api_client::register,
        api_servers::register,
        policy::register,
        egress::register,
        ports::register,
        operator::register,
        restart::register,
        switch::register,
        nodes::register,
        cleanup::register,
    ] {
        register(&mut suite);
    }
    suite.run(ON_BOTH)
}
