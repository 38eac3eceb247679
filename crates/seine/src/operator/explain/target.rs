//! The two ends of a connection, as they are typed.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use clap::ValueEnum;
use seine_api::query::Name;
use seine_model::Protocol;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Pod(Name),
    Service(Name),
    Address(IpAddr),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Port {
    Number(u16),
    Name(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Carrier {
    Tcp,
    Udp,
    Sctp,
    /// An echo request, which takes no port
    Icmp,
}

impl Carrier {
    pub fn with_ports(self) -> Option<Protocol> {
        match self {
            Self::Tcp => Some(Protocol::Tcp),
            Self::Udp => Some(Protocol::Udp),
            Self::Sctp => Some(Protocol::Sctp),
            Self::Icmp => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub target: Target,
    pub port: Option<Port>,
    pub carrier: Option<Carrier>,
}

impl Target {
    /// A bare name is a Pod in `home`.
    pub fn parse(text: &str, home: &str) -> Result<Self, String> {
        if let Ok(address) = text
            .trim_start_matches('[')
            .trim_end_matches(']')
            .parse::<IpAddr>()
        {
            return Ok(Self::Address(address.to_canonical()));
        }
        let parts = Vec::from_iter(text.split('/'));
        let named = match parts[..] {
            ["svc" | "service", namespace, name] => {
                Name::within(namespace, name).map(Self::Service)
            }
            ["svc" | "service", name] => Name::within(home, name).map(Self::Service),
            ["pod", namespace, name] => Name::within(namespace, name).map(Self::Pod),
            _ => Name::within(home, text).map(Self::Pod),
        };
        named
            .map_err(|_| format!("{text:?} is not NAMESPACE/POD, svc/NAMESPACE/NAME or an address"))
    }
}

impl Destination {
    pub fn parse(text: &str, home: &str) -> Result<Self, String> {
        if let Ok(target) = Target::parse(text, home) {
            return Ok(Self {
                target,
                port: None,
                carrier: None,
            });
        }
        let (target, port) = text.rsplit_once(':').unwrap_or((text, ""));
        if target.contains(':') && format!("{target}:0").parse::<SocketAddr>().is_err() {
            return Err(format!(
                "{text:?}: write an IPv6 address and its port as [ADDRESS]:PORT"
            ));
        }
        let target = Target::parse(target, home)?;
        let (port, carrier) = match port.split_once('/') {
            Some((port, carrier)) => {
                let carrier = Carrier::from_str(carrier, true);
                (
                    port,
                    Some(
                        carrier
                            .map_err(|_| format!("{text:?}: the protocol is tcp, udp or sctp"))?,
                    ),
                )
            }
            None => (port, None),
        };
        let port = match port.parse() {
            Ok(number @ 1..) => Port::Number(number),
            _ if port.contains(|c: char| c.is_ascii_lowercase()) => Port::Name(port.to_owned()),
            _ => {
                return Err(format!(
                    "{text:?}: a port is a name, or a number from 1 to 65535"
                ));
            }
        };
        Ok(Self {
            target,
            port: Some(port),
            carrier,
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(name) => name.fmt(f),
            Self::Service(name) => write!(f, "svc/{name}"),
            Self::Address(address) => address.fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_writing_a_destination_is_read() {
        let read = |text| {
            let it = Destination::parse(text, "home").unwrap();
            format!("{} {:?} {:?}", it.target, it.port, it.carrier)
        };
        for (text, expected) in [
            ("shop/web:80", "shop/web Some(Number(80)) None"),
            ("web:dns/UDP", "home/web Some(Name(\"dns\")) Some(Udp)"),
            ("svc/shop/web:443", "svc/shop/web Some(Number(443)) None"),
            ("svc/web:1", "svc/home/web Some(Number(1)) None"),
            ("pod/svc/web", "svc/web None None"),
            ("192.0.2.1:53/udp", "192.0.2.1 Some(Number(53)) Some(Udp)"),
            ("[2001:db8::1]:80", "2001:db8::1 Some(Number(80)) None"),
            ("2001:db8::1:80", "2001:db8::1:80 None None"),
        ] {
            assert_eq!(read(text), expected);
        }
        for bad in [
            "",
            ":80",
            "a/b/c:80",
            "a/b:0",
            "a/b:65536",
            "a/b:",
            "a/b:80/gre",
            "A,x=y:1",
            "::1:http",
        ] {
            assert!(Destination::parse(bad, "home").is_err(), "{bad}");
        }
    }

    #[test]
    fn any_end_is_read_or_refused_with_a_reason() {
        for sample in ["svc/shop/web:http/udp", "[fd5e::1]:80", "shop/web:65535"] {
            for text in seine_damage::text(sample, 1000) {
                let errors = [
                    Target::parse(&text, "a").err(),
                    Destination::parse(&text, "a").err(),
                ];
                assert!(errors.iter().flatten().all(|it| !it.is_empty()));
            }
        }
    }
}
