//! What the renderers make of small clusters. `INSTA_UPDATE=always` rewrites the snapshots.

mod agent;
mod policy;
mod services;
mod text;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use seine_model::{
    DesiredState, EgressIp, EgressMode, External, Frontend, Kind, NodeNetwork, Outside, Peer, Pod,
    PodCidr, PodLink, Protocol, Service, Tenure, Transport, Tunnel, TunnelKind, WhenEmpty,
};

use super::{Rendered, Renderers, Site};
use crate::DatapathType;
use crate::openflow::Port;

fn parse<T: FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn link(number: u16) -> PodLink {
    PodLink::from_name(&format!("seine{number:010x}")).unwrap()
}

fn cluster() -> DesiredState {
    let addresses = |texts: [&str; 2]| texts.map(parse::<IpAddr>).into_iter().collect();
    let cidrs = ["10.244.1.0/24", "fd5e:244:1::/64"].map(parse::<PodCidr>);
    let node = NodeNetwork {
        pod_cidrs: cidrs.into_iter().collect(),
        gateway: parse("seine-gw0"),
        transport: Transport {
            interface: parse("eth0"),
            addresses: addresses(["198.18.0.11", "fd5e:18::11"]),
            mtu: 1500.try_into().unwrap(),
        },
        mtu: 1430.try_into().unwrap(),
        tunnel: Some(Tunnel {
            kind: TunnelKind::Geneve,
            port: 6081,
            checksum: false,
        }),
        masquerade: None,
        tx_checksum_offload: true,
        proxy_all: true,
        local_port_range: None,
        kube_proxy_cidrs: vec![parse("10.97.0.0/16")],
        egress: Some(EgressMode {
            fallback_to_node: false,
            fully_random_ports: false,
        }),
    };
    let pod = Pod {
        addresses: addresses(["10.244.1.2", "fd5e:244:1::2"]),
        sandbox: None,
        host_ports: Vec::new(),
    };
    let held = EgressIp::Held {
        mark: 3.try_into().unwrap(),
        tenure: Tenure::Static,
    };
    let address = parse("198.18.0.12");
    DesiredState {
        node: Some(node),
        peers: [(parse("10.244.2.0/24"), Peer { address })].into(),
        egress_ips: [
            (parse("198.18.0.200"), held),
            (parse("198.18.0.201"), EgressIp::Ownerless),
        ]
        .into(),
        exemptions: [parse("198.19.0.0/24")].into(),
        pods: [(link(1), pod)].into(),
        ..DesiredState::default()
    }
}

fn render_all(state: &DesiredState, datapath: DatapathType, kinds: &[Kind]) -> String {
    let ports = BTreeMap::from([(link(1), Port(16))]);
    let site = Site {
        state,
        datapath,
        ports: &ports,
    };
    let mut renderers = Renderers::new(1000);
    let rendered = Vec::from_iter(kinds.iter().map(|kind| renderers.render(site, *kind, None)));
    assert!(rendered.iter().all(|it| it.failures.is_empty()));
    let parts = rendered.iter().flat_map(|Rendered { parts, .. }| parts);
    let text = text::text(parts.filter_map(|(_, part)| part.as_ref()));

    // Of two such flows the switch would keep only the later.
    let matches = text.lines().filter_map(|line| line.split_once(" actions="));
    let mut actions = BTreeMap::new();
    for (matched, does) in matches {
        assert_eq!(*actions.entry(matched).or_insert(does), does, "{matched}");
    }
    text
}

#[test]
fn the_nodes_flows() {
    let render = |datapath| render_all(&cluster(), datapath, &[Kind::Node]);
    insta::assert_snapshot!("node_system", render(DatapathType::System));
    insta::assert_snapshot!("node_netdev", render(DatapathType::Netdev));
}

#[test]
fn the_flows_of_a_pod_a_peer_and_egress() {
    let render =
        |datapath| render_all(&cluster(), datapath, &[Kind::Pod, Kind::Peer, Kind::Egress]);
    insta::assert_snapshot!("rows_system", render(DatapathType::System));
    insta::assert_snapshot!("rows_netdev", render(DatapathType::Netdev));
}

#[test]
fn no_two_flows_differ_in_their_actions_alone() {
    let mut state = cluster();
    for without_tunnel in [false, true] {
        let node = state.node.as_mut().unwrap();
        node.tunnel = node.tunnel.filter(|_| !without_tunnel);
        node.egress = node.egress.filter(|_| !without_tunnel);
        for datapath in [DatapathType::System, DatapathType::Netdev] {
            assert_ne!(render_all(&state, datapath, &Kind::ALL), "");
        }
    }
}

#[test]
fn the_flows_of_services() {
    let frontend = |address, protocol| Frontend {
        address: parse(address),
        protocol,
    };
    let endpoints = |texts: &[&str]| texts.iter().map(|it| parse::<SocketAddr>(it)).collect();
    let balanced = Service {
        endpoints: endpoints(&["10.244.1.2:8080", "10.244.2.2:8080"]),
        ..Service::default()
    };
    let sticky = Service {
        endpoints: endpoints(&["[fd5e:244:1::2]:53", "[fd5e:244:2::2]:53"]),
        affinity: Some(seine_model::Affinity::from_seconds(10_800).unwrap()),
        ..Service::default()
    };
    let external = Service {
        external: Some(Box::new(External {
            cluster_ip: parse("10.96.0.1:80"),
            outside: Outside::Local {
                endpoints: endpoints(&["10.244.1.2:8080"]),
                when_empty: WhenEmpty::Drop,
            },
            sources: Some([parse("198.19.0.0/24")].into()),
        })),
        ..balanced.clone()
    };
    let state = DesiredState {
        services: [
            (frontend("10.96.0.1:80", Protocol::Tcp), balanced),
            (frontend("10.96.0.2:80", Protocol::Sctp), Service::default()),
            (frontend("[fd5e:96::a]:53", Protocol::Udp), sticky),
            (frontend("198.18.0.80:80", Protocol::Tcp), external),
        ]
        .into(),
        node_port_addresses: [parse("198.18.0.11")].into(),
        ..cluster()
    };
    let text = render_all(&state, DatapathType::System, &[Kind::Service]);
    insta::assert_snapshot!("services", text);
}
