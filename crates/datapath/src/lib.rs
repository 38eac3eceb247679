//! The datapath interface, and the behavioural suite that every backend passes.
