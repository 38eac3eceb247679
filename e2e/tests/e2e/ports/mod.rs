//! Ports of a Node that lead to a Pod: NodePortLocal and hostPort. `flows` and `sizes` also take
//! NodePorts through what ClusterIPs are tested for.

mod annotation;
mod clients;
mod flows;
mod host_ports;
pub mod published;
mod range;
mod restart;
mod sandboxes;
mod settings;
mod sizes;
pub mod ways;

use seine_e2e::Suite;

pub fn register(suite: &mut Suite) {
    annotation::register(suite);
    clients::register(suite);
    host_ports::register(suite);
    sandboxes::register(suite);
    flows::register(suite);
    sizes::register(suite);
    range::register(suite);
    restart::register(suite);
    settings::register(suite);
}
