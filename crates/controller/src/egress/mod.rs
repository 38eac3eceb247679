//! Gives Egresses their addresses, and tells the index where their Pods leave. No I/O but in `feed`,
//! `writer` and `key`.
//!
//! Who has an address follows from the stored objects alone (`standing`), so all replicas agree and
//! a restart changes nothing. The leader works out each object's next write from that (`plan`), and
//! remembers only what its writes may still do (`allocator`).

mod allocator;
mod feed;
pub mod grant;
pub mod key;
pub mod objects;
mod plan;
pub mod standing;
#[cfg(test)]
mod tests;
mod vacancy;
mod writer;

pub use feed::run;
pub use writer::FIELD_MANAGER;
