//! Policy for what comes from the Node: its own packets, and those that kube-proxy has translated.

use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};
use std::slice;

use seine_model::policy::Action::{Allow, Drop, Reject};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::policy::{Member, Subject};
use seine_model::{Family, Frontend, Protocol, Update, wiring};

use super::datagram;
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::bed::packet::noise;
use crate::suite::bed::policy::{default_deny, join, rule, rule_for};
use crate::suite::bed::{Bed, Node, Plan, Pod, Server, cases, families};
use crate::suite::clashes::{translate_in, translate_on};

/// As kube-proxy does for traffic from outside. It gets the gateway's address.
fn masquerade_to(node: &Node, endpoint: SocketAddr) {
    node.nft(&format!(
        "add table inet proxy
         add chain inet proxy sources {{ type nat hook postrouting priority 99; }}
         add rule inet proxy sources meta l4proto {{ tcp, udp }} th dport {} masquerade",
        endpoint.port()
    ));
}

pub fn a_node_reaches_its_own_pods_whatever_their_policy(backend: Backend) {
    let bed = Bed::new(backend);
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    let denying = pod.governed_by(&[rule(Ingress, Drop), rule(Egress, Drop)]);
    let isolated = [Some(Subject::Isolated), None].map(|s| vec![Update::Subject(pod.link, s)]);
    for family in families() {
        let (server, proxied) = (pod.serve(family), bed.cluster_ip(family));
        translate_in("output", node, proxied, server.address);
        let lasting = node.udp(server.address);
        for rows in isolated.iter().cloned().chain([denying.to_vec()]) {
            node.apply(rows);
            node.reach(server.address, &server);
            node.reach(proxied, &server);
            node.reach_from(node.unused(family), server.address, &server);
            node.ping(pod.address(family), 8);
            server.echo(&lasting, &noise(4000));
        }
        bed.nodes[1].udp(server.address).send(b"foreign").unwrap();
        node.assert_drops(&[(DropReason::IngressPolicy, 1)]);
        server.assert_untouched();
    }
}

pub fn what_a_node_forwards_is_judged_even_under_the_gateways_address(backend: Backend) {
    let bed = Bed::with(backend, Plan::one_node());
    let (node, pod) = (&bed.nodes[0], bed.nodes[0].pod());
    // Another program on the Node, which uses the same bits.
    node.nft(&format!(
        "add table inet other
         add chain inet other marks {{ type filter hook prerouting priority -150; }}
         add rule inet other marks iifname eth0 meta mark set {}",
        wiring::FROM_NODE_MARK | wiring::UNJUDGED_MARK
    ));
    for family in families() {
        let (server, node_port) = (pod.serve(family), node.unused(family));
        translate_on(node, node_port, server.address);
        masquerade_to(node, server.address);
        node.govern(&pod, &[]);
        assert_eq!(bed.outside.reach(node_port, &server), node.gateway(family));

        node.govern(&pod, &[default_deny(Ingress)]);
        bed.outside.udp(node_port).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::IngressPolicy, 1)]);

        // Nor does it inherit a flow of the Node's own.
        let own = server.echo(&node.udp(server.address), b"own");
        node.tap_gateway().send(&datagram(own, server.address));
        node.assert_drops(&[(DropReason::IngressPolicy, 1)]);
        server.assert_untouched();
    }
}

/// Nodes that leave the bed's ClusterIPs to kube-proxy.
fn without_proxy(backend: Backend) -> Bed {
    let bed = Bed::new(backend);
    let mut network = bed.nodes[0].network.clone();
    let ranges = ["10.96.0.0/16", "fd5e:96::/112"];
    network.kube_proxy_cidrs = ranges.map(|range| range.parse().unwrap()).into();
    bed.nodes[0].apply([Update::Node(Box::new(network))]);
    bed
}

fn proxied(bed: &Bed, server: &Server) -> SocketAddr {
    let dialled = bed.cluster_ip(Family::of(server.address.ip()));
    translate_on(&bed.nodes[0], dialled, server.address);
    dialled
}

pub fn egress_rules_see_the_endpoint_that_kube_proxy_chose(backend: Backend) {
    let bed = without_proxy(backend);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    node.apply(pods.iter().flat_map(|pod| pod.joins(1)));
    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        let dialled = proxied(&bed, &server);
        let rules = [rule_for(1, Egress, Allow), rule(Egress, Reject)];
        node.govern(&client, &rules);
        client.connect(dialled, &server).transfer(1 << 18);
        let lasting = client.udp(dialled);
        server.echo(&lasting, &noise(4000));
        let counts = rules.each_ref().map(|r| node.counts_of(r).connections);
        assert_eq!(counts, [2, 0]);

        // A rule that both the ClusterIP and the endpoint meet.
        let everything = rule(Egress, Allow);
        node.govern(&client, slice::from_ref(&everything));
        client.reach(dialled, &server);
        assert_eq!(node.counts_of(&everything).connections, 2);

        for rules in [rule_for(1, Egress, Reject), rule(Egress, Reject)] {
            node.govern(&client, &[rules]);
            let error = client.dial(dialled).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
        }
        node.govern(&client, &[default_deny(Egress)]);
        lasting.send(b"denied now").unwrap();
        node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
        server.assert_untouched();
    }
    bed.assert_no_drops();
}

/// Sends datagrams that must not arrive, and then one that must.
#[track_caller]
fn assert_lost(denied: &UdpSocket, marker: &UdpSocket, server: &Server) {
    for size in [1, 1, 4000] {
        denied.send(&noise(size)).unwrap();
    }
    server.echo(marker, b"marker");
    server.assert_untouched();
}

pub fn a_denied_cluster_ip_leads_nowhere_but_to_a_second_judgement(backend: Backend) {
    let bed = without_proxy(backend);
    let node = &bed.nodes[0];
    let [client, free, pod]: [Pod; 3] = [(); 3].map(|()| node.pod());
    for family in families() {
        node.govern(&client, &[default_deny(Egress)]);
        for host in [&bed.outside, node] {
            let server = host.serve(family);
            let dialled = proxied(&bed, &server);
            assert_lost(&client.udp(dialled), &free.udp(dialled), &server);
        }
        node.assert_drops(&[]);

        // With its source translated, nothing says whose it is.
        let server = pod.serve(family);
        let dialled = proxied(&bed, &server);
        masquerade_to(node, server.address);
        client.udp(dialled).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::EgressPolicy, 1)]);

        // A rule that names the Service is final, and so is isolation.
        let dialled = proxied(&bed, &pod.serve(family));
        let frontend = Frontend {
            address: dialled,
            protocol: Protocol::Udp,
        };
        let by_name = rule_for(2, Egress, Drop);
        node.apply([join(Member::Service(frontend), 2)]);
        node.govern(&client, slice::from_ref(&by_name));
        client.udp(dialled).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
        assert_eq!(node.counts_of(&by_name).connections, 1);

        // Also behind a rule that matches the ClusterIP, and will not match the endpoint.
        node.apply([join(Member::Addresses(dialled.ip().into()), 3)]);
        node.govern(&client, &[rule_for(3, Egress, Drop), by_name]);
        client.udp(dialled).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::EgressPolicy, 1)]);

        node.apply([Update::Subject(client.link, Some(Subject::Isolated))]);
        client.udp(dialled).send(b"denied").unwrap();
        node.assert_drops(&[(DropReason::PolicyMissing, 1)]);
        server.assert_untouched();
    }
}
