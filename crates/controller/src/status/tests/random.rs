//! Edits, streams, reports, writes and their watch events, each delayed at random.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

#[derive(Clone, Debug)]
enum Step {
    Edit([bool; 3]),
    Respan([bool; 3]),
    Connect(usize),
    Disconnect(usize),
    Send(usize),
    Apply(usize),
    Report(usize),
    Overwrite,
    Land,
    Watch,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        1 => any::<[bool; 3]>().prop_map(Step::Edit),
        1 => any::<[bool; 3]>().prop_map(Step::Respan),
        2 => (0..3_usize).prop_map(Step::Connect),
        1 => (0..3_usize).prop_map(Step::Disconnect),
        6 => (0..3_usize).prop_map(Step::Send),
        6 => (0..3_usize).prop_map(Step::Apply),
        6 => (0..3_usize).prop_map(Step::Report),
        1 => Just(Step::Overwrite),
        4 => Just(Step::Land),
        4 => Just(Step::Watch),
    ]
}

/// Each `Option<i64>` is a generation of the policy, or its absence.
#[derive(Default)]
struct Agent {
    stream: Option<Stream>,
    kernel: Option<i64>,
    newest_applied: i64,
    /// The edit that took it out of the span.
    removed_by: Option<i64>,
}

#[derive(Default)]
struct Stream {
    sent: Option<Option<i64>>,
    unapplied: Option<Option<i64>>,
    reports: VecDeque<Option<i64>>,
    /// The policy was sent while a report of its absence was owed. Reports are not numbered, so
    /// that one may be taken as the answer to a later removal, until the next corrects it.
    crossed: bool,
}

struct Run {
    scene: Scene,
    agents: [Agent; 3],
    in_flight: Option<Write>,
    events: VecDeque<Stored>,
}

impl Run {
    fn take(&mut self, step: Step) {
        match step {
            Step::Edit(span) | Step::Respan(span) => {
                self.change(span, matches!(step, Step::Edit(_)))
            }
            Step::Connect(n) if self.agents[n].stream.is_none() => {
                self.agents[n].stream = Some(Stream::default());
                self.scene.connect(NODES[n], self.agents[n].kernel);
            }
            Step::Connect(_) => {}
            Step::Disconnect(n) => {
                if self.agents[n].stream.take().is_some() {
                    self.scene.disconnect(NODES[n]);
                }
            }
            Step::Send(n) => self.send(n),
            Step::Apply(n) => {
                let agent = &mut self.agents[n];
                if let Some(stream) = &mut agent.stream
                    && let Some(generation) = stream.unapplied.take()
                {
                    agent.kernel = generation;
                    agent.newest_applied = generation.unwrap_or(agent.newest_applied);
                    stream.reports.push_back(generation);
                }
            }
            Step::Report(n) => {
                let stream = self.agents[n].stream.as_mut();
                if let Some(holds) = stream.and_then(|stream| stream.reports.pop_front()) {
                    self.scene.report(NODES[n], holds);
                }
            }
            Step::Overwrite => {
                self.scene.stored.status = None;
                self.scene.bump();
                self.events.push_back(self.scene.stored.clone());
            }
            Step::Land => {
                if let Some(write) = self.in_flight.take() {
                    let outcome = self.scene.apply(&write);
                    if outcome != Outcome::Outdated {
                        self.events.push_back(self.scene.stored.clone());
                    }
                    self.scene.statuses.landed(write, outcome, self.scene.now);
                }
            }
            Step::Watch => {
                if let Some(event) = self.events.pop_front() {
                    self.scene.statuses.observe(subject(), Some(event));
                }
            }
        }
        self.scene.now += PROGRESS_DELAY / 2;
        for write in self.scene.take_writes() {
            self.check(&write);
            assert_eq!(self.in_flight.replace(write), None);
        }
    }

    fn change(&mut self, spanned: [bool; 3], edit: bool) {
        let scene = &mut self.scene;
        for ((agent, node), spanned) in self.agents.iter_mut().zip(NODES).zip(spanned) {
            if spanned {
                agent.removed_by = None;
            } else if edit && scene.standing.span.contains(node) {
                agent.removed_by = Some(scene.standing.generation + 1);
            }
        }
        let span = Vec::from_iter((0..3).filter(|n| spanned[*n]).map(|n| NODES[n]));
        if !edit {
            return scene.respan(&span);
        }
        // A watch keeps its order.
        for event in self.events.drain(..) {
            scene.statuses.observe(subject(), Some(event));
        }
        scene.edit(&span);
    }

    fn send(&mut self, n: usize) {
        let (agent, standing) = (&mut self.agents[n], &self.scene.standing);
        let wanted = (standing.span.contains(NODES[n])).then_some(standing.generation);
        let Some(stream) = &mut agent.stream else {
            return;
        };
        let news = match stream.sent.replace(wanted) {
            None => {
                self.scene.send_snapshot(NODES[n]);
                wanted != agent.kernel
            }
            Some(last) if last == wanted => false,
            Some(_) => {
                self.scene.send(NODES[n], wanted.is_some());
                true
            }
        };
        if news {
            stream.crossed |= wanted.is_some() && stream.reports.contains(&None);
            stream.unapplied = Some(wanted);
        }
        if stream.crossed {
            agent.removed_by = None;
        }
    }

    fn check(&self, write: &Write) {
        let Status::Policy(status) = &write.status else {
            panic!("a policy's status");
        };
        let standing = &self.scene.standing;
        assert_eq!(status.observed_generation, Some(standing.generation));
        if status.phase != Some(Phase::Realized) {
            return;
        }
        for (agent, node) in self.agents.iter().zip(NODES) {
            if standing.span.contains(node) {
                assert_eq!(agent.newest_applied, standing.generation, "{node}");
            } else if !agent.stream.as_ref().is_some_and(|stream| stream.crossed) {
                assert_eq!(agent.removed_by.and(agent.kernel), None, "{node}");
            }
        }
    }

    fn finish(&mut self) {
        for _ in 0..100 {
            for step in [Step::Connect, Step::Send, Step::Apply, Step::Report] {
                (0..3).for_each(|n| self.take(step(n)));
            }
            self.take(Step::Land);
            self.take(Step::Watch);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 96, ..ProptestConfig::default() })]

    #[test]
    fn realized_is_never_early_and_always_comes(steps in prop::collection::vec(step(), 0..300)) {
        let mut run = Run {
            scene: Scene::leading(&[]),
            agents: Default::default(),
            in_flight: None,
            events: VecDeque::new(),
        };
        NODES.into_iter().for_each(|node| run.scene.disconnect(node));
        steps.into_iter().for_each(|step| run.take(step));
        run.finish();

        let (generation, span) = (run.scene.standing.generation, run.scene.standing.span.len() as i64);
        prop_assert_eq!(run.scene.summary(), (Phase::Realized, generation, span, span));
        prop_assert_eq!(run.in_flight, None);
        prop_assert_eq!(run.scene.statuses.next_wake(run.scene.now), None);
    }
}
