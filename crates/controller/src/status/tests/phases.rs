//! Which status is right.

use seine_api::crd::Phase::{Failed, Pending, Realized, Realizing};

use super::*;

fn words(condition: &Condition) -> [&str; 3] {
    [&condition.type_, &condition.status, &condition.reason]
}

fn fqdn() -> Defect {
    Defect {
        field: "spec.egress[0].to[0].fqdn".to_owned(),
        reason: "not supported".to_owned(),
    }
}

#[test]
fn an_empty_span_is_realized() {
    let mut scene = Scene::leading(&[]);
    assert_eq!(scene.settle(), (Realized, 1, 0, 0));
    let [realizable] = &scene.status().conditions[..] else {
        panic!("one condition");
    };
    assert_eq!(words(realizable), ["Realizable", "True", ""]);
    assert_eq!(realizable.last_transition_time, "1970-01-01T00:00:06Z");
}

#[test]
fn realized_needs_this_generation_from_every_node_of_the_span() {
    let mut scene = Scene::realized(&["a", "b"]);
    scene.edit(&["a", "b"]);
    scene.report("a", Some(2));
    scene.report("c", Some(2));
    assert_eq!(scene.settle(), (Realizing, 2, 1, 2));
    scene.report("b", Some(2));
    assert_eq!(scene.settle(), (Realized, 2, 2, 2));
}

#[test]
fn reports_of_an_earlier_object_of_that_name_do_not_count() {
    let mut scene = Scene::realized(&["a"]);
    scene.standing.id = PolicyId(8);
    scene.restand();
    scene.report("a", Some(1));
    assert_eq!(scene.settle(), (Realizing, 1, 0, 1));
}

#[test]
fn one_nodes_failure_fails_it_at_once_and_an_edit_recovers() {
    let mut scene = Scene::leading(&["a", "b"]);
    scene.fail("b", 1, "the table is full");
    assert_eq!(scene.settle(), (Failed, 1, 0, 2));
    let failure = &scene.status().conditions[1];
    let reason = "NetworkPolicyRealizationFailedOnNode";
    assert_eq!(words(failure), ["RealizationFailure", "True", reason]);
    assert_eq!(failure.message, "1 Node failed. b: the table is full");

    scene.edit(&["a"]);
    assert_eq!(scene.settle(), (Realizing, 2, 0, 1));
    assert_eq!(scene.status().conditions.len(), 1);
}

#[test]
fn a_long_reason_is_cut_and_hides_no_other_node() {
    let mut scene = Scene::leading(&["a", "b"]);
    scene.fail("a", 1, &"é".repeat(1 << 20));
    scene.fail("b", 1, "full");
    scene.settle();
    let message = &scene.status().conditions[1].message;
    assert!(message.len() < 600 && message.ends_with("...; b: full"));
}

#[test]
fn defects_fail_it_and_name_the_fields() {
    let mut scene = Scene::realized(&["a"]);
    scene.set_problem(Problem::Defects(vec![fqdn(); 1000]));
    assert_eq!(scene.settle(), (Failed, 1, 1, 1));
    let condition = &scene.status().conditions[0];
    let expected = ["Realizable", "False", "NetworkPolicyInvalid"];
    assert_eq!(words(condition), expected);
    assert!(condition.message.starts_with(&fqdn().field));
    assert!(condition.message.len() <= 2048);
}

#[test]
fn an_unsupported_group_leaves_it_pending() {
    let mut scene = Scene::leading(&["a"]);
    scene.set_problem(Problem::AppliedToUnsupportedGroup(GroupName {
        namespace: Some("shop".into()),
        name: "everyone".into(),
    }));
    assert_eq!(scene.settle(), (Pending, 1, 0, 0));
    let reason = "NetworkPolicyAppliedToUnsupportedGroup";
    let condition = &scene.status().conditions[0];
    assert_eq!(words(condition), ["Realizable", "False", reason]);
}

#[test]
fn a_groups_condition_says_why_its_members_are_unknown() {
    let too_deep = GroupStanding::NestedTooDeep("child".into());
    for (standing, status, reason) in [
        (GroupStanding::Computed, "True", ""),
        (too_deep, "False", "ChildGroupsNestingExceeded"),
        (GroupStanding::Defective(fqdn()), "False", "GroupInvalid"),
    ] {
        let conditions = render::group(&standing, &[], SystemTime::now()).conditions;
        let expected = ["GroupMembersComputed", status, reason];
        assert_eq!(words(&conditions[0]), expected);
    }
}

#[test]
fn a_report_outlives_its_stream_until_a_complete_one_replaces_it() {
    let mut scene = Scene::realized(&["a"]);
    scene.disconnect("a");
    assert_eq!(scene.settle(), (Realized, 1, 1, 1));
    scene.connect("a", None);
    assert_eq!(scene.settle(), (Realizing, 1, 0, 1));
}

#[test]
fn a_report_does_not_outlive_its_node() {
    let mut scene = Scene::realized(&["a"]);
    scene.disconnect("a");
    scene.statuses.ledger.node_deleted(&"a".into());
    scene.statuses.ledger.node_added(&"a".into());
    assert_eq!(scene.settle(), (Realizing, 1, 0, 1));
}

#[test]
fn a_node_that_an_edit_removes_is_awaited_until_its_rules_are_out_or_it_is_deleted() {
    let mut scene = Scene::realized(&["a", "b", "c"]);
    scene.disconnect("c");
    scene.edit(&["a"]);
    scene.report("a", Some(2));
    scene.send("b", false);
    assert_eq!(scene.settle(), (Realizing, 2, 1, 1));
    scene.report("b", None);
    assert_eq!(scene.settle(), (Realizing, 2, 1, 1));
    scene.statuses.ledger.node_deleted(&"c".into());
    assert_eq!(scene.settle(), (Realized, 2, 1, 1));
}

#[test]
fn a_node_that_cannot_remove_the_rules_fails_it() {
    let mut scene = Scene::realized(&["a"]);
    scene.edit(&[]);
    scene.send("a", false);
    scene.fail("a", 1, "stuck");
    assert_eq!(scene.settle(), (Failed, 2, 0, 0));
}

#[test]
fn a_node_that_was_never_sent_the_rules_is_not_awaited() {
    let mut scene = Scene::leading(&["a"]);
    scene.edit(&[]);
    assert_eq!(scene.settle(), (Realized, 2, 0, 0));
}

#[test]
fn a_node_that_leaves_without_an_edit_is_forgotten_and_must_report_anew() {
    let mut scene = Scene::realized(&["a", "b"]);
    scene.disconnect("b");
    scene.respan(&[]);
    scene.send("a", false);
    assert_eq!(scene.settle(), (Realized, 1, 0, 0));
    // It was on its way when the removal was sent.
    scene.report("a", Some(1));
    scene.respan(&["a", "b"]);
    assert_eq!(scene.settle(), (Realizing, 1, 0, 2));
}

#[test]
fn a_leave_and_return_that_the_node_never_hears_of_change_nothing() {
    let mut scene = Scene::realized(&["a"]);
    scene.respan(&[]);
    scene.settle();
    scene.respan(&["a"]);
    assert_eq!(scene.settle(), (Realized, 1, 1, 1));
}

#[test]
fn a_change_of_leader_writes_nothing_even_if_an_agent_stays_away() {
    let mut scene = Scene::realized(&["a", "b"]).successor();
    scene.statuses.lead(scene.now);
    scene.settle();
    scene.connect("a", Some(1));
    scene.settle();
    scene.now += GRACE;
    scene.settle();
    assert_eq!(scene.written, []);
    scene.connect("b", None);
    assert_eq!(scene.settle(), (Realizing, 1, 1, 2));
}

#[test]
fn a_new_leader_keeps_a_failure_only_while_it_waits_for_reports() {
    let mut first = Scene::leading(&["a"]);
    first.fail("a", 1, "full");
    first.settle();
    let mut scene = first.successor();
    scene.statuses.lead(scene.now);
    assert_eq!(scene.settle(), (Failed, 1, 0, 1));
    scene.now += GRACE;
    assert_eq!(scene.settle(), (Realizing, 1, 0, 1));
}

#[test]
fn a_new_leader_presumes_nothing_of_a_later_generation_or_a_larger_span() {
    let first = Scene::realized(&["a"]);
    let mut edited = first.successor();
    edited.edit(&["a"]);
    edited.statuses.lead(edited.now);
    assert_eq!(edited.settle(), (Realizing, 2, 0, 1));

    let mut grown = first.successor();
    grown.respan(&["a", "b"]);
    grown.statuses.lead(grown.now);
    grown.connect("a", Some(1));
    grown.now += GRACE;
    assert_eq!(grown.settle(), (Realizing, 1, 1, 2));
}

#[test]
fn a_new_leader_awaits_the_node_that_its_predecessor_did() {
    let mut first = Scene::realized(&["a", "b"]);
    let mut standby = first.successor();
    first.disconnect("b");
    first.edit(&["a"]);
    first.report("a", Some(2));
    first.settle();
    standby.stored.status = first.stored.status.clone();
    standby.edit(&["a"]);
    // Only the one that saw the edit knows that `c` has nothing to do with it.
    let mut restarted = first.successor();
    restarted.statuses.lead(restarted.now);
    restarted.connect("c", None);
    standby.statuses.lead(standby.now);

    for mut scene in [standby, restarted] {
        scene.connect("a", Some(2));
        scene.now += GRACE;
        assert_eq!(scene.settle(), (Realizing, 2, 1, 1));
        scene.connect("b", None);
        assert_eq!(scene.settle(), (Realized, 2, 1, 1));
    }
}

#[test]
fn a_status_that_someone_overwrote_is_repaired() {
    let realized = Scene::realized(&["a"]).stored.status;
    let mut scene = Scene::leading(&["a"]);
    for overwritten in [realized, None] {
        scene.stored.status = overwritten;
        scene.store();
        assert_eq!(scene.settle(), (Realizing, 1, 0, 1));
    }
}
