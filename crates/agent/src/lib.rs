//! The Node agent: features compute a desired state, and one loop writes it.
