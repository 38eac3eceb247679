//! Bounds the connections on which no agent has shown its token.
//!
//! The oldest gives way to a new one. Refusing the new one instead would let a client that only
//! holds connections open shut out agents, probes and the API server.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::AbortHandle;

/// Exempts its connection.
#[derive(Clone, Default)]
pub struct Trust(Arc<AtomicBool>);

impl Trust {
    pub fn grant(&self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

pub struct Strangers {
    limit: usize,
    oldest_first: VecDeque<(AbortHandle, Trust)>,
}

impl Strangers {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            oldest_first: VecDeque::new(),
        }
    }

    pub fn spawn<F>(&mut self, connection: impl FnOnce(Trust) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        if self.oldest_first.len() >= self.limit {
            self.oldest_first
                .retain(|(task, trust)| !task.is_finished() && !trust.0.load(Ordering::Relaxed));
        }
        if self.oldest_first.len() >= self.limit
            && let Some((task, _)) = self.oldest_first.pop_front()
        {
            task.abort();
        }
        let trust = Trust::default();
        let task = tokio::spawn(connection(trust.clone()));
        self.oldest_first.push_back((task.abort_handle(), trust));
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn the_oldest_stranger_gives_way_and_an_agent_never_does() {
        let mut strangers = Strangers::new(2);
        let [agent, mut oldest, newer, newest] = [true, false, false, false].map(|agent| {
            let (client, server) = oneshot::channel::<()>();
            strangers.spawn(|trust| {
                if agent {
                    trust.grant();
                }
                async move { server.await.unwrap_or_default() }
            });
            client
        });
        oldest.closed().await;
        assert!(![agent, newer, newest].iter().any(|end| end.is_closed()));
    }
}
