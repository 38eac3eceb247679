//! The ports that the agent takes on a Node, and which of them may not meet.

use seine_model::policy::PortRange;

use super::draft::Draft;
use crate::config::table::Conflict;

/// Kubernetes' default. The API server does not publish the range that it was given.
const NODE_PORTS: (u16, u16) = (30000, 32767);
const HEALTH_ADDRESS: &str = "antreaProxy.serviceHealthCheckServerBindAddress";

pub fn conflicts(draft: &Draft) -> Vec<Conflict> {
    let health_port = draft.health_address().map(|address| address.port());
    let mut conflicts = Vec::new();
    if health_port == Some(draft.api_port) {
        conflicts.push(Conflict {
            keys: &[HEALTH_ADDRESS, "apiPort"],
            cause: format!(
                "TCP port {} is both apiPort and the port of {HEALTH_ADDRESS}; change one",
                draft.api_port
            ),
        });
    }
    let Some(range) = draft.node_port_local() else {
        return conflicts;
    };
    let (low, high) = NODE_PORTS;
    if range.first() <= high && low <= range.last() {
        let what = format!("overlaps the NodePort range, {low}-{high}");
        conflicts.push(overlap(range, &what));
    }
    let gossip_port = draft.has_egress().then_some(draft.egress.cluster_port);
    for (port, owner) in [
        (draft.tunnel().map(|tunnel| tunnel.port), "tunnelPort"),
        (Some(draft.api_port), "apiPort"),
        (gossip_port, "clusterPort"),
        (health_port, HEALTH_ADDRESS),
    ] {
        if let Some(port) = port.filter(|port| range.contains(*port)) {
            let what = format!("includes port {port}, which Seine uses (see {owner})");
            conflicts.push(overlap(range, &what));
        }
    }
    conflicts
}

fn overlap(range: PortRange, what: &str) -> Conflict {
    let (first, last) = (range.first(), range.last());
    Conflict {
        keys: &["nodePortLocal.portRange", "nodePortLocal.enable"],
        cause: format!("the port range {first}-{last} {what}; choose another portRange"),
    }
}
