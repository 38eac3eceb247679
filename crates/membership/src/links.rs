//! Carries parts between agents, each at most once and only while it is fresh.
//!
//! No clock is shared. A datagram proves that it is recent by echoing a recent stamp of its
//! receiver's, and a sender that has none greets first. So what is kept about a peer can be
//! forgotten after seconds, and nothing has to be saved.

use std::collections::BTreeMap;
use std::mem;
use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use crate::keys::{Key, Keyring};
use crate::plan::NodeId;
use crate::wire::{MAX_PARTS, Message, Part, Stamp, Unreadable};
use crate::{Action, Counters};

/// The age up to which a sender echoes a stamp.
const ECHO: Duration = Duration::from_secs(2);
/// The age up to which a receiver accepts one.
const FRESH: Duration = Duration::from_secs(4);
/// How long a part waits for the answer to a greeting.
const PARKING: Duration = Duration::from_millis(500);
const HOUSEKEEPING: Duration = Duration::from_secs(1);

/// From a peer's last accepted datagram.
struct Link {
    stamp: Stamp,
    key: Key,
    at: Instant,
}

pub struct Links {
    pub keyring: Keyring,
    pub counters: Counters,
    me: NodeId,
    port: u16,
    session: u64,
    start: Instant,
    links: BTreeMap<NodeId, Link>,
    /// The highest sequence number of each session, and when it came.
    seen: BTreeMap<u64, (u64, Instant)>,
    greetings: Vec<(NodeId, Stamp, Key)>,
    outbox: BTreeMap<NodeId, Vec<Part>>,
    parked: BTreeMap<NodeId, (Vec<Part>, Instant)>,
    tidied: Instant,
}

impl Links {
    pub fn new(me: NodeId, port: u16, seed: u64, keyring: Keyring, now: Instant) -> Self {
        Self {
            keyring,
            counters: Counters::default(),
            me,
            port,
            session: seed.max(1),
            start: now,
            links: BTreeMap::new(),
            seen: BTreeMap::new(),
            greetings: Vec::new(),
            outbox: BTreeMap::new(),
            parked: BTreeMap::new(),
            tidied: now,
        }
    }

    /// Queues a part for the next [`Self::flush`]. It may be lost.
    pub fn send(&mut self, to: NodeId, part: Part) {
        self.outbox.entry(to).or_default().push(part);
    }

    /// The sender and its parts, if the datagram is to be believed.
    pub fn receive(
        &mut self,
        datagram: &[u8],
        is_member: impl Fn(NodeId) -> bool,
        now: Instant,
    ) -> Option<(NodeId, Vec<Part>)> {
        let (message, key) = match Message::open(datagram, self.keyring.accepted()) {
            Ok((message, key)) => (message, key.clone()),
            Err(reason) => {
                match reason {
                    Unreadable::Malformed => self.counters.malformed += 1,
                    Unreadable::Unauthentic => self.counters.unauthentic += 1,
                }
                return None;
            }
        };
        let Message { from, stamp, .. } = message;
        if message.to != self.me || from == self.me || !is_member(from) {
            self.counters.misdirected += 1;
            return None;
        }
        let Some(echo) = message.echo else {
            self.counters.greetings += 1;
            self.greetings.push((from, stamp, key));
            return None;
        };
        let age = Duration::from_millis(self.stamp(now).millis.saturating_sub(echo.millis));
        let last = self.seen.get(&stamp.session);
        let is_repeat = last.is_some_and(|(sequence, _)| message.sequence <= *sequence);
        if echo.session != self.session || age >= FRESH || is_repeat {
            self.counters.replayed += 1;
            return None;
        }
        self.counters.accepted += 1;
        self.seen.insert(stamp.session, (message.sequence, now));
        self.links.insert(
            from,
            Link {
                stamp,
                key,
                at: now,
            },
        );
        let parked = self.parked.remove(&from);
        if let Some((parts, _)) = parked.filter(|(_, since)| now < *since + PARKING) {
            self.outbox.entry(from).or_default().extend(parts);
        }
        Some((from, message.parts))
    }

    /// Seals what is queued. `route` gives a peer's address, if it has one that this Node can reach.
    pub fn flush(
        &mut self,
        route: impl Fn(NodeId) -> Option<IpAddr>,
        now: Instant,
        actions: &mut Vec<Action>,
    ) {
        let (from, stamp, port) = (self.me, self.stamp(now), self.port);
        let mut sequence = self.counters.sent;
        let mut seal = |to, echo, parts: &[Part], key: &Key| {
            let Some(address) = route(to) else { return };
            sequence += 1;
            let parts = parts.to_vec();
            let message = Message {
                from,
                to,
                sequence,
                stamp,
                echo,
                parts,
            };
            actions.push(Action::Send {
                to: SocketAddr::new(address, port),
                datagram: message.seal(key),
            });
        };
        for (to, echo, key) in self.greetings.drain(..) {
            seal(to, Some(echo), &[], &key);
        }
        for (to, mut parts) in mem::take(&mut self.outbox) {
            let accepted = |link: &Link| self.keyring.accepted().any(|key| *key == link.key);
            let link = self.links.get(&to);
            if let Some(link) = link.filter(|link| now < link.at + ECHO && accepted(link)) {
                for parts in parts.chunks(MAX_PARTS) {
                    seal(to, Some(link.stamp), parts, &link.key);
                }
                continue;
            }
            // The last answer decides the link's key, so the preferred one goes last.
            for key in self.keyring.accepted().rev() {
                seal(to, None, &[], key);
            }
            let (waiting, since) = self.parked.entry(to).or_insert((Vec::new(), now));
            if now >= *since + PARKING {
                (*waiting, *since) = (Vec::new(), now);
            }
            parts.retain(|part| !waiting.contains(part));
            waiting.extend(parts);
        }
        if now >= self.tidied + HOUSEKEEPING {
            self.tidied = now;
            self.links.retain(|_, link| now < link.at + ECHO);
            self.parked.retain(|_, (_, since)| now < *since + PARKING);
            // What a forgotten session has sent is too old by now to be accepted again.
            self.seen.retain(|_, (_, at)| now < *at + 2 * FRESH);
            // A peer that has the preferred key answers under it, which moves the link over.
            if let Some(preferred) = self.keyring.preferred() {
                let others = self.links.iter().filter(|(_, link)| link.key != *preferred);
                others.for_each(|(to, _)| seal(*to, None, &[], preferred));
            }
        }
        self.counters.sent = sequence;
    }

    fn stamp(&self, now: Instant) -> Stamp {
        Stamp {
            session: self.session,
            millis: now.saturating_duration_since(self.start).as_millis() as u64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SavedKeys;

    const A: NodeId = NodeId(1);
    const B: NodeId = NodeId(2);

    fn key(letter: &str) -> Vec<Key> {
        vec![Key::try_from(letter.repeat(42) + "A=").unwrap()]
    }

    fn start(me: NodeId, seed: u64, now: Instant) -> Links {
        let mut keyring = Keyring::new(SavedKeys::default(), now);
        keyring.set(key("a"), now);
        Links::new(me, 1, seed, keyring, now)
    }

    fn flush(links: &mut Links, now: Instant) -> Vec<Vec<u8>> {
        let mut actions = Vec::new();
        links.flush(|_| Some([127, 0, 0, 1].into()), now, &mut actions);
        let datagram = |action| match action {
            Action::Send { datagram, .. } => datagram,
            other => panic!("{other:?}"),
        };
        actions.into_iter().map(datagram).collect()
    }

    fn carry(from: &mut Links, to: &mut Links, now: Instant) -> Vec<Part> {
        let datagrams = flush(from, now).into_iter();
        let accepted = datagrams.filter_map(|datagram| to.receive(&datagram, |_| true, now));
        accepted.flat_map(|(_, parts)| parts).collect()
    }

    /// A ping from `a` that `b` has yet to receive.
    fn ping(a: &mut Links, b: &mut Links, now: Instant) -> Vec<u8> {
        a.send(B, Part::Ping);
        assert_eq!(carry(a, b, now), []);
        assert_eq!(carry(b, a, now), []);
        flush(a, now).remove(0)
    }

    #[test]
    fn a_datagram_is_accepted_once_however_late_it_is_repeated() {
        let now = Instant::now();
        let (mut a, mut b) = (start(A, 1, now), start(B, 2, now));
        let datagram = ping(&mut a, &mut b, now);
        assert_eq!(
            b.receive(&datagram, |_| true, now),
            Some((A, vec![Part::Ping]))
        );
        for tenths in 0..200 {
            let now = now + Duration::from_millis(100 * tenths);
            assert_eq!(b.receive(&datagram, |_| true, now), None);
            assert!(flush(&mut b, now).is_empty());
        }
        assert_eq!(b.counters.replayed, 200);
        assert!(b.seen.is_empty() && b.links.is_empty());
    }

    #[test]
    fn a_datagram_is_refused_if_late_or_meant_for_another_agent() {
        let now = Instant::now();
        let (mut a, mut b) = (start(A, 1, now), start(B, 2, now));
        let datagram = ping(&mut a, &mut b, now);
        let mut restarted = start(B, 3, now);
        assert_eq!(restarted.receive(&datagram, |_| true, now), None);
        assert_eq!(a.receive(&datagram, |_| true, now), None);
        assert_eq!(b.receive(&datagram, |_| false, now), None);
        assert_eq!(b.receive(&datagram, |_| true, now + FRESH), None);
        let refusals = [a, b, restarted].map(|it| (it.counters.misdirected, it.counters.replayed));
        assert_eq!(refusals, [(1, 0), (1, 1), (0, 1)]);
    }

    #[test]
    fn a_link_moves_to_a_new_key_once_both_ends_have_it() {
        let mut now = Instant::now();
        let (mut a, mut b) = (start(A, 1, now), start(B, 2, now));
        a.keyring.set(key("b"), now);
        let datagram = ping(&mut a, &mut b, now);
        assert!(b.receive(&datagram, |_| true, now).is_some());
        b.keyring.set(key("b"), now);
        for _ in 0..2 {
            now += HOUSEKEEPING;
            a.send(B, Part::Ping);
            assert_eq!(carry(&mut a, &mut b, now), [Part::Ping]);
            carry(&mut b, &mut a, now);
        }
        assert_eq!([&a.links[&B].key, &b.links[&A].key], [&key("b")[0]; 2]);
    }
}
