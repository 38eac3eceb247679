//! Service rows: an entry for each frontend, which names one revision of a list of endpoints.

use std::collections::HashMap;
use std::net::SocketAddr;

use seine_datapath::TableUse;
use seine_model::{DesiredState, Frontend, RowKey, Service, WhenEmpty};

use crate::map::{Map, Plain};
use crate::pins::Retiring;
use crate::skeleton::{SwitchMaps, types};
use crate::{Error, Options};

type Frontends = Map<types::frontend, types::service>;
type Endpoints = Map<types::endpoint_key, types::endpoint>;

pub struct Services {
    frontends: Frontends,
    endpoints: Endpoints,
    frontend_budget: Budget,
    endpoint_budget: Budget,
}

/// How much of a configured capacity is used.
struct Budget {
    key: &'static str,
    capacity: u32,
    used: usize,
}

impl Budget {
    /// The use after an exchange. What does not grow always fits.
    fn after(&self, removed: usize, added: usize) -> Result<usize, Error> {
        let needed = self.used.saturating_sub(removed) + added;
        if added > removed && needed > self.capacity as usize {
            return Err(Error::Full {
                key: self.key,
                needed,
                capacity: self.capacity,
            });
        }
        Ok(needed)
    }

    fn table_use(&self) -> TableUse {
        TableUse {
            entries: self.used as u32,
            capacity: self.capacity,
        }
    }
}

impl Services {
    pub fn open(
        maps: &SwitchMaps<'_>,
        options: &Options,
        retiring: &Retiring,
    ) -> Result<Self, Error> {
        let mut services = Self {
            frontends: Map::of(&maps.services)?,
            endpoints: Map::of(&maps.endpoints)?,
            frontend_budget: Budget {
                key: "ebpf.maxServices",
                capacity: options.max_services,
                used: 0,
            },
            endpoint_budget: Budget {
                key: "ebpf.maxEndpoints",
                capacity: options.max_endpoints,
                used: 0,
            },
        };
        copy(
            &retiring.named("endpoints")?,
            &services.endpoints,
            &services.endpoint_budget,
        )?;
        copy(
            &retiring.named("services")?,
            &services.frontends,
            &services.frontend_budget,
        )?;
        services.read_frontends()?;
        Ok(services)
    }

    pub fn frontend_use(&self) -> TableUse {
        self.frontend_budget.table_use()
    }

    pub fn endpoint_use(&self) -> TableUse {
        self.endpoint_budget.table_use()
    }

    pub fn write(&mut self, frontend: Frontend, service: Option<&Service>) -> Result<(), Error> {
        let key = frontend.into();
        let old = self.frontends.get(&key)?;
        let frontends = self
            .frontend_budget
            .after(old.iter().len(), service.iter().len())?;
        let endpoints = self.endpoint_budget.after(
            old.map_or(0, |old| old.count as usize),
            service.map_or(0, |service| service.endpoints.len()),
        )?;

        match service {
            Some(service) => {
                let new = entry(service, old.map_or(0, |old| old.revision.wrapping_add(1)));
                if let Err(error) = self.switch_to(key, &new, &service.endpoints) {
                    self.remove_list(key, &new)?;
                    return Err(error);
                }
            }
            None => self.frontends.remove(&key)?,
        }
        self.frontend_budget.used = frontends;
        self.endpoint_budget.used = endpoints;
        old.map_or(Ok(()), |old| self.remove_list(key, &old))
    }

    fn switch_to(
        &self,
        key: types::frontend,
        new: &types::service,
        endpoints: &[SocketAddr],
    ) -> Result<(), Error> {
        for (slot, endpoint) in list_keys(key, new).zip(endpoints) {
            self.endpoints.set(&slot, &(*endpoint).into())?;
        }
        self.frontends.set(&key, new)
    }

    fn remove_list(&self, key: types::frontend, service: &types::service) -> Result<(), Error> {
        list_keys(key, service).try_for_each(|slot| self.endpoints.remove(&slot))
    }

    pub fn resync(&mut self, state: &DesiredState) -> Result<Vec<RowKey>, Error> {
        let installed = self.read_frontends()?;
        let mut right_endpoints: HashMap<Frontend, usize> = HashMap::new();
        // What no frontend names is left from an agent that died while switching.
        self.endpoints.retain(|slot, endpoint| {
            let Some(frontend) = slot.frontend.decode() else {
                return false;
            };
            let named = installed
                .get(&frontend)
                .is_some_and(|entry| entry.revision == slot.revision && slot.index < entry.count);
            let wanted = state
                .services
                .get(&frontend)
                .and_then(|service| service.endpoints.get(slot.index as usize));
            if named && wanted == Some(&(*endpoint).into()) {
                *right_endpoints.entry(frontend).or_default() += 1;
            }
            named
        })?;

        let is_right = |frontend: &Frontend, service: &Service| {
            installed
                .get(frontend)
                .is_some_and(|found| found.bytes() == entry(service, found.revision).bytes())
                && right_endpoints.get(frontend).copied().unwrap_or(0) == service.endpoints.len()
        };
        let wrong = state
            .services
            .iter()
            .filter(|(frontend, service)| !is_right(frontend, service));
        let unwanted = installed
            .keys()
            .filter(|frontend| !state.services.contains_key(frontend));
        Ok(wrong
            .map(|(frontend, _)| frontend)
            .chain(unwanted)
            .copied()
            .map(RowKey::Service)
            .collect())
    }

    /// Also corrects the budgets.
    fn read_frontends(&mut self) -> Result<HashMap<Frontend, types::service>, Error> {
        let installed: HashMap<_, _> = self
            .frontends
            .entries()?
            .filter_map(|(key, entry)| Some((key.decode()?, entry)))
            .collect();
        self.frontend_budget.used = installed.len();
        self.endpoint_budget.used = installed.values().map(|entry| entry.count as usize).sum();
        Ok(installed)
    }
}

fn entry(service: &Service, revision: u32) -> types::service {
    types::service {
        revision,
        count: service.endpoints.len() as u32,
        affinity_seconds: service.affinity.map_or(0, |affinity| affinity.seconds()),
        drop_when_empty: (service.when_empty == WhenEmpty::Drop).into(),
    }
}

fn list_keys(
    frontend: types::frontend,
    service: &types::service,
) -> impl Iterator<Item = types::endpoint_key> + use<> {
    let revision = service.revision;
    (0..service.count).map(move |index| types::endpoint_key {
        frontend,
        revision,
        index,
    })
}

/// Fills a resized map before any program uses it. A capacity that is too small for what the Node
/// serves stops the agent here, while the old programs carry on.
fn copy<K: Plain, V: Plain>(
    old_maps: &[Map<K, V>],
    new: &Map<K, V>,
    budget: &Budget,
) -> Result<(), Error> {
    for old in old_maps {
        budget.after(0, old.entries()?.count())?;
        for (key, value) in old.entries()? {
            if new.get(&key)?.is_none() {
                new.set(&key, &value)?;
            }
        }
    }
    Ok(())
}
