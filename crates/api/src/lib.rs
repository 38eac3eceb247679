//! What users and peers see: CRDs, config files, and the CNI and gRPC protocols.

pub mod cni;
pub mod config;
pub mod crd;
pub mod protocol;
