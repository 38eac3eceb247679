//! What turning an object into the types of `seine_policy` takes, in the controller or an agent.

pub mod field;
pub mod selector;
pub mod shared;
