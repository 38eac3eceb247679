//! What users and peers see: CRDs, config files, and the CNI and gRPC protocols.

mod cidr;
pub mod cni;
pub mod config;
pub mod crd;
pub mod egress;
pub mod project;
pub mod protocol;
