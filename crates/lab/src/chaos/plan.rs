//! Which faults come when. No I/O.

use std::fmt;
use std::time::Duration;

use fastrand::Rng;

use crate::Node;

const BLOWS_IN_A_ROUND: usize = 3;
const FILES: [&str; 4] = [
    "pods.json",
    "policy.view",
    "egress.json",
    "node-port-local.json",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    KillAgent,
    FreezeAgent,
    KillController,
    FreezeController,
    PauseApiServer,
    RestartApiServer,
    Cut,
    Reboot,
    FillDisk,
    DamageFile,
}

impl Kind {
    const ALL: [Self; 10] = [
        Self::KillAgent,
        Self::FreezeAgent,
        Self::KillController,
        Self::FreezeController,
        Self::PauseApiServer,
        Self::RestartApiServer,
        Self::Cut,
        Self::Reboot,
        Self::FillDisk,
        Self::DamageFile,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::KillAgent => "kill an agent",
            Self::FreezeAgent => "freeze an agent",
            Self::KillController => "kill the leader",
            Self::FreezeController => "freeze the leader",
            Self::PauseApiServer => "pause the API server",
            Self::RestartApiServer => "restart the API server",
            Self::Cut => "cut a Node",
            Self::Reboot => "reboot a Node",
            Self::FillDisk => "fill a state disk",
            Self::DamageFile => "damage a file and kill its agent",
        }
    }

    fn ends_the_agent(self) -> bool {
        matches!(self, Self::KillAgent | Self::Reboot | Self::DamageFile)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harm {
    Delete,
    /// To this many thousandths of its length.
    Truncate(u16),
    /// One bit, as many thousandths in.
    Flip(u16, u8),
    /// With noise from this seed.
    Overwrite(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Damage {
    pub file: &'static str,
    pub harm: Harm,
}

impl Damage {
    /// `None` if the file is to go.
    pub fn done_to(self, mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let length = bytes.len();
        let place = |thousandths| length * usize::from(thousandths) / 1000;
        match self.harm {
            Harm::Delete => return None,
            Harm::Truncate(at) => bytes.truncate(place(at)),
            Harm::Flip(at, bit) => {
                (bytes.get_mut(place(at)).into_iter()).for_each(|it| *it ^= 1 << bit)
            }
            Harm::Overwrite(seed) => Rng::with_seed(seed).fill(&mut bytes),
        }
        Some(bytes)
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let file = self.file;
        match self.harm {
            Harm::Delete => write!(f, "{file} is deleted"),
            Harm::Truncate(at) => write!(f, "{file} is cut at {}%", at / 10),
            Harm::Flip(at, _) => write!(f, "{file} has a bit flipped at {}%", at / 10),
            Harm::Overwrite(_) => write!(f, "{file} is overwritten"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blow {
    pub kind: Kind,
    /// From the round's start.
    pub after: Duration,
    /// These three count only for the kinds that have them.
    pub node: Node,
    pub lasting: Duration,
    pub damage: Option<Damage>,
}

pub struct Plan {
    random: Rng,
    nodes: Vec<Node>,
    /// Its agent is never ended, so that what it leaks adds up.
    elder: Node,
    /// Every kind comes once before any comes again.
    deck: Vec<Kind>,
}

impl Plan {
    pub fn new(mut random: Rng, nodes: Vec<Node>) -> Self {
        Self {
            elder: nodes[random.usize(..nodes.len())],
            deck: Vec::new(),
            random,
            nodes,
        }
    }

    pub fn round(&mut self) -> Vec<Blow> {
        let mut blows = Vec::from_iter((0..BLOWS_IN_A_ROUND).map(|_| self.blow()));
        // A Node that is off has no disk to fill and no link to cut, and is rebooted only once.
        let rebooted = blows.iter().position(|it| it.kind == Kind::Reboot);
        if let Some(reboot) = rebooted.map(|place| blows.remove(place)) {
            blows.retain(|it| it.kind != Kind::Reboot);
            for blow in blows.iter_mut().filter(|it| it.node == reboot.node) {
                if matches!(blow.kind, Kind::Cut | Kind::FillDisk) {
                    blow.node = self.elder;
                }
            }
            blows.push(reboot);
        }
        blows
    }

    fn blow(&mut self) -> Blow {
        if self.deck.is_empty() {
            self.deck = Kind::ALL.into();
            self.random.shuffle(&mut self.deck);
        }
        let (kind, random) = (self.deck.remove(0), &mut self.random);
        let spared = kind.ends_the_agent().then_some(self.elder);
        let nodes = Vec::from_iter(self.nodes.iter().filter(|it| Some(**it) != spared));
        let is_damaged = kind == Kind::DamageFile || kind == Kind::Reboot && random.bool();
        let damage = Damage {
            file: FILES[random.usize(..FILES.len())],
            harm: match random.u8(..4) {
                0 => Harm::Delete,
                1 => Harm::Truncate(random.u16(..1000)),
                2 => Harm::Flip(random.u16(..1000), random.u8(..8)),
                _ => Harm::Overwrite(random.u64(..)),
            },
        };
        // The long ones outlast a Lease, and an Egress IP's lifetime.
        let longest = if random.u8(..8) == 0 { 40_000 } else { 10_000 };
        Blow {
            kind,
            after: Duration::from_millis(random.u64(..4000)),
            node: *nodes[random.usize(..nodes.len())],
            lasting: Duration::from_millis(random.u64(500..longest)),
            damage: is_damaged.then_some(damage),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn rounds(seed: u64, count: usize) -> (Node, Vec<Vec<Blow>>) {
        let mut plan = Plan::new(Rng::with_seed(seed), vec![Node(1), Node(2)]);
        (plan.elder, (0..count).map(|_| plan.round()).collect())
    }

    #[test]
    fn a_seed_fixes_the_faults() {
        assert_eq!(rounds(1, 20), rounds(1, 20));
        assert_ne!(rounds(1, 20), rounds(2, 20));
    }

    #[test]
    fn four_rounds_have_every_kind_and_none_ends_the_elders_agent() {
        for seed in 0..200 {
            let (elder, rounds) = rounds(seed, 4);
            let blows = rounds.concat();
            let kinds = BTreeSet::from_iter(blows.iter().map(|it| it.kind));
            assert_eq!(kinds, Kind::ALL.into());
            assert!(!(blows.iter()).any(|it| it.node == elder && it.kind.ends_the_agent()));
        }
    }
}
