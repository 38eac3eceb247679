//! Port mappings, from Pods' hostPorts and from NodePortLocal's rows.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use seine_model::{DesiredState, Frontend, Pod, PodLink};

use crate::Error;
use crate::firewall::MappingOwner::{self, HostPort, NodePortLocal};
use crate::firewall::{Element, Elements, Nftables, Part, Role, read_sets};

/// A port of the Node that the kernel translates to a Pod's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FoundMapping {
    pub owner: MappingOwner,
    pub frontend: Frontend,
    pub target: SocketAddr,
}

pub fn find(nftables: &mut Nftables) -> Result<Vec<FoundMapping>, Error> {
    let found = read_sets(nftables, &MappingOwner::ALL.map(Role::Mappings))?;
    let mappings = Mappings::of(&found.elements).0.into_iter();
    let mappings = mappings.map(|((owner, frontend), target)| FoundMapping {
        owner,
        frontend,
        target,
    });
    Ok(mappings.collect())
}

pub struct Mappings(BTreeMap<(MappingOwner, Frontend), SocketAddr>);

impl Mappings {
    pub fn of(elements: &Elements) -> Self {
        let mappings = elements.iter().filter_map(|element| match *element {
            Element::Port(frontend, Part::Mapping(owner, to)) => Some(((owner, frontend), to)),
            _ => None,
        });
        Self(mappings.collect())
    }

    pub fn elements(&self) -> Elements {
        let mut elements = Vec::new();
        for (&(owner, frontend), &target) in &self.0 {
            elements.extend([
                Element::Port(frontend, Part::Mapping(owner, target)),
                Element::Hairpin(target.ip()),
            ]);
            if owner == HostPort {
                let address = SocketAddr::new(target.ip(), frontend.address.port());
                let sender = Frontend {
                    address,
                    ..frontend
                };
                elements.extend([
                    Element::Port(frontend.widened(), Part::HostPort),
                    Element::Port(sender, Part::Sender),
                ]);
            }
        }
        Elements::from_iter(elements)
    }

    /// Closes the hostPorts that no row asks for, and all that leads to an address which is
    /// `leaving` or no Pod's. Returns those of such addresses that had a mapping.
    pub fn close_orphans(
        &mut self,
        state: &DesiredState,
        leaving: &BTreeSet<IpAddr>,
    ) -> BTreeSet<IpAddr> {
        let mut closed = BTreeSet::new();
        if self.0.is_empty() {
            return closed;
        }
        let pods = state.pods.values();
        let living: BTreeSet<_> = pods.clone().flat_map(|pod| pod.addresses.iter()).collect();
        let wanted: BTreeSet<_> = pods.flat_map(host_ports).collect();
        self.0.retain(|&(owner, frontend), target| {
            let gone = leaving.contains(&target.ip()) || !living.contains(&target.ip());
            let keep = match owner {
                HostPort => wanted.contains(&(frontend, *target)),
                NodePortLocal => !gone,
            };
            closed.extend((gone && !keep).then_some(target.ip()));
            keep
        });
        closed
    }

    pub fn open_host_ports(&mut self, state: &DesiredState, link: PodLink) {
        for (frontend, target) in state.pods.get(&link).into_iter().flat_map(host_ports) {
            self.0.insert((HostPort, frontend), target);
        }
    }

    pub fn dirty_pods(&self, state: &DesiredState) -> Vec<PodLink> {
        let is_open = |(frontend, target)| self.0.get(&(HostPort, frontend)) == Some(&target);
        let pods = state.pods.iter();
        let dirty = pods.filter(|(_, pod)| !host_ports(pod).all(is_open));
        dirty.map(|(link, _)| *link).collect()
    }

    /// A refused row is closed.
    pub fn write_local_port(
        &mut self,
        state: &DesiredState,
        frontend: Frontend,
    ) -> Result<(), Error> {
        self.0.remove(&(NodePortLocal, frontend));
        if let Some(target) = local_target(state, frontend)? {
            self.0.insert((NodePortLocal, frontend), target);
        }
        Ok(())
    }

    pub fn close_local_ports(&mut self) {
        self.0.retain(|(owner, _), _| *owner != NodePortLocal);
    }

    pub fn dirty_local_ports(&self, state: &DesiredState) -> BTreeSet<Frontend> {
        let open = self.0.keys().filter(|(owner, _)| *owner == NodePortLocal);
        let frontends = open.map(|(_, key)| key).chain(state.local_ports.keys());
        let dirty = frontends.copied().filter(|&frontend| {
            let found = self.0.get(&(NodePortLocal, frontend)).copied();
            !local_target(state, frontend).is_ok_and(|wanted| wanted == found)
        });
        dirty.collect()
    }
}

/// A port of a family that the Pod lacks has nowhere to lead, and is left out.
fn host_ports(pod: &Pod) -> impl Iterator<Item = (Frontend, SocketAddr)> {
    pod.host_ports.iter().filter_map(|port| {
        let address = pod.addresses.get(port.frontend.family())?;
        Some((port.frontend, SocketAddr::new(address, port.port)))
    })
}

fn local_target(state: &DesiredState, frontend: Frontend) -> Result<Option<SocketAddr>, Error> {
    let Some(row) = state.local_ports.get(&frontend) else {
        return Ok(None);
    };
    let (link, family) = (row.pod, frontend.family());
    let pod = state.pods.get(&link).ok_or(Error::NoPod(link))?;
    let address = pod.addresses.get(family);
    let address = address.ok_or(Error::NoPodAddress { link, family })?;
    Ok(Some(SocketAddr::new(address, row.port)))
}
