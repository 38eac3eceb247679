//! What Services and port mappings put in the table's sets and maps, and how that is read back. No I/O.

use std::collections::BTreeSet;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use seine_model::{Family, Frontend, Protocol};

use super::fields::{Fields, prefix};
use super::nftables;
use super::words::words;

/// Who asked for a port mapping. Where both did, the first wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MappingOwner {
    HostPort,
    NodePortLocal,
}

impl MappingOwner {
    pub const ALL: [Self; 2] = [Self::HostPort, Self::NodePortLocal];
}

/// Sets that are written together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Group {
    Services,
    Mappings,
}

impl Group {
    pub const ALL: [Self; 2] = [Self::Services, Self::Mappings];

    pub fn roles(self) -> &'static [Role] {
        match self {
            Self::Services => &[
                Role::Aliases,
                Role::NodePorts,
                Role::NodePortAddresses,
                Role::Endpoints,
                Role::Restricted,
                Role::Admitted,
            ],
            Self::Mappings => &[
                Role::Mappings(MappingOwner::HostPort),
                Role::Mappings(MappingOwner::NodePortLocal),
                Role::HostPorts,
                Role::Senders,
                Role::Hairpins,
            ],
        }
    }

    /// The set that holds the [`digest`] of the others, as Seine left them.
    pub fn digest_set(self) -> &'static str {
        match self {
            Self::Services => "service_digest",
            Self::Mappings => "mapping_digest",
        }
    }
}

/// What a pair of sets, one for each family, is for. [`Part`] and [`Element`] say more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Aliases,
    NodePorts,
    NodePortAddresses,
    Endpoints,
    Restricted,
    Admitted,
    Mappings(MappingOwner),
    HostPorts,
    Senders,
    Hairpins,
    Retired,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Set(pub Role, pub Family);

impl Set {
    pub fn of(roles: &[Role]) -> impl Iterator<Item = Self> {
        let pair = |role: &Role| Family::ALL.map(|family| Self(*role, family));
        roles.iter().flat_map(pair)
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let roles = Group::ALL.into_iter().map(Group::roles);
        roles.chain([&[Role::Retired][..]]).flat_map(Self::of)
    }

    pub fn keyword(self) -> &'static str {
        match self.0 {
            Role::Aliases | Role::Endpoints | Role::Mappings(_) => "map",
            _ => "set",
        }
    }

    pub fn definition(self) -> String {
        let address = words(self.1).datatype;
        let frontend = format!("type {address} . inet_proto . inet_service");
        match self.0 {
            Role::Aliases | Role::Endpoints | Role::Mappings(_) => {
                format!("{frontend} : {address} . inet_service")
            }
            Role::NodePorts | Role::Restricted | Role::HostPorts | Role::Senders => frontend,
            Role::Admitted => format!("{frontend} . {address}; flags interval"),
            Role::Retired => format!("{frontend} . {address} . inet_service"),
            Role::NodePortAddresses => format!("type {address}"),
            Role::Hairpins => format!("type {address} . {address}"),
        }
    }

    /// `None` for what no row could have put there.
    pub fn parse(self, raw: &nftables::Element) -> Option<Element> {
        let fields = |bytes| Fields::new(self.1, bytes);
        let mut key = fields(&raw.key);
        match self.0 {
            Role::NodePortAddresses => return key.address().map(Element::NodePortAddress),
            Role::Hairpins => {
                let pod = key.address()?;
                return (key.address()? == pod).then_some(Element::Hairpin(pod));
            }
            _ => {}
        }
        let frontend = frontend(&mut key)?;
        let target = fields(&raw.value).socket_address();
        let part = match self.0 {
            Role::Aliases => Part::Alias(target?),
            Role::NodePorts => Part::NodePort,
            Role::Endpoints => Part::Endpoint(target?),
            Role::Restricted => Part::Restricted,
            Role::Admitted => {
                let mut end = fields(raw.key_end.as_ref().unwrap_or(&raw.key));
                self::frontend(&mut end).filter(|last| *last == frontend)?;
                Part::Admits(prefix(key.address()?, end.address()?)?)
            }
            Role::Mappings(owner) => Part::Mapping(owner, target?),
            Role::HostPorts => Part::HostPort,
            Role::Senders => Part::Sender,
            Role::Retired => Part::Retired(key.socket_address()?),
            Role::NodePortAddresses | Role::Hairpins => return None,
        };
        Some(Element::Port(frontend, part))
    }
}

fn frontend(fields: &mut Fields<'_>) -> Option<Frontend> {
    let address = fields.address()?;
    let protocol = Protocol::from_number(fields.word()?[0])?;
    let address = SocketAddr::new(address, fields.port()?);
    Some(Frontend { address, protocol })
}

impl fmt::Display for Set {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.0 {
            Role::Aliases => "services",
            Role::NodePorts => "node_ports",
            Role::NodePortAddresses => "node_port_addresses",
            Role::Endpoints => "host_endpoints",
            Role::Restricted => "restricted",
            Role::Admitted => "admitted",
            Role::Mappings(MappingOwner::HostPort) => "host_ports",
            Role::Mappings(MappingOwner::NodePortLocal) => "local_ports",
            Role::HostPorts => "host_port_numbers",
            Role::Senders => "host_port_senders",
            Role::Hairpins => "hairpins",
            Role::Retired => "retired",
        };
        match self.1 {
            Family::V4 => write!(f, "{name}_v4"),
            Family::V6 => write!(f, "{name}_v6"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Element {
    Port(Frontend, Part),
    NodePortAddress(IpAddr),
    /// A Pod that a mapping leads to, as both source and destination.
    Hairpin(IpAddr),
}

/// What one set says about a frontend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    /// Says again what `Alias` does, because Linux 6.1 cannot test a map for a key.
    NodePort,
    Alias(SocketAddr),
    /// Where outside clients go in place of the alias.
    Endpoint(SocketAddr),
    /// Only the clients that it `Admits` may go to the endpoint.
    Restricted,
    Admits(IpNet),
    Mapping(MappingOwner, SocketAddr),
    /// Some Pod has this hostPort, at one address or at all.
    HostPort,
    /// The address is a Pod's, and the port one of its hostPorts, from which it may also send.
    Sender,
    /// A former `Endpoint` or `Mapping`, whose connections have yet to be deleted.
    Retired(SocketAddr),
}

impl Element {
    pub fn set(self) -> Set {
        let (frontend, part) = match self {
            Self::Port(frontend, part) => (frontend, part),
            Self::NodePortAddress(ip) => return Set(Role::NodePortAddresses, Family::of(ip)),
            Self::Hairpin(ip) => return Set(Role::Hairpins, Family::of(ip)),
        };
        let role = match part {
            Part::NodePort => Role::NodePorts,
            Part::Alias(_) => Role::Aliases,
            Part::Endpoint(_) => Role::Endpoints,
            Part::Restricted => Role::Restricted,
            Part::Admits(_) => Role::Admitted,
            Part::Mapping(owner, _) => Role::Mappings(owner),
            Part::HostPort => Role::HostPorts,
            Part::Sender => Role::Senders,
            Part::Retired(_) => Role::Retired,
        };
        Set(role, frontend.family())
    }

    /// The note to leave when this goes. An alias needs none: only Seine translates to one.
    pub fn retired(self) -> Option<Self> {
        match self {
            Self::Port(frontend, Part::Endpoint(target) | Part::Mapping(_, target)) => {
                Some(Self::Port(frontend, Part::Retired(target)))
            }
            _ => None,
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Frontend { address, protocol }, part) = match *self {
            Self::Port(frontend, part) => (frontend, part),
            Self::NodePortAddress(address) => return address.fmt(f),
            Self::Hairpin(pod) => return write!(f, "{pod} . {pod}"),
        };
        let protocol = protocol.number();
        write!(f, "{} . {protocol} . {}", address.ip(), address.port())?;
        match part {
            Part::Alias(to) | Part::Endpoint(to) | Part::Mapping(_, to) => {
                write!(f, " : {} . {}", to.ip(), to.port())
            }
            Part::Retired(to) => write!(f, " . {} . {}", to.ip(), to.port()),
            Part::Admits(clients) => write!(f, " . {clients}"),
            Part::NodePort | Part::Restricted | Part::HostPort | Part::Sender => Ok(()),
        }
    }
}

pub type Elements = BTreeSet<Element>;

pub fn parts(elements: &Elements, frontend: Frontend) -> impl Iterator<Item = Part> {
    let from_first = elements.range(Element::Port(frontend, Part::NodePort)..);
    from_first.map_while(move |element| match *element {
        Element::Port(other, part) if other == frontend => Some(part),
        _ => None,
    })
}

/// A sum, so that a change costs only its own elements. Another build of Seine may get another,
/// and then writes its own.
pub fn digest<'a>(elements: impl IntoIterator<Item = &'a Element>) -> u32 {
    elements.into_iter().fold(0, |sum, element| {
        let mut hasher = DefaultHasher::new();
        element.hash(&mut hasher);
        sum.wrapping_add(hasher.finish() as u32)
    })
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub deleted: Elements,
    pub added: Elements,
}

impl Change {
    pub fn between(old: &Elements, new: &Elements) -> Self {
        Self {
            deleted: old - new,
            added: new - old,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.deleted.is_empty() && self.added.is_empty()
    }

    pub fn apply_to(&self, elements: &mut Elements) {
        for element in &self.deleted {
            elements.remove(element);
        }
        elements.extend(&self.added);
    }
}
