//! For random policies, edits and packets, the datapath does what the reference evaluator says.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, SocketAddr};
use std::thread;

use seine_model::policy::{Action, PortRange, RuleId, Subject, View};
use seine_model::{Family, Frontend, Protocol, Update};
use seine_policy::arbitrary::{Generator, Site, SiteNode, SitePod, SiteService};
use seine_policy::reference::{Cluster, Connection, Judgement};
use seine_policy::{Index, Name};

use super::echo_types;
use super::reject::assert_rejects;
use super::{datagram, icmp, init, portless, syn};
use crate::DropReason;
use crate::suite::Backend;
use crate::suite::Difference;
use crate::suite::bed::packet::{SCTP, TCP, UDP, icmp_protocol};
use crate::suite::bed::wire::Wire;
use crate::suite::bed::{Bed, Node, Pod, rows, service};

const SEEDS: u64 = 12;
const EDITS: usize = 10;
const CONNECTIONS: usize = 50;
const PORTS: [u16; 5] = [53, 80, 81, 443, 8080];

/// A Node, and what its agent would know.
struct Enforcer<'a> {
    name: Name,
    node: &'a Node,
    /// Stands for all that is outside.
    gateway: Wire,
    view: View,
}

struct Resident {
    node: usize,
    pod: Pod,
    wire: Wire,
}

struct Trial<'a> {
    backend: Backend,
    enforcers: Vec<Enforcer<'a>>,
    residents: Vec<Resident>,
    /// What would be part of an earlier connection, and so not be judged as a new one.
    used: HashSet<(u8, SocketAddr, SocketAddr)>,
    outcomes: BTreeMap<Action, usize>,
}

/// What one Node should count.
#[derive(Clone, Default)]
struct Tally {
    drops: BTreeMap<DropReason, u64>,
    connections: BTreeMap<RuleId, u64>,
}

impl<'a> Trial<'a> {
    fn new(bed: &'a Bed) -> Self {
        let enforcer = |(index, node): (usize, &'a Node)| Enforcer {
            name: format!("node{index}").into(),
            node,
            gateway: node.take_over_gateway(),
            view: View::default(),
        };
        let resident = |node: usize| {
            let pod = bed.nodes[node].pod();
            let wire = pod.take_over();
            Resident { node, pod, wire }
        };
        Self {
            backend: bed.nodes[0].backend,
            enforcers: bed.nodes.iter().enumerate().map(enforcer).collect(),
            residents: [0, 0, 0, 0, 1, 1, 1].map(resident).into(),
            used: HashSet::new(),
            outcomes: BTreeMap::new(),
        }
    }

    /// Also makes its Services.
    fn site(&self, bed: &Bed) -> Site {
        let node = |enforcer: &Enforcer<'_>| SiteNode {
            name: enforcer.name.clone(),
            addresses: enforcer.node.addresses.iter().collect(),
            pod_cidrs: enforcer.node.network.pod_cidrs,
        };
        let pod = |resident: &Resident| SitePod {
            node: self.enforcers[resident.node].name.clone(),
            addresses: resident.pod.addresses,
        };
        let backends = [
            &*self.residents[1].pod,
            &self.residents[5].pod,
            &bed.outside,
        ];
        let services = backends.into_iter().zip(PORTS).map(|(host, port)| {
            let frontends = Family::ALL.into_iter().flat_map(|family| {
                let endpoint = SocketAddr::new(host.address(family), port);
                let address = bed.cluster_ip(family);
                bed.set_service(address, Some(service(&[endpoint])));
                Protocol::ALL.map(|protocol| (Frontend { address, protocol }, endpoint))
            });
            SiteService {
                frontends: frontends.collect(),
            }
        });
        let outside = [bed.outside.addresses, bed.nodes[1].addresses];
        Site {
            nodes: self.enforcers.iter().map(node).collect(),
            pods: self.residents.iter().map(pod).collect(),
            outside: outside.iter().flat_map(|both| both.iter()).collect(),
            services: services.collect(),
            ports: PORTS.into(),
            source_ports: PortRange::new(20_000, 20_999).unwrap(),
        }
    }

    /// Writes only the rows that have changed.
    fn enforce(&mut self, index: &mut Index, generator: &Generator) {
        index.settle();
        for (number, enforcer) in self.enforcers.iter_mut().enumerate() {
            if let Some(delta) = index.take_delta(&enforcer.name) {
                enforcer.view.apply(delta);
            }
            let (old, view) = (enforcer.node.wanted(), &enforcer.view);
            let mut new = old.clone();
            (new.policy.members, new.policy.policies) =
                (view.members.clone(), view.policies.clone());
            let residents = self.residents.iter().enumerate();
            for (at, resident) in residents.filter(|(_, resident)| resident.node == number) {
                let subject = Subject::Selected(view.pods[&generator.pod_id(at)].selection.clone());
                new.policy.subjects.insert(resident.pod.link, subject);
            }
            let gone = rows(old.clone()).filter(|row| !new.contains(&row.key()));
            let gone = Vec::from_iter(gone.map(|row| match row {
                Update::Member(member, _) => Update::Member(member, None),
                Update::Policy(id, _) => Update::Policy(id, None),
                other => panic!("{other:?} is gone"),
            }));
            let mut state = old;
            let changed = rows(new).filter(|row| state.update(row.clone()));
            enforcer.node.apply(changed.chain(gone));
        }
    }

    fn resident_at(&self, address: IpAddr) -> Option<&Resident> {
        let holds = |resident: &&Resident| resident.pod.addresses.iter().any(|ip| ip == address);
        self.residents.iter().find(holds)
    }

    fn is_new(&mut self, c: &Connection) -> bool {
        let (low, high) = (c.source.min(c.destination), c.source.max(c.destination));
        c.protocol == icmp_protocol(c.source.ip()) || self.used.insert((c.protocol, low, high))
    }

    /// A packet that passes though it should not is found by the next that should, or at the end.
    fn try_connection(&mut self, cluster: &Cluster, c: &Connection, tallies: &mut [Tally]) {
        let judgement = cluster.judge(c);
        let backend = self.backend;
        let is_ping = (c.icmp_type, c.icmp_code) == (echo_types(c.source).0, 0);
        let is_untracked = match c.protocol {
            // One datapath's ICMP error means nothing to another that expects an ABORT.
            SCTP => backend.partner.is_some() && backend.has(Difference::SctpAlwaysJudged),
            protocol if protocol == icmp_protocol(c.source.ip()) => {
                !is_ping && backend.has(Difference::TracksFewIcmpMessages)
            }
            _ => false,
        };
        let is_far = {
            let node = |end: SocketAddr| self.resident_at(end.ip()).map(|it| it.node);
            node(c.source)
                .zip(node(c.destination))
                .is_some_and(|(one, other)| one != other)
        };
        let is_answer_lost = is_untracked && is_far && judgement.egress.action() == Action::Allow;
        if is_answer_lost && judgement.action() == Action::Reject {
            return;
        }
        let id = self.outcomes.values().sum::<usize>() as u16;
        *self.outcomes.entry(judgement.action()).or_default() += 1;
        let packet = |to| match c.protocol {
            TCP => syn(c.source, to),
            UDP => datagram(c.source, to),
            SCTP => init(c.source, to),
            253 => portless(c.source, to),
            _ => icmp(c.icmp_type, c.icmp_code, id)(c.source, to),
        };
        let [client, server] = [c.source, c.destination].map(|end| self.resident_at(end.ip()));
        let gateway = &self.enforcers[client.or(server).unwrap().node].gateway;
        let [near, far] = [client, server].map(|end| end.map_or(gateway, |end| &end.wire));
        let sent = packet(c.dialled);
        near.send(&sent);

        let explanation = Explanation(c, &judgement);
        match judgement.action() {
            Action::Allow => assert_eq!(far.receive(), packet(c.destination)),
            Action::Reject => assert_rejects(backend, &near.receive(), &sent),
            _ => {}
        }
        drop(explanation);
        let ends = [
            (client, &judgement.egress, DropReason::EgressPolicy),
            (server, &judgement.ingress, DropReason::IngressPolicy),
        ];
        for (end, verdict, reason) in ends {
            let Some(end) = end else { continue };
            let tally = &mut tallies[end.node];
            for rule in verdict.passed.iter().chain(&verdict.decided) {
                *tally.connections.entry(rule.id).or_default() += 1;
            }
            if verdict.action() != Action::Allow {
                *tally.drops.entry(reason).or_default() += 1;
                break;
            }
        }
    }

    fn try_connections(&mut self, cluster: &Cluster, generator: &mut Generator) {
        let counted = |enforcer: &Enforcer<'_>| {
            let rules = enforcer.node.counters().rules.into_iter();
            let rules = rules.map(|(id, counts)| (id, counts.connections));
            BTreeMap::from_iter(rules.filter(|(_, connections)| *connections > 0))
        };
        let tallies = self.enforcers.iter().map(|enforcer| Tally {
            connections: counted(enforcer),
            ..Tally::default()
        });
        let mut tallies = Vec::from_iter(tallies);
        for _ in 0..CONNECTIONS {
            let connection = generator.connection();
            if self.is_new(&connection) {
                self.try_connection(cluster, &connection, &mut tallies);
            }
        }
        for (enforcer, tally) in self.enforcers.iter().zip(tallies) {
            enforcer.node.assert_drops(&Vec::from_iter(tally.drops));
            assert_eq!(counted(enforcer), tally.connections);
            assert_eq!(enforcer.gateway.drain(), []);
        }
        for resident in &self.residents {
            assert_eq!(resident.wire.drain(), []);
        }
    }
}

/// Prints the connection at hand if the test fails.
struct Explanation<'a>(&'a Connection, &'a Judgement);

impl Drop for Explanation<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            println!("{:#?}\n{:#?}", self.0, self.1);
        }
    }
}

pub fn verdicts_and_counts_equal_the_reference_evaluators(backend: Backend) {
    let bed = Bed::new(backend);
    let mut trial = Trial::new(&bed);
    let site = trial.site(&bed);
    for seed in 0..SEEDS {
        let mut generator = Generator::new(seed, site.clone());
        let (mut index, mut cluster) = (Index::default(), Cluster::default());
        for enforcer in &mut trial.enforcers {
            enforcer.view = index.follow(&enforcer.name);
        }
        let mut inputs = generator.cluster();
        for edit in 0..EDITS {
            println!("seed {seed}, edit {edit}");
            for input in inputs {
                cluster.update(input.clone());
                index.update(input);
            }
            trial.enforce(&mut index, &generator);
            trial.try_connections(&cluster, &mut generator);
            inputs = vec![generator.edit(), generator.edit()];
        }
    }
    for action in [Action::Allow, Action::Drop, Action::Reject] {
        assert!(trial.outcomes[&action] > 100, "{:?}", trial.outcomes);
    }
    println!("{:?}", trial.outcomes);
}
