//! Pool addresses on their link: form, lifetime, ownership and repair.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use seine_model::{
    EgressIp, EgressMode, InterfaceName, Kind, RowKey, Tenure, TransportSelector, Writer,
};

use super::{
    EGRESS, FAMILIES, Flow, SECOND, assert_sources, held, holder, holder_and_pod, leased, pooled,
};
use crate::fixture::{NODE, Node, OUTSIDE, assert_has, exchange, ip, ips};

fn seconds_left(node: &Node, address: &str) -> u64 {
    let line = node.address(address);
    let (_, rest) = line.split_once("valid_lft ").expect("no address");
    rest.split_once("sec").unwrap().0.parse().unwrap()
}

/// The Egress sets, in an order that does not depend on their history.
fn elements(node: &Node) -> BTreeSet<String> {
    let sets = node.sh("nft list sets inet; nft list maps inet");
    let mut elements = BTreeSet::new();
    for set in sets
        .split(" egress_")
        .skip(1)
        .filter(|set| !set.starts_with("revision"))
    {
        let name = set.split_once(' ').unwrap().0;
        let body = set.split_once('}').unwrap().0;
        let list = body
            .split_once("elements = {")
            .into_iter()
            .flat_map(|(_, list)| list.split(','));
        elements.extend(list.map(|element| format!("{name} {}", element.trim())));
    }
    elements
}

#[test]
fn an_address_lasts_as_long_as_asked_and_a_renewal_leaves_the_firewall_alone() {
    let mut node = holder();
    assert_has(&node.address(EGRESS[0]), &["eth0", "/32 scope global"]);
    assert_has(
        &node.address(EGRESS[1]),
        &["eth0", "/128", "nodad", "preferred_lft 0sec"],
    );
    let table = node.table();
    for seconds in [1000, 100] {
        node.write_egress(EGRESS, |family| leased(1 + family, seconds));
        for address in EGRESS {
            assert!((seconds - 50..seconds).contains(&seconds_left(&node, address)));
        }
        assert_eq!(node.resync(Kind::Egress), []);
    }
    let rows = node.want_egress(EGRESS, |family| pooled(1 + family, None));
    assert_eq!(node.converge(), rows);
    for address in EGRESS {
        assert_has(&node.address(address), &["valid_lft forever"]);
    }
    assert_has(&node.address(EGRESS[1]), &["preferred_lft 0sec"]);
    assert_eq!(node.table(), table);

    for _ in 0..2 {
        node.write_egress(EGRESS, |family| pooled(1 + family, Some(Instant::now())));
        assert_eq!(EGRESS.map(|address| node.address(address)), ["", ""]);
        assert_eq!(node.resync(Kind::Egress), []);
    }
}

#[test]
fn a_new_agent_finds_and_renews_what_was_left_before_it_knows_its_node() {
    assert_eq!(Node::new().observer.egress().unwrap(), None);
    let mut node = holder();
    let latest = Instant::now() + Duration::from_secs(300);
    node.write_egress(NODE, |family| held(3 + family, Tenure::Static));
    node.write_egress(SECOND, |_| EgressIp::Elsewhere);
    let found = node.observer.egress().unwrap().unwrap();
    assert_eq!(found.len(), 4);
    for family in FAMILIES {
        let (pool, fixed) = (&found[&ip(EGRESS[family])], &found[&ip(NODE[family])]);
        assert_eq!(
            [pool.mark, fixed.mark].map(|m| u32::from(m.unwrap()) as usize),
            [1 + family, 3 + family]
        );
        assert_eq!(fixed.pool, None);
        let lease = pool.pool.as_ref().unwrap();
        assert_eq!(lease.interface.as_str(), "eth0");
        assert!((latest - Duration::from_secs(50)..=latest).contains(&lease.until.unwrap()));
    }

    let table = node.table();
    node.restart();
    node.state = Default::default();
    node.write_egress(EGRESS, |family| leased(1 + family, 1000));
    assert!(
        EGRESS
            .iter()
            .all(|address| seconds_left(&node, address) > 900)
    );
    assert_eq!(node.table(), table);
}

#[test]
fn no_address_is_added_while_nothing_would_translate_to_it() {
    for mut node in [Node::new(), Node::written()] {
        node.state.node = None;
        for row in node.want_egress(EGRESS, |family| leased(1 + family, 300)) {
            assert_has(&node.refusal(row), &["no Egress rules"]);
        }
        assert_eq!(EGRESS.map(|address| node.address(address)), ["", ""]);
    }
}

#[test]
fn a_new_agent_removes_the_addresses_that_no_row_wants_and_no_others() {
    for egress in [Some(EgressMode::default()), None] {
        let mut node = holder();
        node.sh(
            "ip addr add 198.18.0.201/32 dev eth0 valid_lft 300 preferred_lft 300
                 ip addr add fd5e:18::201/128 dev eth0 nodad valid_lft 300 preferred_lft 0",
        );
        node.write_egress(SECOND, |family| held(3 + family, Tenure::Static));
        node.restart();
        node.row().egress = egress;
        if egress.is_some() {
            node.state.egress_ips.clear();
        }
        node.converge();
        assert_eq!(EGRESS.map(|address| node.address(address)), ["", ""]);
        assert_eq!(elements(&node), BTreeSet::new());
        assert_eq!(
            node.observer.addresses().unwrap(),
            [NODE, SECOND].concat().into_iter().map(ip).collect()
        );
    }
}

#[test]
fn a_row_that_names_the_operators_address_fails_alone_and_leaves_it_untouched() {
    let mut node = holder();
    node.netns.add_address(SECOND[0], "eth0", "");
    node.netns.add_address(SECOND[1], "lo", "");
    let before = SECOND.map(|address| node.address(address));
    let refused = node.want_egress(SECOND, |family| leased(3 + family, 300));
    let good = node.want_egress(["198.18.0.202", "fd5e:18::202"], |family| {
        leased(5 + family, 300)
    });
    let failures = node.host.apply(&node.state, &[refused, good].concat());
    assert_eq!(Vec::from_iter(failures.iter().map(|f| f.row)), refused);
    assert_has(
        &failures[0].error.to_string(),
        &["198.18.0.201 is already on eth0"],
    );
    assert_has(
        &failures[1].error.to_string(),
        &["fd5e:18::201 is already on lo"],
    );
    assert_eq!(node.resync(Kind::Egress), refused);
    assert!(!elements(&node).contains("pool_v4 198.18.0.201"));

    // It becomes the operator's while Seine holds it.
    node.sh("ip addr add 198.18.0.200/25 dev eth0");
    let row = RowKey::EgressIp(ip(EGRESS[0]));
    assert!(node.resync(Kind::Egress).contains(&row));
    node.refusal(row);
    node.state.egress_ips.clear();
    node.converge();
    assert_eq!(SECOND.map(|address| node.address(address)), before);
    let left = node.address(EGRESS[0]);
    assert!(left.contains("/25") && !left.contains("/32"), "{left}");
}

#[test]
fn a_renewal_spares_an_address_that_the_operator_has_just_made_their_own() {
    let mut node = holder();
    node.sh(
        "ip addr del 198.18.0.200/32 dev eth0; ip addr add 198.18.0.200/32 dev eth0
             ip addr del fd5e:18::200/128 dev eth0; ip addr add fd5e:18::200/128 dev eth0 nodad",
    );
    for row in node.want_egress(EGRESS, |family| leased(1 + family, 300)) {
        assert_has(&node.refusal(row), &["Seine did not put it there"]);
    }
    node.state.egress_ips.clear();
    node.converge();
    for address in EGRESS {
        assert_has(&node.address(address), &["valid_lft forever"]);
    }
}

#[test]
fn a_taken_mark_or_a_missing_link_fails_the_row_with_the_reason() {
    let mut node = holder();
    let interface: InterfaceName = "eth9".parse().unwrap();
    let rows = node.want_egress(SECOND, |family| match family {
        0 => leased(2, 300),
        _ => held(
            3,
            Tenure::Pool {
                interface: interface.clone(),
                until: None,
            },
        ),
    });
    assert_has(&node.refusal(rows[0]), &["mark 0x2", EGRESS[1]]);
    assert_has(&node.refusal(rows[1]), &["eth9", "No such device"]);
    assert_eq!(SECOND.map(|address| node.address(address)), ["", ""]);
    assert_eq!(node.resync(Kind::Egress), rows);
}

#[test]
fn an_address_follows_its_row_to_another_link_even_one_that_is_down() {
    let mut node = holder();
    node.sh("ip link add eth1 type veth peer name eth2");
    for _ in 0..2 {
        node.write_egress(EGRESS, |family| {
            let interface = "eth1".parse().unwrap();
            held(
                1 + family,
                Tenure::Pool {
                    interface,
                    until: None,
                },
            )
        });
        for line in EGRESS.map(|address| node.address(address)) {
            assert!(line.contains("eth1") && !line.contains("eth0"), "{line}");
        }
        node.sh("ip link del eth1; ip link add eth1 type veth peer name eth2");
    }
}

#[test]
fn a_pool_address_is_never_the_transport_nor_a_source_of_the_nodes_choosing() {
    let (mut node, pod) = holder_and_pod();
    node.mark([0, 0]);
    // The Node's own address comes back behind the pool's, and no subnet has the next hop.
    node.sh(
        "ip addr del 198.18.0.11/24 dev eth0; ip addr add 198.18.0.11/32 dev eth0
             ip route add 198.18.0.100 dev eth0",
    );
    assert_eq!(node.converge(), [RowKey::EgressIp(ip(EGRESS[0]))]);
    assert_sources(&Flow::both(&node, &pod, 0), NODE);
    for (family, any) in ["0.0.0.0", "::"].into_iter().enumerate() {
        let seen = exchange(
            &node.netns.udp(any, 0),
            &node.outside.udp(OUTSIDE[family], 0),
        );
        assert_eq!(seen.ip(), ip(NODE[family]));
    }

    let eth0 = "eth0".parse().unwrap();
    assert_eq!(node.observer.addresses().unwrap(), NODE.map(ip).into());
    assert_eq!(
        node.observer.subnets(&eth0).unwrap(),
        ["198.18.0.100/32", "fd5e:18::/64"].map(|it| it.parse().unwrap())
    );
    let transport = |selector| node.observer.transport(&selector).map(|t| t.addresses).ok();
    assert_eq!(
        transport(TransportSelector::Interface(eth0)),
        Some(ips(&NODE))
    );
    assert_eq!(
        transport(TransportSelector::NodeAddresses(ips(&EGRESS))),
        None
    );
}

#[test]
fn damage_to_the_sets_or_the_table_is_repaired() {
    let (mut node, pod) = holder_and_pod();
    node.write_egress(SECOND, |_| EgressIp::Elsewhere);
    let before = elements(&node);
    assert_eq!(before.len(), 12, "{before:?}");
    for damage in [
        "flush set inet seine egress_ips_v4",
        "flush set inet seine egress_pool_v6",
        "flush set inet seine egress_pairs_v4",
        "flush map inet seine egress_sources_v6",
        "flush map inet seine egress_zones",
        "add element inet seine egress_pool_v4 { 198.18.0.11 }",
        "add element inet seine egress_sources_v4 { 0x9 : 198.18.0.9, 0xffff : 198.18.0.9 }",
        "add element inet seine egress_zones { 0x9 : 1 }",
        "flush table inet seine; delete set inet seine egress_pairs_v6",
    ] {
        node.sh(&format!("nft '{damage}'"));
        node.converge();
        assert_eq!(elements(&node), before, "{damage}");
    }

    // The Node row alone brings the elements back, whichever kind is compared first.
    node.sh("nft delete table inet seine");
    node.resync(Kind::Egress);
    node.apply(&[RowKey::Node]);
    assert_eq!(elements(&node), before);
    assert_sources(&Flow::both(&node, &pod, 0), EGRESS);

    // A write that meets damage before any resync has.
    node.sh("nft flush set inet seine egress_pairs_v4");
    node.write_egress(EGRESS, |family| leased(3 + family, 300));
    assert_eq!(node.converge(), []);
}

#[test]
fn every_mark_can_be_held_at_once_with_no_more_rules() {
    let mut node = holder();
    let rules = |node: &Node| node.sh("nft -t list table inet seine");
    let before = rules(&node);
    for mark in 3..=1023 {
        let address = [198, 19, (mark >> 8) as u8, mark as u8].into();
        // No lease: a stall during one of so many writes would leave it too long, and so due again.
        node.state.egress_ips.insert(address, pooled(mark, None));
    }
    assert_eq!(node.converge().len(), 1021);
    assert_eq!(node.observer.egress().unwrap().unwrap().len(), 1023);
    assert_eq!(rules(&node), before);
    node.state.egress_ips.clear();
    assert_eq!(node.converge().len(), 1023);
}
