//! Which of a Service port's endpoints this Node uses, by Kubernetes' rules.

use std::net::SocketAddr;

use seine_model::{Endpoints, Service, WhenEmpty};

use super::Location;
use super::service::ServiceInfo;
use super::slice::{Endpoint, Health};

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub endpoint: &'a Endpoint,
    pub port: u16,
}

/// Ready endpoints in scope, narrowed by their hints; failing those, the draining ones in scope.
pub fn choose(service: &ServiceInfo, candidates: &[Candidate<'_>], location: &Location) -> Service {
    let in_scope = candidates
        .iter()
        .filter(|candidate| !service.local_only || candidate.endpoint.local);
    let (mut chosen, draining): (Vec<Candidate>, _) =
        in_scope.partition(|candidate| candidate.endpoint.health == Health::Ready);
    if chosen.is_empty() {
        chosen = draining;
    } else if !service.local_only {
        let for_zone = |endpoint: &Endpoint| {
            let zone = location
                .zone
                .as_ref()
                .filter(|_| !endpoint.for_zones.is_empty())?;
            Some(endpoint.for_zones.contains(zone))
        };
        chosen = hinted(&chosen, |endpoint| endpoint.for_this_node)
            .or_else(|| hinted(&chosen, for_zone))
            .unwrap_or(chosen);
    }

    let endpoints: Endpoints = chosen
        .iter()
        .map(|candidate| SocketAddr::new(candidate.endpoint.address, candidate.port))
        .collect();
    let only_elsewhere = endpoints.is_empty() && !candidates.is_empty();
    Service {
        endpoints,
        affinity: service.affinity,
        when_empty: if only_elsewhere {
            WhenEmpty::Drop
        } else {
            WhenEmpty::Refuse
        },
        alias: None,
        external: None,
    }
}

/// The endpoints that a kind of hint sends here. Hints count only if every endpoint has them, since
/// otherwise they are being added or removed, and only if they leave this Node an endpoint.
fn hinted<'a>(
    ready: &[Candidate<'a>],
    is_for_here: impl Fn(&Endpoint) -> Option<bool>,
) -> Option<Vec<Candidate<'a>>> {
    let mut here = Vec::new();
    for candidate in ready {
        if is_for_here(candidate.endpoint)? {
            here.push(*candidate);
        }
    }
    (!here.is_empty()).then_some(here)
}
