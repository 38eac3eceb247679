//! A rule's ports and protocols.

use k8s_openapi::api::networking::v1::NetworkPolicyPort;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use seine_api::crd::{self, Integer, PortProtocol, PortValue};
use seine_model::Protocol;
use seine_model::policy::{Port, PortRange, Traffic};
use seine_policy::TrafficSpec;

use super::field::Field;
use super::{cluster, shared};

fn or_defective(traffic: Option<Traffic>) -> TrafficSpec {
    traffic.map_or(TrafficSpec::Defective, TrafficSpec::Traffic)
}

pub fn kubernetes_port(port: &NetworkPolicyPort, field: Field) -> TrafficSpec {
    let value = port.port.as_ref().map(|port| match port {
        IntOrString::Int(number) => PortValue::Number(Integer((*number).into())),
        IntOrString::String(name) => PortValue::Name(name.clone()),
    });
    let last = port.end_port.map(|number| Integer(number.into()));
    let protocol = cluster::protocol(port.protocol.as_deref())
        .or_else(|| field.at("protocol").refuse("set it to TCP, UDP or SCTP"));
    let both = protocol.zip(destination(value.as_ref(), last, field));
    or_defective(both.map(|(protocol, destination)| Traffic::Ports {
        protocol,
        destination,
        source: PortRange::ALL,
    }))
}

pub fn custom_port(port: &crd::Port, field: Field) -> TrafficSpec {
    let protocol = match port.protocol {
        None | Some(PortProtocol::Tcp) => Protocol::Tcp,
        Some(PortProtocol::Udp) => Protocol::Udp,
        Some(PortProtocol::Sctp) => Protocol::Sctp,
    };
    let destination = destination(port.port.as_ref(), port.end_port, field);
    let names = ["sourcePort", "sourceEndPort"];
    let both = destination.zip(range(port.source_port, port.source_end_port, names, field));
    or_defective(both.map(|(destination, source)| Traffic::Ports {
        protocol,
        destination,
        source,
    }))
}

fn destination(port: Option<&PortValue>, last: Option<Integer>, field: Field) -> Option<Port> {
    let first = match port {
        None => None,
        Some(PortValue::Number(number)) => Some(*number),
        Some(PortValue::Name(_)) if last.is_some() => {
            return field.refuse("endPort cannot go with a named port: give port as a number");
        }
        Some(PortValue::Name(name)) if name.is_empty() => {
            return field.refuse("port is empty: give a number or a name, or leave it out");
        }
        Some(PortValue::Name(name)) => return Some(Port::Named(shared::name(name))),
    };
    range(first, last, ["port", "endPort"], field).map(Port::Range)
}

fn range(
    first: Option<Integer>,
    last: Option<Integer>,
    [first_name, last_name]: [&str; 2],
    field: Field,
) -> Option<PortRange> {
    let (first, last) = match (first, last) {
        // As in Antrea, a lone 0 is every port.
        (None | Some(Integer(0)), None) => return Some(PortRange::ALL),
        (None, Some(_)) => {
            return field.refuse(format!(
                "{last_name} needs {first_name}: set it to the first port of the range"
            ));
        }
        (Some(first), last) => (first.0, last.unwrap_or(first).0),
    };
    PortRange::new(first, last).ok().or_else(|| {
        let mut ends = [(first_name, first), (last_name, last)].into_iter();
        field.refuse(match ends.find(|(_, port)| u16::try_from(*port).is_err()) {
            Some((name, port)) => format!("{name} {port} is no port: use 1 to 65535"),
            None => format!("{last_name} {last} is below {first_name} {first}: swap them"),
        })
    })
}

pub fn protocol(protocol: &crd::OtherProtocol, field: Field) -> TrafficSpec {
    or_defective(match (&protocol.icmp, &protocol.igmp) {
        (Some(message), None) => icmp(message, field.at("icmp")),
        (_, Some(_)) => {
            field.at("igmp").unsupported("igmp", "remove the rule");
            None
        }
        (None, None) => field.refuse("it names no protocol: set icmp"),
    })
}

fn icmp(icmp: &crd::Icmp, field: Field) -> Option<Traffic> {
    let byte = |value: Option<Integer>, name| {
        let byte = u8::try_from(value?.0).ok();
        byte.or_else(|| field.at(name).refuse("use 0 to 255"))
    };
    field.sound(|| {
        Some(Traffic::Icmp {
            kind: byte(icmp.icmp_type, "icmpType"),
            code: byte(icmp.icmp_code, "icmpCode"),
        })
    })
}
