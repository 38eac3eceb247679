//! Seine's nftables table, and its accepts in iptables' FORWARD chain.
//!
//! Writes go through the `nft` and `iptables` programs. Reads go straight to the kernel and ask
//! only for what is ours, so they stay cheap beside a kube-proxy with thousands of Services.

mod chains;
mod egress_chains;
mod egress_sets;
mod egress_stuck;
mod egress_table;
mod fields;
mod forward;
mod legacy;
mod nat_chains;
mod nat_sets;
mod nat_table;
mod nftables;
mod peer_sets;
mod program;
mod script;
mod source_ports;
mod table;
mod tunnel_chains;
mod tunnel_mtu;
mod watch;
mod words;

pub use egress_sets::{Entries, Entry, Holding, mark_of_zone};
pub use egress_table::read_egress;
pub use forward::{ensure_forward_accepts, remove_forward_accepts};
pub use nat_sets::{Change, Element, Elements, Group, MappingOwner, Part, Role, parts};
pub use nat_table::read_sets;
pub use nftables::Nftables;
pub use table::{Table, delete_table};
pub use watch::Watch;
