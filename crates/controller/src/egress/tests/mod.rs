//! An allocator and the objects that it writes to. The writes are the real merge patches.

mod random;
mod rules;

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::time::{Instant, SystemTime};

use seine_api::egress::IP_ALLOCATED;
use seine_model::Exit;
use seine_policy::{Input, Name};
use serde::Deserialize;
use serde_json::{Value, json};

use super::allocator::{Allocator, Outcome, Subject, Write};
use super::objects::{Egress, Pool};
use super::writer;

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn host(last: u8) -> IpAddr {
    [192, 0, 2, last].into()
}

fn span(first: u8, last: u8) -> Value {
    json!({"start": host(first), "end": host(last)})
}

fn egress(name: &str) -> Subject {
    Subject::Egress(name.into())
}

fn pool(name: &str) -> Subject {
    Subject::Pool(name.into())
}

fn allocated(egress: &Value) -> Option<&Value> {
    let conditions = egress["status"]["conditions"].as_array()?;
    conditions.iter().find(|it| it["type"] == IP_ALLOCATED)
}

fn read(object: &Value) -> Egress {
    Egress::read(Deserialize::deserialize(object).unwrap())
}

struct Scene {
    egresses: BTreeMap<Name, Value>,
    pools: BTreeMap<Name, Value>,
    version: u32,
    /// What the watches of Egresses and of pools have yet to deliver.
    unseen: [VecDeque<(Subject, Option<Value>)>; 2],
    allocator: Allocator,
    /// As the index has them.
    exits: BTreeMap<Name, Vec<Exit>>,
    now: Instant,
}

impl Scene {
    fn new() -> Self {
        Self {
            egresses: BTreeMap::new(),
            pools: BTreeMap::new(),
            version: 0,
            unseen: Default::default(),
            allocator: Allocator::default(),
            exits: BTreeMap::new(),
            now: Instant::now(),
        }
    }

    fn get(&self, subject: &Subject) -> Option<&Value> {
        match subject {
            Subject::Egress(name) => self.egresses.get(name),
            Subject::Pool(name) => self.pools.get(name),
        }
    }

    fn store(&mut self, subject: &Subject, mut object: Option<Value>) {
        self.version += 1;
        if let Some(object) = &mut object {
            object["metadata"]["resourceVersion"] = self.version.to_string().into();
        }
        let (objects, watch, name) = match subject {
            Subject::Egress(name) => (&mut self.egresses, 0, name),
            Subject::Pool(name) => (&mut self.pools, 1, name),
        };
        objects.remove(name);
        objects.extend(object.clone().map(|it| (name.clone(), it)));
        self.unseen[watch].push_back((subject.clone(), object));
    }

    /// Creates the object if there is none, a second after the last.
    fn patch(&mut self, subject: &Subject, patch: &Value) {
        let mut object = self.get(subject).cloned().unwrap_or_else(|| {
            let created = k8s_openapi::jiff::Timestamp::from_second(self.version.into()).unwrap();
            let uid = format!("uid-{}", self.version);
            json!({"metadata": {"uid": uid, "creationTimestamp": created.to_string()}})
        });
        json_patch::merge(&mut object, patch);
        self.store(subject, Some(object));
    }

    fn set_pool(&mut self, name: &str, ranges: &[Value]) {
        self.patch(&pool(name), &json!({"spec": {"ipRanges": ranges}}));
    }

    fn ask(&mut self, name: &str, pool: Option<&str>, address: Option<IpAddr>) {
        let spec = json!({"externalIPPool": pool, "egressIP": address});
        self.patch(&egress(name), &json!({"spec": spec}));
    }

    fn see(&mut self, watch: usize, count: usize) {
        let unseen = &mut self.unseen[watch];
        for (subject, object) in unseen.drain(..count.min(unseen.len())) {
            match subject {
                Subject::Egress(name) => self.allocator.set_egress(name, object.as_ref().map(read)),
                Subject::Pool(name) => {
                    let pool = object.map(|it| Pool::read(serde_json::from_value(it).unwrap()));
                    self.allocator.set_pool(name, pool);
                }
            }
        }
        for input in self.allocator.take_inputs() {
            match input {
                Input::Egress(name, Some(now)) => {
                    self.exits.insert(name, now.exits.iter().collect())
                }
                Input::Egress(name, None) => self.exits.remove(&name),
                other => panic!("{other:?}"),
            };
        }
    }

    fn see_all(&mut self) {
        self.see(0, usize::MAX);
        self.see(1, usize::MAX);
    }

    /// A term begins with fresh lists.
    fn lead(&mut self) {
        self.see_all();
        self.allocator.lead(self.now);
    }

    /// Another process leads, which has never written.
    fn restart(&mut self) {
        let egresses = self
            .egresses
            .iter()
            .map(|(name, it)| (egress(name), Some(it.clone())));
        let pools = self
            .pools
            .iter()
            .map(|(name, it)| (pool(name), Some(it.clone())));
        self.unseen = [egresses.collect(), pools.collect()];
        self.allocator = Allocator::default();
        self.exits.clear();
        self.lead();
    }

    fn take_writes(&mut self) -> Vec<Write> {
        self.allocator.take_writes(16, self.now, SystemTime::now())
    }

    /// It takes effect only on the version that it was made for.
    fn land(&mut self, write: &Write) {
        let stored = self.get(&write.subject);
        if stored.is_some_and(|it| it["metadata"]["resourceVersion"] == *write.version) {
            let (patch, mut patched) = (writer::patch(write), stored.unwrap().clone());
            json_patch::merge(&mut patched, &patch);
            assert_ne!(Some(&patched), stored, "{write:?} changes nothing");
            self.store(&write.subject, Some(patched));
        }
    }

    fn report(&mut self, write: &Write, outcome: Outcome) {
        self.allocator.landed(write, &outcome, self.now);
    }

    /// Lands writes until there are no more, and counts them.
    fn settle(&mut self) -> usize {
        let mut count = 0;
        for _ in 0..200 {
            self.see_all();
            let writes = self.take_writes();
            if writes.is_empty() {
                match self.allocator.next_wake(self.now) {
                    Some(wake) => self.now = wake,
                    None => return count,
                }
            }
            for write in writes {
                self.land(&write);
                self.report(&write, Outcome::Superseded);
                count += 1;
            }
        }
        panic!("the writes do not end: {:?}", self.take_writes());
    }

    /// The one that its spec, its condition and its exit agree on.
    fn address(&self, name: &str) -> IpAddr {
        let object = &self.egresses[name];
        let address = read(object).address.unwrap();
        assert_eq!(allocated(object).unwrap()["status"], "True", "{object}");
        assert_eq!(self.exits[name], [Exit::Address(address)]);
        address
    }

    /// Why it has no address. Its exits must be closed.
    fn excuse(&self, name: &str) -> &str {
        let (condition, exits) = (allocated(&self.egresses[name]).unwrap(), &self.exits[name]);
        assert_eq!(condition["status"], "False");
        assert!(!exits.is_empty() && exits.iter().all(|it| matches!(it, Exit::Closed(_))));
        condition["message"].as_str().unwrap()
    }

    /// Used, and total.
    fn usage(&self, pool: &str) -> [i64; 2] {
        ["used", "total"].map(|it| self.pools[pool]["status"]["usage"][it].as_i64().unwrap())
    }
}
