//! The policy that the probes are judged by, and which of its generations may be in force when.
//!
//! It is edited only once it is Realized, so no Node can have any but the last Realized generation
//! or the current one. Its rules allow by name and deny the rest, so a Node that has not heard of a
//! Pod denies it.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::Run;
use crate::api::Session;
use crate::{Error, Result};

pub const NAME: &str = "judge";
pub const ROLES: u8 = 3;
/// Probes to the first meet ingress rules, and those to the second egress rules. A denial that moved
/// from one end to the other would have a gap, since two Nodes cannot change together.
pub const PORTS: [u16; 2] = [7001, 7002];
pub const PROTOCOLS: [&str; 2] = ["UDP", "TCP"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Role(pub u8);

impl Role {
    pub fn selector(self) -> Value {
        json!({"matchLabels": {"role": self.0.to_string()}})
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub from: Role,
    pub to: Role,
    pub port: u16,
}

/// A bit for each path that is allowed. Others choose between Drop and Reject.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rules(pub u32);

impl Rules {
    fn allows(self, Path { from, to, port }: Path) -> bool {
        let side = u8::from(port == PORTS[1]);
        self.0 >> ((side * ROLES + from.0) * ROLES + to.0) & 1 == 1
    }

    pub fn spec(self) -> Value {
        let rules = |port: u16, peers: &str, rejects: bool| {
            let ports = json!(PROTOCOLS.map(|it| json!({"protocol": it, "port": port})));
            let roles = || (0..ROLES).map(Role);
            let paths = roles().flat_map(|from| roles().map(move |to| Path { from, to, port }));
            let allowed = paths
                .filter(|it| self.allows(*it))
                .map(|Path { from, to, .. }| {
                    let (own, peer) = if peers == "from" {
                        (to, from)
                    } else {
                        (from, to)
                    };
                    let [own, peer] = [own, peer].map(|it| json!([{"podSelector": it.selector()}]));
                    json!({"action": "Allow", "appliedTo": own, peers: peer, "ports": ports})
                });
            let action = if rejects { "Reject" } else { "Drop" };
            let rest =
                json!({"action": action, "appliedTo": [{"podSelector": {}}], "ports": ports});
            Vec::from_iter(allowed.chain([rest]))
        };
        json!({
            "tier": "securityops",
            "priority": 1,
            "ingress": rules(PORTS[0], "from", self.0 >> 30 & 1 == 1),
            "egress": rules(PORTS[1], "to", self.0 >> 31 == 1),
        })
    }
}

struct Generation {
    rules: Rules,
    /// Before its first attempt.
    written: Instant,
    /// After its status was read.
    realized: Option<Instant>,
}

/// The generations from the first.
#[derive(Default)]
pub struct History {
    generations: Mutex<Vec<Generation>>,
    /// When the last reading began that showed the current one Realized.
    confirmed: Mutex<Option<Instant>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl History {
    /// Returns the generation's number, or `None` if it is too soon for another.
    pub fn begin(&self, rules: Rules, now: Instant) -> Option<usize> {
        let mut all = lock(&self.generations);
        (all.last())
            .is_none_or(|it| it.realized.is_some() && it.rules != rules)
            .then(|| {
                all.push(Generation {
                    rules,
                    written: now,
                    realized: None,
                });
                all.len()
            })
    }

    /// Returns whether that is news.
    fn realize(&self, number: usize, now: Instant) -> bool {
        let mut all = lock(&self.generations);
        let generation = number.checked_sub(1).and_then(|it| all.get_mut(it));
        generation.is_some_and(|it| *it.realized.get_or_insert(now) == now)
    }

    /// The generations that a packet under way in this time can have met, if all of them deny it.
    pub fn denying(&self, path: Path, sent: Instant, arrived: Instant) -> Option<(usize, usize)> {
        let all = lock(&self.generations);
        let first = all
            .iter()
            .rposition(|it| it.realized.is_some_and(|at| at <= sent))?;
        let last = all.iter().rposition(|it| it.written <= arrived)?;
        let denies = |it: &Generation| !it.rules.allows(path);
        all[first..=last]
            .iter()
            .all(denies)
            .then_some((first + 1, last + 1))
    }

    pub fn require_realized_since(&self, since: Instant) -> Result<()> {
        match *lock(&self.confirmed) > Some(since) {
            true => Ok(()),
            false => Err(Error::Failed(format!("the policy {NAME} is not Realized"))),
        }
    }
}

pub fn collection(namespace: &str) -> String {
    format!("/apis/crd.antrea.io/v1beta1/namespaces/{namespace}/networkpolicies")
}

/// Reads the policy's status for as long as the probes run.
pub fn follow(run: &Run<'_>) -> Result<()> {
    let (api, history) = (Session::open(run.lab)?, &run.history);
    while run.is_probing() {
        let asked = Instant::now();
        let policy = api.get(&format!("{}/{NAME}", collection(run.namespace)));
        let status = policy.unwrap_or_default()["status"].take();
        let number = status["observedGeneration"].as_u64().unwrap_or_default() as usize;
        if status["phase"] == "Realized" {
            if history.realize(number, Instant::now()) {
                run.record
                    .trace(format_args!("generation {number} is Realized"));
            }
            if number == lock(&history.generations).len() {
                *lock(&history.confirmed) = Some(asked);
            }
        }
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_packet_is_a_leak_only_if_every_generation_that_it_can_have_met_denies_it() {
        let (history, start) = (History::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        let path = Path {
            from: Role(0),
            to: Role(0),
            port: PORTS[0],
        };
        assert_eq!(history.begin(Rules(1), at(0)), Some(1));
        assert_eq!(history.begin(Rules(0), at(1)), None);
        history.realize(1, at(2));
        history.begin(Rules(0), at(4));
        history.realize(2, at(6));
        history.begin(Rules(2), at(8));
        history.realize(3, at(10));
        history.begin(Rules(1), at(12));
        let denying = |sent, arrived| history.denying(path, at(sent), at(arrived));
        assert_eq!(denying(5, 7), None);
        assert_eq!(denying(6, 7), Some((2, 2)));
        assert_eq!(denying(9, 11), Some((2, 3)));
        assert_eq!(denying(11, 12), None);
    }
}
