//! Every Egress, filed under the set of Pods that it selects.

use seine_model::{DualStack, Exit, Family};

use super::definition::PodSet;
use super::followers::Followers;
use super::sets::Sets;
use super::table::{HashMap, PodKey, Postings, SetKey};
use super::{Index, Sources};
use crate::{Egress, Name};

#[derive(Debug, Default)]
pub struct Egresses {
    rows: HashMap<Name, Row>,
    offers: Postings<(SetKey, Family), Offer>,
}

#[derive(Debug)]
struct Row {
    egress: Egress,
    /// It holds this set.
    set: Option<SetKey>,
}

/// One exit of one Egress. The least wins.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Offer {
    created: i64,
    name: Name,
    exit: Exit,
}

impl Egresses {
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }

    pub fn exits(&self, sets: &Sets, pod: PodKey) -> DualStack<Exit> {
        let winners = Family::ALL.into_iter().filter_map(|family| {
            let offers = sets.of_pod(pod).filter_map(|set| self.best(set, family));
            offers.min()
        });
        winners.map(|offer| offer.exit).collect()
    }

    fn best(&self, set: SetKey, family: Family) -> Option<Offer> {
        self.offers.get(&(set, family)).next()
    }

    fn best_of_each(&self, set: SetKey) -> [Option<Offer>; 2] {
        Family::ALL.map(|family| self.best(set, family))
    }

    fn replace(&mut self, name: Name, new: Option<Row>) {
        if let Some(old) = self.rows.remove(&name) {
            for (place, offer) in old.offers(&name) {
                self.offers.remove(&place, &offer);
            }
        }
        if let Some(new) = new {
            for (place, offer) in new.offers(&name) {
                self.offers.insert(place, offer);
            }
            self.rows.insert(name, new);
        }
    }
}

impl Row {
    fn offers(&self, name: &Name) -> impl Iterator<Item = ((SetKey, Family), Offer)> {
        self.egress.exits.iter().filter_map(move |exit| {
            let offer = Offer {
                created: self.egress.created,
                name: name.clone(),
                exit,
            };
            Some(((self.set?, exit.family()), offer))
        })
    }
}

impl Index {
    /// It visits a set's Pods only if the set is new, or what it offers them has changed.
    pub(super) fn put_egress(&mut self, name: Name, new: Option<Egress>) {
        let sources = &mut self.sources;
        let old = sources.egresses.rows.get(&name);
        if old.map(|old| &old.egress) == new.as_ref() {
            return;
        }
        let old_set = old.and_then(|old| old.set);
        // Before the old row lets go, so that a set which both use is not built again.
        let new = new.map(|egress| {
            let pods = egress.applied_to.as_ref().map(PodSet::selected_by);
            let set = pods.map(|pods| sources.sets.hold(&sources.inventory, pods.id(), &pods));
            Row { egress, set }
        });
        let new_set = new.as_ref().and_then(|new| new.set);

        let concerned = [old_set, new_set.filter(|_| new_set != old_set)];
        let before = concerned.map(|set| set.map(|set| (set, sources.egresses.best_of_each(set))));
        sources.egresses.replace(name, new);
        for (set, best) in before.into_iter().flatten() {
            if best != sources.egresses.best_of_each(set) {
                announce(set, sources, &mut self.followers);
            }
        }
        if let Some(set) = old_set {
            sources.sets.release(set);
        }
    }
}

fn announce(set: SetKey, sources: &Sources, followers: &mut Followers) {
    let Sources {
        inventory, sets, ..
    } = sources;
    for node in sets.nodes(set) {
        if let Some(follower) = followers.touch(inventory.nodes.name(node)) {
            let pods = sets.pods_on(set, node);
            let ids = pods.map(|pod| inventory.pods[pod].object.id);
            follower.stale_pods.extend(ids);
        }
    }
}
