//! The Open vSwitch datapath.

mod edge;
mod openflow;
mod pipeline;
mod render;

pub use crate::edge::DatapathType;
