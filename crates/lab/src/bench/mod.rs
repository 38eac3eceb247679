//! The benchmarks. Each that needs a cluster measures the running lab, or else one that it starts and removes.

mod borrowed;
pub mod controller;
pub mod datapath;
pub mod failover;
pub mod footprint;
mod labelled;
mod load;
pub mod policy;
mod series;
mod usage;

pub use labelled::Labelled;
