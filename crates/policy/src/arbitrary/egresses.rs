//! Random Egresses. They are no part of [`Generator::cluster`], since no site has their addresses.

use std::net::{Ipv4Addr, Ipv6Addr};

use seine_model::{Exit, Family};

use super::{Generator, NAMESPACES};
use crate::{Egress, Input};

const EGRESSES: usize = 5;

impl Generator {
    /// They replace every Egress that this generator gave before.
    pub fn egresses(&self) -> Vec<Input> {
        (0..EGRESSES).map(|index| self.egress(index)).collect()
    }

    /// A change to one Egress.
    pub fn egress_edit(&self) -> Input {
        self.egress(self.dice.below(EGRESSES))
    }

    fn egress(&self, index: usize) -> Input {
        let dice = &self.dice;
        let exit = || {
            let host = dice.pick(&[1, 2, 3, 4]);
            let v6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host.into());
            let v4 = Ipv4Addr::new(192, 0, 2, host);
            let address = dice.pick(&[v4.into(), v6.into()]);
            match dice.chance(25) {
                true => Exit::Closed(Family::of(address)),
                false => Exit::Address(address),
            }
        };
        let pods = || self.pods(dice.maybe(20, || dice.pick(&NAMESPACES)));
        let egress = dice.maybe(80, || Egress {
            created: dice.pick(&[0, 1, 2]),
            applied_to: dice.maybe(90, pods),
            exits: dice.several(0..=3, exit).into_iter().collect(),
        });
        Input::Egress(format!("egress-{index}").into(), egress)
    }
}
