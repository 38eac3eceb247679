//! The thread that drives membership. It waits for nothing but its sockets and its timers, so that
//! neither the async runtime nor a slow write can make this Node look dead.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io::{self, Read, Write};
use std::net::IpAddr;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ipnet::IpNet;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use seine_membership::{Action, Key};
use seine_model::Kind;
use tokio::sync::watch;
use tracing::{info, warn};

use super::keeper::{Keeper, Wanted};
use super::report::Report;
use super::saved::{Link, Saved};
use super::sockets::Sockets;
use crate::Error;
use crate::reconcile::{EgressOutcome, Rows};

/// So the report is never older than this, unless the process has been stopped.
pub const LONGEST_WAIT: Duration = Duration::from_millis(250);
/// Of the datapath. A switch that merely restarts is back sooner.
const LONGEST_OUTAGE: Duration = Duration::from_secs(5);

pub enum Input {
    Link(Link),
    Subnets(Vec<IpNet>),
    Keys(Vec<Key>),
    Wanted(Wanted, u64),
    Written(EgressOutcome),
}

#[derive(Clone)]
pub struct Handle {
    inputs: mpsc::Sender<Input>,
    bell: Arc<UnixStream>,
}

pub struct Inbox {
    inputs: mpsc::Receiver<Input>,
    bell: UnixStream,
}

pub fn channel() -> io::Result<(Handle, Inbox)> {
    let ((sender, inputs), (button, bell)) = (mpsc::channel(), UnixStream::pair()?);
    button.set_nonblocking(true)?;
    bell.set_nonblocking(true)?;
    let handle = Handle {
        inputs: sender,
        bell: Arc::new(button),
    };
    Ok((handle, Inbox { inputs, bell }))
}

impl Handle {
    pub fn send(&self, input: Input) {
        // The thread's end is the process's, and a bell that is full has been rung.
        let _ = self.inputs.send(input);
        let _ = (&*self.bell).write(&[0]);
    }
}

pub struct Gossip {
    inbox: Inbox,
    keeper: Keeper,
    sockets: Sockets,
    rows: Rows,
    report: watch::Sender<Report>,
    saved: watch::Sender<Saved>,
    /// Addresses to announce once they are on the new transport.
    moving: BTreeSet<IpAddr>,
    keys: usize,
    in_sync: bool,
    is_aside: bool,
}

impl Gossip {
    pub fn new(
        inbox: Inbox,
        keeper: Keeper,
        port: u16,
        rows: Rows,
        (report, saved): (watch::Sender<Report>, watch::Sender<Saved>),
    ) -> Self {
        Self {
            inbox,
            keeper,
            sockets: Sockets::new(port),
            rows,
            report,
            saved,
            moving: BTreeSet::new(),
            keys: 0,
            in_sync: false,
            is_aside: false,
        }
    }

    pub fn run(mut self) -> Result<Infallible, Error> {
        loop {
            // Before the sockets are read, so that a pause of ours counts against no one.
            let now = Instant::now();
            while (&self.inbox.bell)
                .read(&mut [0; 256])
                .is_ok_and(|it| it > 0)
            {}
            // Each wish is whole and costs a new ring, so of a burst only the last counts.
            let (mut wishes, others): (Vec<_>, Vec<_>) = (self.inbox.inputs.try_iter())
                .partition(|input| matches!(input, Input::Wanted(..)));
            for input in others.into_iter().chain(wishes.pop()) {
                self.take(input, now);
            }
            if self.stands_aside() {
                thread::sleep(LONGEST_WAIT);
                continue;
            }
            self.sockets.mend(now);
            self.sockets.drain(&mut self.keeper.membership, now);
            self.act(now);
            self.publish(now);
            self.wait().map_err(|errno| Error::Process(errno.into()))?;
        }
    }

    /// Without gossip and renewals, this Node's addresses lapse and move as if its agent were frozen.
    /// A datapath that waits for every kind of row needs this one first.
    fn stands_aside(&mut self) -> bool {
        let now = self.in_sync && self.rows.outage().is_some_and(|it| it > LONGEST_OUTAGE);
        match (mem::replace(&mut self.is_aside, now), now) {
            (false, true) => warn!("the datapath does not forward; letting Egress IPs lapse"),
            (true, false) => info!("the datapath forwards again; gossip resumes"),
            _ => {}
        }
        now
    }

    fn take(&mut self, input: Input, now: Instant) {
        match input {
            Input::Link(link) => {
                self.sockets.set_link(&link, now);
                self.moving
                    .extend(self.keeper.set_interface(&link.interface));
                self.save(|saved| &mut saved.link, Some(link));
            }
            Input::Subnets(subnets) => self.keeper.membership.set_subnets(subnets),
            Input::Keys(keys) => {
                self.keys = keys.len();
                self.keeper.membership.set_keys(keys, now);
            }
            Input::Wanted(wanted, revision) => {
                self.save(|saved| &mut saved.plan, Some((*wanted.layout).clone()));
                self.keeper.want(wanted, revision);
            }
            Input::Written(outcome) => self.keeper.note(&outcome),
        }
    }

    fn act(&mut self, now: Instant) {
        let actions = self.keeper.tick(self.sockets.are_open(), now);
        self.rows.update(self.keeper.take_updates());
        if self.keeper.is_complete() && !mem::replace(&mut self.in_sync, true) {
            self.rows.in_sync(Kind::Egress);
        }
        for action in actions {
            match action {
                Action::Send { to, datagram } => self.sockets.send(to, &datagram),
                Action::Probe { address, mac } => self.sockets.probe(address, mac),
                Action::Announce { address } => self.sockets.announce(address),
                Action::SaveKeys(keys) => self.save(|saved| &mut saved.keys, keys),
                // The keeper has made rows of these.
                Action::Hold { .. } | Action::Release { .. } => {}
            }
        }
        for address in self.moving.extract_if(.., |it| self.keeper.is_written(*it)) {
            if self.keeper.holds(address) {
                self.sockets.announce(address);
            }
        }
    }

    fn publish(&mut self, now: Instant) {
        let (view, mut figures) = (self.keeper.take_view(), self.keeper.figures());
        figures.keys = self.keys;
        self.report.send_if_modified(|report| {
            report.checked = Some(now);
            report.figures = figures;
            view.map(|view| report.view = view).is_some()
        });
    }

    fn save<T: PartialEq>(&self, part: fn(&mut Saved) -> &mut T, value: T) {
        self.saved.send_if_modified(|saved| {
            let changed = *part(saved) != value;
            *part(saved) = value;
            changed
        });
    }

    fn wait(&self) -> Result<(), Errno> {
        let due = self.keeper.membership.due();
        let left = due.map_or(LONGEST_WAIT, |due| {
            due.saturating_duration_since(Instant::now())
        });
        // `poll` counts whole milliseconds, and would spin through the last one.
        let timeout = PollTimeout::try_from(left.min(LONGEST_WAIT) + Duration::from_millis(1));
        let fds = self.sockets.fds().chain([self.inbox.bell.as_fd()]);
        let mut fds = Vec::from_iter(fds.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        match poll(&mut fds, timeout.unwrap_or(PollTimeout::MAX)) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(errno),
        }
    }
}
