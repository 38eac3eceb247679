//! Finding the transport among a Node's links.

use seine_model::TransportSelector::{self, Cidrs, Interface, NodeAddresses};

use crate::fixture::{NODE, Node, assert_has, ips};

fn find(node: &Node, selector: TransportSelector) -> String {
    match node.observer.transport(&selector) {
        Ok(found) => format!("{} {} {}", found.interface, found.addresses, found.mtu),
        Err(error) => error.to_string(),
    }
}

fn node() -> Node {
    let node = Node::written();
    // With no carrier, duplicate detection never ends, so the IPv6 address stays tentative.
    node.sh(
        "ip link add eth1 mtu 1400 type veth peer name spare; ip link set eth1 up
        ip addr add 169.254.7.7/16 dev eth1; ip addr add 198.19.0.200/32 dev eth1
        ip addr add 198.19.0.11/24 dev eth1; ip addr add fd5e:19::11/64 dev eth1",
    );
    node
}

#[test]
fn node_addresses_give_the_narrowest_link_and_those_not_held_are_left_out() {
    let node = node();
    let of = |addresses: &[&str]| find(&node, NodeAddresses(ips(addresses)));
    assert_eq!(of(&NODE), "eth0 198.18.0.11,fd5e:18::11 1500");
    assert_eq!(of(&[NODE[0], "fd5e:99::1"]), "eth0 198.18.0.11 1500");
    assert_eq!(
        of(&["198.19.0.11", NODE[1]]),
        "eth1 198.19.0.11,fd5e:18::11 1400"
    );
    assert_has(&of(&["10.244.1.1"]), &["no link holds", "10.244.1.1"]);
}

#[test]
fn an_address_on_the_loopback_takes_the_link_of_the_default_route() {
    let node = node();
    node.sh("ip addr add 198.19.9.9/32 dev lo");
    let selector = || NodeAddresses(ips(&["198.19.9.9"]));
    assert_eq!(find(&node, selector()), "eth1 198.19.9.9 1400");
    node.sh("ip route add default via 198.18.0.100");
    assert_eq!(find(&node, selector()), "eth0 198.19.9.9 1500");
    node.sh("ip link del eth0; ip link del eth1");
    assert_eq!(find(&node, selector()), "lo 198.19.9.9 65535");
}

#[test]
fn a_named_interface_gives_its_lasting_addresses() {
    let node = node();
    let named = |name: &str| find(&node, Interface(name.parse().unwrap()));
    assert_eq!(named("eth1"), "eth1 198.19.0.11 1400");
    assert_has(&named("eth9"), &["transportInterface eth9 does not exist"]);
    assert_has(&named("spare"), &["no usable address"]);
    assert_has(&named("seine-gw0"), &["Seine's own"]);
}

#[test]
fn cidrs_give_the_first_link_that_is_not_ours() {
    let node = node();
    let within = |cidrs: &[&str]| {
        find(
            &node,
            Cidrs(cidrs.iter().map(|c| c.parse().unwrap()).collect()),
        )
    };
    assert_eq!(
        within(&["198.19.0.0/16", "10.244.0.0/16"]),
        "eth1 198.19.0.11 1400"
    );
    assert_eq!(within(&["fd5e::/16"]), "eth0 fd5e:18::11 1500");
    assert_has(
        &within(&["10.244.0.0/16"]),
        &["transportInterfaceCIDRs [10.244.0.0/16]"],
    );
}
