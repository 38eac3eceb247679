//! Gives each Service row an alias that no other has, and that it keeps.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::{Duration, Instant};
use std::{iter, mem};

use seine_model::{Alias, Frontend, Update};

/// The host translates to a freed alias until the row and its conntrack entries have gone, and those
/// packets must not reach another Service.
const REST: Duration = Duration::from_mins(10);
/// The search for a free alias grows long as the last ones go.
const CAPACITY: usize = Alias::COUNT as usize / 8 * 7;

pub struct Aliases {
    /// What the last agent left in the kernel, until the first rows say which are still wanted.
    found: BTreeMap<Frontend, Alias>,
    in_use: BTreeMap<Frontend, Alias>,
    /// A frontend that returns gets its alias back.
    resting: BTreeMap<Frontend, (Alias, Instant)>,
    by_age: BTreeSet<(Instant, Frontend)>,
    /// All of the above.
    taken: HashSet<Alias>,
    capacity: usize,
}

impl Aliases {
    pub fn new(mut found: BTreeMap<Frontend, Alias>) -> Self {
        let mut taken = HashSet::new();
        found.retain(|_, alias| taken.insert(*alias));
        Self {
            found,
            in_use: BTreeMap::new(),
            resting: BTreeMap::new(),
            by_age: BTreeSet::new(),
            taken,
            capacity: CAPACITY,
        }
    }

    /// Fills in the rows' aliases. The first call must have every row.
    pub fn assign(&mut self, updates: &mut [Update], now: Instant) {
        while (self.by_age.first()).is_some_and(|(since, _)| *since + REST <= now) {
            self.release_oldest();
        }
        let mut lacking = 0;
        for update in updates {
            match update {
                Update::Service(frontend, Some(row)) => {
                    row.alias = self.of(*frontend);
                    lacking += usize::from(row.alias.is_none());
                }
                Update::Service(frontend, None) => {
                    if let Some(alias) = self.in_use.remove(frontend) {
                        self.rest(*frontend, alias, now);
                    }
                }
                _ => {}
            }
        }
        for (frontend, alias) in mem::take(&mut self.found) {
            self.rest(frontend, alias, now);
        }
        if lacking > 0 {
            let limit = self.capacity;
            tracing::warn!(
                lacking,
                limit,
                "too many Service addresses and ports; some are served to Pods only"
            );
        }
    }

    fn of(&mut self, frontend: Frontend) -> Option<Alias> {
        if let Some(alias) = self.in_use.get(&frontend) {
            return Some(*alias);
        }
        let own = self.found.remove(&frontend).or_else(|| {
            let (alias, since) = self.resting.remove(&frontend)?;
            self.by_age.remove(&(since, frontend));
            Some(alias)
        });
        let alias = own.or_else(|| self.take_free(frontend))?;
        self.in_use.insert(frontend, alias);
        Some(alias)
    }

    fn take_free(&mut self, frontend: Frontend) -> Option<Alias> {
        if self.taken.len() >= self.capacity {
            self.release_oldest()?;
        }
        let in_turn = iter::successors(Some(Alias::preferred(frontend)), |it| Some(it.next()));
        let mut in_turn = in_turn.take(Alias::COUNT as usize);
        in_turn.find(|alias| self.taken.insert(*alias))
    }

    fn rest(&mut self, frontend: Frontend, alias: Alias, now: Instant) {
        self.resting.insert(frontend, (alias, now));
        self.by_age.insert((now, frontend));
    }

    fn release_oldest(&mut self) -> Option<()> {
        let (_, frontend) = self.by_age.pop_first()?;
        let (alias, _) = self.resting.remove(&frontend)?;
        self.taken.remove(&alias);
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use seine_model::{Protocol, Service};

    use super::*;

    fn frontend(number: u32) -> Frontend {
        Frontend {
            address: (Ipv4Addr::from_bits(0x0a60_0000 + number), 80).into(),
            protocol: Protocol::Tcp,
        }
    }

    fn add(aliases: &mut Aliases, frontend: Frontend, now: Instant) -> Option<Alias> {
        let mut updates = [Update::Service(frontend, Some(Service::default()))];
        aliases.assign(&mut updates, now);
        let [Update::Service(_, Some(row))] = updates else {
            panic!("{updates:?}");
        };
        row.alias
    }

    fn remove(aliases: &mut Aliases, frontend: Frontend, now: Instant) {
        aliases.assign(&mut [Update::Service(frontend, None)], now);
    }

    #[test]
    fn an_alias_in_the_kernel_stays_with_its_frontend_though_an_earlier_row_prefers_it() {
        let (early, late) = (frontend(1), frontend(2));
        let contested = Alias::preferred(early);
        let mut aliases = Aliases::new([(late, contested)].into());
        let row = |frontend, alias| {
            let row = Service {
                alias,
                ..Service::default()
            };
            Update::Service(frontend, Some(row))
        };
        let mut updates = [row(early, None), row(late, None)];
        aliases.assign(&mut updates, Instant::now() + 2 * REST);
        let expected = [(early, contested.next()), (late, contested)];
        assert_eq!(updates, expected.map(|(it, alias)| row(it, Some(alias))));
    }

    #[test]
    fn of_two_frontends_found_with_one_alias_only_one_keeps_it() {
        let (alias, now) = (Alias::preferred(frontend(9)), Instant::now());
        let aliases = &mut Aliases::new([(frontend(1), alias), (frontend(2), alias)].into());
        assert_eq!(add(aliases, frontend(1), now), Some(alias));
        let own = Alias::preferred(frontend(2));
        assert_eq!(add(aliases, frontend(2), now), Some(own));
    }

    #[test]
    fn a_freed_alias_rests_unless_its_own_frontend_returns() {
        let (holder, rival, start) = (frontend(1), frontend(2), Instant::now());
        let alias = Alias::preferred(rival);
        let freed = || {
            let mut aliases = Aliases::new([(holder, alias)].into());
            assert_eq!(add(&mut aliases, holder, start), Some(alias));
            remove(&mut aliases, holder, start);
            aliases
        };
        let soon = start + REST / 2;
        assert_eq!(add(&mut freed(), rival, soon), Some(alias.next()));
        assert_eq!(add(&mut freed(), rival, start + REST), Some(alias));

        let aliases = &mut freed();
        assert_eq!(add(aliases, holder, soon), Some(alias));
        assert_eq!(add(aliases, rival, start + REST), Some(alias.next()));
    }

    #[test]
    fn the_alias_of_a_service_that_went_while_no_agent_ran_rests_too() {
        let alias = Alias::preferred(frontend(2));
        let found = || Aliases::new([(frontend(1), alias)].into());
        let (aliases, start) = (&mut found(), Instant::now());
        aliases.assign(&mut [], start);
        assert_eq!(add(aliases, frontend(2), start), Some(alias.next()));

        let aliases = &mut found();
        aliases.assign(&mut [], start);
        assert_eq!(add(aliases, frontend(2), start + REST), Some(alias));
    }

    #[test]
    fn when_aliases_run_out_a_rest_is_cut_short_and_none_in_use_is_taken() {
        let (aliases, now) = (&mut Aliases::new(BTreeMap::new()), Instant::now());
        aliases.capacity = 2;
        let kept = add(aliases, frontend(1), now);
        add(aliases, frontend(2), now);
        assert_eq!(add(aliases, frontend(3), now), None);
        remove(aliases, frontend(2), now);
        assert!(add(aliases, frontend(3), now).is_some());
        assert_eq!(add(aliases, frontend(1), now), kept);
    }
}
