//! The index and the reference evaluator, against each other and against documented behaviour.

// Clippy allows this in tests, but not in the functions that they share.
#![allow(clippy::unwrap_used)]

mod addresses;
mod antrea;
mod build;
mod deltas;
mod egresses;
mod groups;
mod kubernetes;
mod properties;
mod size;
mod verdict;
mod world;
