//! Decides which server a process uses. It stays with one until another is in better health.

use std::pin::pin;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::future::{self, Either};
use futures::stream::FuturesUnordered;
use hyper::Uri;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout_at};

use super::Doubt;
use super::damper::Damper;
use super::health::Health;
use crate::transport::Transport;

/// A server that has not said by then that it is ready is compared with the others.
const FIRST_LIMIT: Duration = Duration::from_secs(1);
/// It then has this long to answer, or twice as long as the first ready one took. So a slow
/// network or a slow etcd, which delay all alike, move nothing.
const SECOND_LIMIT: Duration = Duration::from_millis(1500);
const LONGEST_LIMIT: Duration = Duration::from_secs(5);
/// Between checks, however many requests fail.
const LEAST_PAUSE: Duration = Duration::from_millis(200);

pub struct Chooser {
    transport: Transport,
    servers: Vec<Uri>,
    chosen: watch::Sender<Uri>,
    damper: Damper,
    /// Whether the log has said that no server is ready, and none has been since.
    stranded: bool,
}

impl Chooser {
    pub fn new(transport: Transport, servers: Vec<Uri>, chosen: watch::Sender<Uri>) -> Self {
        Self {
            damper: Damper::new(servers.len()),
            transport,
            servers,
            chosen,
            stranded: false,
        }
    }

    /// Ends when no client is left.
    pub async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Doubt>, interval: Duration) {
        let mut doubts = Vec::new();
        loop {
            self.check().await;
            doubts.clear();
            sleep(LEAST_PAUSE).await;
            // It varies, so that Nodes do not ask in step.
            let pause = interval.saturating_sub(LEAST_PAUSE);
            tokio::select! {
                count = inbox.recv_many(&mut doubts, usize::MAX) => if count == 0 {
                    return;
                },
                () = sleep(pause.mul_f64(0.8 + fastrand::f64() / 5.0)) => {}
            }
        }
    }

    async fn check(&mut self) {
        let from = self.chosen.borrow().clone();
        let first = Health::of(&self.transport, &from, FIRST_LIMIT).await;
        let comparison = match first.is_ready() {
            true => None,
            false => self.compare(&from).await,
        };
        let Some((own, others)) = comparison else {
            self.stranded = false;
            return self.damper.content();
        };
        let better = others.iter().rfind(|(_, other)| other.is_better_than(&own));
        match better {
            Some((to, _)) if self.damper.allows_move(Instant::now()) => {
                tracing::warn!(%from, %to, cause = %own, "moved to another API server");
                self.chosen.send_replace(to.clone());
            }
            Some(_) => {}
            None => {
                self.damper.content();
                if !std::mem::replace(&mut self.stranded, true) {
                    let all = [(from, own)].into_iter().chain(others);
                    let causes: Vec<_> = all.map(|(url, why)| format!("{url}: {why}")).collect();
                    tracing::warn!(?causes, "no API server is ready");
                }
            }
        }
    }

    /// Asks `own` again, and the others at the same time. `None` if it is ready after all.
    async fn compare(&self, own: &Uri) -> Option<(Health, Vec<(Uri, Health)>)> {
        let start = Instant::now();
        let any_ready = |others: &[(Uri, Health)]| others.iter().any(|(_, it)| it.is_ready());
        let again = pin!(Health::of(&self.transport, own, LONGEST_LIMIT));
        let (health, others) = match future::select(again, pin!(self.survey(own))).await {
            Either::Left((Health::Ready, _)) => return None,
            Either::Left((health, survey)) => match (health, survey.await) {
                // What made it unready may have passed for all of them meanwhile.
                (Health::Unready(_), others) if any_ready(&others) => {
                    (Health::of(&self.transport, own, SECOND_LIMIT).await, others)
                }
                answers => answers,
            },
            // `/readyz` takes seconds to find that etcd is gone.
            Either::Right((others, again)) if !any_ready(&others) => (again.await, others),
            Either::Right((others, again)) => {
                let limit = SECOND_LIMIT.max(2 * start.elapsed());
                let health = timeout_at((start + limit).into(), again).await;
                (health.unwrap_or(Health::Silent(limit)), others)
            }
        };
        (!health.is_ready()).then_some((health, others))
    }

    /// The other servers in the order in which they answer, up to the first that is ready.
    async fn survey(&self, own: &Uri) -> Vec<(Uri, Health)> {
        let others = self.servers.iter().filter(|server| *server != own);
        let mut asked: FuturesUnordered<_> = others
            .map(|server| async move {
                let health = Health::of(&self.transport, server, LONGEST_LIMIT).await;
                (server.clone(), health)
            })
            .collect();
        let mut answers = Vec::new();
        while let Some((server, health)) = asked.next().await {
            let ready = health.is_ready();
            answers.push((server, health));
            if ready {
                break;
            }
        }
        answers
    }
}
