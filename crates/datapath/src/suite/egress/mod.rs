//! Chosen Pods leave the cluster from an Egress IP, judged by what `outside` sees.

pub mod capture;
pub mod changes;
pub mod holder;

use std::net::IpAddr;

use seine_model::{DualStack, Exit, Family};

use super::bed::underlay;

const CLOSED: [Exit; 2] = [Exit::Closed(Family::V4), Exit::Closed(Family::V6)];

/// One for each family, on the Nodes' bridge.
fn egress_ips(number: u8) -> DualStack<IpAddr> {
    underlay(200 + number)
}
