//! Gives each test its turn on the lab that it needs.

use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use libtest_mimic::{Completion, Failed};
use seine_lab::Lab;

use super::{Access, Needs, Skip, Test, Venue};
use crate::Cluster;

/// Lets tests in strictly in their order, so that no lab is started twice.
#[derive(Default)]
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    waiting: BTreeSet<usize>,
    running: usize,
    /// Those of the tests that are running.
    needs: Option<Needs>,
    /// A failure to start is kept, so that the setup's other tests fail at once.
    lab: Option<(Venue, Result<Arc<Cluster>, String>)>,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reserves a turn. Every test must have one before the first runs.
    pub fn expect(&self, place: usize) {
        self.lock().waiting.insert(place);
    }

    pub fn remove_lab(&self) -> Result<()> {
        self.lock().stop()
    }

    pub fn run(&self, place: usize, test: &Test) -> Result<Completion, Failed> {
        let needs = test.needs;
        let must_wait = |state: &mut State| {
            let fits = needs.access < Access::Alone && state.needs == Some(needs);
            state.waiting.first() != Some(&place) || (state.running > 0 && !fits)
        };
        let state = self.changed.wait_while(self.lock(), must_wait);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let cluster = catching(|| state.prepare(needs.venue));
        state.waiting.remove(&place);
        state.running += 1;
        state.needs = Some(needs);
        drop(state);
        self.changed.notify_all();

        let (outcome, spoilt) = match cluster {
            Ok(cluster) => {
                let outcome = attempt(&cluster, test);
                let broken = outcome.is_err() && needs.access == Access::Alone;
                (outcome, broken || needs.access == Access::Last)
            }
            Err(error) => (
                Err(format!("the lab did not start: {error:#}").into()),
                false,
            ),
        };

        let mut state = self.lock();
        let stopped = if spoilt { state.stop() } else { Ok(()) };
        state.running -= 1;
        self.changed.notify_all();
        outcome.and_then(|completion| Ok(stopped.map(|()| completion)?))
    }
}

impl State {
    fn prepare(&mut self, venue: Venue) -> Result<Arc<Cluster>> {
        if self.lab.as_ref().is_some_and(|(old, _)| *old != venue) {
            self.stop()?;
        }
        let (_, cluster) = self.lab.get_or_insert_with(|| {
            let cluster = Cluster::start(&venue.setup.options(venue.datapath)).map(Arc::new);
            (venue, cluster.map_err(|error| format!("{error:#}")))
        });
        cluster.clone().map_err(|error| anyhow!(error))
    }

    /// Removes only a lab that this run started.
    fn stop(&mut self) -> Result<()> {
        if let Some((_, Ok(_))) = self.lab.take() {
            Lab::stop()?;
        }
        Ok(())
    }
}

fn attempt(cluster: &Cluster, test: &Test) -> Result<Completion, Failed> {
    let result = catching(|| {
        cluster.configure(test.needs.values)?;
        (test.body)(cluster)
    });
    match result.map_err(anyhow::Error::downcast::<Skip>) {
        Ok(()) => Ok(Completion::Completed),
        Err(Ok(reason)) => Ok(Completion::ignored_with(reason)),
        Err(Err(error)) => Err(format!("{error:#}\n{}", cluster.log_tails()).into()),
    }
}

fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied());
        Err(anyhow!("{}", text.unwrap_or("panicked")))
    })
}
