//! The real membership code on simulated Nodes, in simulated time. A seed decides everything.
//! docs/membership.md says how to run more seeds, and what the figures mean.

#![allow(clippy::unwrap_used)]

mod network;
mod rules;
mod scale;
mod world;

/// `usual` seeds, times `SEINE_SEEDS`.
fn seeds(usual: u64) -> std::ops::Range<u64> {
    let factor = std::env::var("SEINE_SEEDS").map_or(1, |it| {
        it.parse().expect("SEINE_SEEDS must be a whole number")
    });
    0..usual * factor
}
