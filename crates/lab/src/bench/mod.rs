//! The benchmarks. Each measures the running lab, or else one that it starts and removes.

mod borrowed;
pub mod datapath;
pub mod failover;
mod labelled;
mod load;
pub mod policy;
mod series;

pub use labelled::Labelled;
