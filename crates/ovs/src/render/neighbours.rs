//! ARP and neighbour discovery.

use seine_model::{NodeNetwork, Pod, PodLink};

use crate::DatapathType;
use crate::openflow::{Flow, Port};

pub fn of_node(_datapath: DatapathType, _node: &NodeNetwork) -> Vec<Flow> {
    Vec::new()
}

pub fn of_pod(_datapath: DatapathType, _link: PodLink, _pod: &Pod, _port: Port) -> Vec<Flow> {
    Vec::new()
}
