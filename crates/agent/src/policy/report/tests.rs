use std::io;

use super::*;
use crate::policy::samples::*;

#[derive(Default)]
struct Node {
    index: Index,
    reporter: Reporter,
    number: u64,
}

fn full() -> WriteError {
    io::Error::other("full").into()
}

impl Node {
    fn reporting() -> Self {
        let mut node = Self::default();
        node.index.attach(link(1), occupant("web", 2));
        node.index.attach(link(2), occupant("db", 3));
        node.snapshot(view());
        assert_eq!(node.finish(&[]), "all: 1@1, 2@1");
        node
    }

    fn change(&mut self, change: impl FnOnce(&mut View)) {
        let mut new = self.index.view().clone();
        change(&mut new);
        let delta = self.index.view().changes_to(&new);
        self.number += 1;
        self.reporter.expect(self.number, self.index.view(), &delta);
        self.index.apply(delta);
    }

    fn snapshot(&mut self, new: View) {
        self.change(|view| *view = new);
        self.reporter.restart(self.number);
    }

    fn edit(&mut self, id: u64, generation: i64) {
        let new = policy(id, generation).into();
        self.change(|view| drop(view.policies.insert(PolicyId(id), new)));
    }

    fn remove(&mut self, id: u64) {
        self.change(|view| drop(view.policies.remove(&PolicyId(id))));
    }

    fn write(&mut self, through: u64, failed: &[RowKey]) -> String {
        let failures = Ok(failed.iter().map(|row| (*row, full())).collect());
        let enforcement = Enforcement { through, failures };
        self.reporter.enforced(enforcement, &self.index);
        self.report()
    }

    fn save(&mut self) -> String {
        self.reporter.saved(self.number);
        self.report()
    }

    fn finish(&mut self, failed: &[RowKey]) -> String {
        self.reporter.saved(self.number);
        self.write(self.number, failed)
    }

    fn report(&mut self) -> String {
        let Some(report) = self.reporter.take(self.index.view()) else {
            return "nothing".into();
        };
        let entries = report.policies.into_iter().map(|(PolicyId(id), now)| {
            let Some(now) = now else {
                return format!("{id} gone");
            };
            let failure = now.failure.map(|why| format!(" ({why})"));
            format!("{id}@{}{}", now.generation, failure.unwrap_or_default())
        });
        let scope = if report.complete { "all: " } else { "" };
        format!("{scope}{}", Vec::from_iter(entries).join(", "))
    }
}

#[test]
fn a_change_is_reported_once_it_is_both_in_the_kernel_and_saved() {
    let mut node = Node::reporting();
    node.edit(1, 2);
    assert_eq!(node.write(node.number, &[]), "nothing");
    assert_eq!(node.save(), "1@2");
    node.remove(2);
    assert_eq!(node.save(), "nothing");
    assert_eq!(node.write(node.number, &[]), "2 gone");
    assert_eq!(node.finish(&[]), "nothing");
}

#[test]
fn the_outcome_of_one_generation_does_not_vouch_for_the_next() {
    let mut node = Node::reporting();
    node.edit(1, 2);
    node.edit(2, 2);
    node.edit(1, 3);
    node.save();
    assert_eq!(node.write(node.number - 1, &[]), "2@2");
    assert_eq!(node.write(node.number, &[]), "1@3");
}

#[test]
fn a_generation_is_reported_although_its_rules_keep_changing() {
    let mut node = Node::default();
    node.snapshot(view());
    let mut churn = |generation, peers| {
        let mut new = policy(1, generation);
        new.rules[0].peers = Peers::In(groups(peers));
        node.change(|view| drop(view.policies.insert(PolicyId(1), new.into())));
        node.reporter.saved(node.number - 1);
        node.write(node.number - 1, &[])
    };
    assert_eq!(churn(1, 21), "all: 1@1, 2@1");
    assert_eq!(churn(2, 22), "nothing");
    assert_eq!(churn(2, 23), "1@2");
}

#[test]
fn a_complete_report_does_not_leave_out_a_policy_that_is_still_in_the_kernel() {
    let mut node = Node::default();
    node.snapshot(view());
    node.remove(2);
    node.save();
    assert_eq!(node.write(node.number - 1, &[]), "nothing");
    assert_eq!(node.write(node.number, &[]), "all: 1@1");
}

#[test]
fn a_policy_that_goes_and_returns_is_reported_again() {
    let mut node = Node::reporting();
    node.remove(1);
    node.edit(1, 1);
    assert_eq!(node.finish(&[]), "1@1");
}

#[test]
fn a_snapshot_is_answered_in_full_once_it_is_in_even_if_it_is_empty_or_the_same() {
    let mut node = Node::reporting();
    node.snapshot(view());
    assert_eq!(node.report(), "nothing");
    assert_eq!(node.write(node.number, &[]), "all: 1@1, 2@1");
    node.snapshot(View::default());
    assert_eq!(node.write(node.number, &[]), "nothing");
    assert_eq!(node.save(), "all: ");
}

#[test]
fn a_failed_subject_fails_the_policies_that_apply_to_it_until_a_retry_succeeds() {
    let mut node = Node::reporting();
    let web = [RowKey::Subject(link(1))];
    assert_eq!(node.finish(&web), "1@1 (Pod shop/web: full)");
    assert_eq!(node.finish(&web), "nothing");
    node.edit(1, 2);
    assert_eq!(node.finish(&web), "1@2 (Pod shop/web: full)");
    assert_eq!(node.finish(&[]), "1@2");
}

#[test]
fn a_failed_transaction_fails_the_policies_that_it_carried() {
    let mut node = Node::reporting();
    node.edit(1, 2);
    node.remove(2);
    let carried = [1, 2].map(|id| RowKey::Policy(PolicyId(id)));
    assert_eq!(node.finish(&carried), "1@2 (full), 2@1 (full)");
    assert_eq!(node.finish(&[]), "1@2, 2 gone");
}

#[test]
fn a_member_that_fails_to_go_fails_the_policies_that_had_it_as_a_peer() {
    let mut node = Node::reporting();
    node.change(|view| drop(view.members.remove(&member(101))));
    assert_eq!(node.finish(&[]), "nothing");
    node.change(|view| drop(view.members.remove(&member(102))));
    let failed = [RowKey::Member(member(102))];
    assert_eq!(node.finish(&failed), "2@1 (full)");
    assert_eq!(node.finish(&failed), "nothing");
    assert_eq!(node.finish(&[]), "2@1");
}

#[test]
fn a_failed_resync_fails_every_policy() {
    let mut node = Node::reporting();
    let enforcement = Enforcement {
        through: node.number,
        failures: Err(full()),
    };
    node.reporter.enforced(enforcement, &node.index);
    assert_eq!(node.report(), "1@1 (full), 2@1 (full)");
    assert_eq!(node.finish(&[]), "1@1, 2@1");
}
