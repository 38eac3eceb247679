//! Joins Services to their slices, and recomputes only the rows that a change touches.

use std::collections::{BTreeSet, HashMap};
use std::mem;
use std::net::{IpAddr, SocketAddr};

use seine_kubernetes::{Change, ObjectName};
use seine_model::{External, Family, Frontend, Outside, Service, Update};

use super::Location;
use super::choice::{self, Candidate, Choice};
use super::claims::{Claim, Claims};
use super::health::Check;
use super::service::{Handling, Port, Role, ServiceInfo};
use super::slice::{Health, Slice};

#[derive(Default)]
pub struct Index {
    location: Location,
    /// Those on the Node's links. An endpoint at one of them is on the host's network.
    host_addresses: BTreeSet<IpAddr>,
    services: HashMap<ObjectName, ServiceInfo>,
    slices: HashMap<ObjectName, Slice>,
    /// Pairs of a Service and a slice that names it. The Service need not exist.
    slices_by_service: BTreeSet<(ObjectName, ObjectName)>,
    claims: Claims,
    /// Pairs of a `healthCheckNodePort` and a Service that has it.
    health_ports: BTreeSet<(u16, ObjectName)>,
    dirty: Dirty,
}

#[derive(Default)]
struct Dirty {
    frontends: BTreeSet<Frontend>,
    health_ports: BTreeSet<u16>,
}

impl Dirty {
    fn add<'a>(&mut self, services: impl IntoIterator<Item = &'a ServiceInfo>) {
        for service in services {
            self.frontends.extend(service.wants().map(|it| it.frontend));
            self.health_ports.extend(service.health_port());
        }
    }
}

impl Index {
    pub fn set_location(&mut self, location: Location) {
        if self.location.zone != location.zone {
            self.dirty.add(self.services.values());
        } else if self.location.addresses != location.addresses {
            self.addresses_changed();
        }
        self.location = location;
    }

    pub fn set_host_addresses(&mut self, addresses: BTreeSet<IpAddr>) {
        if self.host_addresses != addresses {
            self.host_addresses = addresses;
            self.addresses_changed();
        }
    }

    pub fn set_service(&mut self, Change { name, now }: Change<ServiceInfo>) {
        if self.services.get(&name) == now.as_ref() {
            return;
        }
        if let Some(old) = self.services.remove(&name) {
            self.dirty.add([&old]);
            self.claims.remove(&name, &old);
            if let Some(port) = old.health_port() {
                self.health_ports.remove(&(port, name.clone()));
            }
        }
        if let Some(service) = now {
            self.dirty.add([&service]);
            self.claims.add(&name, &service);
            let health_port = service.health_port().map(|port| (port, name.clone()));
            self.health_ports.extend(health_port);
            self.services.insert(name, service);
        }
    }

    pub fn set_slice(&mut self, Change { name, now }: Change<Slice>) {
        if self.slices.get(&name) == now.as_ref() {
            return;
        }
        if let Some(old) = self.slices.remove(&name) {
            self.dirty.add(self.services.get(&old.service));
            self.slices_by_service.remove(&(old.service, name.clone()));
        }
        if let Some(slice) = now {
            self.dirty.add(self.services.get(&slice.service));
            self.slices_by_service
                .insert((slice.service.clone(), name.clone()));
            self.slices.insert(name, slice);
        }
    }

    /// The rows have no aliases yet.
    pub fn take_updates(&mut self) -> Vec<Update> {
        let dirty = mem::take(&mut self.dirty.frontends).into_iter();
        dirty
            .map(|frontend| Update::Service(frontend, self.row(frontend)))
            .collect()
    }

    /// The health ports whose answer may have changed, and `None` for those that close.
    pub fn take_checks(&mut self) -> Vec<(u16, Option<Check>)> {
        let dirty = mem::take(&mut self.dirty.health_ports).into_iter();
        dirty.map(|port| (port, self.check(port))).collect()
    }

    /// The Service that has a frontend.
    pub fn owner(&self, frontend: Frontend) -> Option<(&ObjectName, Role)> {
        let claim = self.claims.winner(frontend)?;
        Some((&claim.service, claim.role))
    }

    fn addresses_changed(&mut self) {
        self.dirty.add(self.services.values().filter(|service| {
            (service.exposure.as_ref()).is_some_and(|it| it.depends_on_addresses())
        }));
    }

    fn row(&self, frontend: Frontend) -> Option<Service> {
        let claim = self.claims.winner(frontend);
        let claim = claim.filter(|claim| claim.handling == Handling::Served)?;
        let service = self.services.get(&claim.service)?;
        let port = &service.ports.get(claim.port as usize)?.port;
        if claim.role == Role::ExternalIp && self.is_excess(frontend, claim, service) {
            return None;
        }
        let family = frontend.family();
        let candidates = self.candidates(&claim.service, port, family);

        // From within the cluster, an external address is like a trip out to a load balancer and
        // back: neither traffic policy applies.
        let chosen = match claim.role == Role::ClusterIp && service.local_only {
            true => choice::local(&candidates),
            false => choice::cluster(&candidates, &self.location),
        };
        let mut row = Service {
            endpoints: chosen.endpoints,
            affinity: service.affinity,
            when_empty: chosen.when_empty,
            alias: None,
            external: None,
        };
        if claim.role != Role::ClusterIp {
            let exposure = service.exposure.as_deref();
            let guarded = exposure.filter(|_| claim.role == Role::LoadBalancer);
            row.external = Some(Box::new(External {
                cluster_ip: SocketAddr::new(service.cluster_ips.get(family)?, port.number),
                outside: match exposure.is_some_and(|it| it.local_only) {
                    true => self.outside(choice::local(&candidates)),
                    false => Outside::Cluster,
                },
                sources: guarded.and_then(|it| it.sources(family, self.location.addresses)),
            }));
        }
        Some(row)
    }

    /// Whether an external IP is one of more than a Service with so many endpoints may have.
    fn is_excess(&self, frontend: Frontend, claim: &Claim, service: &ServiceInfo) -> bool {
        let endpoints: usize = self
            .slices(&claim.service)
            .map(|it| it.endpoints.len())
            .sum();
        let exposure = service.exposure.as_ref();
        let first = exposure.and_then(|it| it.first_excess(endpoints * service.ports.len()));
        let address = frontend.address.ip();
        if first == Some(address) && claim.port == 0 {
            tracing::warn!(service = %claim.service, from = %address, endpoints, "ignoring the externalIPs beyond the limit for this many endpoints");
        }
        first.is_some_and(|first| first <= address)
    }

    fn slices<'a>(&'a self, service: &ObjectName) -> impl Iterator<Item = &'a Slice> + use<'a> {
        let names = paired_with(&self.slices_by_service, service.clone());
        names.filter_map(|name| self.slices.get(name))
    }

    fn outside(&self, local: Choice) -> Outside {
        match *local.endpoints {
            [only] if self.host_addresses.contains(&only.ip()) => Outside::Host(only),
            _ => Outside::Local {
                endpoints: local.endpoints,
                when_empty: local.when_empty,
            },
        }
    }

    fn check(&self, port: u16) -> Option<Check> {
        let name = paired_with(&self.health_ports, port).next()?;
        let service = self.services.get(name)?;
        let mut endpoints = BTreeSet::new();
        for family in service.cluster_ips.iter().map(Family::of) {
            let ports = service.ports.iter();
            let candidates = ports.flat_map(|it| self.candidates(name, &it.port, family));
            // Draining ones still serve, but the load balancer should stop sending.
            endpoints.extend(candidates.filter_map(|Candidate { endpoint, .. }| {
                (endpoint.local && endpoint.health == Health::Ready).then_some(endpoint.address)
            }));
        }
        let from_balancer = service.wants().filter(|want| {
            want.handling == Handling::Served
                && matches!(want.role, Role::LoadBalancer | Role::NodePort)
        });
        Some(Check {
            service: name.clone(),
            cluster_ips: service.cluster_ips,
            balancers: service.exposure.as_ref()?.balancers().collect(),
            endpoints,
            rows: from_balancer.map(|want| want.frontend).collect(),
        })
    }

    fn candidates(&self, service: &ObjectName, port: &Port, family: Family) -> Vec<Candidate<'_>> {
        let mut candidates = Vec::new();
        for slice in self.slices(service) {
            let target = slice
                .ports
                .iter()
                .find(|target| target.name == port.name && target.protocol == port.protocol);
            let Some(target) = target else { continue };
            let endpoints = slice.endpoints.iter();
            let usable = endpoints.filter(|endpoint| Family::of(endpoint.address) == family);
            candidates.extend(usable.map(|endpoint| Candidate {
                endpoint,
                port: target.number,
            }));
        }
        candidates
    }
}

fn paired_with<K: Clone + Ord>(
    pairs: &BTreeSet<(K, ObjectName)>,
    key: K,
) -> impl Iterator<Item = &ObjectName> {
    let from_key = pairs.range((key.clone(), ObjectName::default())..);
    from_key
        .take_while(move |(other, _)| *other == key)
        .map(|(_, name)| name)
}
