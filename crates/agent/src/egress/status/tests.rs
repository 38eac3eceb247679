//! Who says what in a status.

use std::io;
use std::net::{IpAddr, Ipv4Addr};

use MemberState::{Alive, Gone, Lapsed, Silent};
use seine_membership::NoOwner;
use seine_model::MacAddr;
use serde_json::json;

use super::verdict::Verdict;
use super::*;
use crate::egress::report::Standing;

const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(198, 18, 9, 1));

/// Nodes a and b are alive, and `c` is as given.
fn view(c: MemberState, standing: Option<Standing>) -> View {
    let members = [("a", Alive), ("b", Alive), ("c", c)];
    View {
        revision: 1,
        addresses: standing.map(|it| (IP, it)).into_iter().collect(),
        members: members.map(|(name, it)| (name.to_owned(), it)).into(),
    }
}

fn naming(node: &str) -> EgressStatus {
    EgressStatus {
        egress_node: node.to_owned(),
        ..EgressStatus::default()
    }
}

/// Those of a and b that have something to say.
fn speakers(view: &View, egress: &str, source: Source, named: &str) -> String {
    let verdict = |node| Judge::new(node, view).verdict(egress, source, &naming(named));
    let speakers = ["a", "b"]
        .into_iter()
        .filter(|node| verdict(node).is_some());
    speakers.collect()
}

#[test]
fn where_nobody_holds_an_address_one_live_agent_says_so_and_they_share_the_work() {
    let view = view(Gone, Some(Standing::NoOwner(NoOwner::NoneAlive)));
    for source in [Source::Pool(IP), Source::Unallocated] {
        let all = (0..20).map(|number| speakers(&view, &format!("e{number}"), source, "c"));
        let all = std::collections::BTreeSet::from_iter(all);
        assert_eq!(Vec::from_iter(all), ["a", "b"]);
    }
}

#[test]
fn a_static_holder_is_cleared_by_itself_or_once_it_is_dead_or_deleted() {
    let count = |c, named| speakers(&view(c, None), "web", Source::Static(IP), named).len();
    assert_eq!(
        [Alive, Silent, Lapsed, Gone].map(|c| count(c, "c")),
        [0, 0, 0, 1]
    );
    assert_eq!(["deleted", ""].map(|named| count(Silent, named)), [1, 1]);
    for holder in ["a", "b"] {
        assert_eq!(
            speakers(&view(Alive, None), "web", Source::Static(IP), holder),
            holder
        );
    }
}

#[test]
fn an_agent_that_does_not_know_the_members_speaks_only_of_itself() {
    let mut view = view(Gone, None);
    view.members.clear();
    for source in [Source::Static(IP), Source::Pool(IP), Source::Unallocated] {
        let said = ["c", "", "a"].map(|named| speakers(&view, "web", source, named));
        assert_eq!(said, ["", "", "a"]);
    }
    view.addresses.insert(IP, Standing::Pending);
    assert_eq!(speakers(&view, "web", Source::Pool(IP), "a"), "");
}

#[test]
fn a_frozen_holder_that_still_answers_is_no_other_host() {
    let contested = Some(Standing::Contested(MacAddr([2, 0, 0, 0, 0, 1])));
    let verdict = |named| {
        let view = view(Lapsed, contested.clone());
        Judge::new("a", &view).verdict("web", Source::Pool(IP), &naming(named))
    };
    assert_eq!(verdict("c"), None);
    assert!(matches!(verdict(""), Some(Verdict::Contested(IP, _))));
}

#[test]
fn a_static_holder_that_fails_is_not_contradicted() {
    let failing = Verdict::Failing(Source::Static(IP), io::Error::other("no room").into());
    let status = failing.render("c", &naming(""), "now");
    assert_eq!(
        status.conditions[0].message,
        "Node c cannot set the address up: no room"
    );
    let view = view(Alive, None);
    assert_eq!(
        speakers(&view, "web", Source::Static(IP), &status.egress_node),
        ""
    );
}

#[test]
fn a_verdict_keeps_the_controllers_condition_and_is_not_written_twice() {
    let allocated = json!({"type": "IPAllocated", "status": "True", "lastTransitionTime": "t0"});
    let before = serde_json::from_value(json!({"conditions": [allocated]})).unwrap();
    let held = Verdict::Assigned(IP).render("a", &before, "t1");
    assert_eq!([&held.egress_node, &held.egress_ip], ["a", "198.18.9.1"]);
    assert_eq!(held.conditions[0], before.conditions[0]);
    assert_eq!(Verdict::Assigned(IP).render("a", &held, "t2"), held);

    let full = Verdict::NoOwner(NoOwner::AllFull);
    let cleared = full.render("a", &held, "t3");
    assert_eq!([&cleared.egress_node, &cleared.egress_ip], ["", ""]);
    let condition = &cleared.conditions[1];
    assert_eq!(
        [&condition.status, &condition.last_transition_time],
        ["False", "t3"]
    );
    assert_eq!(full.render("b", &cleared, "t4"), cleared);
}

#[test]
fn an_absent_owner_is_reported_unless_its_kernel_may_still_hold_the_address() {
    let view = view(Lapsed, Some(Standing::OwnerAway("c".to_owned())));
    let count = |named| speakers(&view, "web", Source::Pool(IP), named).len();
    assert_eq!(["", "c"].map(count), [1, 0]);
}
