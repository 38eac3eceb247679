//! Joins Services to their slices, and recomputes only the rows that a change touches.

use std::collections::{BTreeSet, HashMap};
use std::mem;

use seine_model::{Family, Frontend, Service, Update};

use super::Location;
use super::choice::{Candidate, choose};
use super::service::ServiceInfo;
use super::slice::Slice;
use seine_kubernetes::{Change, ObjectName};

#[derive(Default)]
pub struct Index {
    location: Location,
    services: HashMap<ObjectName, ServiceInfo>,
    slices: HashMap<ObjectName, Slice>,
    /// Pairs of a Service and a slice that names it. The Service need not exist.
    slices_by_service: BTreeSet<(ObjectName, ObjectName)>,
    /// Two Services can hold one ClusterIP for a while. The first by name gets the row.
    claims: BTreeSet<(Frontend, ObjectName)>,
    dirty: BTreeSet<Frontend>,
}

impl Index {
    pub fn set_location(&mut self, location: Location) {
        if self.location != location {
            self.location = location;
            self.dirty
                .extend(self.claims.iter().map(|(frontend, _)| frontend));
        }
    }

    pub fn set_service(&mut self, Change { name, now }: Change<ServiceInfo>) {
        if self.services.get(&name) == now.as_ref() {
            return;
        }
        self.touch(&name);
        for (frontend, _) in self
            .services
            .remove(&name)
            .iter()
            .flat_map(ServiceInfo::frontends)
        {
            self.claims.remove(&(frontend, name.clone()));
        }
        if let Some(service) = now {
            self.claims.extend(
                service
                    .frontends()
                    .map(|(frontend, _)| (frontend, name.clone())),
            );
            self.services.insert(name.clone(), service);
            self.touch(&name);
        }
    }

    pub fn set_slice(&mut self, Change { name, now }: Change<Slice>) {
        if self.slices.get(&name) == now.as_ref() {
            return;
        }
        if let Some(old) = self.slices.remove(&name) {
            self.touch(&old.service);
            self.slices_by_service.remove(&(old.service, name.clone()));
        }
        if let Some(slice) = now {
            self.touch(&slice.service);
            self.slices_by_service
                .insert((slice.service.clone(), name.clone()));
            self.slices.insert(name, slice);
        }
    }

    pub fn take_updates(&mut self) -> Vec<Update> {
        let dirty = mem::take(&mut self.dirty);
        dirty
            .into_iter()
            .map(|frontend| Update::Service(frontend, self.row(frontend)))
            .collect()
    }

    fn touch(&mut self, service: &ObjectName) {
        let frontends = self
            .services
            .get(service)
            .into_iter()
            .flat_map(ServiceInfo::frontends);
        self.dirty.extend(frontends.map(|(frontend, _)| frontend));
    }

    fn row(&self, frontend: Frontend) -> Option<Service> {
        let name = paired_with(&self.claims, &frontend).next()?;
        let service = self.services.get(name)?;
        let (_, port) = service.frontends().find(|(own, _)| *own == frontend)?;

        let mut candidates = Vec::new();
        for slice in
            paired_with(&self.slices_by_service, name).filter_map(|slice| self.slices.get(slice))
        {
            let target = slice
                .ports
                .iter()
                .find(|target| target.name == port.name && target.protocol == port.protocol);
            let Some(target) = target else { continue };
            let usable = slice.endpoints.iter().filter(|endpoint| {
                Family::of(endpoint.address) == Family::of(frontend.address.ip())
            });
            candidates.extend(usable.map(|endpoint| Candidate {
                endpoint,
                port: target.number,
            }));
        }
        Some(choose(service, &candidates, &self.location))
    }
}

fn paired_with<'a, K: Clone + Ord>(
    pairs: &'a BTreeSet<(K, ObjectName)>,
    key: &'a K,
) -> impl Iterator<Item = &'a ObjectName> {
    let from_key = pairs.range((key.clone(), ObjectName::default())..);
    from_key
        .take_while(move |(other, _)| other == key)
        .map(|(_, name)| name)
}
