//! The tunnel without its device: when that is used, and that the other end cannot tell.

use std::collections::BTreeSet;
use std::fs;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;

use nix::libc;
use nix::sys::socket::{setsockopt, sockopt};
use seine_datapath::DropReason;
use seine_datapath::suite::Backend;
use seine_datapath::suite::bed::packet::{ACK, Packet, SYN, noise};
use seine_datapath::suite::bed::{
    Bed, Namespace, Node, Plan, Server, Stack, families, read_datagram, repeat_during,
};
use seine_ebpf::Options;
use seine_model::wiring::{GATEWAY_MAC, TUNNEL, TUNNEL_VNI};
use seine_model::{Family, Kind, RowKey, TunnelKind};

use crate::{EBPF, open_with, options};

const OFF: Backend = Backend {
    open_datapath: |connections| {
        open_with(Options {
            tunnel_fast_path: false,
            ..options(connections)
        })
    },
    ..EBPF
};
/// The second Node has it off.
const MIXED: Backend = Backend {
    partner: Some(&OFF),
    ..EBPF
};
const ROUNDS: u64 = 50;
const NO_ECN: i32 = 0;
const ECT_1: i32 = 1;
const CONGESTED: i32 = 3;

fn output(host: &Namespace, command: &str) -> String {
    let mut words = command.split(' ');
    let program = words.next().unwrap();
    let output = host.run(|| Command::new(program).args(words).output().unwrap());
    assert!(output.status.success(), "{command}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// How many packets a Node's tunnel device has received and sent.
fn through_device(node: &Node) -> [u64; 2] {
    let table = node.run(|| fs::read_to_string("/proc/thread-self/net/dev").unwrap());
    let (_, row) = table.split_once(&format!("{TUNNEL}:")).unwrap();
    [1, 9].map(|column| row.split_whitespace().nth(column).unwrap().parse().unwrap())
}

/// Whether each Node's device carries open connections. It carries all of them or none.
fn uses_device(bed: &Bed, client: &Stack, dialled: SocketAddr, server: &Server) -> [bool; 2] {
    let (stream, socket) = (client.connect(dialled, server), client.udp(dialled));
    server.echo(&socket, b"first");
    let counts = || [0, 1].map(|node| through_device(&bed.nodes[node]));
    let before = counts();
    for _ in 0..ROUNDS {
        stream.talk();
        server.echo(&socket, &noise(1000));
    }
    let after = counts();
    [0, 1].map(|node| {
        let grown = [0, 1].map(|way| after[node][way] - before[node][way]);
        // An earlier connection may still be closing.
        let is_used = grown[0] > ROUNDS / 5;
        let expected = if is_used {
            2 * ROUNDS..u64::MAX
        } else {
            0..ROUNDS / 5
        };
        assert!(grown.iter().all(|it| expected.contains(it)), "{grown:?}");
        is_used
    })
}

#[test]
fn open_connections_miss_the_device_unless_the_node_has_that_off() {
    for (backend, expected) in [(EBPF, [false, false]), (MIXED, [false, true])] {
        let bed = Bed::new(backend);
        let (client, pods) = bed.pods();
        for family in families() {
            let server = pods[1].serve(family);
            for dialled in bed.ways_to(server.address) {
                assert_eq!(uses_device(&bed, &client, dialled, &server), expected);
            }
        }
        bed.assert_no_drops();
    }
}

#[test]
fn a_tunnel_with_checksums_or_over_ipv6_keeps_to_the_device() {
    for (outer, tunnel_checksum) in [(Family::V4, true), (Family::V6, false)] {
        let plan = Plan {
            tunnel: Some(outer),
            tunnel_checksum,
            ..Plan::default()
        };
        let bed = Bed::with(EBPF, plan);
        let (client, pods) = bed.pods();
        let server = pods[1].serve(Family::V4);
        let used = uses_device(&bed, &client, server.address, &server);
        assert_eq!(used, [true, true]);
    }
}

#[test]
fn it_is_turned_off_and_on_under_traffic_and_spares_other_filters() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    output(
        node,
        "tc filter add dev eth0 ingress prio 50000 protocol ip u32 match u8 0 0",
    );
    let server = pods[1].serve(Family::V4);
    let (stream, socket) = (
        client.connect(server.address, &server),
        client.udp(server.address),
    );
    let round = || {
        stream.talk();
        server.echo(&socket, b"still");
    };
    for (backend, is_on) in [(OFF, false), (EBPF, true)] {
        repeat_during(round, || node.restart(backend, Plan::default().limits));
        let filters = output(node, "tc filter show dev eth0 ingress");
        assert_eq!(filters.contains("from_transport"), is_on, "{filters}");
        assert!(filters.contains("u32"), "{filters}");
        let used = uses_device(&bed, &client, server.address, &server);
        assert_eq!(used, [!is_on, false]);
    }

    output(node, "tc qdisc delete dev eth0 clsact");
    round();
    assert_eq!(node.sync(&Kind::ALL), [RowKey::Node]);
    let used = uses_device(&bed, &client, server.address, &server);
    assert_eq!(used, [false, false]);
    bed.assert_no_drops();
}

#[test]
fn each_flow_keeps_one_source_port_and_flows_spread() {
    const FLOWS: usize = 40;
    let bed = Bed::new(MIXED);
    let (client, pods) = bed.pods();
    let server = pods[1].serve(Family::V4);
    // It finds the neighbour.
    client.reach(server.address, &server);
    bed.nodes[1].nft(&format!(
        "add table ip watch
         add set ip watch ports {{ type inet_service; flags dynamic; }}
         add chain ip watch in {{ type filter hook prerouting priority -500; }}
         add rule ip watch in udp dport {} udp length > 900 add @ports {{ udp sport }}",
        Plan::default().tunnel_kind.default_port()
    ));
    let [_, sent] = through_device(&bed.nodes[0]);
    let sockets = [(); FLOWS].map(|()| client.udp(server.address));
    for socket in sockets.iter().chain(&sockets) {
        server.echo(socket, &noise(1000));
    }
    assert_eq!(through_device(&bed.nodes[0])[1], sent);
    let listing = output(&bed.nodes[1], "nft -n list set ip watch ports");
    let (_, elements) = listing.split_once("elements").unwrap();
    let words = elements.split([' ', ',', '\n', '\t']);
    let ports = BTreeSet::from_iter(words.filter_map(|word| word.parse::<u16>().ok()));
    assert!((FLOWS - 4..=FLOWS).contains(&ports.len()), "{ports:?}");
}

#[test]
fn bulk_and_forwarded_traffic_passes_with_any_offloads() {
    for backend in [EBPF, MIXED] {
        let bed = Bed::new(backend);
        let (client, pods) = bed.pods();
        for cidr in bed.nodes[1].network.pod_cidrs.iter() {
            let router = bed.nodes[0].address(cidr.family());
            bed.outside.ip(&format!("route add {cidr} via {router}"));
        }
        // A veth merges only what its peer has had to cut up and sum.
        for features in ["gro off", "gro on tx off", "gro off gso off sg off rx off"] {
            println!("{features}");
            for host in [&*bed.nodes[0], &*bed.nodes[1], &bed.outside] {
                output(host, &format!("ethtool -K eth0 {features}"));
            }
            if features.contains("gro on") {
                bed.segment_on_the_bridge();
            }
            for family in families() {
                let server = pods[1].serve(family);
                let service = bed.expose(&[server.address]);
                for (host, dialled) in [(&*client, service), (&bed.outside, server.address)] {
                    host.connect(dialled, &server).transfer(1 << 20);
                    let socket = host.udp(dialled);
                    for size in [1, 1000, 1402, 1] {
                        server.echo(&socket, &noise(size));
                    }
                }
            }
        }
        bed.assert_no_drops();
    }
}

/// Sends `packet` through the tunnel as a Node would, with no checksum on the outside.
fn tunnel(from: &Stack, to: IpAddr, ecn: i32, packet: &Packet) {
    let kind = Plan::default().tunnel_kind;
    let socket: UdpSocket = from.udp((to, kind.default_port()).into());
    let (fd, on) = (socket.as_raw_fd(), 1_i32);
    // SAFETY: the option takes an `int`, which `on` is.
    let set = unsafe {
        libc::setsockopt(
            fd,
            libc::SOL_SOCKET,
            libc::SO_NO_CHECK,
            (&raw const on).cast(),
            4,
        )
    };
    assert_eq!(set, 0);
    set_ecn(&socket, ecn);
    let first = match kind {
        TunnelKind::Vxlan => [8, 0, 0, 0],
        TunnelKind::Geneve => [0, 0, 0x65, 0x58],
    };
    let (vni, mac) = ((TUNNEL_VNI << 8).to_be_bytes(), GATEWAY_MAC.0);
    let frame = [&first[..], &vni, &mac, &mac, &[8, 0], &packet.bytes()].concat();
    socket.send(&frame).unwrap();
}

#[test]
fn only_the_connections_own_node_is_heard() {
    let bed = Bed::new(EBPF);
    let (home, (client, pods)) = (&bed.nodes[1], bed.pods());
    let server = pods[1].serve(Family::V4);
    let from = server.echo(&client.udp(server.address), b"opens");
    let (to, says) = (home.address(Family::V4), |text| {
        Packet::udp(from, server.address, text)
    });

    tunnel(&bed.outside, to, NO_ECN, &says(b"stranger"));
    home.assert_drops(&[(DropReason::UnknownTunnelPeer, 1)]);
    let [received, _] = through_device(home);
    tunnel(&bed.nodes[0], to, NO_ECN, &says(b"its Node"));
    server.receives(b"its Node");
    assert_eq!(through_device(home)[0], received);

    home.apply(bed.peer_rows(&bed.nodes[0], None));
    tunnel(&bed.nodes[0], to, NO_ECN, &says(b"departed"));
    home.assert_drops(&[(DropReason::UnknownTunnelPeer, 1)]);
    server.assert_untouched();
}

fn set_ecn(socket: &UdpSocket, ecn: i32) {
    setsockopt(socket, sockopt::Ipv4Tos, &ecn).unwrap();
}

#[test]
fn the_outer_header_shows_ecn_and_a_congestion_mark_is_not_stripped_away() {
    let bed = Bed::new(MIXED);
    let (home, (client, pods)) = (&bed.nodes[0], bed.pods());
    let server = pods[1].serve(Family::V4);
    let socket = client.udp(server.address);
    server.echo(&socket, b"finds the neighbour");
    bed.nodes[1].nft(&format!(
        "add table ip watch
         add chain ip watch in {{ type filter hook prerouting priority -500; }}
         add rule ip watch in udp dport {} ip ecn != ect1 drop",
        Plan::default().tunnel_kind.default_port()
    ));
    let [_, sent] = through_device(home);
    set_ecn(&socket, ECT_1);
    let from = server.echo(&socket, b"capable");
    assert_eq!(through_device(home)[1], sent);

    // The device drops it, since the inner header cannot carry the mark.
    for (ecn, text) in [(CONGESTED, b"marked"), (NO_ECN, b"marker")] {
        let reply = Packet::udp(server.address, from, text);
        tunnel(&bed.nodes[1], home.address(Family::V4), ecn, &reply);
    }
    assert_eq!(read_datagram(&socket).unwrap().0, b"marker");
}

#[test]
fn a_segment_after_a_gap_waits_its_turn_in_the_device() {
    let bed = Bed::new(EBPF);
    let (client, pods) = bed.pods();
    let (from, to) = (client.unused(Family::V4), pods[1].unused(Family::V4));
    let (near, far) = (client.take_over(), pods[1].take_over());
    let takes_device = |flags, seq| {
        let [before, _] = through_device(&bed.nodes[1]);
        let segment = Packet::tcp(from, to, flags, seq, 501);
        near.send(&segment);
        assert_eq!(far.receive(), segment);
        through_device(&bed.nodes[1])[0] > before
    };
    assert!(takes_device(SYN, 100));
    far.send(&Packet::tcp(to, from, SYN | ACK, 500, 101));
    near.receive();
    assert!(!takes_device(ACK, 101));
    assert!(takes_device(ACK, 1101));
}

#[test]
fn what_the_route_has_no_room_for_is_left_to_the_device() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    let peer = bed.nodes[1].address(Family::V4);
    node.ip(&format!("route add {peer} dev eth0 mtu lock 1000"));
    let server = pods[1].serve(Family::V4);
    let socket = client.udp(server.address);
    server.echo(&socket, b"finds the neighbour");
    // With its own headers and the tunnel's, the first just fits.
    for (size, through) in [(922, 0), (923, 1)] {
        let [_, sent] = through_device(node);
        server.echo(&socket, &noise(size));
        assert_eq!(through_device(node)[1] - sent, through);
    }
}

#[test]
fn the_tunnel_works_where_the_program_cannot_be_attached() {
    let bed = Bed::new(EBPF);
    let (node, (client, pods)) = (&bed.nodes[0], bed.pods());
    for command in [
        "tc filter delete dev eth0 ingress",
        "tc filter add dev eth0 ingress prio 24080 protocol ip u32 match u8 0 0",
    ] {
        output(node, command);
    }
    assert_eq!(node.sync(&Kind::ALL), [RowKey::Node]);
    assert!(!output(node, "tc filter show dev eth0 ingress").contains("from_transport"));
    let server = pods[1].serve(Family::V4);
    client.connect(server.address, &server).talk();
    bed.assert_no_drops();
}
