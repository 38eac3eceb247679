//! The behaviours in which a backend may differ from the suite's own, each with its reason.
//!
//! A test that meets a declared difference asserts the backend's own safe behaviour instead. That
//! a denied packet passes is never a difference.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Difference {}
