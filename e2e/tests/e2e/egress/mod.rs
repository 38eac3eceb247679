//! Egress, judged by what `outside` sees.

mod admission;
mod allocation;
mod examples;
mod failover;
mod gossip;
mod link;
pub mod objects;
mod ownership;
pub mod pool;
mod restart;
mod selection;
mod settings;
pub mod sources;
mod statics;
mod traffic;

use seine_e2e::Suite;
use seine_lab::Node;

/// With [`AWAY`](seine_e2e::AWAY), the Nodes that may be lost while `client` goes on.
pub const THIRD: Node = Node(3);

pub fn register(suite: &mut Suite) {
    selection::register(suite);
    traffic::register(suite);
    statics::register(suite);
    admission::register(suite);
    allocation::register(suite);
    examples::register(suite);
    ownership::register(suite);
    gossip::register(suite);
    failover::register(suite);
    restart::register(suite);
    settings::register(suite);
}
