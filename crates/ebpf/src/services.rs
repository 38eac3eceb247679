//! Service rows: an entry for each frontend, which names one revision of its lists.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::net::SocketAddr;
use std::slice;

use ipnet::IpNet;
use seine_datapath::TableUse;
use seine_model::{DesiredState, Frontend, Outside, RowKey, Service, WhenEmpty};

use crate::aliases::Aliases;
use crate::map::{Map, Plain};
use crate::pins::{Former, Retiring};
use crate::skeleton::{SwitchMaps, types};
use crate::{Error, Options};

type Frontends = Map<types::frontend, types::service>;
type Endpoints = Map<types::endpoint_key, types::endpoint>;

pub struct Services {
    frontends: Frontends,
    endpoints: Endpoints,
    aliases: Aliases,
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
            aliases: Aliases::open(maps)?,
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
        self.write_entry(frontend, service)?;
        let alias = service.and_then(|service| service.alias);
        self.aliases.write(frontend, alias)
    }

    fn write_entry(&mut self, frontend: Frontend, service: Option<&Service>) -> Result<(), Error> {
        let key = frontend.into();
        let old = self.frontends.get(&key)?;
        let frontends = self
            .frontend_budget
            .after(old.iter().len(), service.iter().len())?;
        let endpoints = self.endpoint_budget.after(
            old.map_or(0, |old| old.listed() as usize),
            service.map_or(0, |service| Lists::of(service).len()),
        );
        if endpoints.is_err()
            && let Some(old) = &old
            && let Some(ranges) = service.and_then(|service| Lists::of(service).sources)
        {
            self.restrict(key, old, ranges)?;
        }
        let endpoints = endpoints?;

        match service {
            Some(service) => {
                let revision = old.map_or(0, |old| old.revision.wrapping_add(1));
                let new = entry(frontend, service, revision);
                self.switch_to(key, &new, Lists::of(service).iter())?;
            }
            None => self.frontends.remove(&key)?,
        }
        self.frontend_budget.used = frontends;
        self.endpoint_budget.used = endpoints;
        old.map_or(Ok(()), |old| self.remove_lists(key, &old))
    }

    /// For a row that does not fit, which must still admit nobody whom it now excludes. It keeps its
    /// endpoints, and gets as many of `ranges` as there is room for, those that it had first.
    fn restrict(
        &mut self,
        key: types::frontend,
        old: &types::service,
        ranges: &[IpNet],
    ) -> Result<(), Error> {
        let slots = list_keys(key, old).map(|slot| self.endpoints.get(&slot));
        let slots: Vec<_> = slots.collect::<Result<_, Error>>()?;
        let (endpoints, had) = slots.split_at((old.endpoints + old.local_endpoints) as usize);
        let had = HashSet::<_>::from_iter(had.iter().flatten().map(Plain::bytes));
        let is_new = |range: &IpNet| !had.contains(types::endpoint::from(*range).bytes());

        let budget = &self.endpoint_budget;
        let free = (budget.capacity as usize).saturating_sub(budget.used);
        let mut fitting = ranges.to_vec();
        fitting.sort_by_key(is_new);
        fitting.truncate(old.sources as usize + free);
        fitting.sort_unstable();
        let mut new = types::service {
            sources: fitting.len() as u32,
            traits: old.traits | types::service_trait::SERVICE_RESTRICTED.0,
            ..*old
        };
        if new.bytes() == old.bytes() && !fitting.iter().any(is_new) {
            return Ok(());
        }
        let used = budget.after(old.sources as usize, fitting.len())?;
        new.revision = old.revision.wrapping_add(1);
        // A slot that someone has deleted must not move the ranges into the endpoints' places.
        let endpoints = endpoints.iter().map(|slot| slot.unwrap_or_default());
        let ranges = fitting.into_iter().map(Into::into);
        self.switch_to(key, &new, endpoints.chain(ranges))?;
        self.endpoint_budget.used = used;
        self.remove_lists(key, old)
    }

    /// If this fails, nothing of `new` is left.
    fn switch_to(
        &self,
        key: types::frontend,
        new: &types::service,
        lists: impl Iterator<Item = types::endpoint>,
    ) -> Result<(), Error> {
        let mut slots = list_keys(key, new).zip(lists);
        let result = slots
            .try_for_each(|(slot, endpoint)| self.endpoints.set(&slot, &endpoint))
            .and_then(|()| self.frontends.set(&key, new));
        if result.is_err() {
            self.remove_lists(key, new)?;
        }
        result
    }

    fn remove_lists(&self, key: types::frontend, service: &types::service) -> Result<(), Error> {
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
            let named = installed.get(&frontend).is_some_and(|entry| {
                entry.revision == slot.revision && slot.index < entry.listed()
            });
            let wanted = state
                .services
                .get(&frontend)
                .and_then(|service| Lists::of(service).get(slot.index as usize));
            if named && wanted.is_some_and(|wanted| wanted.bytes() == endpoint.bytes()) {
                *right_endpoints.entry(frontend).or_default() += 1;
            }
            named
        })?;

        let is_right = |frontend: &Frontend, service: &Service| {
            installed.get(frontend).is_some_and(|found| {
                found.bytes() == entry(*frontend, service, found.revision).bytes()
            }) && right_endpoints.get(frontend).copied().unwrap_or(0) == Lists::of(service).len()
        };
        let wrong = state
            .services
            .iter()
            .filter(|(frontend, service)| !is_right(frontend, service));
        let unwanted = installed
            .keys()
            .filter(|frontend| !state.services.contains_key(frontend));
        let dirty = wrong.map(|(frontend, _)| frontend).chain(unwanted);
        let mut dirty = BTreeSet::from_iter(dirty.copied());
        self.aliases.resync(state, &mut dirty)?;
        Ok(dirty.into_iter().map(RowKey::Service).collect())
    }

    /// Also corrects the budgets.
    fn read_frontends(&mut self) -> Result<HashMap<Frontend, types::service>, Error> {
        let installed: HashMap<_, _> = self
            .frontends
            .entries()?
            .filter_map(|(key, entry)| Some((key.decode()?, entry)))
            .collect();
        self.frontend_budget.used = installed.len();
        self.endpoint_budget.used = installed
            .values()
            .map(|entry| entry.listed() as usize)
            .sum();
        Ok(installed)
    }
}

/// What a row has in the `endpoints` map, in this order.
#[derive(Clone, Copy)]
struct Lists<'a> {
    endpoints: &'a [SocketAddr],
    local: Option<(&'a [SocketAddr], WhenEmpty)>,
    sources: Option<&'a [IpNet]>,
}

impl<'a> Lists<'a> {
    fn of(service: &'a Service) -> Self {
        let external = service.external.as_deref();
        let local = external.and_then(|external| match &external.outside {
            Outside::Cluster => None,
            Outside::Local {
                endpoints,
                when_empty,
            } => Some((&**endpoints, *when_empty)),
            Outside::Host(endpoint) => Some((slice::from_ref(endpoint), WhenEmpty::default())),
        });
        Self {
            endpoints: &service.endpoints,
            local,
            sources: external.and_then(|external| external.sources.as_deref()),
        }
    }

    fn local_endpoints(self) -> &'a [SocketAddr] {
        self.local.unwrap_or_default().0
    }

    fn ranges(self) -> &'a [IpNet] {
        self.sources.unwrap_or_default()
    }

    fn len(self) -> usize {
        self.endpoints.len() + self.local_endpoints().len() + self.ranges().len()
    }

    fn get(self, index: usize) -> Option<types::endpoint> {
        // Chained slices are skipped in one step each, but not once they are mapped.
        let mut endpoints = self.endpoints.iter().chain(self.local_endpoints());
        match index.checked_sub(self.len() - self.ranges().len()) {
            None => endpoints.nth(index).copied().map(Into::into),
            Some(index) => self.ranges().get(index).copied().map(Into::into),
        }
    }

    fn iter(self) -> impl Iterator<Item = types::endpoint> {
        (0..).map_while(move |index| self.get(index))
    }
}

impl types::service {
    fn listed(&self) -> u32 {
        self.endpoints + self.local_endpoints + self.sources
    }
}

fn entry(frontend: Frontend, service: &Service, revision: u32) -> types::service {
    use types::service_trait as Trait;

    let lists = Lists::of(service);
    let traits = [
        (Trait::SERVICE_DROPS, service.when_empty == WhenEmpty::Drop),
        (Trait::SERVICE_LOCAL, lists.local.is_some()),
        (
            Trait::SERVICE_LOCAL_DROPS,
            matches!(lists.local, Some((_, WhenEmpty::Drop))),
        ),
        (Trait::SERVICE_RESTRICTED, lists.sources.is_some()),
    ];
    let external = service.external.as_ref();
    let cluster_ip = Frontend {
        address: external.map_or(frontend.address, |external| external.cluster_ip),
        ..frontend
    };
    types::service {
        revision,
        endpoints: lists.endpoints.len() as u32,
        local_endpoints: lists.local_endpoints().len() as u32,
        sources: lists.ranges().len() as u32,
        affinity_seconds: service.affinity.map_or(0, |affinity| affinity.seconds()),
        traits: traits
            .iter()
            .filter(|(_, has)| *has)
            .map(|(bit, _)| bit.0)
            .sum(),
        cluster_ip: cluster_ip.into(),
    }
}

fn list_keys(
    frontend: types::frontend,
    service: &types::service,
) -> impl Iterator<Item = types::endpoint_key> + use<> {
    let revision = service.revision;
    (0..service.listed()).map(move |index| types::endpoint_key {
        frontend,
        revision,
        index,
    })
}

/// Fills a resized map before any program uses it. A capacity that is too small for what the Node
/// serves stops the agent here, while the old programs carry on.
fn copy<K: Plain, V: Plain>(
    old_maps: &[Former],
    new: &Map<K, V>,
    budget: &Budget,
) -> Result<(), Error> {
    for old in old_maps {
        let entries = old.entries_where(|_, _| true)?;
        budget.after(0, entries.len())?;
        for (key, value) in entries {
            if new.get(&key)?.is_none() {
                new.set(&key, &value)?;
            }
        }
    }
    Ok(())
}
