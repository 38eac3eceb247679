//! What one agent leaves to the next, and how that one takes over the ports.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use seine_kubernetes::ObjectName;
use seine_model::{Frontend, HostPort};
use tracing::warn;

use super::leases::Lost;
use super::{Index, Reserve, belongs};
use crate::node_port_local::annotation::{self, Entry};
use crate::node_port_local::objects::Target;
use crate::node_port_local::saved::{Freed, Saved, SavedPod};

/// The Pod's port in a lease that is only there to be withdrawn. No Service can name it.
const NO_TARGET: u16 = 0;

impl Index {
    /// The file's contents, if they have changed since the last call.
    pub fn take_unsaved(&mut self) -> Option<Saved> {
        if !self.leases.take_unsaved() {
            return None;
        }
        let pods = self.pods.iter().map(|(name, pod)| SavedPod {
            namespace: name.namespace().unwrap_or_default().to_owned(),
            name: name.name().to_owned(),
            uid: pod.info.runtime_uid.clone(),
            ports: self.leases.wanted_by(name),
        });
        Some(Saved {
            pods: pods.filter(|pod| !pod.ports.is_empty()).collect(),
            freed: self.leases.freed(),
        })
    }

    /// Once every source is in, and before the first [`Self::settle`]. Where they disagree, the file
    /// wins over the kernel, and that over the annotations, which anyone may have edited.
    pub fn adopt(
        &mut self,
        saved: &Saved,
        kernel: &[(Frontend, SocketAddr)],
        sockets: &mut impl Reserve,
    ) {
        let mut claims = self.saved_claims(saved);
        claims.extend(kernel.iter().filter_map(|it| self.kernel_claim(*it)));
        let (ours, mut lost) = (claims.len(), BTreeSet::new());
        claims.extend(self.annotated_claims(saved));
        for (place, (pod, port)) in claims.iter().enumerate() {
            let annotated = place >= ours;
            match self.leases.adopt(pod, *port, sockets) {
                Ok(()) | Err(Lost::Leased) => {}
                // An annotation also names hostPorts, and the ports of a host-network Pod.
                Err(Lost::Barred | Lost::OutOfRange) if annotated => {}
                Err(reason) => {
                    if lost.insert(port.frontend) {
                        warn!(%pod, port = %port.frontend, %reason, "a Pod cannot keep its port");
                    }
                }
            }
            if annotated && self.leases.holder(port.frontend) == Some(pod) {
                self.leases.set_shown(port.frontend, true);
            }
        }
        let freed = saved.freed.iter().flat_map(Freed::frontends);
        let left_behind = saved.held().chain(kernel.iter().map(|(port, _)| *port));
        for port in freed.chain(left_behind) {
            self.leases.rest(port);
        }
    }

    fn saved_claims(&self, saved: &Saved) -> Vec<(ObjectName, HostPort)> {
        let mut claims = Vec::new();
        for saved in &saved.pods {
            let name = ObjectName::new(Some(&saved.namespace), &saved.name);
            let pod = self.pods.get(&name);
            if pod.is_some_and(|pod| pod.info.runtime_uid == saved.uid) {
                claims.extend(saved.ports.iter().map(|port| (name.clone(), *port)));
            }
        }
        claims
    }

    fn kernel_claim(
        &self,
        (frontend, target): (Frontend, SocketAddr),
    ) -> Option<(ObjectName, HostPort)> {
        let mut sandboxes = self.sandboxes.values();
        let sandbox = sandboxes
            .find(|it| it.occupant.addresses.get(frontend.family()) == Some(target.ip()))?;
        let mut pods = self.pods.iter();
        let (name, _) = pods.find(|(name, pod)| belongs(sandbox, name, &pod.info))?;
        let port = target.port();
        Some((name.clone(), HostPort { frontend, port }))
    }

    /// Those that cannot stay come last, and are held only until they have been withdrawn.
    fn annotated_claims(&mut self, saved: &Saved) -> Vec<(ObjectName, HostPort)> {
        // What the file knows of a port, an annotation does not change: it may be a copy.
        let freed = saved.freed.iter().flat_map(Freed::frontends);
        let known: BTreeSet<_> = saved.held().chain(freed).collect();
        let (mut wanted, mut unwanted) = (Vec::new(), Vec::new());
        for name in Vec::from_iter(self.pods.keys().cloned()) {
            let (Some(demand), Some(pod)) = (self.demand(&name), self.pods.get(&name)) else {
                continue;
            };
            let text = pod
                .info
                .annotation
                .iter()
                .filter(|_| !pod.info.host_network);
            let entries = text.flat_map(|text| annotation::parse(text));
            let here = entries.filter(|entry| self.node.iter().any(|ip| ip == entry.node_ip));
            for HostPort { frontend, port } in here.map(Entry::port) {
                let is_target = demand
                    .targets
                    .binary_search(&Target::of(frontend, port))
                    .is_ok();
                match is_target && !known.contains(&frontend) {
                    true => wanted.push((name.clone(), HostPort { frontend, port })),
                    false => unwanted.push((
                        name.clone(),
                        HostPort {
                            frontend,
                            port: NO_TARGET,
                        },
                    )),
                }
            }
        }
        wanted.append(&mut unwanted);
        wanted
    }
}
