//! Who reaches whom: one probe for every ordered pair, port, family and route, all at once.

mod probe;
mod report;
mod tap;

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};

use self::probe::Probe;
use self::tap::Taps;
use crate::{SILENCE, Stack, TIMEOUT, eventually};

/// A party's Service has each port this much higher, so that a rule can match only one of the two.
pub const SERVICE_OFFSET: u16 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It arrived and was answered.
    Connected,
    /// It did not arrive, and nothing came back.
    Dropped,
    /// It did not arrive, and a reset or an ICMP error came back.
    Rejected,
    /// It arrived, but was refused or not answered.
    Leaked,
    /// Only a SYN that was sent again got an answer.
    Late,
}

impl Outcome {
    pub fn dropped_if(denied: bool) -> Self {
        if denied {
            Self::Dropped
        } else {
            Self::Connected
        }
    }
}

/// What a probe sends, with the port as the receiver sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Port {
    Tcp(u16),
    Udp(u16),
    Sctp(u16),
    /// An ICMP echo request. It is never sent to a Service.
    Ping,
}

impl Port {
    /// Zero for [`Ping`](Self::Ping).
    pub fn number(self) -> u16 {
        match self {
            Self::Tcp(number) | Self::Udp(number) | Self::Sctp(number) => number,
            Self::Ping => 0,
        }
    }
}

/// A row and a column. To be dialled over TCP or UDP it needs a [`Server`](crate::Server).
#[derive(Clone, Debug)]
pub struct Party {
    pub name: String,
    pub stack: Stack,
    /// Those of a Service that leads to it alone. Only parties that have some dial Services.
    pub cluster_ips: Vec<IpAddr>,
}

impl Party {
    pub fn new(name: &str, stack: &Stack) -> Self {
        Self {
            name: name.into(),
            stack: stack.clone(),
            cluster_ips: Vec::new(),
        }
    }

    /// Whether one of the words of `patterns` names it. `x/*` and `*/a` both match `x/a`.
    pub fn is(&self, patterns: &str) -> bool {
        let matches = |pattern: &str| match pattern.split_once('*') {
            Some((start, end)) => self.name.starts_with(start) && self.name.ends_with(end),
            None => self.name == pattern,
        };
        patterns.split_whitespace().any(matches)
    }
}

/// One cell.
#[derive(Clone, Copy)]
pub struct Path<'a> {
    pub from: &'a Party,
    pub to: &'a Party,
    pub port: Port,
    pub ipv6: bool,
    pub by_service: bool,
}

impl Path<'_> {
    pub fn from(&self, patterns: &str) -> bool {
        self.from.is(patterns)
    }

    pub fn to(&self, patterns: &str) -> bool {
        self.to.is(patterns)
    }

    fn dialled(&self) -> SocketAddr {
        let (addresses, offset) = match self.by_service {
            true => (&self.to.cluster_ips, SERVICE_OFFSET),
            false => (&self.to.stack.addresses, 0),
        };
        let address = addresses.iter().find(|ip| ip.is_ipv6() == self.ipv6);
        let address = address.expect("every party has each of the lab's families");
        SocketAddr::new(*address, self.port.number() + offset)
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub sources: Vec<Party>,
    pub targets: Vec<Party>,
    pub ports: Vec<Port>,
    /// Where each source's ports start, if the kernel is not to choose them.
    pub first_source_port: Option<u16>,
}

impl Matrix {
    pub fn among(parties: &[Party], ports: &[Port]) -> Self {
        Self {
            sources: parties.into(),
            targets: parties.into(),
            ports: ports.into(),
            first_source_port: None,
        }
    }

    /// Probes once, so the first packet must obey. For when status says that a change is in force.
    pub fn is(&self, expected: impl Fn(&Path) -> Outcome) -> Result<()> {
        self.compare(TIMEOUT, &expected)
    }

    /// Probes until every cell matches in one round. For changes that no status reports. It shows
    /// nothing unless the matrix before the change was another.
    pub fn becomes(&self, expected: impl Fn(&Path) -> Outcome) -> Result<()> {
        eventually("the matrix to match", || self.compare(SILENCE, &expected))
    }

    pub fn paths(&self) -> Vec<Path<'_>> {
        let mut paths = Vec::new();
        for from in &self.sources {
            for to in self.targets.iter().filter(|to| to.name != from.name) {
                let serviced = !from.cluster_ips.is_empty() && !to.cluster_ips.is_empty();
                for &port in &self.ports {
                    let routes = 1 + usize::from(serviced && port != Port::Ping);
                    for &by_service in &[false, true][..routes] {
                        paths.extend(to.stack.addresses.iter().map(|address| Path {
                            from,
                            to,
                            port,
                            ipv6: address.is_ipv6(),
                            by_service,
                        }));
                    }
                }
            }
        }
        paths
    }

    /// `patience` is for the probes that should get an answer.
    fn compare(&self, patience: Duration, expected: &dyn Fn(&Path) -> Outcome) -> Result<()> {
        let paths = self.paths();
        ensure!(!paths.is_empty(), "the matrix has no cell");
        let expected: Vec<_> = paths.iter().map(expected).collect();
        let mut taps = Taps::open(&paths)?;
        let mut probes = Vec::new();
        for (index, path) in (0..).zip(&paths) {
            let source_port = self.first_source_port.map(|first| first + index);
            probes.push(Probe::send(path, source_port)?);
        }

        let sent = Instant::now();
        loop {
            // Read before the sockets are, so that time spent off the CPU is never taken for silence.
            let elapsed = sent.elapsed();
            taps.read()?;
            probes.iter_mut().try_for_each(Probe::check)?;
            let limit = |expected: &Outcome| match expected {
                Outcome::Dropped => SILENCE,
                _ => patience,
            };
            let waiting = probes.iter().zip(&expected);
            let mut waiting = waiting.filter(|(probe, _)| probe.answer.is_none());
            if waiting.all(|(_, expected)| elapsed >= limit(expected)) {
                break;
            }
            let files = probes.iter().filter_map(Probe::awaited);
            let taps = taps.files().map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            match poll(&mut Vec::from_iter(files.chain(taps)), 50_u8) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(error) => return Err(error.into()),
            }
        }
        taps.read()?;

        let observed = taps.outcomes(&paths, &probes);
        ensure!(
            observed == expected,
            report::differences(self, &paths, &expected, &observed)
        );
        Ok(())
    }
}
