//! A Pod's own Node's NodePorts, which are translated on its link like any other frontend.

use std::net::{Ipv4Addr, SocketAddr};

use seine_model::{Outside, Protocol, Update, WhenEmpty};

use super::{Call, Client, End, Place, Stage};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::bed::steering::{local, on_node};
use crate::suite::bed::{Plan, families};

const PORT: u16 = 30_080;

pub fn a_pod_finds_node_ports_at_the_nodes_chosen_addresses_alone(backend: Backend) {
    let stage = Stage::new(backend, Plan::default());
    let node = stage.node();
    let loopback = SocketAddr::from((Ipv4Addr::LOCALHOST, PORT));
    node.apply([Update::NodePortAddress(loopback.ip(), true)]);
    let from_pod = |dialled, protocol| stage.call(Client::Pod, dialled, protocol);
    let assert_untranslated = |call: Call<'_>| assert_eq!(call.lands(&stage.gateway), call.dialled);
    for family in families() {
        let (row, dialled) = (on_node(family, PORT), (node.address(family), PORT).into());
        let end = stage.end(Place::RemotePod, family);
        // Local is for outside clients.
        let service = stage.external(&[end], local(&[], WhenEmpty::Drop));
        node.publish(row, Some(service));
        let lasting = from_pod(dialled, Protocol::Udp);
        assert_untranslated(lasting);

        node.serve_node_ports(true);
        let new = Protocol::ALL.map(|protocol| from_pod(dialled, protocol));
        for call in new.into_iter().chain([lasting]) {
            assert_eq!(call.reaches(end).ip(), call.from.ip());
        }
        stage.call(Client::Node, row, Protocol::Udp).reaches(end);
        let others = [
            row,
            (node.address(family), PORT + 1).into(),
            (node.gateway(family), PORT).into(),
            (stage.bed.nodes[1].address(family), PORT).into(),
        ];
        for other in others {
            assert_untranslated(from_pod(other, Protocol::Udp));
        }

        // The host takes loopback from the gateway, for replies to the Node's own connections.
        from_pod(loopback, Protocol::Udp).is_dropped(DropReason::NoRoute);

        // An external IP that is the Node's comes first. This one leads the Pod to itself.
        let itself = End {
            address: stage.client.0.unused(family),
            wire: &stage.client.1,
            ..end
        };
        node.publish(dialled, Some(stage.external(&[itself], Outside::Cluster)));
        assert_eq!(lasting.reaches(itself).ip(), node.gateway(family));
        node.publish(dialled, None);
        lasting.reaches(end);

        node.serve_node_ports(false);
        assert_untranslated(lasting);
    }
    stage.assert_quiet();
}
