//! What users and peers see: config files and the CNI protocol.

pub mod cni;
pub mod config;
