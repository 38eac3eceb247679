//! Blocking netlink, and the few facts about links, addresses, routes and connections that Seine reads.
//!
//! Replies are decoded attribute by attribute, so that something new or odd about a link or route
//! that is not ours cannot fail a whole dump.

mod address;
mod conntrack;
mod link;
mod route;
mod socket;

use std::os::fd::{AsFd, BorrowedFd};

use netlink_packet_core::Emitable;
use netlink_packet_route::AddressFamily;
use seine_model::Family;

pub use address::{Address, Lifetime};
pub use conntrack::{Flow, TcpConnection, forget_flows, forget_translated, waive_windows};
pub use link::{Device, Link};
pub use route::{NextHop, Route};
pub use socket::{Fault, Socket, attribute, attributes, encode, messages};

use crate::Error;

/// An rtnetlink socket. It stays in the namespace in which it was opened.
#[derive(Debug)]
pub struct Rtnetlink(Socket);

impl Rtnetlink {
    pub fn open() -> Result<Self, Error> {
        Socket::open(netlink_sys::protocols::NETLINK_ROUTE).map(Self)
    }

    fn write(&mut self, kind: u16, flags: u16, message: &impl Emitable) -> Result<(), Fault> {
        self.0.request(kind, flags, &encode(message)).map(drop)
    }
}

impl AsFd for Rtnetlink {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn address_family(family: Family) -> AddressFamily {
    match family {
        Family::V4 => AddressFamily::Inet,
        Family::V6 => AddressFamily::Inet6,
    }
}
