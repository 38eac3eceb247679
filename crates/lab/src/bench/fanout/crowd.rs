//! Simulated agents on the real stream. Each reports a policy in force as soon as it has it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use seine_api::protocol::client::{Dialer, Failure, Opened, Token, Trust};
use seine_api::protocol::{Batch, FromAgent, Realization, Report};
use seine_model::policy::Policy;
use tokio::sync::oneshot;

use super::NAMESPACE;
use super::members::Member;
use crate::wait::PATIENCE;
use crate::{Error, Namespace, Result, api};

/// The longest that an agent waits to try again.
const RETRY: Duration = Duration::from_millis(800);

/// Dropping it closes every connection.
pub struct Crowd {
    stop: Option<oneshot::Sender<Infallible>>,
    thread: Option<JoinHandle<()>>,
}

pub struct Controller {
    pub address: SocketAddr,
    pub trust: Trust,
}

enum News {
    /// An agent has its first snapshot, and has reported on it.
    Connected,
    Failed(String),
}

impl Crowd {
    /// All dial at once, from `network`. The time is until the last has reported on its snapshot.
    pub fn connect(
        network: Namespace,
        controller: &Controller,
        agents: Vec<(Member, Token)>,
    ) -> Result<(Self, Duration)> {
        let (count, runtime) = (agents.len(), api::runtime()?);
        let (teller, news) = mpsc::channel();
        for (member, token) in agents {
            let (address, trust) = (controller.address, controller.trust.clone());
            runtime.spawn(simulate(member, address, trust, token, teller.clone()));
        }
        let (stop, stopped) = oneshot::channel();
        let start = Instant::now();
        let thread = thread::spawn(move || {
            if let Err(error) = network.run(move || runtime.block_on(stopped).is_ok()) {
                let _ = teller.send(News::Failed(error.to_string()));
            }
        });
        let crowd = Self {
            stop: Some(stop),
            thread: Some(thread),
        };
        let (mut connected, mut last) = (0, "no attempt has ended".to_owned());
        while connected < count {
            match news.recv_timeout(PATIENCE.saturating_sub(start.elapsed())) {
                Ok(News::Connected) => connected += 1,
                Ok(News::Failed(why)) => last = why,
                Err(_) => {
                    let what = format!("{} more agents to connect", count - connected);
                    return Err(Error::Timeout {
                        what,
                        limit: PATIENCE,
                        last,
                    });
                }
            }
        }
        Ok((crowd, start.elapsed()))
    }
}

impl Drop for Crowd {
    fn drop(&mut self) {
        self.stop = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

async fn simulate(
    member: Member,
    address: SocketAddr,
    trust: Trust,
    token: Token,
    news: mpsc::Sender<News>,
) {
    let dialer = Dialer {
        node: &member.name,
        namespace: NAMESPACE,
        trust,
        token,
    };
    let mut first = Some(News::Connected);
    loop {
        let reported = || drop(first.take().map(|first| news.send(first)));
        let Err(failure) = match dialer.open(address, member.attachments()).await {
            Ok(opened) => follow(opened, reported).await,
            Err(failure) => Err(failure),
        };
        let _ = news.send(News::Failed(failure.to_string()));
        tokio::time::sleep(RETRY).await;
    }
}

async fn follow(opened: Opened, mut reported: impl FnMut()) -> Result<Infallible, Failure> {
    let (mut stream, mut batch) = (opened.stream, Batch::Snapshot(opened.snapshot));
    let realized = |policy: Arc<Policy>| Realization {
        generation: policy.generation,
        failure: None,
    };
    loop {
        let report = match batch {
            Batch::Snapshot(view) => Report {
                complete: true,
                policies: view
                    .policies
                    .into_iter()
                    .map(|(id, policy)| (id, Some(realized(policy))))
                    .collect(),
            },
            Batch::Delta(delta) => Report {
                complete: false,
                policies: delta
                    .policies
                    .into_iter()
                    .map(|(id, policy)| (id, policy.map(realized)))
                    .collect(),
            },
        };
        if report != Report::default() {
            let sent = stream
                .sender()
                .send((&FromAgent::Report(report)).into())
                .await;
            sent.map_err(|_| Failure::Ended)?;
            reported();
        }
        batch = stream.receive().await?;
    }
}
