//! What holds for any cluster and any order of updates.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use fastrand::Rng;
use seine_model::policy::{Action, Direction, Peers, PodId, PolicyName, PortRange, Rank, View};
use seine_model::{DualStack, Exit, Family, Frontend, Protocol};
use seine_policy::arbitrary::{Generator, Site, SiteNode, SitePod, SiteService};
use seine_policy::reference::Cluster;
use seine_policy::{GroupName, GroupStanding, Index, Input, Name, Standing};

use crate::build::{addresses, cidrs};
use crate::verdict::judge;

/// The last never has an object.
const NODES: [&str; 3] = ["node1", "node2", "node3"];

fn site() -> Site {
    let node = |n: usize| SiteNode {
        name: NODES[n - 1].into(),
        addresses: vec![format!("192.168.0.{n}").parse().unwrap()],
        pod_cidrs: cidrs(n),
    };
    let pod = |(n, host): (usize, usize)| SitePod {
        node: NODES[n - 1].into(),
        addresses: addresses(&format!("10.0.{n}.{host} fd00:0:0:{n}::{host}")),
    };
    let service = |frontends: &[(&str, Protocol, &str)]| SiteService {
        frontends: Vec::from_iter(frontends.iter().map(|&(address, protocol, endpoint)| {
            let address = address.parse().unwrap();
            (Frontend { address, protocol }, endpoint.parse().unwrap())
        })),
    };
    let outside = [
        "192.168.0.1",
        "192.168.0.2",
        "10.0.1.1",
        "203.0.113.255",
        "2001:db8::1",
    ];
    Site {
        nodes: [1, 2].map(node).into(),
        pods: [(1, 2), (1, 3), (1, 4), (2, 2), (2, 3), (2, 4)]
            .map(pod)
            .into(),
        outside: outside.map(|text| text.parse().unwrap()).into(),
        services: vec![
            service(&[
                ("10.96.0.1:80", Protocol::Tcp, "10.0.1.2:81"),
                ("[fd96::1]:80", Protocol::Tcp, "[fd00:0:0:1::2]:81"),
            ]),
            service(&[("10.96.0.2:53", Protocol::Udp, "10.0.2.3:80")]),
        ],
        ports: vec![80, 81, 443],
        source_ports: PortRange::new(1000, 1009).unwrap(),
    }
}

/// The generator's edits, and what no real site could follow: objects vanish, Pods move and take
/// each other's addresses, and agents say anything.
struct Upheaval {
    generator: Generator,
    rng: Rng,
    pod_ids: Vec<PodId>,
}

impl Upheaval {
    fn new(seed: u64) -> Self {
        let generator = Generator::new(seed, site());
        Self {
            pod_ids: (0..site().pods.len())
                .map(|n| generator.pod_id(n))
                .collect(),
            generator,
            rng: Rng::with_seed(!seed),
        }
    }

    fn next(&mut self) -> Input {
        if self.rng.u8(..6) == 0 {
            return self.generator.egress_edit();
        }
        if self.rng.u8(..6) == 0 {
            let pods = (0..self.rng.u8(..4)).map(|_| {
                let id = self.pod_ids[self.rng.usize(..self.pod_ids.len())];
                (id, self.addresses())
            });
            return Input::Attachments {
                pods: pods.collect(),
                node: self.node(),
                complete: self.rng.u8(..4) == 0,
            };
        }
        match (self.generator.edit(), self.rng.u8(..8)) {
            (input, 0) => removal(&input),
            (Input::Node(name, Some(mut node)), 1..=3) => {
                node.pod_cidrs = cidrs(self.rng.usize(1..=2));
                node.addresses.extend(self.addresses().iter());
                Input::Node(name, Some(node))
            }
            (Input::Service(name, Some(mut service)), 1..=3) => {
                service.frontends.pop();
                Input::Service(name, Some(service))
            }
            (Input::Pod(name, Some(mut pod)), choice @ 1..=6) => {
                pod.terminating = self.rng.bool();
                pod.created = self.rng.i64(0..2);
                match choice {
                    1 => pod.node = self.node(),
                    2 => pod.id = PodId::of(&name.namespace, &name.name, "2"),
                    _ => pod.addresses = self.addresses(),
                }
                Input::Pod(name, Some(pod))
            }
            (input, _) => input,
        }
    }

    fn node(&mut self) -> Name {
        NODES[[0, 0, 1, 1, 2][self.rng.usize(..5)]].into()
    }

    fn addresses(&mut self) -> DualStack<IpAddr> {
        let (n, host) = (self.rng.u8(1..=2), self.rng.u8(2..=4));
        let both = addresses(&format!("10.0.{n}.{host} fd00:0:0:{n}::{host}"));
        both.iter().filter(|_| self.rng.u8(..4) > 0).collect()
    }
}

fn removal(input: &Input) -> Input {
    match input.clone() {
        Input::Namespace(name, _) => Input::Namespace(name, None),
        Input::Pod(name, _) => Input::Pod(name, None),
        Input::Node(name, _) => Input::Node(name, None),
        Input::Service(name, _) => Input::Service(name, None),
        Input::Tier(name, _) => Input::Tier(name, None),
        Input::Group(name, _) => Input::Group(name, None),
        Input::Policy(name, _) => Input::Policy(name, None),
        Input::Egress(name, _) => Input::Egress(name, None),
        Input::Attachments { node, .. } => Input::Attachments {
            node,
            complete: true,
            pods: BTreeMap::new(),
        },
    }
}

/// The last word on each object, by a text that names it.
#[derive(Default)]
struct Latest(BTreeMap<String, Input>);

impl Latest {
    fn note(&mut self, input: &Input) {
        let name = format!("{:?}", removal(input));
        match (self.0.get_mut(&name), input) {
            (
                Some(Input::Attachments { pods: all, .. }),
                Input::Attachments {
                    complete: false,
                    pods,
                    ..
                },
            ) => all.extend(pods),
            _ => drop(self.0.insert(name, input.clone())),
        }
    }

    fn shuffled(&self, rng: &mut Rng) -> Vec<Input> {
        let mut inputs = Vec::from_iter(self.0.values().cloned());
        rng.shuffle(&mut inputs);
        inputs
    }
}

/// Knows only what a controller would: snapshots, deltas, and the standings that `Settled` names.
#[derive(Default)]
struct Observer {
    index: Index,
    views: BTreeMap<Name, View>,
    waiting: Vec<Name>,
    standings: BTreeMap<PolicyName, Standing>,
    groups: BTreeMap<GroupName, GroupStanding>,
}

impl Observer {
    fn of(inputs: Vec<Input>) -> Self {
        let mut observer = Self::default();
        inputs.into_iter().for_each(|i| observer.index.update(i));
        observer.settle();
        observer.catch_up();
        observer
    }

    fn settle(&mut self) {
        let settled = self.index.settle();
        self.waiting = settled.nodes;
        for name in settled.policies {
            self.standings.remove(&name);
            self.standings
                .extend(self.index.standing(&name).map(|s| (name, s)));
        }
        for name in settled.groups {
            self.groups.remove(&name);
            self.groups
                .extend(self.index.group_standing(&name).map(|s| (name, s)));
        }
    }

    fn follow(&mut self, node: &Name) {
        self.waiting.retain(|waiting| waiting != node);
        self.views.insert(node.clone(), self.index.follow(node));
    }

    fn unfollow(&mut self, node: &Name) {
        self.waiting.retain(|waiting| waiting != node);
        self.index.unfollow(node);
        self.views.remove(node);
    }

    fn take(&mut self, node: &Name) {
        let delta = self.index.take_delta(node);
        assert_eq!(delta.is_some(), self.waiting.contains(node));
        self.waiting.retain(|waiting| waiting != node);
        if let Some(delta) = delta {
            let view = self.views.get_mut(node).unwrap();
            let before = view.clone();
            view.apply(delta.clone());
            assert_ne!(before, *view, "a delta changed nothing");
            assert_eq!(delta, before.changes_to(view), "a delta is not the least");
        }
    }

    fn catch_up(&mut self) {
        for node in NODES.map(Name::from) {
            match self.views.contains_key(&node) {
                true => self.take(&node),
                false => self.follow(&node),
            }
        }
    }

    /// An update, and at random whatever else a controller might do before the next.
    fn step(&mut self, input: Input, rng: &mut Rng) {
        for _ in 0..[1, 1, 1, 2][rng.usize(..4)] {
            self.index.update(input.clone());
        }
        if rng.bool() {
            self.settle();
        }
        let node = NODES[rng.usize(..NODES.len())].into();
        match rng.u8(..24) {
            0 | 1 => self.follow(&node),
            2 => self.unfollow(&node),
            3..=12 => self.take(&node),
            _ => {}
        }
    }
}

fn assert_holds_only_what_applies(view: &View) {
    let rules = || view.policies.values().flat_map(|policy| &policy.rules);
    let applied_to = BTreeSet::from_iter(rules().flat_map(|rule| rule.applied_to.iter()));
    let peers = BTreeSet::from_iter(rules().flat_map(|rule| match &rule.peers {
        Peers::Any => &[][..],
        Peers::In(groups) => groups,
    }));
    for rule in rules() {
        assert!(view.pods.values().any(|p| p.selection.is_subject_to(rule)));
    }
    for groups in view.members.values() {
        assert!(!groups.is_empty() && groups.iter().all(|id| peers.contains(id)));
    }
    for pod in view.pods.values() {
        assert!(
            pod.selection
                .groups
                .iter()
                .all(|id| applied_to.contains(id))
        );
    }
}

fn assert_has_the_reference_exits(view: &View, cluster: &Cluster) {
    assert_eq!(view.restricted, cluster.is_restricted());
    for (id, pod) in &view.pods {
        assert_eq!(pod.selection.exits, cluster.exits(*id), "{}", pod.name);
    }
}

#[test]
fn any_order_of_updates_gives_what_a_rebuild_does() {
    let mut exits = BTreeMap::<_, u32>::new();
    for seed in 0..40 {
        println!("seed {seed}");
        let (mut upheaval, mut rng) = (Upheaval::new(seed), Rng::with_seed(seed));
        let (mut observer, mut latest) = (Observer::of(Vec::new()), Latest::default());
        let mut cluster = Cluster::default();
        let mut inputs = upheaval.generator.cluster();
        inputs.extend(upheaval.generator.egresses());
        for _ in 0..15 {
            inputs.extend((0..rng.usize(1..16)).map(|_| upheaval.next()));
            rng.shuffle(&mut inputs);
            for input in inputs.drain(..) {
                latest.note(&input);
                cluster.update(input.clone());
                observer.step(input, &mut rng);
            }
            observer.settle();
            observer.catch_up();

            let rebuilt = Observer::of(latest.shuffled(&mut rng));
            assert_eq!(observer.views, rebuilt.views);
            assert_eq!(observer.standings, rebuilt.standings);
            assert_eq!(observer.groups, rebuilt.groups);
            for view in observer.views.values() {
                assert_holds_only_what_applies(view);
                assert_has_the_reference_exits(view, &cluster);
                for pod in view.pods.values() {
                    let exit = pod.selection.exits.get(Family::V4);
                    let is_open = exit.map(|exit| matches!(exit, Exit::Address(_)));
                    *exits.entry(is_open).or_default() += 1;
                }
            }
            for standing in observer.standings.values() {
                let mut views = standing.span.iter().map(|node| &observer.views[node]);
                assert!(views.all(|view| view.policies.contains_key(&standing.id)));
            }
        }

        for input in latest.shuffled(&mut rng) {
            observer.step(removal(&input), &mut rng);
        }
        observer.settle();
        observer.catch_up();
        assert!(observer.views.values().all(|view| *view == View::default()));
        assert!(observer.standings.is_empty() && observer.groups.is_empty());
        for node in NODES {
            observer.unfollow(&node.into());
        }
        // The debug form shows every field, so nothing can stay behind unseen.
        let (emptied, new) = (observer.index, Index::default());
        assert_eq!(format!("{emptied:?}"), format!("{new:?}"));
    }
    // None, closed and open, of about 3,000.
    let common = exits.values().filter(|count| **count > 200);
    assert_eq!(common.count(), 3, "{exits:?}");
}

/// How often each outcome came up.
fn compare_verdicts(edit: fn(&mut Upheaval) -> Input) -> BTreeMap<(Direction, &'static str), u32> {
    let mut outcomes = BTreeMap::new();
    for seed in 0..80 {
        let mut upheaval = Upheaval::new(seed);
        let (mut observer, mut cluster) = (Observer::default(), Cluster::default());
        let mut inputs = upheaval.generator.cluster();
        for _ in 0..5 {
            for input in inputs {
                cluster.update(input.clone());
                observer.index.update(input);
            }
            observer.settle();
            observer.catch_up();
            for _ in 0..30 {
                let connection = upheaval.generator.connection();
                let expected = cluster.judge(&connection);
                let found = judge(observer.views.values(), &connection);
                assert_eq!(found, expected, "seed {seed}: {connection:?}");

                let sides = [
                    (Direction::Egress, connection.from, expected.egress),
                    (Direction::Ingress, connection.to, expected.ingress),
                ];
                for (direction, _, verdict) in sides.into_iter().filter(|side| side.1.is_some()) {
                    let decided = verdict.decided.map_or("no rule", |rule| match rule.rank {
                        Rank::Kubernetes => "Kubernetes",
                        Rank::Isolation => "isolation",
                        _ => rule.action.name(),
                    });
                    let passed = verdict.passed.map(|_| Action::Pass.name());
                    for outcome in passed.into_iter().chain([decided]) {
                        *outcomes.entry((direction, outcome)).or_default() += 1;
                    }
                }
            }
            inputs = (0..8).map(|_| edit(&mut upheaval)).collect();
        }
    }
    outcomes
}

#[test]
fn a_view_gives_the_reference_verdict_and_every_outcome_is_common() {
    let outcomes = compare_verdicts(|upheaval| upheaval.generator.edit());
    println!("{outcomes:?}");
    assert_eq!(outcomes.len(), 14, "seven in each direction");
    // Of about 9,000 in each direction.
    assert!(outcomes.values().all(|count| *count > 250));
}

#[test]
fn a_view_gives_the_reference_verdict_while_addresses_change_hands() {
    assert_eq!(compare_verdicts(Upheaval::next).len(), 14);
}
