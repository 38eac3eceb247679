//! Steady probes of allowed and denied paths, to show that enforcement never lapses.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};

use crate::{Arrivals, Protocol, Stack, eventually, packet};

const INTERVAL: Duration = Duration::from_millis(10);

/// Runs `work`, and beside it `step` every 10 ms, from before its start until after its end.
pub fn repeating<T>(
    mut step: impl FnMut() -> Result<()> + Send,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    step()?;
    let (stop, stopped) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let steps = scope.spawn(move || {
            while stopped.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Timeout) {
                step()?;
            }
            step()
        });
        let value = {
            let _stop = stop;
            work()
        };
        let steps = steps.join().map_err(|_| anyhow!("a step panicked"))?;
        steps.and(value)
    })
}

/// Each round opens a new connection on every path. Its addresses and TCP and UDP take turns.
#[derive(Default)]
pub struct Sentry<'a> {
    allowed: Vec<Path<'a>>,
    denied: Vec<(Path<'a>, Arrivals)>,
}

struct Path<'a> {
    from: &'a Stack,
    to: Vec<SocketAddr>,
}

impl Path<'_> {
    fn turns(&self) -> usize {
        2 * self.to.len()
    }

    fn turn(&self, round: usize) -> (Protocol, SocketAddr) {
        let turn = round % self.turns();
        (Protocol::BOTH[turn % 2], self.to[turn / 2])
    }

    fn connect(&self, round: usize) -> Result<()> {
        match self.turn(round) {
            // A reset, so that TIME_WAIT does not use up the ports.
            (Protocol::Tcp, to) => self.from.connect(to)?.abort()?,
            (Protocol::Udp, to) => drop(self.from.greet(Protocol::Udp, to)?),
        }
        Ok(())
    }

    /// Sends a first packet, which no kernel will send again. Returns its source.
    fn knock(&self, round: usize) -> Result<SocketAddr> {
        static KNOCKS: AtomicU16 = AtomicU16::new(0);
        // Above those of servers, and below those that the kernel picks.
        let port = 16384 + KNOCKS.fetch_add(1, Ordering::Relaxed) % 16384;
        let (protocol, to) = self.turn(round);
        let source = SocketAddr::new(self.from.address_for(to), port);
        let packet = match protocol {
            Protocol::Tcp => packet::syn(source, to)?,
            Protocol::Udp => packet::udp(source, to, b"knock")?,
        };
        packet::send(self.from, to, &packet)?;
        Ok(source)
    }
}

impl<'a> Sentry<'a> {
    /// Each address of `to` leads to a [`Server`](crate::Server).
    pub fn allow(&mut self, from: &'a Stack, to: Vec<SocketAddr>) {
        self.allowed.push(Path { from, to });
    }

    /// Each address of `to` leads to `target`, and the first has its port. No allowed path may
    /// end there. Call this before the path is denied: it checks that every probe arrives.
    pub fn deny(&mut self, from: &'a Stack, target: &Stack, to: Vec<SocketAddr>) -> Result<()> {
        let arrivals = Arrivals::at(target, to[0].port())?;
        let path = Path { from, to };
        for turn in 0..path.turns() {
            let mut sources = Vec::new();
            eventually("a probe to arrive while nothing denies it", || {
                sources.push(path.knock(turn)?);
                let arrived = arrivals.take()?;
                ensure!(sources.iter().any(|it| arrived.contains(it)), "none has");
                Ok(())
            })?;
        }
        self.denied.push((path, arrivals));
        Ok(())
    }

    /// For an outage, in which allowed probes are lost too.
    pub fn denied_only(mut self) -> Self {
        self.allowed.clear();
        self
    }

    /// Runs `disturb` under the probes. Fails if an allowed one is lost, or a denied one arrives.
    pub fn guard<T>(&self, disturb: impl FnOnce() -> Result<T>) -> Result<T> {
        for (_, arrivals) in &self.denied {
            arrivals.take()?;
        }
        let resent = || -> Result<u64> {
            let count = |path: &Path| path.from.counter("TcpExtTCPSynRetrans");
            self.allowed.iter().map(count).sum()
        };
        let (resent_before, mut round) = (resent()?, 0);
        let probe = || {
            round += 1;
            for (path, _) in &self.denied {
                path.knock(round)?;
            }
            for path in &self.allowed {
                path.connect(round).context("an allowed probe failed")?;
            }
            let none = |(_, arrivals): &(Path, Arrivals)| arrivals.none();
            self.denied
                .iter()
                .try_for_each(none)
                .context("a denied probe passed")
        };
        let value = repeating(probe, disturb)?;
        ensure!(resent()? == resent_before, "an allowed SYN was sent again");
        Ok(value)
    }
}
