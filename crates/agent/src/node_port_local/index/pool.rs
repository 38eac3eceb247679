//! The ports of the range that no Pod holds, and which goes next.

use std::collections::{BTreeMap, VecDeque};

use seine_model::policy::PortRange;
use seine_model::{Family, Frontend, Protocol};

use crate::node_port_local::saved::Freed;

/// Keeps other processes off a port.
pub trait Reserve {
    /// It may be repeated.
    fn reserve(&mut self, port: Frontend) -> Result<(), Refusal>;
    fn release(&mut self, port: Frontend);
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// Another process has this port.
    InUse,
    /// Another port would fare no better.
    Failed(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Shortage {
    RangeFull(PortRange),
    CannotReserve(String),
    /// The Pod has all the ports that one may.
    TooMany,
}

/// Each family and protocol has the whole range to itself.
pub struct Pool {
    range: PortRange,
    queues: BTreeMap<(Family, Protocol), Queue>,
    /// How many hostPorts and Services' node ports have each port of the range.
    barred: BTreeMap<Frontend, usize>,
}

/// A load balancer may still send to a port that was freed, so those come last, oldest first.
struct Queue {
    unused: VecDeque<u16>,
    freed: VecDeque<u16>,
}

impl Pool {
    pub fn new(range: PortRange) -> Self {
        Self {
            range,
            queues: BTreeMap::new(),
            barred: BTreeMap::new(),
        }
    }

    pub fn covers(&self, port: Frontend) -> bool {
        port.is_on_node()
            && port.protocol != Protocol::Sctp
            && self.range.contains(port.address.port())
    }

    pub fn is_barred(&self, port: Frontend) -> bool {
        self.barred.contains_key(&port)
    }

    /// Returns whether this is the first bar on a port of the range.
    pub fn bar(&mut self, port: Frontend) -> bool {
        self.covers(port) && {
            let bars = self.barred.entry(port).or_default();
            *bars += 1;
            *bars == 1
        }
    }

    /// Returns whether this was the last bar on a port of the range.
    pub fn unbar(&mut self, port: Frontend) -> bool {
        match self.barred.get_mut(&port) {
            Some(bars @ 2..) => {
                *bars -= 1;
                false
            }
            _ => self.barred.remove(&port).is_some(),
        }
    }

    pub fn take_next(
        &mut self,
        family: Family,
        protocol: Protocol,
        sockets: &mut impl Reserve,
    ) -> Result<Frontend, Shortage> {
        let range = self.range;
        let queue = self.queues.entry((family, protocol));
        let Queue { unused, freed } = queue.or_insert_with(|| Queue::new(range));
        for numbers in [unused, freed] {
            for (place, number) in numbers.iter().enumerate() {
                let port = Frontend::on_node(family, *number, protocol);
                if self.barred.contains_key(&port) {
                    continue;
                }
                match sockets.reserve(port) {
                    Ok(()) => {
                        numbers.remove(place);
                        return Ok(port);
                    }
                    Err(Refusal::InUse) => {}
                    Err(Refusal::Failed(why)) => return Err(Shortage::CannotReserve(why)),
                }
            }
        }
        Err(Shortage::RangeFull(range))
    }

    /// Takes a port out of turn.
    pub fn take(&mut self, port: Frontend) {
        let (number, queue) = (port.address.port(), self.queue(port));
        if let Ok(place) = queue.unused.binary_search(&number) {
            queue.unused.remove(place);
        } else if let Some(place) = queue.freed.iter().position(|it| *it == number) {
            queue.freed.remove(place);
        }
    }

    /// Only for a port that was taken.
    pub fn free(&mut self, port: Frontend) {
        self.queue(port).freed.push_back(port.address.port());
    }

    /// With `leaving` at the end, as they will be.
    pub fn freed(&self, leaving: &[Frontend]) -> Vec<Freed> {
        let freed = self.queues.iter().map(|(&(family, protocol), queue)| {
            let alike = |port: &&Frontend| (port.family(), port.protocol) == (family, protocol);
            let leaving = leaving.iter().filter(alike).map(|it| it.address.port());
            Freed {
                family,
                protocol,
                ports: queue.freed.iter().copied().chain(leaving).collect(),
            }
        });
        freed.filter(|freed| !freed.ports.is_empty()).collect()
    }

    fn queue(&mut self, port: Frontend) -> &mut Queue {
        let range = self.range;
        let queue = self.queues.entry((port.family(), port.protocol));
        queue.or_insert_with(|| Queue::new(range))
    }
}

impl Queue {
    fn new(range: PortRange) -> Self {
        Self {
            unused: (range.first()..=range.last()).collect(),
            freed: VecDeque::new(),
        }
    }
}
