//! What is true of the Node and of each checked Service, as far as the kernel has it. No I/O.

use std::collections::{BTreeSet, HashMap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::{Duration, Instant};

use seine_kubernetes::ObjectName;
use seine_model::{DualStack, Family, Frontend};
use tokio::sync::watch;

use crate::service_progress::Receipt;

/// How long rows may wait for the kernel before that counts as ill health. kube-proxy allows the same.
pub const PATIENCE: Duration = Duration::from_mins(1);

/// What a `healthCheckNodePort` should say, once the rows are written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Check {
    pub service: ObjectName,
    pub cluster_ips: DualStack<IpAddr>,
    pub balancers: Box<[IpAddr]>,
    /// The ready ones on this Node.
    pub endpoints: BTreeSet<IpAddr>,
    /// Those that the load balancer's traffic arrives at.
    pub rows: Vec<Frontend>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct NodeHealth {
    /// How long ago the kernel was last up to date.
    pub lag: Duration,
    pub healthy: bool,
    pub eligible: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct ServiceHealth {
    pub service: ObjectName,
    pub endpoints: usize,
    pub proxy_healthy: bool,
}

struct Entry {
    check: Check,
    /// Those of its endpoints that the kernel is known to have.
    installed: BTreeSet<IpAddr>,
    /// At most two, the older first. That one is never replaced, or a Service that keeps changing
    /// would never get a receipt.
    awaited: Vec<Awaited>,
}

struct Awaited {
    receipt: Receipt,
    /// Those of the rows that it is for, less any that have gone since.
    endpoints: BTreeSet<IpAddr>,
    since: Instant,
}

impl Entry {
    fn catch_up(&mut self) {
        let newest = self
            .awaited
            .iter_mut()
            .rposition(|it| it.receipt.has_come());
        if let Some(written) = newest.and_then(|at| self.awaited.drain(..=at).next_back()) {
            self.installed = written.endpoints;
        }
    }
}

pub struct Board {
    pub leaving: bool,
    /// Where NodePorts are served.
    pub addresses: BTreeSet<IpAddr>,
    settled: watch::Receiver<Option<Instant>>,
    entries: HashMap<u16, Entry>,
}

impl Board {
    pub fn new(settled: watch::Receiver<Option<Instant>>) -> Self {
        Self {
            leaving: false,
            addresses: BTreeSet::new(),
            settled,
            entries: HashMap::new(),
        }
    }

    /// An endpoint that goes stops counting at once, and one that comes waits for the receipt.
    pub fn set(
        &mut self,
        port: u16,
        check: Check,
        receipt: impl FnOnce(Vec<Frontend>) -> Receipt,
        now: Instant,
    ) {
        let (mut installed, mut awaited) = (BTreeSet::new(), Vec::with_capacity(2));
        let old = self.entries.remove(&port);
        if let Some(mut old) = old.filter(|old| old.check.service == check.service) {
            old.catch_up();
            (installed, awaited) = (&old.installed & &check.endpoints, old.awaited);
        }
        let replaced = awaited.split_off(awaited.len().min(1));
        for older in &mut awaited {
            older.endpoints.retain(|it| check.endpoints.contains(it));
        }
        awaited.push(Awaited {
            receipt: receipt(check.rows.clone()),
            endpoints: check.endpoints.clone(),
            since: replaced.first().map_or(now, |it| it.since),
        });
        let entry = Entry {
            check,
            installed,
            awaited,
        };
        self.entries.insert(port, entry);
    }

    pub fn remove(&mut self, port: u16) {
        self.entries.remove(&port);
    }

    pub fn node(&self, now: Instant) -> NodeHealth {
        let lag = (*self.settled.borrow()).map(|then| now.saturating_duration_since(then));
        NodeHealth {
            lag: lag.unwrap_or_default(),
            healthy: lag.is_some_and(|lag| lag < PATIENCE),
            eligible: !self.leaving,
        }
    }

    /// Some load balancers send their checks to their own address, which the Node then takes as its.
    pub fn answers_at(&self, port: u16, address: IpAddr) -> bool {
        // A client that dials `localhost` tries no other address once it has connected.
        let address = match address == Ipv6Addr::LOCALHOST {
            true => Ipv4Addr::LOCALHOST.into(),
            false => address,
        };
        self.entries.get(&port).is_some_and(|entry| {
            self.addresses.contains(&address) || entry.check.balancers.contains(&address)
        })
    }

    /// Counts the endpoints of `family`, or of the other if the Service has only that.
    pub fn service(&mut self, port: u16, family: Family, now: Instant) -> Option<ServiceHealth> {
        let node = self.node(now);
        let entry = self.entries.get_mut(&port)?;
        entry.catch_up();
        let family = match entry.check.cluster_ips.get(family) {
            Some(_) => family,
            None => family.other(),
        };
        let endpoints = entry.installed.iter();
        let stuck = (entry.awaited.first()).is_some_and(|it| it.since + PATIENCE <= now);
        Some(ServiceHealth {
            service: entry.check.service.clone(),
            endpoints: endpoints.filter(|it| Family::of(**it) == family).count(),
            proxy_healthy: node.healthy && !stuck,
        })
    }
}
