//! When a status is written.

use seine_api::crd::Phase::{Realized, Realizing};

use super::*;

#[test]
fn a_stale_realized_is_replaced_without_delay() {
    let mut scene = Scene::realized(&["a"]);
    scene.edit(&["a"]);
    scene.flush();
    assert_eq!(scene.summary(), (Realizing, 2, 0, 1));
}

#[test]
fn progress_that_is_overtaken_by_the_result_is_never_written() {
    let mut scene = Scene::leading(&NODES);
    for node in NODES {
        scene.flush();
        scene.report(node, Some(1));
    }
    scene.flush();
    assert_eq!(scene.summary(), (Realized, 1, 3, 3));
    assert_eq!(scene.written.len(), 1);
}

#[test]
fn a_condition_keeps_its_time_while_it_holds() {
    let mut scene = Scene::realized(&["a"]);
    let before = scene.status().conditions.clone();
    scene.now += Duration::from_secs(60);
    scene.edit(&[]);
    scene.settle();
    assert_eq!(scene.written.len(), 1);
    assert_eq!(scene.status().conditions, before);
}

#[test]
fn a_standby_writes_nothing() {
    let mut scene = Scene::leading(&["a"]);
    scene.flush();
    scene.statuses.stand_by();
    scene.edit(&[]);
    scene.now += GRACE;
    assert_eq!(scene.take_writes(), []);
    assert_eq!(scene.statuses.next_wake(scene.now), None);
}

#[test]
fn a_late_event_of_its_own_earlier_write_causes_no_other() {
    let mut scene = Scene::realized(&["a"]);
    scene.edit(&["a"]);
    let mut events = Vec::new();
    for _ in [Realizing, Realized] {
        let write = scene.take_writes().remove(0);
        let outcome = scene.apply(&write);
        scene.statuses.landed(write, outcome, scene.now);
        events.push(scene.stored.clone());
        scene.report("a", Some(2));
    }
    assert_eq!(scene.summary(), (Realized, 2, 1, 1));
    for event in events {
        scene.statuses.observe(subject(), Some(event));
        assert_eq!(scene.take_writes(), []);
    }
}

#[test]
fn a_write_that_an_edit_overtakes_is_made_again_for_the_new_generation() {
    let mut scene = Scene::leading(&[]);
    let write = scene.take_writes().remove(0);
    scene.edit(&[]);
    assert_eq!(scene.take_writes(), []);
    let outcome = scene.apply(&write);
    assert_eq!(outcome, Outcome::Outdated);
    scene.statuses.landed(write, outcome, scene.now);
    scene.flush();
    assert_eq!(scene.summary(), (Realized, 2, 0, 0));
}

#[test]
fn writes_are_bounded_and_those_that_fail_wait_behind_the_others() {
    let mut scene = Scene::realized(&["a"]);
    for number in 0..20 {
        let name = GroupName {
            namespace: None,
            name: number.to_string().into(),
        };
        let statuses = &mut scene.statuses;
        statuses.observe(Subject::Group(name.clone()), Some(scene.stored.clone()));
        statuses.set_group_standing(name, Some(GroupStanding::Computed));
    }
    let first = scene.take_writes();
    assert_eq!(first.len(), 16);
    scene.edit(&["a"]);
    assert_eq!(scene.take_writes(), []);
    for write in first {
        let refused = Outcome::Failed("refused".to_owned());
        scene.statuses.landed(write, refused, scene.now);
    }

    let second = scene.take_writes();
    assert_eq!((second.len(), &second[0].subject), (5, &subject()));
    scene.now = scene.statuses.next_wake(scene.now).unwrap();
    assert_eq!(scene.take_writes().len(), 11);
}
