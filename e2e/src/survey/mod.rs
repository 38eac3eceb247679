//! Many clients dial many addresses at once, and each must meet what the test expects.

mod probe;
mod report;
mod sctp;

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::poll::{PollFd, PollFlags, poll};
use seine_model::Protocol;

use self::probe::Probe;
use self::sctp::Sctp;
use crate::{Greeting, SILENCE, Server, Stack, TIMEOUT, eventually};

/// How long answers may take while a change is still on its way.
const BRIEFLY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Expected {
    /// From any one of these.
    Answer(Vec<Answer>),
    Refusal,
    Silence,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    server: String,
    /// What the server may see. With none, anything.
    sources: Vec<IpAddr>,
}

impl Answer {
    pub fn new(server: &Server, sources: &[IpAddr]) -> Self {
        Self {
            server: server.name.clone(),
            sources: sources.into(),
        }
    }
}

impl Expected {
    pub fn answer(server: &Server) -> Self {
        Self::seen_as(server, &[])
    }

    /// `sources` has an address for each family.
    pub fn seen_as(server: &Server, sources: &[IpAddr]) -> Self {
        Self::Answer(vec![Answer::new(server, sources)])
    }

    pub fn only_if(self, admitted: bool) -> Self {
        if admitted { self } else { Self::Silence }
    }

    fn admits(&self, seen: &Seen) -> bool {
        match (self, seen) {
            (Self::Answer(answers), Seen::Answer(greeting)) => answers.iter().any(|answer| {
                answer.server == greeting.server
                    && (answer.sources.is_empty() || answer.sources.contains(&greeting.source))
            }),
            (Self::Refusal, Seen::Refusal) | (Self::Silence, Seen::Silence) => true,
            _ => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Seen {
    Answer(Greeting),
    Refusal,
    Silence,
    Other(String),
}

struct Row<'a> {
    label: String,
    from: &'a Stack,
    to: Vec<SocketAddr>,
    expected: Expected,
}

/// One probe of a row.
struct Cell<'a> {
    row: &'a Row<'a>,
    to: SocketAddr,
    protocol: Protocol,
    source_port: u16,
    seen: Seen,
}

/// Each row is probed over TCP and UDP, at each of its addresses.
pub struct Survey<'a> {
    servers: Vec<&'a Server>,
    /// Those that answer SCTP too.
    sctp: Vec<&'a Stack>,
    rows: Vec<Row<'a>>,
}

impl<'a> Survey<'a> {
    /// Nothing else may send to these servers meanwhile: a datagram that one of them gets, and
    /// whose answer no client gets, is a failure.
    pub fn of(servers: &[&'a Server]) -> Self {
        Self {
            servers: servers.into(),
            sctp: Vec::new(),
            rows: Vec::new(),
        }
    }

    /// Probes over SCTP too, if the kernel allows. `stacks` are those of the servers.
    pub fn with_sctp(mut self, stacks: &[&'a Stack]) -> Self {
        match sctp::ruled_out() {
            Some(why) => eprintln!("SCTP is left out: {why}"),
            None => self.sctp = stacks.into(),
        }
        self
    }

    /// `to` has an address for each family.
    pub fn row(&mut self, label: &str, from: &'a Stack, to: &[SocketAddr], expected: Expected) {
        assert!(!to.is_empty(), "{label} has no address");
        self.rows.push(Row {
            label: label.into(),
            from,
            to: to.into(),
            expected,
        });
    }

    /// Probes once.
    pub fn is(&self) -> Result<()> {
        let received = || -> u64 { self.servers.iter().map(|server| server.datagrams()).sum() };
        let before = received();
        let cells = self.probe(TIMEOUT)?;
        report::differences(&cells)?;
        let answered =
            |cell: &&Cell| cell.protocol == Protocol::Udp && matches!(cell.seen, Seen::Answer(_));
        let (sent, arrived) = (cells.iter().filter(answered).count(), received() - before);
        ensure!(
            arrived == sent as u64,
            "{arrived} datagrams reached the servers, and {sent} should have"
        );
        Ok(())
    }

    /// Probes until all cells match, and then once more: a lucky round is not enough.
    pub fn becomes(&self) -> Result<()> {
        self.comes_true()?;
        self.is()
    }

    /// The same without the last round.
    pub fn comes_true(&self) -> Result<()> {
        eventually("every cell to match", || {
            report::differences(&self.probe(BRIEFLY)?)
        })
    }

    fn probe(&self, limit: Duration) -> Result<Vec<Cell<'_>>> {
        let protocols = &Protocol::ALL[..if self.sctp.is_empty() { 2 } else { 3 }];
        let mut cells = Vec::new();
        for row in &self.rows {
            let source_port = probe::source_port();
            for &to in &row.to {
                cells.extend(protocols.iter().map(|&protocol| Cell {
                    row,
                    to,
                    protocol,
                    source_port,
                    seen: Seen::Silence,
                }));
            }
        }
        let mut sctp = Sctp::send(&cells, &self.sctp, &self.servers)?;
        let mut probes = Probe::send(&cells)?;

        // The wait starts anew with each answer, so that a busy machine fails no cell.
        let (mut waiting, mut since) = (usize::MAX, Instant::now());
        let mut ready = vec![true; probes.len()];
        loop {
            let mut flags = ready.iter();
            probes.retain(|probe| {
                if flags.next() == Some(&true) {
                    cells[probe.cell].seen = probe.receive();
                }
                cells[probe.cell].seen == Seen::Silence
            });
            sctp.receive(&mut cells)?;

            let silent = || cells.iter().filter(|cell| cell.seen == Seen::Silence);
            if silent().count() < waiting {
                (waiting, since) = (silent().count(), Instant::now());
            }
            let is_done = silent().all(|cell| cell.row.expected == Expected::Silence);
            let left = if is_done { SILENCE } else { limit }.saturating_sub(since.elapsed());
            if left.is_zero() || waiting == 0 {
                sctp.note_unanswered(&mut cells);
                return Ok(cells);
            }
            let files = probes.iter().map(Probe::file).chain(sctp.files());
            let mut files = Vec::from_iter(files.map(|file| PollFd::new(file, PollFlags::POLLIN)));
            poll(&mut files, u16::try_from(left.as_millis() + 1)?)?;
            ready = Vec::from_iter(files.iter().map(|file| file.any() != Some(false)));
        }
    }
}
