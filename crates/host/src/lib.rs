//! The Node's own network stack: links, routes and nftables.
