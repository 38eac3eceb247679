//! Which Service has a frontend that several want.

use std::collections::BTreeSet;

use seine_kubernetes::ObjectName;
use seine_model::Frontend;

use super::service::{Handling, Role, ServiceInfo};

/// The fields are in the order of precedence, so every Node picks the same Service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Claim {
    frontend: Frontend,
    pub role: Role,
    pub handling: Handling,
    created: i64,
    pub service: ObjectName,
    /// An index into the Service's ports.
    pub port: u32,
}

#[derive(Default)]
pub struct Claims(BTreeSet<Claim>);

impl Claims {
    pub fn add(&mut self, name: &ObjectName, service: &ServiceInfo) {
        let mut contested = None;
        for claim in claims(name, service) {
            let rival = self.winner(claim.frontend);
            if let Some(rival) = rival.filter(|it| it.service != *name && contested.is_none()) {
                let (winner, loser) = (rival.min(&claim), rival.max(&claim));
                contested = Some((winner.clone(), loser.service.clone()));
            }
            self.0.insert(claim);
        }
        if let Some((winner, loser)) = contested {
            let (frontend, winner) = (winner.frontend, winner.service);
            tracing::warn!(%frontend, %winner, %loser, "two Services have the same address and port");
        }
    }

    pub fn remove(&mut self, name: &ObjectName, service: &ServiceInfo) {
        for claim in claims(name, service) {
            self.0.remove(&claim);
        }
    }

    pub fn winner(&self, frontend: Frontend) -> Option<&Claim> {
        let least = Claim {
            frontend,
            role: Role::ClusterIp,
            handling: Handling::Served,
            created: i64::MIN,
            service: ObjectName::default(),
            port: 0,
        };
        let first = self.0.range(least..).next();
        first.filter(|claim| claim.frontend == frontend)
    }
}

fn claims(name: &ObjectName, service: &ServiceInfo) -> impl Iterator<Item = Claim> {
    service.wants().map(|want| Claim {
        frontend: want.frontend,
        role: want.role,
        handling: want.handling,
        created: service.created,
        service: name.clone(),
        port: want.port,
    })
}
