//! The way to the agent's port, and back.

use crate::DatapathType;
use crate::openflow::Flow;

pub fn fixed(_datapath: DatapathType) -> Vec<Flow> {
    Vec::new()
}
