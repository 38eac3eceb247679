//! Random choices that nest, and the labels and selectors that everything else is made of.

use std::cell::RefCell;
use std::ops::RangeInclusive;

use fastrand::Rng;
use seine_model::Protocol;

use crate::{Labels, Name, Operator, Requirement, Selector};

pub const KEYS: [&str; 2] = ["app", "env"];
const VALUES: [&str; 2] = ["a", "b"];

#[derive(Clone, Debug)]
pub struct Dice(RefCell<Rng>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(RefCell::new(Rng::with_seed(seed)))
    }

    pub fn below(&self, limit: usize) -> usize {
        self.0.borrow_mut().usize(..limit)
    }

    pub fn port(&self, range: RangeInclusive<u16>) -> u16 {
        self.0.borrow_mut().u16(range)
    }

    pub fn chance(&self, percent: usize) -> bool {
        self.below(100) < percent
    }

    pub fn maybe<T>(&self, percent: usize, make: impl FnOnce() -> T) -> Option<T> {
        self.chance(percent).then(make)
    }

    pub fn several<T>(&self, count: RangeInclusive<usize>, make: impl Fn() -> T) -> Box<[T]> {
        let count = self.0.borrow_mut().usize(count);
        (0..count).map(|_| make()).collect()
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub fn name(&self, choices: &[&str]) -> Name {
        self.pick(choices).into()
    }

    pub fn protocol(&self) -> Protocol {
        use Protocol::{Sctp, Tcp, Udp};
        self.pick(&[Tcp, Tcp, Tcp, Udp, Udp, Sctp])
    }

    pub fn labels(&self) -> Labels {
        let keys = KEYS.into_iter().filter(|_| self.chance(80));
        keys.map(|key| (key, self.pick(&VALUES))).collect()
    }

    pub fn selector(&self) -> Selector {
        let values = || self.several(1..=2, || self.pick(&VALUES)).into_iter();
        let requirement = |_| Requirement {
            key: self.name(&KEYS),
            operator: match self.below(8) {
                0 => Operator::DoesNotExist,
                1 => Operator::Exists,
                2 | 3 => Operator::NotIn(values().collect()),
                _ => Operator::In(values().collect()),
            },
        };
        (0..self.pick(&[0, 0, 1, 1, 1, 2]))
            .map(requirement)
            .collect()
    }
}
