//! Follows the Node's addresses, and says at which of them NodePorts are served.

use std::collections::BTreeSet;
use std::mem;
use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use futures::{Stream, stream};
use ipnet::IpNet;
use seine_host::Observer;
use seine_model::{Update, WriteError};
use tokio::sync::watch;

const RETRY: Duration = Duration::from_secs(2);

/// Yields the addresses at once, and again whenever they may have changed.
pub fn follow(
    observer: &Observer,
    mut changes: watch::Receiver<()>,
) -> impl Stream<Item = BTreeSet<IpAddr>> {
    changes.mark_changed();
    stream::unfold(changes, move |mut changes| async move {
        changes.changed().await.ok()?;
        let mut warned = false;
        loop {
            match observer.addresses() {
                Ok(addresses) => return Some((addresses, changes)),
                Err(_) if warned => {}
                Err(error) => {
                    warned = true;
                    tracing::warn!(error = %WriteError::from(error), "cannot read this Node's addresses for NodePorts; will retry");
                }
            }
            tokio::time::sleep(RETRY).await;
        }
    })
}

pub struct NodePortAddresses {
    /// `nodePortAddresses`.
    ranges: Vec<IpNet>,
    chosen: BTreeSet<IpAddr>,
    /// Whether the log has had the addresses.
    logged: bool,
}

impl NodePortAddresses {
    pub fn new(ranges: Vec<IpNet>) -> Self {
        Self {
            ranges,
            chosen: BTreeSet::new(),
            logged: false,
        }
    }

    pub fn chosen(&self) -> &BTreeSet<IpAddr> {
        &self.chosen
    }

    /// Takes all of the Node's addresses, and returns the rows that change.
    pub fn set(&mut self, addresses: &BTreeSet<IpAddr>) -> Vec<Update> {
        let wanted = |address: &IpAddr| {
            self.ranges.is_empty() || self.ranges.iter().any(|range| range.contains(address))
        };
        let all = addresses
            .iter()
            .copied()
            .chain([Ipv4Addr::LOCALHOST.into()]);
        let now = BTreeSet::from_iter(all.filter(wanted));
        if mem::replace(&mut self.logged, true) && self.chosen == now {
            return Vec::new();
        }
        match now.is_empty() {
            true => tracing::warn!(
                ranges = ?self.ranges,
                "this Node has no address in nodePortAddresses, and serves no NodePort"
            ),
            false => tracing::info!(addresses = ?now, "serving NodePorts"),
        }
        let changed = now.symmetric_difference(&self.chosen);
        let updates = changed.map(|it| Update::NodePortAddress(*it, now.contains(it)));
        let updates = updates.collect();
        self.chosen = now;
        updates
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn within(ranges: &[&str]) -> NodePortAddresses {
        NodePortAddresses::new(ranges.iter().map(|it| it.parse().unwrap()).collect())
    }

    fn set(all: &mut NodePortAddresses, addresses: &[&str]) -> Vec<String> {
        let updates = all.set(&addresses.iter().map(|it| it.parse().unwrap()).collect());
        let describe = |update| match update {
            Update::NodePortAddress(address, true) => format!("+{address}"),
            Update::NodePortAddress(address, false) => format!("-{address}"),
            other => panic!("{other:?}"),
        };
        updates.into_iter().map(describe).collect()
    }

    #[test]
    fn loopback_serves_only_if_the_list_is_empty_or_covers_it() {
        let own = ["198.18.0.11", "198.19.0.11", "fd5e::11"];
        assert_eq!(
            set(&mut within(&[]), &own),
            ["+127.0.0.1", "+198.18.0.11", "+198.19.0.11", "+fd5e::11"]
        );
        assert_eq!(set(&mut within(&["198.19.0.0/16"]), &own), ["+198.19.0.11"]);
        assert_eq!(
            set(&mut within(&["127.0.0.0/8", "::/0"]), &own),
            ["+127.0.0.1", "+fd5e::11"]
        );
    }

    #[test]
    fn only_addresses_that_come_or_go_make_updates() {
        let all = &mut within(&["198.18.0.0/24"]);
        assert!(set(all, &["198.19.0.11"]).is_empty());
        set(all, &["198.18.0.11", "198.18.0.12"]);
        assert_eq!(
            set(all, &["198.18.0.12", "198.18.0.13"]),
            ["-198.18.0.11", "+198.18.0.13"]
        );
    }
}
