//! Routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::AddressFamily;
use netlink_packet_route::route::{
    RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteScope, RouteType,
};
use nix::errno::Errno;
use seine_model::Family;

use super::{Fault, Rtnetlink, address_family, attribute, encode};
use crate::Error;
use crate::error::Context;

const HEADER: usize = 12;
const RTA_VIA: u16 = 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: IpNet,
    pub next_hop: NextHop,
    pub source: Option<IpAddr>,
    pub metric: u32,
    pub protocol: u8,
    pub table: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// The destination is the Node itself.
    Local,
    /// The destination is a neighbour on this link.
    Direct(u32),
    Via(IpAddr, u32),
    /// Several next hops, one of another family, or none.
    Other,
}

impl NextHop {
    pub fn link(self) -> Option<u32> {
        match self {
            Self::Direct(link) | Self::Via(_, link) => Some(link),
            Self::Local | Self::Other => None,
        }
    }
}

impl Route {
    /// A route in the main table, with the metric that the kernel gives by default.
    pub fn new(destination: IpNet, next_hop: NextHop, protocol: u8) -> Self {
        Self {
            destination,
            next_hop,
            source: None,
            metric: match destination {
                IpNet::V4(_) => 0,
                IpNet::V6(_) => 1024,
            },
            protocol,
            table: libc::RT_TABLE_MAIN,
        }
    }

    pub fn parse(payload: &[u8]) -> Option<Self> {
        let header = RouteHeader::parse(payload).ok()?;
        let any: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let value = |kind| attribute(payload, HEADER, kind);
        let number = |kind| Some(u32::from_ne_bytes(value(kind)?.try_into().ok()?));
        let address = |kind| netlink_packet_core::parse_ip(value(kind)?).ok();
        let next_hop = match (header.kind, number(libc::RTA_OIF)) {
            (RouteType::Local, _) => NextHop::Local,
            (RouteType::Unicast, Some(link)) if value(RTA_VIA).is_none() => {
                address(libc::RTA_GATEWAY).map_or(NextHop::Direct(link), |a| NextHop::Via(a, link))
            }
            _ => NextHop::Other,
        };
        let network = address(libc::RTA_DST).unwrap_or(any);
        Some(Self {
            destination: IpNet::new(network, header.destination_prefix_length).ok()?,
            next_hop,
            source: address(libc::RTA_PREFSRC),
            metric: number(libc::RTA_PRIORITY).unwrap_or(0),
            protocol: header.protocol.into(),
            table: header.table,
        })
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0
    }

    /// What names the route, without where it leads.
    fn key(&self) -> RouteMessage {
        let mut message = towards(self.destination);
        message.header.table = self.table;
        message.header.protocol = self.protocol.into();
        message
            .attributes
            .push(RouteAttribute::Priority(self.metric));
        message
    }

    fn message(&self) -> RouteMessage {
        let mut message = self.key();
        message.header.kind = RouteType::Unicast;
        if let NextHop::Via(address, _) = self.next_hop {
            if matches!(address, IpAddr::V4(address) if address.is_link_local()) {
                message.header.flags = RouteFlags::Onlink;
            }
            let gateway = RouteAttribute::Gateway(address.into());
            message.attributes.push(gateway);
        }
        let link = self.next_hop.link().map(RouteAttribute::Oif);
        let source = self.source.map(|ip| RouteAttribute::PrefSource(ip.into()));
        message.attributes.extend(link.into_iter().chain(source));
        message
    }
}

fn towards(destination: IpNet) -> RouteMessage {
    let mut message = RouteMessage::default();
    message.header.address_family = address_family(Family::of(destination.addr()));
    message.header.destination_prefix_length = destination.prefix_len();
    message.attributes = vec![RouteAttribute::Destination(destination.addr().into())];
    message
}

impl Rtnetlink {
    /// Those of one protocol, or of all, in every table.
    pub fn routes(&mut self, family: Family, protocol: Option<u8>) -> Result<Vec<Route>, Error> {
        let mut query = RouteMessage::default();
        query.header.protocol = protocol.unwrap_or(0).into();
        let mut routes = self.dump_routes(family, query)?;
        routes.retain(|route| protocol.is_none_or(|protocol| protocol == route.protocol));
        Ok(routes)
    }

    /// What the Node takes as its own: its links' addresses, and what was only routed to it.
    pub fn local_ranges(&mut self, family: Family) -> Result<Vec<IpNet>, Error> {
        let mut query = RouteMessage::default();
        query.header.table = libc::RT_TABLE_LOCAL;
        let routes = self.dump_routes(family, query)?.into_iter();
        let local = routes.filter(|route| route.next_hop == NextHop::Local);
        Ok(local.map(|route| route.destination).collect())
    }

    fn dump_routes(
        &mut self,
        family: Family,
        mut query: RouteMessage,
    ) -> Result<Vec<Route>, Error> {
        query.header.address_family = address_family(family);
        let replies = match self.0.dump(libc::RTM_GETROUTE, &encode(&query)) {
            // A table that has never had a route does not exist.
            Err(fault) if lacks_family(&fault) || fault.errno == Errno::ENOENT => Vec::new(),
            replies => replies.to(format_args!("list the {family} routes"))?,
        };
        // Asked for a family that it lacks, the kernel may answer with all the others.
        let routes = replies.iter().filter_map(|reply| Route::parse(reply));
        Ok(routes
            .filter(|route| Family::of(route.destination.addr()) == family)
            .collect())
    }

    /// Where the kernel would send a packet for `address`.
    pub fn next_hop(&mut self, address: IpAddr) -> Result<NextHop, Error> {
        // The verdicts of no route, and of `unreachable`, `prohibit` and `blackhole` routes.
        const NOWHERE: [Errno; 4] = [
            Errno::ENETUNREACH,
            Errno::EHOSTUNREACH,
            Errno::EACCES,
            Errno::EINVAL,
        ];
        let mut query = towards(address.into());
        query.header.flags = RouteFlags::FibMatch;
        let reply = match self.0.request(libc::RTM_GETROUTE, 0, &encode(&query)) {
            Err(fault) if NOWHERE.contains(&fault.errno) => return Ok(NextHop::Other),
            reply => reply.to(format_args!("look up the route to {address}"))?,
        };
        Ok(Route::parse(&reply).map_or(NextHop::Other, |route| route.next_hop))
    }

    pub fn add_route(&mut self, route: &Route) -> Result<(), Fault> {
        let flags = NLM_F_CREATE | NLM_F_EXCL;
        self.write(libc::RTM_NEWROUTE, flags, &route.message())
    }

    pub fn replace_route(&mut self, route: &Route) -> Result<(), Error> {
        let flags = NLM_F_CREATE | NLM_F_REPLACE;
        self.write(libc::RTM_NEWROUTE, flags, &route.message())
            .to(format_args!("add the route to {}", route.destination))
    }

    /// Deletes the route with this destination, metric and protocol, if there is one.
    pub fn delete_route(&mut self, route: &Route) -> Result<(), Error> {
        let mut message = route.key();
        message.header.scope = RouteScope::NoWhere;
        match self.write(libc::RTM_DELROUTE, 0, &message) {
            Err(fault) if fault.errno == Errno::ESRCH || lacks_family(&fault) => Ok(()),
            result => result.to(format_args!("delete the route to {}", route.destination)),
        }
    }
}

fn lacks_family(fault: &Fault) -> bool {
    matches!(fault.errno, Errno::EOPNOTSUPP | Errno::EAFNOSUPPORT)
}
