//! The ports and protocols that a rule matches.

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::Integer;
use super::json::object;

object! {
    pub struct Port {
        /// The default is TCP.
        pub protocol: Option<PortProtocol>,
        /// The destination port, or its name in the receiving Pod. The default is every port.
        #[schemars(schema_with = "int_or_string")]
        pub port: Option<PortValue>,
        /// The last of a range that starts at port.
        pub end_port: Option<Integer>,
        /// The default is every port.
        pub source_port: Option<Integer>,
        /// The last of a range that starts at sourcePort.
        pub source_end_port: Option<Integer>,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum PortProtocol {
    Tcp,
    Udp,
    Sctp,
}

/// Kubernetes' `IntOrString` has 32 bits, where the schema has no bound.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum PortValue {
    Number(Integer),
    Name(String),
}

fn int_or_string(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"x-kubernetes-int-or-string": true})
}

object! {
    #[schemars(extend("oneOf" = [{"required": ["icmp"]}, {"required": ["igmp"]}]))]
    pub struct OtherProtocol {
        /// ICMP over IPv4 and ICMPv6 over IPv6.
        pub icmp: Option<Icmp>,
        /// Not supported yet.
        pub igmp: Option<Igmp>,
    }
}

object! {
    pub struct Icmp {
        /// The default is every type.
        #[schemars(range(min = 0, max = 255))]
        pub icmp_type: Option<Integer>,
        /// The default is every code.
        #[schemars(range(min = 0, max = 255))]
        pub icmp_code: Option<Integer>,
    }
}

object! {
    pub struct Igmp {
        pub igmp_type: Option<Integer>,
        #[schemars(extend("oneOf" = [{"format": "ipv4"}, {"format": "ipv6"}]))]
        pub group_address: String,
    }
}

object! {
    #[schemars(extend("oneOf" = [{"required": ["http"]}, {"required": ["tls"]}]))]
    pub struct L7Protocol {
        pub http: Option<Http>,
        pub tls: Option<Tls>,
    }
}

object! {
    pub struct Http {
        pub host: String,
        pub method: Option<HttpMethod>,
        pub path: String,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum HttpMethod {
    Get,
    Post,
    Put,
    Head,
    Delete,
    Trace,
    Options,
    Connect,
    Patch,
}

object! {
    pub struct Tls {
        pub sni: String,
    }
}
