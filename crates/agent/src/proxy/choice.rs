//! Which of a Service port's endpoints this Node uses, by Kubernetes' rules.

use std::net::SocketAddr;

use seine_model::{Endpoints, WhenEmpty};

use super::Location;
use super::slice::{Endpoint, Health};

#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub endpoint: &'a Endpoint,
    pub port: u16,
}

pub struct Choice {
    pub endpoints: Endpoints,
    pub when_empty: WhenEmpty,
}

/// For a `Cluster` policy: ready endpoints, narrowed by their hints; failing those, draining ones.
pub fn cluster(candidates: &[Candidate<'_>], location: &Location) -> Choice {
    let (ready, draining): (Vec<_>, _) = candidates.iter().copied().partition(is_ready);
    if ready.is_empty() {
        return choice(&draining, candidates);
    }
    let for_zone = |endpoint: &Endpoint| {
        let zone = location
            .zone
            .as_ref()
            .filter(|_| !endpoint.for_zones.is_empty())?;
        Some(endpoint.for_zones.contains(zone))
    };
    let chosen = hinted(&ready, |endpoint| endpoint.for_this_node)
        .or_else(|| hinted(&ready, for_zone))
        .unwrap_or(ready);
    choice(&chosen, candidates)
}

/// For a `Local` policy: this Node's ready endpoints, whatever their hints, or else its draining ones.
pub fn local(candidates: &[Candidate<'_>]) -> Choice {
    let here = candidates.iter().copied().filter(|it| it.endpoint.local);
    let (ready, draining): (Vec<_>, _) = here.partition(is_ready);
    let chosen = if ready.is_empty() { draining } else { ready };
    choice(&chosen, candidates)
}

fn is_ready(candidate: &Candidate<'_>) -> bool {
    candidate.endpoint.health == Health::Ready
}

fn choice(chosen: &[Candidate<'_>], all: &[Candidate<'_>]) -> Choice {
    let address = |it: &Candidate<'_>| SocketAddr::new(it.endpoint.address, it.port);
    let only_elsewhere = chosen.is_empty() && !all.is_empty();
    Choice {
        endpoints: chosen.iter().map(address).collect(),
        when_empty: match only_elsewhere {
            true => WhenEmpty::Drop,
            false => WhenEmpty::Refuse,
        },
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
