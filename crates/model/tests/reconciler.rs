//! The reconciler's rules, against writers that are plain tables.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use seine_model::*;

type Journal = Rc<RefCell<Vec<(&'static str, RowKey)>>>;

struct Table {
    name: &'static str,
    rows: DesiredState,
    refusing: BTreeSet<RowKey>,
    unreadable: bool,
    journal: Journal,
}

fn row_of(state: &DesiredState, key: RowKey) -> Option<Update> {
    match key {
        RowKey::Node => state.node.clone().map(|node| Update::Node(Box::new(node))),
        RowKey::Peer(cidr) => Some(Update::Peer(cidr, state.peers.get(&cidr).copied())),
        RowKey::EgressIp(address) => Some(Update::EgressIp(
            address,
            state.egress_ips.get(&address).cloned(),
        )),
        RowKey::Exemption(net) => Some(Update::Exemption(net, state.exemptions.contains(&net))),
        RowKey::Member(member) => Some(Update::Member(
            member,
            state.policy.members.get(&member).cloned(),
        )),
        RowKey::Policy(id) => Some(Update::Policy(id, state.policy.policies.get(&id).cloned())),
        RowKey::Subject(link) => Some(Update::Subject(
            link,
            state.policy.subjects.get(&link).cloned(),
        )),
        RowKey::Pod(link) => Some(Update::Pod(link, state.pods.get(&link).cloned())),
        RowKey::Service(frontend) => Some(Update::Service(
            frontend,
            state.services.get(&frontend).cloned(),
        )),
        RowKey::NodePortAddress(address) => Some(Update::NodePortAddress(
            address,
            state.node_port_addresses.contains(&address),
        )),
        RowKey::LocalPort(frontend) => Some(Update::LocalPort(
            frontend,
            state.local_ports.get(&frontend).copied(),
        )),
    }
}

fn keys(state: &DesiredState) -> impl Iterator<Item = RowKey> {
    Kind::ALL.into_iter().flat_map(|kind| state.rows(kind))
}

impl Writer for Table {
    fn apply(&mut self, state: &DesiredState, rows: &[RowKey]) -> Vec<Failure> {
        let mut failures = Vec::new();
        for &row in rows {
            self.journal.borrow_mut().push((self.name, row));
            if self.refusing.contains(&row) {
                failures.push(Failure {
                    row,
                    error: io::Error::other("refused").into(),
                });
            } else if let Some(update) = row_of(state, row) {
                self.rows.update(update);
            }
        }
        failures
    }

    fn resync(&mut self, state: &DesiredState, kind: Kind) -> Result<Vec<RowKey>, WriteError> {
        if self.unreadable {
            return Err(io::Error::other("unreadable").into());
        }
        let differs =
            |key: &RowKey| key.kind() == kind && row_of(state, *key) != row_of(&self.rows, *key);
        Ok(keys(state)
            .chain(keys(&self.rows))
            .filter(differs)
            .collect())
    }
}

struct Bed {
    reconciler: Reconciler,
    host: Table,
    datapath: Table,
    journal: Journal,
    now: Instant,
}

impl Bed {
    fn new() -> Self {
        let journal = Journal::default();
        let table = |name| Table {
            name,
            rows: DesiredState::default(),
            refusing: BTreeSet::new(),
            unreadable: false,
            journal: journal.clone(),
        };
        Self {
            reconciler: Reconciler::default(),
            host: table("host"),
            datapath: table("datapath"),
            journal,
            now: Instant::now(),
        }
    }

    fn running() -> Self {
        let mut bed = Self::new();
        bed.start(&Kind::ALL);
        bed.pass();
        bed
    }

    /// A new process, on whatever the tables hold.
    fn start(&mut self, in_sync: &[Kind]) {
        self.reconciler = Reconciler::default();
        self.reconciler.update(node());
        in_sync
            .iter()
            .for_each(|kind| self.reconciler.mark_in_sync(*kind));
    }

    /// Returns the writes that it made.
    fn pass(&mut self) -> Vec<(&'static str, RowKey)> {
        self.reconciler.pass(
            &mut Writers {
                host: &mut self.host,
                datapath: &mut self.datapath,
            },
            self.now,
        );
        self.journal.take()
    }

    fn settle(&mut self) {
        while let Some(due) = self.reconciler.next_due(self.now) {
            self.now = self.now.max(due);
            self.pass();
        }
    }
}

fn node() -> Update {
    let name = |name: &str| name.parse().expect("a valid name");
    Update::Node(Box::new(NodeNetwork {
        pod_cidrs: "10.244.0.0/24".parse::<PodCidr>().into_iter().collect(),
        gateway: name(wiring::DEFAULT_GATEWAY),
        transport: Transport {
            interface: name("eth0"),
            addresses: DualStack::default(),
            mtu: Mtu::MIN,
        },
        mtu: Mtu::MIN,
        tunnel: None,
        masquerade: None,
        tx_checksum_offload: true,
        proxy_all: false,
        local_port_range: None,
        kube_proxy_cidrs: Vec::new(),
        egress: None,
    }))
}

fn pod(id: u8, address: Option<u8>) -> Update {
    let pod = |last| Pod {
        addresses: [Ipv4Addr::new(10, 244, 0, last).into()]
            .into_iter()
            .collect(),
        sandbox: None,
        host_ports: Vec::new(),
    };
    Update::Pod(PodLink::new([id; 5]), address.map(pod))
}

fn service(port: u16, target: Option<u16>) -> Update {
    let frontend = Frontend {
        address: ([10, 96, 0, 1], port).into(),
        protocol: Protocol::Tcp,
    };
    let service = |port| Service {
        endpoints: [SocketAddr::from(([10, 244, 0, 2], port))]
            .into_iter()
            .collect(),
        ..Service::default()
    };
    Update::Service(frontend, target.map(service))
}

fn local_port(port: u16, pod: Option<u8>) -> Update {
    let frontend = Frontend::on_node(Family::V4, 61_000 + port, Protocol::Udp);
    let target = |id| PodPort {
        pod: PodLink::new([id; 5]),
        port: 53,
    };
    Update::LocalPort(frontend, pod.map(target))
}

fn egress_ip(last: u8, row: Option<EgressIp>) -> Update {
    Update::EgressIp(Ipv4Addr::new(192, 0, 2, last).into(), row)
}

fn exemption(last: u8, wanted: bool) -> Update {
    let address = IpAddr::from(Ipv4Addr::new(198, 51, 100, last));
    Update::Exemption(address.into(), wanted)
}

#[test]
fn a_row_goes_to_the_host_first_and_leaves_it_last() {
    let mut bed = Bed::running();
    let row = pod(1, None).key();
    bed.reconciler.update(pod(1, Some(2)));
    assert_eq!(bed.pass(), [("host", row), ("datapath", row)]);
    bed.reconciler.update(pod(1, None));
    assert_eq!(bed.pass(), [("datapath", row), ("host", row)]);
}

#[test]
fn the_host_steers_to_a_service_only_while_the_datapath_has_it() {
    let mut bed = Bed::running();
    let row = service(80, None).key();
    bed.reconciler.update(service(80, Some(8080)));
    assert_eq!(bed.pass(), [("datapath", row), ("host", row)]);
    bed.reconciler.update(service(80, None));
    assert_eq!(bed.pass(), [("host", row), ("datapath", row)]);
}

fn subject(number: u8) -> Update {
    Update::Subject(PodLink::new([number; 5]), Some(policy::Subject::Isolated))
}

#[test]
fn rows_written_piecemeal_leave_the_others_until_the_kind_is_in_sync() {
    let mut bed = Bed::new();
    bed.datapath.rows.update(subject(1));
    bed.start(&[Kind::Node]);
    bed.reconciler.write_piecemeal(Kind::Policy);
    bed.reconciler.update(subject(2));
    bed.pass();
    assert_eq!(bed.datapath.rows.policy.subjects.len(), 2);
    assert!(bed.reconciler.progress(Kind::Policy).caught_up);
    assert_eq!(bed.reconciler.next_due(bed.now), None);

    bed.reconciler.mark_in_sync(Kind::Policy);
    bed.pass();
    assert_eq!(bed.datapath.rows.policy, bed.reconciler.state().policy);
}

#[test]
fn no_policy_row_is_written_until_a_resync_has_succeeded() {
    let mut bed = Bed::running();
    bed.datapath.unreadable = true;
    bed.reconciler.resync(Kind::Policy);
    bed.reconciler.update(subject(1));
    assert_eq!(bed.pass(), []);
    assert!(bed.reconciler.failures(Kind::Policy).unwrap().is_err());
    assert!(bed.reconciler.next_due(bed.now).unwrap() > bed.now);

    bed.datapath.unreadable = false;
    bed.reconciler.update(subject(2));
    bed.pass();
    assert_eq!(bed.datapath.rows.policy.subjects.len(), 2);
    let failures = bed.reconciler.failures(Kind::Policy);
    assert!(failures.unwrap().unwrap().is_empty());
}

#[test]
fn a_datapath_that_returns_empty_is_refilled_without_backoff() {
    let mut bed = Bed::running();
    bed.reconciler.update(service(80, Some(1)));
    bed.pass();
    (bed.datapath.rows, bed.datapath.unreadable) = (DesiredState::default(), true);
    bed.reconciler.resync_all_now();
    bed.pass();
    assert!(bed.reconciler.next_due(bed.now).unwrap() > bed.now);

    bed.datapath.unreadable = false;
    bed.reconciler.resync_all_now();
    bed.pass();
    assert_eq!(&bed.datapath.rows, bed.reconciler.state());
}

#[test]
fn policy_rows_are_written_together_with_those_that_failed_before() {
    let member = |number: u32| {
        let address = IpAddr::from(Ipv4Addr::from_bits(number));
        let groups = [policy::GroupId(1)].into_iter().collect();
        Update::Member(policy::Member::Addresses(address.into()), Some(groups))
    };
    let mut bed = Bed::running();
    bed.datapath.refusing.insert(member(0).key());
    bed.reconciler.update(member(0));
    bed.pass();
    assert_eq!(bed.reconciler.progress(Kind::Policy).failed, 1);

    bed.datapath.refusing.clear();
    (1..1000).for_each(|number| bed.reconciler.update(member(number)));
    bed.pass();
    assert_eq!(bed.datapath.rows.policy.members.len(), 1000);
    assert_eq!(bed.reconciler.progress(Kind::Policy).dirty, 0);
}

#[test]
fn an_update_that_changes_nothing_writes_nothing() {
    let mut bed = Bed::running();
    bed.reconciler.update(service(80, Some(1)));
    bed.pass();
    for update in [node(), service(80, Some(1)), service(81, None)] {
        bed.reconciler.update(update);
    }
    assert_eq!(bed.reconciler.next_due(bed.now), None);
    assert_eq!(bed.pass(), []);
}

#[test]
fn a_kind_is_neither_written_nor_pruned_until_it_is_in_sync() {
    let mut bed = Bed::running();
    bed.reconciler.update(service(80, Some(1)));
    bed.settle();
    let before = bed.datapath.rows.services.clone();

    bed.start(&[Kind::Node, Kind::Pod]);
    bed.reconciler.update(service(81, Some(1)));
    bed.reconciler.update(pod(1, Some(2)));
    bed.settle();
    assert_eq!(bed.datapath.rows.services, before);
    assert_eq!(bed.datapath.rows.pods.len(), 1);
    assert!(!bed.reconciler.progress(Kind::Service).caught_up);

    bed.reconciler.mark_in_sync(Kind::Service);
    bed.settle();
    assert_eq!(&bed.datapath.rows, bed.reconciler.state());
    assert!(bed.reconciler.progress(Kind::Service).caught_up);
}

#[test]
fn a_restart_writes_only_what_differs() {
    let mut bed = Bed::running();
    (80..90).for_each(|port| bed.reconciler.update(service(port, Some(1))));
    bed.settle();

    bed.start(&Kind::ALL);
    (80..90).for_each(|port| bed.reconciler.update(service(port, Some(1))));
    bed.reconciler.update(service(85, Some(2)));
    let written = bed.pass().into_iter().map(|(_, row)| row);
    assert_eq!(
        BTreeSet::from_iter(written),
        [RowKey::Node, service(85, None).key()].into()
    );
}

#[test]
fn nothing_is_written_before_the_node_row() {
    let mut bed = Bed::new();
    bed.host.refusing.insert(RowKey::Node);
    bed.start(&Kind::ALL);
    bed.reconciler.update(pod(1, Some(2)));
    assert_eq!(bed.pass(), [("host", RowKey::Node)]);
}

#[test]
fn an_egress_ip_is_written_piecemeal_before_there_is_a_node_row() {
    let mut bed = Bed::new();
    bed.host
        .rows
        .update(egress_ip(1, Some(EgressIp::Elsewhere)));
    bed.reconciler.write_piecemeal(Kind::Egress);
    bed.reconciler
        .update(egress_ip(2, Some(EgressIp::Elsewhere)));
    bed.pass();
    assert_eq!(bed.host.rows.egress_ips.len(), 2);

    bed.reconciler.update(node());
    bed.reconciler.mark_in_sync(Kind::Node);
    bed.reconciler.mark_in_sync(Kind::Egress);
    bed.settle();
    assert_eq!(&bed.host.rows, bed.reconciler.state());
}

#[test]
fn a_failed_row_backs_off_and_holds_up_no_other() {
    let mut bed = Bed::running();
    bed.datapath.refusing.insert(service(80, None).key());
    bed.reconciler.update(service(80, Some(1)));
    bed.reconciler.update(service(81, Some(1)));

    let mut delays = Vec::new();
    for _ in 0..9 {
        bed.pass();
        bed.reconciler.resync(Kind::Service);
        assert_eq!(bed.pass(), []);
        let due = bed.reconciler.next_due(bed.now).unwrap();
        delays.push((due - std::mem::replace(&mut bed.now, due)).as_millis());
    }
    assert_eq!(
        delays,
        [100, 200, 400, 800, 1600, 3200, 6400, 10_000, 10_000]
    );
    let progress = bed.reconciler.progress(Kind::Service);
    assert_eq!(
        (progress.wanted, progress.dirty, progress.failed),
        (2, 1, 1)
    );
    assert_eq!(bed.datapath.rows.services.len(), 1);

    bed.datapath.refusing.clear();
    bed.settle();
    assert_eq!(&bed.datapath.rows, bed.reconciler.state());
    assert_eq!(bed.reconciler.progress(Kind::Service).failed, 0);
}

#[test]
fn a_pod_does_not_wait_for_a_backlog_of_services() {
    let mut bed = Bed::running();
    (1..=6000).for_each(|port| bed.reconciler.update(service(port, Some(1))));
    bed.pass();
    bed.reconciler.update(pod(1, Some(2)));
    assert_eq!(bed.pass()[1], ("datapath", pod(1, None).key()));
    assert!(bed.reconciler.progress(Kind::Service).dirty > 1000);
}

#[test]
fn a_row_that_keeps_changing_does_not_starve_the_others() {
    let mut bed = Bed::running();
    bed.reconciler.update(service(60_000, Some(1)));
    for target in 1..=4 {
        (1..=2400).for_each(|port| bed.reconciler.update(service(port, Some(target))));
        bed.pass();
    }
    assert!(bed.datapath.rows.contains(&service(60_000, None).key()));
}

#[derive(Clone, Debug)]
enum Step {
    Update(Update),
    /// Someone else changes the datapath, and the monitor notices.
    Drift(Update),
    Refuse(RowKey),
    Pass,
    Restart,
}

fn step() -> impl Strategy<Value = Step> {
    let update = || {
        prop_oneof![
            (0..4u8, prop::option::of(2..5u8)).prop_map(|(id, address)| pod(id, address)),
            (0..4u16, prop::option::of(2..5u16)).prop_map(|(port, target)| service(port, target)),
            (0..4u8, prop::option::of(Just(EgressIp::Elsewhere)))
                .prop_map(|(last, row)| egress_ip(last, row)),
            (0..4u8, any::<bool>()).prop_map(|(last, wanted)| exemption(last, wanted)),
            (0..4u8, any::<bool>()).prop_map(|(last, wanted)| Update::NodePortAddress(
                [198, 18, 0, last].into(),
                wanted
            )),
            (0..4u16, prop::option::of(0..4u8)).prop_map(|(port, pod)| local_port(port, pod)),
        ]
    };
    prop_oneof![
        6 => update().prop_map(Step::Update),
        2 => update().prop_map(Step::Drift),
        1 => update().prop_map(|update| Step::Refuse(update.key())),
        3 => Just(Step::Pass),
        1 => Just(Step::Restart),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn whatever_happened_both_writers_end_with_what_is_wanted(steps in prop::collection::vec(step(), 0..60)) {
        let mut bed = Bed::running();
        for step in steps {
            match step {
                Step::Update(update) => bed.reconciler.update(update),
                Step::Drift(update) => {
                    bed.reconciler.resync(update.key().kind());
                    bed.datapath.rows.update(update);
                }
                Step::Refuse(row) => drop(bed.datapath.refusing.insert(row)),
                Step::Pass => drop(bed.pass()),
                Step::Restart => bed.start(&Kind::ALL),
            }
            bed.now += Duration::from_millis(40);
        }
        bed.datapath.refusing.clear();
        bed.settle();
        prop_assert_eq!(&bed.host.rows, bed.reconciler.state());
        prop_assert_eq!(&bed.datapath.rows, bed.reconciler.state());
    }
}
