//! Probes and announcements, with a Linux host at the other end.

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use seine_host::{Answer, Neighbours};
use seine_model::MacAddr;

use crate::egress::EGRESS;
use crate::fixture::{NODE, Netns, Node, OUTSIDE, PATIENCE, assert_has, eventually, exchange, ip};

fn open(host: &Netns) -> Neighbours {
    host.run(|| Neighbours::open(&"eth0".parse().unwrap()))
        .unwrap()
}

fn mac(host: &Netns, link: &str) -> MacAddr {
    let line = host.sh(&format!("ip -br link show {link}"));
    let mut bytes = line.split_whitespace().nth(2).unwrap().split(':');
    MacAddr([(); 6].map(|()| u8::from_str_radix(bytes.next().unwrap(), 16).unwrap()))
}

fn is_readable(neighbours: &Neighbours, timeout: PollTimeout) -> bool {
    let mut fds = neighbours
        .fds()
        .map(|fd| PollFd::new(fd, PollFlags::POLLIN));
    poll(&mut fds, timeout).unwrap() > 0
}

#[track_caller]
fn expect(neighbours: &mut Neighbours, address: &str, mac: MacAddr) {
    let address = ip(address);
    loop {
        assert!(
            is_readable(neighbours, PATIENCE.try_into().unwrap()),
            "no answer for {address}"
        );
        if let Some(answer) = neighbours.receive() {
            return assert_eq!(answer, Answer { address, mac });
        }
    }
}

fn hold(host: &Netns) {
    host.add_address(EGRESS[0], "eth0", "");
    host.add_address(EGRESS[1], "eth0", "preferred_lft 0");
}

#[test]
fn only_the_holder_answers_a_probe_whatever_its_arp_ignore_and_it_learns_no_address() {
    let node = Node::new();
    hold(&node.outside);
    let (mut neighbours, holder) = (open(&node.netns), mac(&node.outside, "eth0"));
    for arp_ignore in 0..=2 {
        node.outside.sh(&format!(
            "cd /proc/sys/net/ipv4/conf/all; echo {arp_ignore} > arp_ignore; echo 1 > rp_filter"
        ));
        for (family, nobodys) in ["198.18.0.201", "fd5e:18::201"].into_iter().enumerate() {
            for host in [None, Some(holder)] {
                neighbours.probe(ip(nobodys), host).unwrap();
                neighbours
                    .probe(ip(OUTSIDE[family]), Some(MacAddr([2, 0, 0, 0, 0, 9])))
                    .unwrap();
                neighbours.probe(ip(EGRESS[family]), host).unwrap();
                expect(&mut neighbours, EGRESS[family], holder);
            }
        }
    }
    assert_eq!(neighbours.receive(), None);
    for host in [&node.netns, &node.outside] {
        assert_eq!(host.sh("ip neigh | grep -v ^fe80 || true"), "");
    }
}

#[test]
fn an_announcement_updates_a_warm_cache_and_is_heard_by_others_only() {
    let node = Node::new();
    let (mut here, mut there) = (open(&node.netns), open(&node.outside));
    let own = mac(&node.netns, "eth0");
    for address in EGRESS {
        node.outside.sh(&format!(
            "ip neigh add {address} lladdr 02:00:00:00:00:09 dev eth0 nud reachable"
        ));
        here.announce(ip(address)).unwrap();
        expect(&mut there, address, own);
        eventually("the cache is updated", || {
            node.outside
                .sh(&format!("ip neigh show {address}"))
                .contains(&own.to_string())
        });
    }
    assert!(!is_readable(&here, PollTimeout::ZERO));

    // As from a switch that reflects them.
    node.outside.sh(&format!("ip link set eth0 address {own}"));
    EGRESS
        .iter()
        .for_each(|address| there.announce(ip(address)).unwrap());
    node.outside
        .sh("ip link set eth0 address 02:00:00:00:00:09");
    for address in OUTSIDE {
        there.announce(ip(address)).unwrap();
        expect(&mut here, address, MacAddr([2, 0, 0, 0, 0, 9]));
    }
}

#[test]
fn ordinary_traffic_wakes_nobody() {
    let node = Node::new();
    let (server, client) = (open(&node.netns), open(&node.outside));
    let talk = |family: usize| {
        exchange(
            &node.outside.udp(OUTSIDE[family], 0),
            &node.netns.udp(NODE[family], 0),
        )
    };
    talk(0);
    assert!(!is_readable(&client, PollTimeout::ZERO));
    talk(1);
    assert!(!is_readable(&server, PollTimeout::ZERO));
}

#[test]
fn the_link_may_go_down_or_be_made_anew_and_other_links_are_not_heard() {
    let node = Node::new();
    let (mut here, mut there) = (open(&node.netns), open(&node.outside));
    node.sh("ip link set eth0 down");
    assert_has(
        &here.announce(ip(EGRESS[0])).unwrap_err().to_string(),
        &["eth0", "down"],
    );
    node.sh("ip link del eth0");
    assert_has(
        &here.probe(ip(EGRESS[1]), None).unwrap_err().to_string(),
        &["eth0", "No such device"],
    );
    assert!(!is_readable(&here, PollTimeout::ZERO));

    for link in ["eth0", "eth1"] {
        // With no IPv6 address here, a probe has no source.
        node.sh(&format!(
            "ip link add {link} type veth peer name {link} netns {}
             ip link set {link} addrgenmode none; ip link set {link} up",
            node.outside.path().display()
        ));
        node.outside.sh(&format!("ip link set {link} up"));
        for side in [&node.netns, &node.outside] {
            eventually("the link runs", || {
                side.sh(&format!("ip link show {link}"))
                    .contains("state UP")
            });
        }
    }
    hold(&node.outside);
    let holder = mac(&node.outside, "eth0");
    let mut beside = node
        .outside
        .run(|| Neighbours::open(&"eth1".parse().unwrap()))
        .unwrap();
    for (family, address) in EGRESS.into_iter().enumerate() {
        beside.announce(ip(OUTSIDE[family])).unwrap();
        there.announce(ip(address)).unwrap();
        expect(&mut here, address, holder);
        here.probe(ip(address), None).unwrap();
        expect(&mut here, address, holder);
    }

    let mut loopback = node
        .netns
        .run(|| Neighbours::open(&"lo".parse().unwrap()))
        .unwrap();
    assert_has(
        &loopback.announce(ip(EGRESS[0])).unwrap_err().to_string(),
        &["lo is not Ethernet"],
    );
}
