//! Notices when the Node's stack may no longer be as it was written.
//!
//! A report is only a reason to compare. Our own writes cause some, but a comparison that finds
//! nothing writes nothing, so there is no loop.

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use netlink_packet_core::{NLM_F_REPLACE, NetlinkBuffer};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use seine_model::{Kind, PodLink};

use crate::egress::is_pool_address;
use crate::error::Context;
use crate::firewall::Watch;
use crate::netlink::{Address, Link, NextHop, Route, Socket, messages};
use crate::netns::Netns;
use crate::{Error, routes};

const GROUPS: [u32; 5] = [
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_IPV4_IFADDR,
    libc::RTNLGRP_IPV6_IFADDR,
    libc::RTNLGRP_IPV4_ROUTE,
    libc::RTNLGRP_IPV6_ROUTE,
];
/// A burst ends after this much quiet, or at [`LONGEST_BURST`].
const QUIET: Duration = Duration::from_millis(100);
const LONGEST_BURST: Duration = Duration::from_secs(1);
const FIREWALL_POLL: Duration = Duration::from_secs(2);
/// While the Node holds an Egress IP. A stuck connection passes nothing until it is reported.
const STUCK_POLL: Duration = Duration::from_millis(200);
/// Limits the work that a Pod can cause by sending invalid packets.
const STUCK_PAUSE: Duration = Duration::from_secs(1);
/// For what sends no event, such as a change to a sysctl or an offload.
const BACKSTOP: Duration = Duration::from_secs(60);

/// What to look at again.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Drift {
    /// The kinds of row to resync, in the order in which they are written.
    pub kinds: Vec<Kind>,
    /// Links or addresses changed, so the transport may have.
    pub transport: bool,
    /// [`crate::Observer::addresses`] may have changed.
    pub addresses: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Suspect {
    Rows(Kind),
    Transport,
    Addresses,
}

const ROUTES: &[Suspect] = &[Suspect::Rows(Kind::Node), Suspect::Rows(Kind::Peer)];
/// IPv4 routes vanish with their link or address, and send no event of their own.
const LINKS: &[Suspect] = &[ROUTES[0], ROUTES[1], Suspect::Transport];
const PODS: &[Suspect] = &[Suspect::Rows(Kind::Pod)];
const EGRESS: &[Suspect] = &[Suspect::Rows(Kind::Egress)];
const ADDRESSES: &[Suspect] = &[LINKS[0], LINKS[1], LINKS[2], EGRESS[0], Suspect::Addresses];
const EVERYTHING: &[Suspect] = &[
    LINKS[0],
    LINKS[1],
    LINKS[2],
    EGRESS[0],
    PODS[0],
    Suspect::Addresses,
];

/// Reports what changes after it is opened, so open it before the first write.
#[derive(Debug)]
pub struct Monitor {
    netns: Netns,
    events: Socket,
    firewall: Watch,
    next_poll: Instant,
    next_stuck_poll: Instant,
    next_backstop: Instant,
    suspects: BTreeSet<Suspect>,
}

impl Monitor {
    pub fn open() -> Result<Self, Error> {
        let events = Socket::open(netlink_sys::protocols::NETLINK_ROUTE)?;
        for group in GROUPS {
            events.subscribe(group).to("subscribe to netlink events")?;
        }
        Ok(Self {
            netns: Netns::current()?,
            events,
            firewall: Watch::open()?,
            next_poll: Instant::now() + FIREWALL_POLL,
            next_stuck_poll: Instant::now(),
            next_backstop: Instant::now() + BACKSTOP,
            suspects: BTreeSet::new(),
        })
    }

    /// Blocks until something may have drifted. After an error it can be called again.
    pub fn wait(&mut self) -> Result<Drift, Error> {
        loop {
            self.run_timers()?;
            if !self.suspects.is_empty() {
                break;
            }
            self.listen(match self.firewall.holds_egress_ips() {
                true => self.next_poll.min(self.next_stuck_poll),
                false => self.next_poll,
            })?;
        }
        let limit = Instant::now() + LONGEST_BURST;
        while self.listen(limit.min(Instant::now() + QUIET))? {}

        let mut drift = Drift::default();
        for suspect in std::mem::take(&mut self.suspects) {
            match suspect {
                Suspect::Rows(kind) => drift.kinds.push(kind),
                Suspect::Transport => drift.transport = true,
                Suspect::Addresses => drift.addresses = true,
            }
        }
        Ok(drift)
    }

    fn run_timers(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        if now >= self.next_backstop {
            self.next_backstop = now + BACKSTOP;
            self.suspects.extend(EVERYTHING);
        }
        if now >= self.next_poll {
            self.next_poll = now + FIREWALL_POLL;
            let kinds = self.netns.run(|| self.firewall.poll())?;
            self.suspects.extend(kinds.into_iter().map(Suspect::Rows));
        }
        if now >= self.next_stuck_poll && self.firewall.holds_egress_ips() {
            self.next_stuck_poll = now + STUCK_POLL;
            if self.firewall.has_stuck_connections()? {
                self.next_stuck_poll = now + STUCK_PAUSE;
                self.suspects.extend(EGRESS);
            }
        }
        Ok(())
    }

    /// Returns whether an event that matters came before the deadline.
    fn listen(&mut self, deadline: Instant) -> Result<bool, Error> {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            // `poll` counts whole milliseconds, and would spin through the last one.
            let timeout = PollTimeout::try_from(left + Duration::from_millis(1));
            let mut socket = [PollFd::new(self.events.as_fd(), PollFlags::POLLIN)];
            match poll(&mut socket, timeout.unwrap_or(PollTimeout::MAX)) {
                Ok(0) | Err(Errno::EINTR) => continue,
                ready => ready.to("wait for netlink events")?,
            };
            let suspects: Vec<_> = match self.events.receive() {
                Err(Errno::ENOBUFS | Errno::EMSGSIZE) => EVERYTHING.iter().collect(),
                received => messages(received.to("read netlink events")?)
                    .flat_map(|event| suspects_of(&event))
                    .collect(),
            };
            if !suspects.is_empty() {
                self.suspects.extend(suspects);
                return Ok(true);
            }
        }
        Ok(false)
    }
}

fn suspects_of(event: &NetlinkBuffer<&[u8]>) -> &'static [Suspect] {
    let payload = event.payload();
    match event.message_type() {
        kind @ (libc::RTM_NEWLINK | libc::RTM_DELLINK) => {
            match Link::parse(payload).and_then(|link| PodLink::from_name(&link.name)) {
                Some(_) if kind == libc::RTM_DELLINK => PODS,
                Some(_) => &[],
                None => LINKS,
            }
        }
        kind @ (libc::RTM_NEWADDR | libc::RTM_DELADDR) => match Address::parse(payload) {
            // Every renewal is announced as a new address.
            Some(address) if is_pool_address(&address) && kind == libc::RTM_NEWADDR => &[],
            Some(address) if is_pool_address(&address) => EGRESS,
            Some(address) if !address.is_link_local() => ADDRESSES,
            _ => &[],
        },
        libc::RTM_NEWROUTE | libc::RTM_DELROUTE => match Route::parse(payload) {
            Some(route) if route_matters(&route, event) => ROUTES,
            _ => &[],
        },
        _ => &[],
    }
}

fn route_matters(route: &Route, event: &NetlinkBuffer<&[u8]>) -> bool {
    if route.table != libc::RT_TABLE_MAIN {
        return false;
    }
    if route.protocol == routes::PROTOCOL {
        return event.message_type() == libc::RTM_DELROUTE;
    }
    let may_replace_ours = event.flags() & NLM_F_REPLACE != 0 && !route.is_default();
    let link_local =
        matches!(route.destination, ipnet::IpNet::V6(net) if net.addr().is_unicast_link_local());
    // Without a tunnel, these decide which peers get a route.
    let names_neighbours = matches!(route.next_hop, NextHop::Direct(_)) && !link_local;
    may_replace_ours || names_neighbours
}
