use seine_kubernetes::Unreadable;
use seine_model::Family;

use super::*;
use crate::egress::allocator::Edit;
use crate::egress::grant::ANNOTATION;

/// The pool `p` has these ranges, and each of the Egresses has asked it for any address.
fn scene(ranges: &[Value], egresses: &[&str]) -> Scene {
    let mut scene = Scene::new();
    scene.set_pool("p", ranges);
    for name in egresses {
        scene.ask(name, Some("p"), None);
    }
    scene.settle();
    scene
}

#[test]
fn a_cidr_gives_its_hosts_to_the_oldest_and_the_rest_wait_for_room() {
    let cidr = json!({"cidr": "192.0.2.0/30"});
    let mut scene = scene(std::slice::from_ref(&cidr), &["d", "c", "b", "a"]);
    assert_eq!(["d", "c"].map(|it| scene.address(it)), [1, 2].map(host));
    assert!(scene.excuse("b").contains("no free address"));
    assert_eq!(scene.exits["b"], [Exit::Closed(Family::V4)]);
    assert_eq!(scene.usage("p"), [2, 2]);

    scene.store(&egress("d"), None);
    scene.settle();
    assert_eq!(scene.address("b"), host(1));
    assert!(!scene.exits.contains_key("d"));
    scene.set_pool("p", &[cidr, span(8, 9)]);
    scene.settle();
    assert_eq!(scene.address("a"), host(8));
    assert_eq!(scene.usage("p"), [3, 4]);
}

#[test]
fn an_address_that_was_just_freed_is_given_last() {
    let mut scene = scene(&[span(1, 3)], &["a", "b"]);
    scene.store(&egress("b"), None);
    scene.ask("c", Some("p"), None);
    scene.ask("d", Some("p"), None);
    scene.settle();
    assert_eq!(["c", "d"].map(|it| scene.address(it)), [3, 2].map(host));
}

#[test]
fn a_wish_is_honoured_unless_the_address_is_outside_or_in_use() {
    let mut scene = scene(&[span(1, 5)], &["first"]);
    scene.allocator.set_node("n".into(), Some(vec![host(2)]));
    scene.ask("any", Some("p"), None);
    scene.ask("static", None, Some(host(3)));
    for (name, last) in [("free", 4), ("taken", 1), ("node", 2), ("out", 9)] {
        scene.ask(name, Some("p"), Some(host(last)));
    }
    scene.ask("intruder", None, Some(host(1)));
    scene.settle();
    assert_eq!(
        ["free", "any"].map(|it| scene.address(it)),
        [4, 5].map(host)
    );
    assert!(scene.excuse("taken").contains("Egress first has 192.0.2.1"));
    assert!(scene.excuse("intruder").contains("Egress first has"));
    assert!(scene.excuse("node").contains("address of Node n"));
    assert!(scene.excuse("out").contains("not in ExternalIPPool p"));
    assert_eq!(scene.exits["static"], [Exit::Address(host(3))]);
    assert_eq!(allocated(&scene.egresses["static"]), None);
}

#[test]
fn a_pool_made_anew_keeps_what_fits_and_replaces_only_what_the_controller_chose() {
    let mut scene = scene(&[span(1, 3)], &["fits", "moves"]);
    scene.ask("asked", Some("p"), Some(host(3)));
    scene.settle();
    scene.store(&pool("p"), None);
    scene.settle();
    assert!(scene.excuse("fits").contains("p does not exist"));

    scene.restart();
    scene.set_pool("p", &[span(1, 1), span(7, 8)]);
    scene.settle();
    assert_eq!(
        ["fits", "moves"].map(|it| scene.address(it)),
        [1, 7].map(host)
    );
    assert!(scene.excuse("asked").contains("192.0.2.3 is not in"));
    assert_eq!(scene.usage("p"), [2, 3]);
}

#[test]
fn an_egress_without_a_pool_or_an_address_closes_both_families() {
    let mut scene = Scene::new();
    scene.ask("a", Some("later"), None);
    scene.settle();
    assert_eq!(scene.exits["a"], Family::ALL.map(Exit::Closed));
}

#[test]
fn of_two_pools_that_overlap_only_the_older_is_used() {
    let mut scene = scene(&[span(1, 3)], &["a"]);
    scene.set_pool("o", &[span(3, 5)]);
    scene.ask("b", Some("o"), None);
    scene.settle();
    assert!(scene.excuse("b").contains("older ExternalIPPool p"));
    assert_eq!((scene.usage("o"), scene.usage("p")), ([0, 0], [1, 3]));
}

#[test]
fn a_huge_range_is_never_walked() {
    let mut scene = scene(&[json!({"cidr": "2001:db8::/32"})], &["a"]);
    let last = ip("2001:db8:ffff:ffff:ffff:ffff:ffff:ffff");
    scene.ask("last", Some("p"), Some(last));
    scene.settle();
    scene.ask("b", Some("p"), None);
    scene.settle();
    let expected = [ip("2001:db8::1"), last, ip("2001:db8::2")];
    assert_eq!(["a", "last", "b"].map(|it| scene.address(it)), expected);
    assert_eq!(scene.usage("p"), [3, i64::MAX]);
}

#[test]
fn either_the_annotation_or_the_status_is_enough_to_keep_an_address() {
    let no_grant = json!({"metadata": {"annotations": {ANNOTATION: null}}});
    for loss in [no_grant, json!({"status": null})] {
        let mut scene = scene(&[span(1, 2)], &["older", "keeper"]);
        scene.patch(&egress("keeper"), &loss);
        scene.ask("older", Some("p"), Some(host(2)));
        scene.restart();
        scene.settle();
        assert_eq!(scene.address("keeper"), host(2));
        assert!(scene.excuse("older").contains("Egress keeper has"));
    }
}

#[test]
fn a_copy_of_a_manifest_has_no_claim() {
    let mut scene = scene(&[span(1, 2)], &["older", "a"]);
    let original = &scene.egresses["a"];
    let annotations = &original["metadata"]["annotations"];
    let copy = json!({"metadata": {"annotations": annotations}, "spec": original["spec"]});
    scene.patch(&egress("older"), &copy);
    scene.settle();
    assert_eq!(scene.address("a"), host(2));
    assert!(scene.excuse("older").contains("Egress a has"));
}

#[test]
fn what_antrea_allocated_is_in_force_before_any_write() {
    let mut scene = Scene::new();
    scene.set_pool("p", &[span(1, 2)]);
    scene.ask("older", Some("p"), Some(host(2)));
    scene.ask("a", Some("p"), Some(host(2)));
    let condition = json!({"type": IP_ALLOCATED, "status": "True", "message": "It went well"});
    let status = json!({"egressIP": host(2), "conditions": [condition]});
    scene.patch(&egress("a"), &json!({"status": status}));
    scene.restart();
    assert_eq!(scene.exits["a"], [Exit::Address(host(2))]);
    scene.settle();
    assert_eq!(scene.address("a"), host(2));
}

#[test]
fn what_the_agents_write_stays_as_it_is_and_causes_no_write() {
    let mut scene = scene(&[span(1, 2)], &["a"]);
    let assigned = json!({"type": "IPAssigned", "status": "True", "reason": "Assigned"});
    let conditions = json!([assigned, allocated(&scene.egresses["a"])]);
    let status = json!({"egressNode": "n", "egressIP": host(1), "conditions": conditions});
    scene.patch(&egress("a"), &json!({"status": status}));
    assert_eq!(scene.settle(), 0);

    scene.store(&pool("p"), None);
    assert_eq!(scene.settle(), 1);
    let status = &scene.egresses["a"]["status"];
    assert_eq!(status["conditions"][0], assigned);
    assert_eq!(status["egressNode"], "n");
}

#[test]
fn a_grant_of_the_last_leader_cannot_land_once_its_address_is_given_again() {
    let mut scene = scene(&[span(1, 1)], &[]);
    scene.ask("older", Some("elsewhere"), Some(host(9)));
    scene.ask("a", Some("p"), None);
    scene.see_all();
    let mut late = scene.take_writes();
    late.retain(|write| matches!(write.edit, Edit::Grant(_)));
    scene.ask("older", Some("p"), None);
    scene.restart();
    while read(&scene.egresses["older"]).grant.is_none() {
        scene.see_all();
        let writes = scene.take_writes();
        assert!(!writes.is_empty());
        // A grant overtakes all that was sent with it.
        match writes.iter().find(|it| matches!(it.edit, Edit::Grant(_))) {
            Some(grant) => scene.land(grant),
            None => writes.iter().for_each(|write| scene.land(write)),
        }
    }
    scene.land(&late[0]);
    assert_eq!(read(&scene.egresses["a"]).grant, None);
}

#[test]
fn a_refused_grant_is_explained_and_holds_back_no_other() {
    let mut scene = scene(&[span(1, 2)], &[]);
    scene.ask("barred", Some("p"), None);
    scene.ask("b", Some("p"), None);
    scene.restart();
    for _ in 0..8 {
        scene.see_all();
        for write in scene.take_writes() {
            if write.subject == egress("barred") && !matches!(write.edit, Edit::Conditions(_)) {
                scene.report(&write, Outcome::Refused("a webhook says no".into()));
            } else {
                scene.land(&write);
            }
        }
        scene.now += std::time::Duration::from_secs(5);
    }
    assert!(scene.excuse("barred").ends_with("a webhook says no"));
    let other = scene.address("b");
    scene.settle();
    assert_ne!(scene.address("barred"), other);
}

#[test]
fn an_egress_that_cannot_be_served_keeps_its_address_and_closes_its_exit() {
    let mut scene = scene(&[span(1, 1)], &["a", "b"]);
    let spec = json!({"bandwidth": {"rate": "1M", "burst": "1M"}});
    scene.patch(&egress("a"), &json!({"spec": spec}));
    scene.settle();
    assert!(scene.excuse("a").starts_with("spec.bandwidth"));
    assert!(scene.excuse("b").contains("no free address"));

    let mut json = scene.egresses["a"].clone();
    json["spec"]["bandwidth"] = 7.into();
    json["spec"]["appliedTo"] = json!({"podSelector": {}});
    let salvaged = Egress::salvage(Unreadable {
        metadata: serde_json::from_value(json["metadata"].clone()).unwrap(),
        json,
        error: "junk".into(),
    });
    assert!(salvaged.claims(host(1)) && salvaged.granted() == Some(host(1)));
    assert!(salvaged.applied_to.is_some() && salvaged.defect.unwrap().ends_with("junk"));
}
