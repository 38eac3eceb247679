//! One policy's status, under every kind of event.

mod phases;
mod random;
mod writes;

use std::sync::Arc;

use seine_api::protocol::{Batch, Realization, Report};
use seine_model::policy::{Delta, Policy, PolicyId, PolicyKind, View};
use seine_policy::{Defect, Name, Problem, Standing};

use super::*;

const ID: PolicyId = PolicyId(7);
const NODES: [&str; 3] = ["a", "b", "c"];

fn name() -> PolicyName {
    PolicyName {
        kind: PolicyKind::Cluster,
        namespace: None,
        name: "guard".into(),
    }
}

fn subject() -> Subject {
    Subject::Policy(name())
}

/// The state machine, with the one object that it is told about.
struct Scene {
    statuses: Statuses,
    standing: Standing,
    stored: Stored,
    versions: u32,
    start: Instant,
    now: Instant,
    written: Vec<PolicyStatus>,
}

impl Scene {
    /// A leader past its grace, whose agents have all reported that they hold nothing.
    fn leading(span: &[&str]) -> Self {
        let mut scene = Self::standing_by(span, None);
        scene.statuses.lead(scene.now);
        for node in NODES {
            scene.connect(node, None);
        }
        scene.now += GRACE;
        scene
    }

    fn realized(span: &[&str]) -> Self {
        let mut scene = Self::leading(span);
        for node in span {
            scene.send(node, true);
            scene.report(node, Some(1));
        }
        assert_eq!(scene.settle().0, Phase::Realized);
        scene.written.clear();
        scene
    }

    fn standing_by(span: &[&str], status: Option<Status>) -> Self {
        let now = Instant::now();
        let mut scene = Self {
            statuses: Statuses::default(),
            standing: Standing {
                id: ID,
                generation: 1,
                span: Default::default(),
                problem: None,
            },
            stored: Stored {
                version: String::new(),
                generation: 1,
                status,
            },
            versions: 0,
            start: now,
            now,
            written: Vec::new(),
        };
        for node in NODES {
            scene.statuses.ledger.node_added(&node.into());
        }
        scene.store();
        scene.respan(span);
        scene
    }

    /// A new process, which finds what this one left.
    fn successor(&self) -> Self {
        let mut next = Self::standing_by(&[], self.stored.status.clone());
        next.stored.generation = self.stored.generation;
        next.standing = self.standing.clone();
        next.store();
        next.restand();
        next
    }

    fn bump(&mut self) {
        self.versions += 1;
        self.stored.version = self.versions.to_string();
    }

    fn store(&mut self) {
        self.bump();
        self.statuses.observe(subject(), Some(self.stored.clone()));
    }

    fn restand(&mut self) {
        let standing = Some(self.standing.clone());
        self.statuses.ledger.set_standing(&name(), standing);
    }

    fn respan(&mut self, span: &[&str]) {
        self.standing.span = span.iter().copied().map(Name::from).collect();
        self.restand();
    }

    fn edit(&mut self, span: &[&str]) {
        self.standing.generation += 1;
        self.stored.generation += 1;
        self.store();
        self.respan(span);
    }

    fn policy(&self) -> Arc<Policy> {
        Arc::new(Policy {
            name: name(),
            generation: self.standing.generation,
            rules: Vec::new(),
        })
    }

    fn send(&mut self, node: &str, present: bool) {
        let delta = Delta {
            policies: [(ID, present.then(|| self.policy()))].into(),
            ..Delta::default()
        };
        self.statuses
            .ledger
            .sent(&node.into(), &Batch::Delta(delta));
    }

    fn send_snapshot(&mut self, node: &str) {
        let present = self.standing.span.contains(node);
        let view = View {
            policies: present.then(|| (ID, self.policy())).into_iter().collect(),
            ..View::default()
        };
        let batch = Batch::Snapshot(view);
        self.statuses.ledger.sent(&node.into(), &batch);
    }

    fn connect(&mut self, node: &str, holds: Option<i64>) {
        self.statuses.ledger.connected(&node.into());
        let mut report = report(holds, None);
        report.complete = true;
        report.policies.retain(|_, held| held.is_some());
        self.statuses.ledger.report(&node.into(), report);
    }

    fn disconnect(&mut self, node: &str) {
        self.statuses.ledger.disconnected(&node.into());
    }

    fn report(&mut self, node: &str, holds: Option<i64>) {
        let report = report(holds, None);
        self.statuses.ledger.report(&node.into(), report);
    }

    fn fail(&mut self, node: &str, generation: i64, reason: &str) {
        let report = report(Some(generation), Some(reason));
        self.statuses.ledger.report(&node.into(), report);
    }

    fn take_writes(&mut self) -> Vec<Write> {
        let wall = SystemTime::UNIX_EPOCH + (self.now - self.start);
        self.statuses.take_writes(self.now, wall)
    }

    /// Applies a write's guard, and says nothing to the state machine.
    fn apply(&mut self, write: &Write) -> Outcome {
        if write.version != self.stored.version {
            return Outcome::Outdated;
        }
        self.stored.status = Some(write.status.clone());
        self.written.extend(self.stored.policy_status().cloned());
        self.bump();
        let version = self.stored.version.clone();
        Outcome::Written { version }
    }

    /// Makes the writes that are due without any time passing.
    fn flush(&mut self) {
        while let Some(write) = self.take_writes().pop() {
            let outcome = self.apply(&write);
            self.statuses.landed(write, outcome, self.now);
            self.statuses.observe(subject(), Some(self.stored.clone()));
        }
    }

    /// Returns the phase, the generation, and how many of how many Nodes have it.
    fn settle(&mut self) -> (Phase, i64, i64, i64) {
        self.flush();
        self.now += PROGRESS_DELAY;
        self.flush();
        self.summary()
    }

    fn status(&self) -> &PolicyStatus {
        self.stored.policy_status().unwrap()
    }

    fn summary(&self) -> (Phase, i64, i64, i64) {
        let status = self.status();
        (
            status.phase.unwrap(),
            status.observed_generation.unwrap(),
            status.current_nodes_realized.unwrap(),
            status.desired_nodes_realized.unwrap(),
        )
    }

    fn set_problem(&mut self, problem: Problem) {
        self.standing.problem = Some(problem);
        self.restand();
    }
}

fn report(generation: Option<i64>, failure: Option<&str>) -> Report {
    let realization = generation.map(|generation| Realization {
        generation,
        failure: failure.map(str::to_owned),
    });
    Report {
        complete: false,
        policies: [(ID, realization)].into(),
    }
}
