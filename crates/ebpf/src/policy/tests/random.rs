//! Seeded rows, edits and probes, from so few values that they overlap, nest and tie.

use std::net::{IpAddr, SocketAddr};

use fastrand::Rng;
use ipnet::IpNet;
use seine_model::policy::{
    Action, Direction, Groups, Log, Member, NamedPort, Peers, PolicyId, Port, PortRange, Priority,
    Rank, Rule, RuleId, Selection, Subject, Traffic,
};
use seine_model::{Frontend, Protocol, Update};

use super::probe::Probe;
use super::{groups, link, policy};

const PORTS: [u16; 7] = [0, 3, 8, 79, 80, 96, 65_535];
const PROTOCOLS: [Protocol; 4] = [Protocol::Tcp, Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
const ADDRESSES: [&str; 7] = [
    "10.0.0.1",
    "10.0.0.2",
    "10.0.1.1",
    "10.128.0.1",
    "192.0.2.1",
    "fd00::1",
    "fd00:0:0:1::1",
];

pub struct Random(pub Rng);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    fn pick<T: Clone>(&mut self, from: &[T]) -> T {
        from[self.0.usize(..from.len())].clone()
    }

    fn some<T>(&mut self, most: usize, make: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.0.usize(1..=most)).map(|_| make(self)).collect()
    }

    /// Few as a rule, and now and then enough to replace most rows.
    pub fn edits(&mut self) -> Vec<Update> {
        let most = self.pick(&[1, 2, 4, 20]);
        self.some(most, Self::edit)
    }

    pub fn rows(&mut self) -> Vec<Update> {
        (0..30).map(|_| self.edit()).collect()
    }

    fn edit(&mut self) -> Update {
        let is_kept = self.0.u8(..4) > 0;
        match self.0.u8(..7) {
            0 | 1 => {
                let id = self.0.u64(..4);
                let rules = (0..self.0.u64(..6)).map(|number| self.rule(id * 8 + number + 1));
                let rules = policy(rules.collect());
                Update::Policy(PolicyId(id), is_kept.then_some(rules))
            }
            2 | 3 => Update::Subject(link(self.0.u8(..3)), is_kept.then(|| self.subject())),
            _ => Update::Member(self.member(), is_kept.then(|| self.peers())),
        }
    }

    fn peers(&mut self) -> Groups {
        groups(self.some(2, |random| random.0.u64(10..15)))
    }

    fn selected(&mut self) -> Groups {
        groups(self.some(2, |random| random.0.u64(..3)))
    }

    fn subject(&mut self) -> Subject {
        let mut ports = self.some(3, |random| NamedPort {
            name: random.pick(&["web", "dns"]).into(),
            protocol: random.pick(&PROTOCOLS),
            number: random.pick(&PORTS),
        });
        ports.sort();
        match self.0.u8(..12) {
            0 => Subject::Isolated,
            1 => Subject::Selected(Selection::default()),
            kind => Subject::Selected(Selection {
                groups: self.selected(),
                ports: ports.into_iter().filter(|_| kind % 2 == 0).collect(),
                ..Selection::default()
            }),
        }
    }

    fn address(&mut self) -> IpAddr {
        self.pick(&ADDRESSES).parse().unwrap()
    }

    fn frontend(&mut self) -> Frontend {
        Frontend {
            address: SocketAddr::new(self.pick(&ADDRESSES[..2]).parse().unwrap(), 80),
            protocol: self.pick(&PROTOCOLS),
        }
    }

    fn member(&mut self) -> Member {
        let address = self.address();
        let length = match address {
            IpAddr::V4(_) => self.pick(&[0, 8, 9, 24, 31]),
            IpAddr::V6(_) => self.pick(&[0, 8, 64, 127]),
        };
        match self.0.u8(..12) {
            0 => Member::Endpoint(self.frontend()),
            1 => Member::Service(self.frontend()),
            // These have the bits of IPv4 keys, and hold no IPv4 address.
            2 => {
                let mapped = self.pick(&["::ffff:10.0.0.1/128", "::ffff:0:0/96"]);
                Member::Addresses(mapped.parse().unwrap())
            }
            3..6 => Member::Addresses(address.into()),
            _ => Member::Addresses(IpNet::new(address, length).unwrap().trunc()),
        }
    }

    fn rule(&mut self, id: u64) -> Rule {
        let priority = self.pick(&[1.0, 1.0_f64.next_up(), 10_000.0]);
        let priority = Priority::try_from(priority).unwrap();
        let index = self.pick(&[0, 1, u32::MAX]);
        let tier = self.pick(&[0, 1, 255]);
        let tiered = Rank::Tiered {
            tier,
            priority,
            index,
        };
        let baseline = Rank::Baseline { priority, index };
        let action = self.pick(&[Action::Drop, Action::Reject, Action::Allow]);
        let (rank, action) = self.pick(&[
            (tiered, action),
            (tiered, action),
            (tiered, Action::Pass),
            (Rank::Kubernetes, Action::Allow),
            (Rank::Isolation, Action::Drop),
            (baseline, action),
        ]);
        let direction = self.pick(&Direction::ALL);
        Rule {
            id: RuleId(id),
            name: None,
            direction,
            rank,
            action,
            log: self.0.bool().then(Log::default),
            applied_to: self.selected(),
            peers: match self.0.u8(..4) {
                0 => Peers::Any,
                _ => Peers::In(self.peers()),
            },
            traffic: self.some(2, |random| random.traffic(direction)).into(),
        }
    }

    fn range(&mut self) -> PortRange {
        let [a, b] = [(); 2].map(|()| i64::from(self.pick(&PORTS[..6])));
        match self.0.u8(..12) {
            0 => PortRange::new(a, 65_535).unwrap(),
            1..3 => PortRange::ALL,
            3..6 => PortRange::new(a, a).unwrap(),
            _ => PortRange::new(a.min(b), a.max(b)).unwrap(),
        }
    }

    fn traffic(&mut self, direction: Direction) -> Traffic {
        match self.0.u8(..8) {
            0 | 1 => Traffic::Any,
            2 => Traffic::Icmp {
                kind: self.pick(&[None, Some(0), Some(8)]),
                code: self.pick(&[None, Some(0), Some(3)]),
            },
            kind => Traffic::Ports {
                protocol: self.pick(&PROTOCOLS),
                destination: match (kind, direction) {
                    (3, Direction::Ingress) => Port::Named(self.pick(&["web", "dns"]).into()),
                    _ => Port::Range(self.range()),
                },
                source: match self.0.u8(..3) {
                    0 => self.range(),
                    _ => PortRange::ALL,
                },
            },
        }
    }

    pub fn probes(&mut self, count: usize) -> Vec<Probe> {
        (0..count).map(|_| self.probe()).collect()
    }

    fn probe(&mut self) -> Probe {
        let protocol = self.pick(&[6, 6, 6, 6, 17, 132, 1, 58, 47]);
        let [port, source_port] = [(); 2].map(|()| match protocol {
            1 | 58 => self.pick(&[0, 3, 8]),
            47 => 0,
            _ => (self.pick(&PORTS)).wrapping_add_signed(self.pick(&[0, 0, 0, 1, -1])),
        });
        Probe {
            link: link(self.0.u8(..3)),
            direction: self.pick(&Direction::ALL),
            peer: self.address(),
            dialled: self.frontend().address,
            protocol,
            port,
            source_port,
        }
    }
}
