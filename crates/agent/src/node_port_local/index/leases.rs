//! The life of one port: reserved for a Pod, written to the kernel, shown in the annotation, and
//! free again only once it has left both.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;

use seine_kubernetes::ObjectName;
use seine_model::policy::PortRange;
use seine_model::{Frontend, HostPort, PodLink, PodPort};

use super::pool::{Pool, Refusal, Reserve, Shortage};
use crate::node_port_local::objects::Target;
use crate::node_port_local::saved::Freed;

pub struct Leases {
    pub pool: Pool,
    leases: BTreeMap<Frontend, Lease>,
    /// Of two for one target, the first counts.
    by_pod: BTreeMap<ObjectName, Vec<Frontend>>,
    /// Those that are no longer wanted.
    leaving: BTreeSet<Frontend>,
    unsent: BTreeMap<Frontend, Option<PodPort>>,
    unsaved: bool,
}

struct Lease {
    /// `None` once the Pod is gone.
    holder: Option<ObjectName>,
    pod_port: u16,
    /// `None` while the Pod has no sandbox, or the lease is leaving.
    row: Option<PodPort>,
    kernel: Kernel,
    /// Whether the holder's annotation may name it.
    shown: bool,
}

/// What is known of a lease's row.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Kernel {
    /// It has to be sent, even if it has not changed.
    Unknown,
    Pending,
    Written,
    Failed,
}

/// Why a port that a Pod had before this agent cannot stay its own.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Lost {
    #[error("it is outside nodePortLocal.portRange")]
    OutOfRange,
    #[error("it leads elsewhere")]
    Leased,
    #[error("it is a hostPort or a Service's node port")]
    Barred,
    #[error("another process has bound it")]
    InUse,
}

impl Leases {
    pub fn new(range: PortRange) -> Self {
        Self {
            pool: Pool::new(range),
            leases: BTreeMap::new(),
            by_pod: BTreeMap::new(),
            leaving: BTreeSet::new(),
            unsent: BTreeMap::new(),
            unsaved: true,
        }
    }

    pub fn count(&self) -> usize {
        self.leases.len()
    }

    pub fn contains(&self, port: Frontend) -> bool {
        self.leases.contains_key(&port)
    }

    pub fn holder(&self, port: Frontend) -> Option<&ObjectName> {
        self.leases.get(&port)?.holder.as_ref()
    }

    /// The ports that `pod` has, and may keep.
    pub fn usable(&self, pod: &ObjectName) -> BTreeMap<Target, Frontend> {
        let mut usable = BTreeMap::new();
        for (port, lease) in self
            .held_by(pod)
            .filter(|(it, _)| !self.pool.is_barred(*it))
        {
            usable
                .entry(Target::of(port, lease.pod_port))
                .or_insert(port);
        }
        usable
    }

    pub fn allocate(
        &mut self,
        pod: &ObjectName,
        target: Target,
        sockets: &mut impl Reserve,
    ) -> Result<Frontend, Shortage> {
        let port = self
            .pool
            .take_next(target.family, target.protocol, sockets)?;
        self.insert(pod, port, target.port);
        Ok(port)
    }

    /// Gives `pod` a port that it had before this agent started. It may be repeated.
    pub fn adopt(
        &mut self,
        pod: &ObjectName,
        HostPort { frontend, port }: HostPort,
        sockets: &mut impl Reserve,
    ) -> Result<(), Lost> {
        if let Some(lease) = self.leases.get(&frontend) {
            let same = lease.holder.as_ref() == Some(pod) && lease.pod_port == port;
            return same.then_some(()).ok_or(Lost::Leased);
        }
        if !self.pool.covers(frontend) {
            return Err(Lost::OutOfRange);
        }
        if self.pool.is_barred(frontend) {
            return Err(Lost::Barred);
        }
        // A lack of descriptors is no reason to close a port that works.
        if sockets.reserve(frontend) == Err(Refusal::InUse) {
            return Err(Lost::InUse);
        }
        self.pool.take(frontend);
        self.insert(pod, frontend, port);
        Ok(())
    }

    /// Sends a port that nobody holds to the back of the queue.
    pub fn rest(&mut self, port: Frontend) {
        if self.pool.covers(port) && !self.contains(port) {
            self.pool.take(port);
            self.pool.free(port);
        }
    }

    /// Makes `rows` all that `pod` wants. Its other ports begin to leave.
    pub fn want(&mut self, pod: &ObjectName, rows: &BTreeMap<Frontend, Option<PodPort>>) {
        for port in self.by_pod.get(pod).into_iter().flatten() {
            let Some(lease) = self.leases.get_mut(port) else {
                continue;
            };
            self.unsaved |= match rows.contains_key(port) {
                true => self.leaving.remove(port),
                false => self.leaving.insert(*port),
            };
            let row = rows.get(port).copied().flatten();
            if lease.row != row || lease.kernel == Kernel::Unknown {
                (lease.row, lease.kernel) = (row, Kernel::Pending);
                self.unsent.insert(*port, row);
            }
        }
    }

    /// For a Pod that is gone, and its annotation with it.
    pub fn abandon(&mut self, pod: &ObjectName) {
        self.want(pod, &BTreeMap::new());
        for port in self.by_pod.remove(pod).into_iter().flatten() {
            if let Some(lease) = self.leases.get_mut(&port) {
                (lease.holder, lease.shown) = (None, false);
            }
        }
    }

    /// The kernel closes the ports of a link that goes, and one of the same name may come.
    pub fn link_gone(&mut self, link: PodLink) {
        for lease in self.leases.values_mut() {
            if lease.row.is_some_and(|row| row.pod == link) {
                lease.kernel = Kernel::Unknown;
            }
        }
    }

    /// `row` is as it was tried. If it is not the last one sent, that one's outcome is to come.
    pub fn tried(&mut self, port: Frontend, row: Option<PodPort>, written: bool) {
        let lease = self.leases.get_mut(&port);
        if let Some(lease) = lease.filter(|lease| lease.kernel != Kernel::Unknown) {
            lease.kernel = match (lease.row == row, written) {
                (false, _) => Kernel::Pending,
                (true, true) => Kernel::Written,
                (true, false) => Kernel::Failed,
            };
        }
    }

    /// The ports of `pod` that work. `None` while the outcome of any of its rows is awaited.
    pub fn open(&self, pod: &ObjectName) -> Option<Vec<HostPort>> {
        let mut open = Vec::new();
        for (frontend, lease) in self.held_by(pod) {
            match (lease.kernel, lease.row) {
                (Kernel::Unknown | Kernel::Pending, _) => return None,
                (Kernel::Written, Some(PodPort { port, .. })) => {
                    open.push(HostPort { frontend, port });
                }
                (Kernel::Written | Kernel::Failed, _) => {}
            }
        }
        Some(open)
    }

    pub fn shown(&self, pod: &ObjectName) -> impl Iterator<Item = Frontend> {
        let held = self.held_by(pod);
        held.filter_map(|(port, lease)| lease.shown.then_some(port))
    }

    pub fn set_shown(&mut self, port: Frontend, shown: bool) {
        if let Some(lease) = self.leases.get_mut(&port) {
            lease.shown = shown;
        }
    }

    /// Frees the leaving ports that neither the kernel nor an annotation has. Returns if any was.
    pub fn free_unused(&mut self, sockets: &mut impl Reserve) -> bool {
        let unused = self.leaving.extract_if(.., |port| {
            let lease = self.leases.get(port);
            lease.is_none_or(|lease| lease.kernel == Kernel::Written && !lease.shown)
        });
        let unused = Vec::from_iter(unused);
        for &port in &unused {
            let holder = self.leases.remove(&port).and_then(|lease| lease.holder);
            if let Some(held) = holder.and_then(|holder| self.by_pod.get_mut(&holder)) {
                held.retain(|held| *held != port);
            }
            sockets.release(port);
            self.pool.free(port);
        }
        !unused.is_empty()
    }

    pub fn take_rows(&mut self) -> BTreeMap<Frontend, Option<PodPort>> {
        mem::take(&mut self.unsent)
    }

    /// Whether [`Self::wanted_by`] has changed since the last call.
    pub fn take_unsaved(&mut self) -> bool {
        mem::take(&mut self.unsaved)
    }

    pub fn wanted_by(&self, pod: &ObjectName) -> Vec<HostPort> {
        let held = self.held_by(pod);
        let wanted = held.filter(|(port, _)| !self.leaving.contains(port));
        let host_port = |(frontend, lease): (_, &Lease)| HostPort {
            frontend,
            port: lease.pod_port,
        };
        wanted.map(host_port).collect()
    }

    pub fn freed(&self) -> Vec<Freed> {
        self.pool
            .freed(&Vec::from_iter(self.leaving.iter().copied()))
    }

    fn held_by(&self, pod: &ObjectName) -> impl Iterator<Item = (Frontend, &Lease)> + use<'_> {
        let ports = self.by_pod.get(pod).into_iter().flatten();
        ports.filter_map(|port| Some((*port, self.leases.get(port)?)))
    }

    fn insert(&mut self, pod: &ObjectName, port: Frontend, pod_port: u16) {
        let lease = Lease {
            holder: Some(pod.clone()),
            pod_port,
            row: None,
            kernel: Kernel::Unknown,
            shown: false,
        };
        self.leases.insert(port, lease);
        self.by_pod.entry(pod.clone()).or_default().push(port);
        self.unsaved = true;
    }
}
