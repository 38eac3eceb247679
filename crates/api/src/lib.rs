//! What users and peers see: CRDs, config files, and the CNI, gRPC and query protocols.

mod cidr;
pub mod cni;
pub mod config;
pub mod crd;
pub mod egress;
pub mod listener;
pub mod metrics;
pub mod open_files;
pub mod project;
pub mod protocol;
pub mod query;
pub mod rate;
pub mod shares;
