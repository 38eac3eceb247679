//! What can be said to the hub.

use seine_api::protocol::{Attachments, Batch, Report};
use seine_api::query::{ControllerStatus, Lag};
use seine_policy::{Input, Name};
use tokio::sync::{mpsc, oneshot, watch};

use super::Refusal;
use crate::leadership::{Leadership, Term};
use crate::status::{Outcome, Stored, Subject, Write};

#[derive(Debug)]
pub enum Update {
    Input(Input),
    /// It comes in one batch with the input from the same object.
    Stored(Subject, Option<Stored>),
}

/// Tells a Node's stream from the one that it replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct StreamId {
    pub node: Name,
    pub serial: u64,
}

pub(super) enum News {
    Attachments(Attachments),
    Report(Report),
}

pub(super) enum Event {
    Updates(Vec<Update>),
    Listed(Option<Term>),
    Landed(Box<Write>, Outcome),
    Opened {
        stream: StreamId,
        attachments: Attachments,
        end: oneshot::Sender<Refusal>,
    },
    /// The stream has room for one batch.
    Pull(StreamId, oneshot::Sender<Batch>),
    /// The sender is dropped once the news is taken in. A stream reads no more until then.
    News(StreamId, News, oneshot::Sender<()>),
    Closed(StreamId),
    Status(oneshot::Sender<ControllerStatus>),
    Lags(oneshot::Sender<Vec<Lag>>),
}

#[derive(Clone)]
pub struct Handle {
    pub(super) events: mpsc::Sender<Event>,
    pub(super) served: watch::Receiver<Option<Term>>,
    pub(super) leadership: Leadership,
}

impl Handle {
    /// Agents see all of these, or none.
    pub async fn update(&self, updates: Vec<Update>) {
        self.send(Event::Updates(updates)).await;
    }

    /// Says that every kind of object has been listed, and that in `term` if there is one. A view
    /// from earlier lists might be older than the last leader's, so the hub serves no other term.
    pub async fn listed(&self, term: Option<Term>) {
        self.send(Event::Listed(term)).await;
    }

    pub async fn landed(&self, write: Write, outcome: Outcome) {
        self.send(Event::Landed(Box::new(write), outcome)).await;
    }

    /// This and [`Self::lags`] take time in proportion to the number of policies.
    pub async fn status(&self) -> ControllerStatus {
        self.ask(Event::Status).await
    }

    pub async fn lags(&self) -> Vec<Lag> {
        self.ask(Event::Lags).await
    }

    async fn ask<T: Default>(&self, question: fn(oneshot::Sender<T>) -> Event) -> T {
        let (sender, answer) = oneshot::channel();
        self.send(question(sender)).await;
        answer.await.unwrap_or_default()
    }

    /// It does not wait for the hub, which may be busy.
    pub fn is_serving(&self) -> bool {
        let served = *self.served.borrow();
        served.is_some() && served == self.leadership.term()
    }

    pub(super) async fn send(&self, event: Event) {
        // The hub goes only when the process does.
        let _ = self.events.send(event).await;
    }
}
