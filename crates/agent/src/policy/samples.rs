//! A small view for tests. Pod `web` is in group 1 and `db` in 2. Policy 1 applies to `web` and has
//! group 11 as its peers; policy 2 applies to `db`, with group 12.
//!
//! The fixture of the saved view holds [`view`], which therefore cannot change.

use std::net::IpAddr;

use seine_api::cni::PodIdentity;
use seine_model::policy::*;
use seine_model::{DualStack, PodLink, Protocol};

use super::index::{Identity, Occupant};

pub fn groups(id: u64) -> Groups {
    [GroupId(id)].into_iter().collect()
}

pub fn address(host: u8) -> IpAddr {
    IpAddr::from([10, 244, 1, host])
}

pub fn addresses(host: u8) -> DualStack<IpAddr> {
    [address(host)].into_iter().collect()
}

pub fn member(host: u8) -> Member {
    Member::Addresses(address(host).into())
}

pub fn link(number: u8) -> PodLink {
    PodLink::new([number; 5])
}

pub fn pod_id(name: &str) -> PodId {
    PodId::of("shop", name, "uid")
}

pub fn identity(name: &str) -> PodIdentity {
    PodIdentity {
        namespace: "shop".into(),
        name: name.into(),
        uid: Some("uid".into()),
    }
}

pub fn occupant(name: &str, host: u8) -> Occupant {
    Occupant {
        pod: Identity::Named(identity(name)),
        addresses: addresses(host),
        serial: 0,
    }
}

pub fn pod(name: &str, host: u8, group: u64) -> LocalPod {
    LocalPod {
        namespace: "shop".into(),
        name: name.into(),
        addresses: addresses(host),
        selection: Selection {
            groups: groups(group),
            ..Selection::default()
        },
    }
}

pub fn policy(number: u64, generation: i64) -> Policy {
    let rule = Rule {
        id: RuleId(number),
        name: Some("no-http".into()),
        direction: Direction::Ingress,
        rank: Rank::Tiered {
            tier: 250,
            priority: 1.5.try_into().unwrap(),
            index: 0,
        },
        action: Action::Drop,
        log: Some(Log {
            label: Some("audit".into()),
        }),
        applied_to: groups(number),
        peers: Peers::In(groups(10 + number)),
        traffic: [Traffic::Ports {
            protocol: Protocol::Tcp,
            destination: Port::Range(PortRange::one(80)),
            source: PortRange::ALL,
        }]
        .into(),
    };
    Policy {
        name: PolicyName {
            kind: PolicyKind::Namespaced,
            namespace: Some("shop".into()),
            name: format!("p{number}").into(),
        },
        generation,
        rules: vec![rule],
    }
}

pub fn view() -> View {
    let pods = [pod("web", 2, 1), pod("db", 3, 2)];
    View {
        restricted: true,
        policies: [1, 2].map(|n| (PolicyId(n), policy(n, 1).into())).into(),
        members: [(member(101), groups(11)), (member(102), groups(12))].into(),
        pods: pods.map(|pod| (pod_id(&pod.name), pod)).into(),
    }
}
