//! The benchmarks. Each gives a [`Report`], in which a missed target is a result and not an error.

mod borrowed;
pub mod controller;
pub mod datapath;
pub mod failover;
pub mod fanout;
pub mod footprint;
mod load;
pub mod pods;
pub mod policy;
mod probe;
mod report;
mod series;
pub mod services;
mod writer;

pub use report::Report;
