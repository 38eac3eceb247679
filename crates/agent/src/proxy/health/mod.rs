//! Answers load balancers' health checks as kube-proxy does: the Node's at `/healthz`, and each
//! Service's on its `healthCheckNodePort`. This file keeps the right ports open.

mod answers;
mod board;
mod server;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::{Duration, Instant};

use seine_api::config::ProxyAllConfig;
use seine_model::Frontend;
use tokio::sync::watch;

use crate::service_progress::Receipt;
pub use board::Check;
use server::{Listener, Server};

/// For a port that is taken, as it is until kube-proxy stops.
pub const RETRY: Duration = Duration::from_secs(1);

/// Whose health a port tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Node,
    Service { port: u16 },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Figures {
    pub open: usize,
    /// Ports that could not be opened at one of their addresses.
    pub blocked: usize,
}

pub struct Health {
    server: Server,
    node_address: SocketAddr,
    /// Whether NodePorts are at all of the Node's addresses. One socket a port then does.
    everywhere: bool,
    /// Until the rows have been written once, any answer could be false.
    is_open: bool,
    listeners: BTreeMap<Subject, BTreeMap<SocketAddr, Listener>>,
    blocked: BTreeSet<Subject>,
    figures: watch::Sender<Figures>,
}

impl Health {
    /// `None` where health checks are left to kube-proxy.
    pub fn new(config: &ProxyAllConfig, settled: watch::Receiver<Option<Instant>>) -> Option<Self> {
        let node_address = config.health_address?;
        // There can be thousands of ports. If this fails, the log says so for those that do not open.
        let _ = seine_api::open_files::raise_limit();
        Some(Self {
            server: Server::new(settled),
            node_address,
            everywhere: config.node_port_addresses.is_empty(),
            is_open: false,
            listeners: [(Subject::Node, BTreeMap::new())].into(),
            blocked: BTreeSet::new(),
            figures: watch::Sender::default(),
        })
    }

    pub fn figures(&self) -> watch::Receiver<Figures> {
        self.figures.subscribe()
    }

    pub fn set_leaving(&mut self, leaving: bool) {
        self.server.board().leaving = leaving;
    }

    /// Takes the addresses of NodePorts.
    pub fn set_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        if self.server.board().addresses != addresses {
            self.server.board().addresses = addresses;
            self.listen(Vec::from_iter(self.listeners.keys().copied()));
        }
    }

    /// The Service's rows must be on their way, so that `receipt` is for them.
    pub fn set_check(
        &mut self,
        port: u16,
        check: Option<Check>,
        receipt: impl FnOnce(Vec<Frontend>) -> Receipt,
    ) {
        let subject = Subject::Service { port };
        let Some(check) = check else {
            self.server.board().remove(port);
            self.listeners.remove(&subject);
            self.blocked.remove(&subject);
            return self.count();
        };
        (self.server.board()).set(port, check, receipt, Instant::now());
        self.listeners.entry(subject).or_default();
        self.listen([subject]);
    }

    pub fn open(&mut self) {
        self.is_open = true;
        self.listen(Vec::from_iter(self.listeners.keys().copied()));
    }

    pub fn is_blocked(&self) -> bool {
        !self.blocked.is_empty()
    }

    pub fn retry(&mut self) {
        self.listen(self.blocked.clone());
    }

    fn listen(&mut self, subjects: impl IntoIterator<Item = Subject>) {
        if !self.is_open {
            return;
        }
        for subject in subjects {
            let wanted = self.addresses(subject);
            let listeners = self.listeners.entry(subject).or_default();
            listeners.retain(|address, _| wanted.contains(address));
            let mut failure = None;
            for address in wanted {
                if let Entry::Vacant(place) = listeners.entry(address) {
                    match self.server.listen(address, subject) {
                        Ok(listener) => _ = place.insert(listener),
                        Err(error) => failure = Some((address, error)),
                    }
                }
            }
            match failure {
                Some((address, error)) if self.blocked.insert(subject) => tracing::warn!(
                    %address,
                    %error,
                    "cannot listen for health checks, as is usual while kube-proxy runs; will retry"
                ),
                None if self.blocked.remove(&subject) => {
                    let addresses = listeners.keys();
                    tracing::info!(?addresses, "now listening for health checks");
                }
                _ => {}
            }
        }
        self.count();
    }

    fn addresses(&self, subject: Subject) -> Vec<SocketAddr> {
        match subject {
            Subject::Node => vec![self.node_address],
            Subject::Service { port } if self.everywhere => {
                vec![(Ipv6Addr::UNSPECIFIED, port).into()]
            }
            Subject::Service { port } => {
                let board = self.server.board();
                Vec::from_iter(board.addresses.iter().map(|ip| SocketAddr::new(*ip, port)))
            }
        }
    }

    fn count(&self) {
        if self.is_open {
            let blocked = self.blocked.len();
            let open = self.listeners.len() - blocked;
            self.figures.send_replace(Figures { open, blocked });
        }
    }
}

#[cfg(test)]
mod tests;
