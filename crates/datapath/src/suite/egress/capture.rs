//! Which connections a Pod's Node sends to the Egress IP, and which it leaves alone or drops.

use std::io::ErrorKind;
use std::net::IpAddr;

use seine_model::policy::Action::{Allow, Drop, Reject};
use seine_model::policy::Direction::{Egress, Ingress};
use seine_model::policy::{Log, Rule, Subject};
use seine_model::{EgressIp, EgressMode, Exit, Family, Tenure, Update};

use super::{CLOSED, egress_ips};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::bed::egress::held;
use crate::suite::bed::packet::{Packet, noise};
use crate::suite::bed::policy::rule;
use crate::suite::bed::{Bed, Plan, address_commands, cases, families, next_events, underlay};

pub fn a_pod_leaves_from_its_egress_ip_whichever_node_holds_it(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (holder, pods) = (&bed.nodes[0], bed.pods().1);
    let (pooled, secondary) = (egress_ips(0), egress_ips(1));
    bed.assign(pooled, holder, 1);
    holder.ip(&address_commands("add", "eth0", secondary));
    holder.apply(held(secondary, 3, &Tenure::Static));
    holder.apply(held(holder.addresses, 1022, &Tenure::Static));
    // No router fragments IPv6, so the first large reply would be refused as too big.
    let mtu = holder.network.mtu.get();
    bed.outside.ip(&format!("link set eth0 mtu {mtu}"));

    for (node, bystander) in bed.nodes.iter().zip(&pods) {
        let client = node.pod();
        for addresses in [pooled, secondary, holder.addresses] {
            node.send_by(&client, addresses);
            for family in families() {
                let server = bed.outside.serve(family);
                for dialled in bed.ways_to(server.address) {
                    assert_eq!(Some(client.reach(dialled, &server)), addresses.get(family));
                    client.connect(dialled, &server).transfer(1 << 18);
                    server.echo(&client.udp(dialled), &noise(20_000));
                }
                client.ping(server.address.ip(), 4000);
            }
        }
        // The holder's transport address is an Egress IP, and still serves for all else.
        for (family, pod) in cases(&pods) {
            let (inside, outside) = (pod.serve(family), bed.outside.serve(family));
            let seen = client.reach(inside.address, &inside);
            assert_eq!(seen, client.address(family));
            if node.network != holder.network {
                let seen = bystander.reach(outside.address, &outside);
                assert_eq!(seen, node.address(family));
            }
        }
    }
    bed.assert_no_drops();
}

pub fn nothing_is_captured_but_what_a_pod_opens_to_the_outside(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    // So all that is captured is dropped and counted.
    node.set_exits(&client, CLOSED);
    let wire = client.tap();
    let is_captured = |address: IpAddr| {
        let from = client.unused(Family::of(address));
        wire.send(&Packet::udp(from, (address, 80).into(), b"captured"));
        node.assert_drops(&[(DropReason::NoEgressOwner, 1)]);
    };
    let passes = |address: IpAddr| {
        let port = bed.outside.unused(Family::V4).port();
        let server = bed.outside.serve_at((address, port).into());
        client.reach(server.address, &server);
    };

    for (family, pod) in cases(&pods) {
        let server = pod.serve(family);
        for dialled in bed.ways_to(server.address) {
            client.reach(dialled, &server);
        }
    }
    for family in families() {
        let own = client.serve(family);
        client.reach(bed.expose(&[own.address]), &own);
        for host in &bed.nodes {
            for address in [host.gateway(family), host.address(family)] {
                let server = host.serve_at((address, host.unused(family).port()).into());
                client.reach(server.address, &server);
            }
            let vacant = host.network.pod_cidrs.get(family).unwrap().pod_address(200);
            wire.send(&Packet::udp(own.address, (vacant, 80).into(), b"anyone"));
            host.assert_drops(&[(DropReason::NoRoute, 1)]);

            // Replies leave the way that their request came.
            let (pod, via) = (client.address(family), host.address(family));
            bed.outside.ip(&format!("route replace {pod} via {via}"));
            bed.outside.reach(own.address, &own);
        }
        is_captured(bed.outside.address(family));
    }

    bed.outside.ip("address add 169.254.20.1/32 dev eth0");
    passes("169.254.20.1".parse().unwrap());

    let (left_to_kube_proxy, excepted) = (underlay(101), underlay(102));
    for addresses in [left_to_kube_proxy, excepted] {
        bed.outside.ip(&address_commands("add", "eth0", addresses));
        addresses.iter().for_each(is_captured);
    }
    node.edit_network(|it| {
        it.kube_proxy_cidrs = left_to_kube_proxy.iter().map(Into::into).collect()
    });
    left_to_kube_proxy.iter().for_each(passes);
    let exempt = |net: &str, wanted| node.apply([Update::Exemption(net.parse().unwrap(), wanted)]);
    for net in ["198.18.0.102/31", "fd5e:18::102/127"] {
        exempt(net, true);
    }
    excepted.iter().for_each(passes);
    bed.outside.addresses.iter().for_each(is_captured);

    let [v4, v6] = Family::ALL.map(|family| bed.outside.address(family));
    for (net, inside, other) in [("::/0", v6, v4), ("0.0.0.0/0", v4, v6)] {
        exempt(net, true);
        passes(inside);
        is_captured(other);
        exempt(net, false);
    }
    // Each family has an exit of its own.
    node.set_exits(&client, [Exit::Closed(Family::V6)]);
    passes(v4);
    is_captured(v6);

    node.edit_network(|network| network.egress = None);
    passes(v6);
    bed.assert_no_drops();
}

pub fn a_pod_with_no_usable_exit_is_dropped_or_falls_back(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(1));
    let node = &bed.nodes[0];
    node.set_egress_ips(egress_ips(0), Some(EgressIp::Ownerless));
    let (closed, ownerless) = (node.pod(), node.pod_leaving_by(egress_ips(0)));
    node.set_exits(&closed, CLOSED);
    let unreachable = node.pod_leaving_by(egress_ips(1));
    let only_ipv4 = [node.address(Family::V4)].into_iter().collect();
    node.edit_network(|network| network.transport.addresses = only_ipv4);
    let fall_back = |fallback_to_node| {
        let mode = EgressMode {
            fallback_to_node,
            ..EgressMode::default()
        };
        node.edit_network(|network| network.egress = Some(mode));
    };

    let pods = [closed, ownerless];
    let flows = cases(&pods).chain([(Family::V6, &unreachable)]);
    let flows = Vec::from_iter(flows.map(|(family, pod)| {
        let server = bed.outside.serve(family);
        (family, pod.udp(server.address), server)
    }));
    let all_are_dropped = || {
        let gateway = node.tap_gateway();
        for (_, socket, _) in &flows {
            socket.send(&noise(2000)).unwrap();
            node.assert_drops(&[
                (DropReason::NoEgressOwner, 1),
                (DropReason::OrphanFragment, 1),
            ]);
        }
        assert_eq!(gateway.drain(), []);
    };
    all_are_dropped();
    fall_back(true);
    for (family, socket, server) in &flows {
        assert_eq!(server.echo(socket, b"hello").ip(), node.address(*family));
    }
    fall_back(false);
    all_are_dropped();
}

pub fn policy_judges_a_captured_connection_first_and_once(backend: Backend) {
    let bed = Bed::with(backend, Plan::with_egress(2));
    let (holder, addresses) = (&bed.nodes[0], egress_ips(0));
    bed.assign(addresses, holder, 1);
    // Nothing that governs the holder's own Pods applies to what it relays.
    let (denied, isolated) = (holder.pod(), holder.pod());
    holder.govern(&denied, &[rule(Egress, Drop), rule(Ingress, Drop)]);
    holder.apply([Update::Subject(isolated.link, Some(Subject::Isolated))]);

    for node in &bed.nodes {
        let (client, mut events) = (node.pod(), node.events());
        let govern = |rules: &[Rule]| {
            node.govern(&client, rules);
            node.send_by(&client, addresses);
        };
        for family in families() {
            let server = bed.outside.serve(family);
            let allow = Rule {
                log: Some(Log::default()),
                ..rule(Egress, Allow)
            };
            let rules = [allow, rule(Ingress, Drop)];
            govern(&rules);
            let socket = client.udp(server.address);
            let seen = server.echo(&socket, b"first");
            assert_eq!(Some(seen.ip()), addresses.get(family));
            node.send_by(&client, addresses);
            server.echo(&socket, b"judged again");
            let counts = rules.each_ref().map(|rule| node.counts_of(rule));
            assert_eq!(
                counts.map(|it| (it.connections, it.packets)),
                [(1, 4), (0, 0)]
            );
            assert_eq!(next_events(&mut *events).len(), 1);

            govern(&[rule(Egress, Drop)]);
            socket.send(b"denied").unwrap();
            node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
            server.udp.send_to(b"denied", seen).unwrap();
            node.assert_drops(&[(DropReason::EgressPolicy, 1)]);

            node.govern(&client, &[rule(Egress, Reject)]);
            node.set_exits(&client, CLOSED);
            let error = client.dial(server.address).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            node.assert_drops(&[(DropReason::EgressPolicy, 1)]);
            server.assert_untouched();
        }
    }
    bed.assert_no_drops();
}
