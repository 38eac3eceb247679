//! Which attachment holds which hostPort. No two records have ports that one packet could match.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{IpAddr, SocketAddr};

use seine_model::{DualStack, Frontend, HostPort, PodLink};

use super::{Ledger, Owner, Record, Refusal};

/// Where a list of hostPorts takes packets.
pub struct Footprint {
    exact: BTreeSet<Frontend>,
    /// The same ports, each at every address.
    widened: BTreeSet<Frontend>,
}

impl Footprint {
    pub fn of(ports: &[HostPort]) -> Self {
        let frontends = ports.iter().map(|port| port.frontend);
        Self {
            exact: frontends.clone().collect(),
            widened: frontends.map(Frontend::widened).collect(),
        }
    }

    /// As the scheduler has it, a port at every address clashes with that port at any one.
    pub fn clashes(&self, other: Frontend) -> bool {
        match other.is_on_node() {
            true => self.widened.contains(&other),
            false => self.exact.contains(&other) || self.exact.contains(&other.widened()),
        }
    }
}

/// A hostPort, as its author would name it.
#[derive(Debug, PartialEq, Eq)]
pub struct Named(pub Frontend);

impl fmt::Display for Named {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Frontend { address, protocol } = self.0;
        match self.0.is_on_node() {
            true => write!(f, "hostPort {}/{protocol}", address.port()),
            false => write!(f, "hostPort {address}/{protocol}"),
        }
    }
}

impl Record {
    /// Whether this is a sandbox of `owner`'s Pod, which the view shows at `known_addresses`.
    pub fn is_of(&self, owner: &Owner, known_addresses: DualStack<IpAddr>) -> bool {
        match &self.owner {
            Some(own) => owner.pod.is_some() && own.pod == owner.pod,
            None => self.addresses.iter().any(|own| {
                let mut known = known_addresses.iter();
                known.any(|address| address == own)
            }),
        }
    }

    /// Why another Pod cannot have `wanted` beside this one, whose link is `link`.
    pub fn objection(&self, link: PodLink, wanted: &Footprint) -> Option<Refusal> {
        let mut frontends = self.host_ports.iter().map(|port| port.frontend);
        let port = Named(frontends.find(|frontend| wanted.clashes(*frontend))?);
        let holder = match &self.owner {
            Some(Owner { pod: Some(pod), .. }) => format!("Pod {pod}"),
            Some(owner) => owner.attachment.to_string(),
            None => format!("the Pod at {} on link {link}", self.addresses),
        };
        Some(Refusal::PortInUse { port, holder })
    }

    fn give_up(&mut self, ports: &Footprint) {
        self.host_ports.retain(|own| !ports.clashes(own.frontend));
    }
}

impl Ledger {
    /// The records that stand in the way of `wanted`.
    pub fn rivals(&self, wanted: &Footprint) -> Vec<PodLink> {
        let records = self.records.iter();
        let rivals = records.filter(|(link, record)| record.objection(**link, wanted).is_some());
        rivals.map(|(link, _)| *link).collect()
    }

    /// Gives a new record all of `ports`, or none.
    pub fn assign_host_ports(&mut self, link: PodLink, ports: &[HostPort]) -> Result<(), Refusal> {
        let wanted = Footprint::of(ports);
        let mut records = self.records.iter();
        if let Some(refusal) = records.find_map(|(link, record)| record.objection(*link, &wanted)) {
            return Err(refusal);
        }
        if let Some(record) = self.records.get_mut(&link) {
            record.host_ports = ports.to_vec();
        }
        Ok(())
    }

    /// The link's row must be written again before another row has the ports.
    pub fn release_host_ports(&mut self, link: PodLink, ports: &Footprint) {
        if let Some(record) = self.records.get_mut(&link) {
            record.give_up(ports);
        }
    }

    /// Gives links that had no record the hostPorts that the kernel leads to them.
    pub fn adopt_host_ports(&mut self, adopted: &[PodLink], found: &[(Frontend, SocketAddr)]) {
        for link in adopted {
            let addresses = self.get(*link).map(|record| record.addresses);
            let addresses = addresses.unwrap_or_default();
            let ports = found.iter().filter_map(|(frontend, target)| {
                let (frontend, port) = (*frontend, target.port());
                (addresses.get(frontend.family()) == Some(target.ip()))
                    .then_some(HostPort { frontend, port })
            });
            let mut ports = Vec::from_iter(ports);
            ports.sort_unstable();
            let taken = Footprint::of(&ports);
            for (other, record) in &mut self.records {
                match other == link {
                    true => record.host_ports.clone_from(&ports),
                    false => record.give_up(&taken),
                }
            }
        }
    }
}
