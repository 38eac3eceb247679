//! One link, and its faults. They affect datagrams, ARP and announcements alike.

use std::collections::BTreeSet;
use std::time::Duration;

/// The router, which is where announcements matter.
pub const OUTSIDE: usize = usize::MAX;

#[derive(Default)]
pub struct Network {
    pub loss_percent: u8,
    /// Nodes that reach each other, and nothing else.
    pub island: BTreeSet<usize>,
    pub deaf: BTreeSet<usize>,
    pub mute: BTreeSet<usize>,
    /// From and to.
    pub broken: BTreeSet<(usize, usize)>,
    /// The one fault that spares ARP.
    pub blocks_udp: bool,
}

impl Network {
    /// How long a packet takes, if it arrives.
    pub fn carry(&self, from: usize, to: usize, random: &mut fastrand::Rng) -> Option<Duration> {
        let blocked = self.island.contains(&from) != self.island.contains(&to)
            || self.mute.contains(&from)
            || self.deaf.contains(&to)
            || self.broken.contains(&(from, to));
        // The router is spared chance loss: a real one asks again when its entry goes stale.
        let lost = to != OUTSIDE && random.u8(..100) < self.loss_percent;
        // A path keeps its packets in order, but for the odd one.
        let path = 200 + (from ^ to) as u64 % 8 * 100;
        let jitter = if random.u8(..100) == 0 { 2000 } else { 0 };
        (!blocked && !lost).then(|| Duration::from_micros(path + jitter))
    }
}
