use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use seine_model::policy::PolicyId;
use seine_model::{DesiredState, Exit, Family};

use super::*;
use crate::policy::samples::*;

fn show(index: &mut Index, view: &View) -> Vec<Update> {
    index.apply(index.view().changes_to(view))
}

fn showing(restricted: bool, fail_open: bool) -> Index {
    let mut index = Index::new(fail_open);
    let mut view = view();
    view.restricted = restricted;
    show(&mut index, &view);
    index
}

fn subject(index: &mut Index, pod: Identity, host: u8) -> Subject {
    let mut occupant = occupant("", host);
    occupant.pod = pod;
    match index.attach(link(1), occupant) {
        Some(Update::Subject(_, Some(subject))) => subject,
        other => panic!("{other:?}"),
    }
}

fn open() -> Subject {
    Subject::Selected(Selection::default())
}

#[test]
fn a_links_pod_is_found_by_uid_else_by_name_else_by_address() {
    let index = &mut showing(true, false);
    let web = Subject::Selected(pod("web", 2, 1).selection);
    let with_uid = |uid: Option<&str>| {
        let mut pod = identity("web");
        pod.uid = uid.map(str::to_owned);
        Identity::Named(pod)
    };
    assert_eq!(subject(index, with_uid(Some("uid")), 9), web);
    assert_eq!(subject(index, with_uid(None), 9), web);
    assert_eq!(subject(index, Identity::Lost, 2), web);
    assert_eq!(subject(index, with_uid(Some("old")), 2), Subject::Isolated);
    assert_eq!(subject(index, Identity::Nameless, 2), Subject::Isolated);

    let mut twice = view();
    twice.pods.insert(pod_id("twin"), pod("twin", 2, 2));
    show(index, &twice);
    assert_eq!(subject(index, Identity::Lost, 2), Subject::Isolated);
}

#[test]
fn an_unlisted_pod_is_open_only_without_policies_or_by_the_operators_choice() {
    let unlisted = |mut index| subject(&mut index, Identity::Named(identity("new")), 9);
    assert_eq!(unlisted(showing(true, false)), Subject::Isolated);
    assert_eq!(unlisted(showing(false, false)), open());
    assert_eq!(unlisted(showing(true, true)), open());
}

#[test]
fn failing_open_without_a_view_gives_rows_to_new_links_alone() {
    let mut index = Index::new(true);
    assert_eq!(index.attach(link(2), occupant("db", 3)), None);
    assert_eq!(index.admission(None, false), Admission::WaitThenFail);
    assert!(index.fail_open());
    let web = identity("web");
    assert_eq!(index.admission(Some(&web), false), Admission::Proceed);
    assert_eq!(subject(&mut index, Identity::Named(web), 2), open());
    assert_eq!(index.detach(link(2)), None);

    let mut strict = Index::new(false);
    assert!(!strict.fail_open() && !strict.may_write());
}

#[test]
fn only_an_unlisted_pod_waits_and_it_fails_only_where_a_policy_may_select_it() {
    use Admission::*;
    for (restricted, fail_open, connected, expected) in [
        (true, false, true, WaitThenFail),
        (true, false, false, WaitThenFail),
        (true, true, true, WaitThenProceed),
        (true, true, false, Proceed),
        (false, false, true, WaitBriefly),
        (false, false, false, Proceed),
    ] {
        let index = showing(restricted, fail_open);
        assert_eq!(index.admission(Some(&identity("new")), connected), expected);
        assert_eq!(index.admission(Some(&identity("web")), connected), Proceed);
        assert_eq!(index.admission(None, connected), Proceed);
    }
}

#[test]
fn a_pod_with_two_sandboxes_has_the_newer_ones_addresses() {
    let mut index = showing(true, false);
    let mut newer = occupant("web", 8);
    newer.serial = 1;
    index.attach(link(1), newer);
    index.attach(link(2), occupant("web", 2));
    let expected = [(pod_id("web"), addresses(8))].into();
    assert_eq!(index.attachments(), expected);
    assert!(index.lags_behind(link(1)) && !index.lags_behind(link(2)));
    index.detach(link(2));
    assert_eq!(index.attachments(), expected);
}

#[test]
fn other_pods_addresses_are_barred_only_while_no_stream_is_up() {
    let (index, web) = (showing(true, false), identity("web"));
    let advice = index.advice(Some(&web), false);
    assert_eq!(advice.own, addresses(2));
    assert_eq!(advice.barred, [address(3)].into());
    assert!(index.advice(Some(&web), true).barred.is_empty());
}

#[test]
fn a_change_gives_its_own_rows_and_no_others() {
    let mut index = showing(true, false);
    index.attach(link(1), occupant("web", 2));
    index.attach(link(2), occupant("db", 3));
    assert_eq!(show(&mut index, &view()), []);
    let mut new = view();
    new.members.remove(&member(101));
    new.pods.remove(&pod_id("db"));
    let isolated = Update::Subject(link(2), Some(Subject::Isolated));
    let expected = [Update::Member(member(101), None), isolated];
    assert_eq!(show(&mut index, &new), expected);
}

#[derive(Clone, Debug)]
enum Step {
    Show(View),
    Attach(u8, Occupant),
    Detach(u8),
}

fn step() -> impl Strategy<Value = Step> {
    let name = || prop::sample::select(vec!["a", "b", "c"]);
    let view = (
        any::<bool>(),
        prop::collection::btree_map(1..4_u64, 1..3_i64, 0..3),
        prop::collection::btree_map(1..4_u8, 11..14_u64, 0..3),
        prop::collection::btree_map(name(), (1..4_u8, 1..4_u64), 0..3),
    );
    let view = view.prop_map(|(restricted, policies, members, pods)| View {
        restricted,
        policies: (policies.into_iter())
            .map(|(n, generation)| (PolicyId(n), policy(n, generation).into()))
            .collect(),
        members: (members.into_iter())
            .map(|(host, group)| (member(host), groups(group)))
            .collect(),
        pods: (pods.into_iter())
            .map(|(name, (host, group))| (pod_id(name), pod(name, host, group)))
            .collect(),
    });
    let occupant = (name(), 1..4_u8, 0..4).prop_map(|(name, host, known_by)| {
        let mut occupant = occupant(name, host);
        match (known_by, &mut occupant.pod) {
            (0, pod) => *pod = Identity::Lost,
            (1, Identity::Named(pod)) => pod.uid = None,
            _ => {}
        }
        occupant
    });
    prop_oneof![
        view.prop_map(Step::Show),
        (0..4_u8, occupant).prop_map(|(n, occupant)| Step::Attach(n, occupant)),
        (0..4_u8).prop_map(Step::Detach),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_rows_after_any_history_are_those_of_a_fresh_start(
        steps in prop::collection::vec(step(), 0..30),
    ) {
        let (mut index, mut rows) = (Index::new(false), DesiredState::default());
        for step in steps {
            let updates = match step {
                Step::Show(view) => show(&mut index, &view),
                Step::Attach(n, occupant) => Vec::from_iter(index.attach(link(n), occupant)),
                Step::Detach(n) => Vec::from_iter(index.detach(link(n))),
            };
            for update in updates {
                rows.update(update);
            }

            let (mut fresh, mut expected) = (Index::new(false), DesiredState::default());
            for (link, state) in &index.links {
                fresh.attach(*link, state.occupant.clone());
            }
            if index.has_view() {
                for update in show(&mut fresh, index.view()) {
                    expected.update(update);
                }
            }
            prop_assert_eq!(&rows, &expected);
            prop_assert_eq!(index.attachments(), fresh.attachments());
        }
    }
}

#[test]
fn a_change_of_a_pods_exits_alone_changes_its_row() {
    let mut index = showing(true, false);
    index.attach(link(1), occupant("web", 2));
    let mut changed = view();
    let selection = &mut changed.pods.get_mut(&pod_id("web")).unwrap().selection;
    selection.exits = [Exit::Closed(Family::V4)].into_iter().collect();
    let row = Update::Subject(link(1), Some(Subject::Selected(selection.clone())));
    assert_eq!(show(&mut index, &changed), [row]);
}
