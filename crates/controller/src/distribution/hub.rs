//! The one loop that owns the index: take what is ready, settle, write status, serve streams.

use std::collections::HashSet;
use std::future::pending;
use std::time::{Duration, Instant, SystemTime};

use seine_api::protocol::Attachments;
use seine_api::query::ControllerStatus;
use seine_model::policy::PolicyKind;
use seine_policy::{Index, Input, Name};
use tokio::sync::{mpsc, watch};
use tokio::time::sleep_until;

use super::Refusal;
use super::followers::Followers;
use super::handle::{Event, Handle, News, Update};
use crate::leadership::{Leadership, Term};
use crate::metrics::Metrics;
use crate::status::{Statuses, Write};

/// Senders wait when it is full.
const QUEUED_EVENTS: usize = 1024;
/// After this the hub looks for changes again, so a crowd of snapshots delays none for long.
const SERVING_SLICE: Duration = Duration::from_millis(5);
/// Only its agent knows a new Pod's address. A new leader waits this long for all Nodes to say
/// theirs, so that its first views lack none that its predecessor's had.
const GATHERING: Duration = Duration::from_secs(2);

pub struct Hub {
    events: mpsc::Receiver<Event>,
    leadership: Leadership,
    /// The term in which the last whole list was read, if there was one.
    listed: Option<Term>,
    served: watch::Sender<Option<Term>>,
    gathering_ends: Option<Instant>,
    index: Index,
    nodes: HashSet<Name>,
    followers: Followers,
    /// The Nodes whose attachments are in the index.
    attached: HashSet<Name>,
    statuses: Statuses,
    metrics: Metrics,
}

impl Hub {
    pub fn new(leadership: Leadership) -> (Self, Handle) {
        let (sender, events) = mpsc::channel(QUEUED_EVENTS);
        let served = watch::Sender::new(None);
        let handle = Handle {
            events: sender,
            served: served.subscribe(),
            leadership: leadership.clone(),
        };
        let hub = Self {
            events,
            leadership,
            listed: None,
            served,
            gathering_ends: None,
            index: Index::default(),
            nodes: HashSet::new(),
            followers: Followers::default(),
            attached: HashSet::new(),
            statuses: Statuses::default(),
            metrics: Metrics::default(),
        };
        (hub, handle)
    }

    pub(crate) fn metrics(&self) -> Metrics {
        self.metrics.clone()
    }

    /// Runs until every handle is gone. It computes for long stretches, so it needs a thread to
    /// itself. `write` starts a write of status, whose outcome goes to [`Handle::landed`].
    pub async fn run(mut self, mut write: impl FnMut(Write)) {
        let mut events = Vec::new();
        let mut term = None;
        loop {
            let wake = self.next_wake();
            let timer = async {
                match wake {
                    Some(at) if at <= Instant::now() => tokio::task::yield_now().await,
                    Some(at) => sleep_until(at.into()).await,
                    None => pending().await,
                }
            };
            tokio::select! {
                count = self.events.recv_many(&mut events, QUEUED_EVENTS) => if count == 0 {
                    return;
                },
                now = self.leadership.change_from(term) => term = now,
                () = timer => {}
            }
            events.drain(..).for_each(|event| self.accept(event));
            self.pass(&mut write);
        }
    }

    fn next_wake(&self) -> Option<Instant> {
        let now = Instant::now();
        let streams = (self.gathering_ends).or(self.followers.any_ready().then_some(now));
        let statuses = self.statuses.next_wake(now);
        streams.into_iter().chain(statuses).min()
    }

    fn accept(&mut self, event: Event) {
        match event {
            Event::Updates(updates) => {
                for update in updates {
                    match update {
                        Update::Input(input) => self.update(input),
                        Update::Stored(subject, stored) => self.statuses.observe(subject, stored),
                    }
                }
            }
            Event::Listed(term) => self.listed = term,
            Event::Landed(write, outcome) => self.statuses.landed(*write, outcome, Instant::now()),
            Event::Opened { end, .. } if self.served.borrow().is_none() => {
                let _ = end.send(Refusal::NotServing);
            }
            Event::Opened {
                stream,
                attachments,
                end,
            } => {
                self.end_stream(&stream.node, Refusal::Replaced);
                self.attach(&stream.node, true, attachments);
                self.statuses.ledger.connected(&stream.node);
                tracing::info!(node = ?stream.node, "an agent connected");
                self.followers.add(stream, end);
            }
            Event::Pull(stream, _) | Event::News(stream, ..) | Event::Closed(stream)
                if !self.followers.is_current(&stream) => {}
            Event::Pull(stream, room) => self.followers.make_room(&stream.node, room),
            Event::News(stream, news, _taken) => match news {
                News::Attachments(changed) => self.attach(&stream.node, false, changed),
                News::Report(report) => self.statuses.ledger.report(&stream.node, report),
            },
            Event::Closed(stream) => self.end_stream(&stream.node, Refusal::Ended),
            // The caller may have stopped waiting.
            Event::Status(answer) => drop(answer.send(self.status())),
            Event::Lags(answer) => drop(answer.send(self.statuses.lags())),
        }
    }

    fn status(&self) -> ControllerStatus {
        ControllerStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            leading: self.served.borrow().is_some(),
            agents: self.followers.len(),
            policies: self.index.policy_count(),
            ..self.statuses.phases()
        }
    }

    fn update(&mut self, input: Input) {
        match &input {
            Input::Node(name, Some(_)) => {
                self.nodes.insert(name.clone());
                self.statuses.ledger.node_added(name);
            }
            Input::Node(name, None) => {
                self.nodes.remove(name);
                // If its agent lives, that connects again and reports anew.
                self.end_stream(name, Refusal::NodeDeleted);
                self.detach(name);
                self.statuses.ledger.node_deleted(name);
            }
            _ => {}
        }
        self.index.update(input);
    }

    fn attach(&mut self, node: &Name, complete: bool, pods: Attachments) {
        self.attached.insert(node.clone());
        self.index.update(Input::Attachments {
            node: node.clone(),
            complete,
            pods,
        });
    }

    fn detach(&mut self, node: &Name) {
        self.attach(node, true, Attachments::new());
        self.attached.remove(node);
    }

    /// Its attachments stay, for no Pod's address changes while the agent is away.
    fn end_stream(&mut self, node: &Name, reason: Refusal) {
        if self.followers.end(node, reason) {
            self.index.unfollow(node);
            self.statuses.ledger.disconnected(node);
            if !self.nodes.contains(node) {
                self.detach(node);
            }
        }
    }

    fn pass(&mut self, write: &mut impl FnMut(Write)) {
        // Also while a list is missing, which may be for ever: updates would pile up in the index.
        self.settle();
        // Read only now, since settling can outlast a term.
        let term = self.leadership.term();
        let term = term.filter(|_| term == self.listed);
        self.serve_term(term);

        for due in self.statuses.take_writes(Instant::now(), SystemTime::now()) {
            self.metrics.count_write(&due.subject);
            write(due);
        }
        self.serve_streams();
        self.metrics.agents.set(self.followers.len() as i64);
    }

    fn settle(&mut self) {
        let start = Instant::now();
        let settled = self.index.settle();
        if !settled.nodes.is_empty() || !settled.policies.is_empty() {
            (self.metrics.compute_seconds).observe(start.elapsed().as_secs_f64());
        }
        for node in &settled.nodes {
            self.followers.wake(node);
        }
        for name in &settled.policies {
            if name.kind != PolicyKind::Kubernetes {
                let standing = self.index.standing(name);
                self.statuses.ledger.set_standing(name, standing);
            }
        }
        for name in settled.groups {
            let standing = self.index.group_standing(&name);
            self.statuses.set_group_standing(name, standing);
        }
    }

    fn serve_term(&mut self, term: Option<Term>) {
        let last = self.served.send_replace(term);
        if last == term {
            return;
        }
        if last.is_some() {
            for node in Vec::from_iter(self.followers.nodes().cloned()) {
                self.end_stream(&node, Refusal::NotServing);
            }
            // Agents now tell another replica, so these would go stale and hide the truth.
            for node in self.attached.clone() {
                self.detach(&node);
            }
            self.settle();
            self.statuses.stand_by();
            self.gathering_ends = None;
            tracing::info!("no longer serving agents");
        }
        if term.is_some() {
            let now = Instant::now();
            self.statuses.lead(now);
            self.gathering_ends = Some(now + GATHERING);
            tracing::info!("serving agents");
        }
        self.metrics.serving.set(term.is_some().into());
    }

    fn serve_streams(&mut self) {
        let start = Instant::now();
        self.gathering_ends
            .take_if(|end| *end <= start || self.nodes.iter().all(|node| self.followers.has(node)));
        while self.gathering_ends.is_none()
            && self.followers.any_ready()
            && start.elapsed() < SERVING_SLICE
        {
            let ledger = &mut self.statuses.ledger;
            self.followers
                .serve_one(&mut self.index, |node, batch| ledger.sent(node, batch));
        }
    }
}
