//! Runs the tests grouped by lab, one lab at a time, with the command line and output of libtest.

use std::any::type_name;
use std::collections::BTreeSet;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitCode;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use libtest_mimic::{Arguments, Completion, Failed, Trial};
use seine_lab::Lab;

use crate::{Cluster, Grid, Setup};

/// Tests mostly wait, so this need not follow the number of cores.
const THREADS: usize = 4;

/// The error of a test that this machine cannot run. It is reported as ignored, with the reason.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub &'static str);

pub trait Body: Fn(&Cluster) -> Result<()> + Copy + Send + 'static {}
impl<F: Fn(&Cluster) -> Result<()> + Copy + Send + 'static> Body for F {}

/// The order of the fields is the order in which tests run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    setup: Setup,
    access: Access,
    values: &'static [&'static str],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Shared,
    /// Apart from the others: while any policy or Egress exists, a sandbox needs a Pod object.
    SharedWithPolicy,
    Alone,
    Last,
}

type BoxedBody = Box<dyn Fn(&Cluster) -> Result<()> + Send>;

struct Test {
    name: String,
    needs: Needs,
    /// Ignored unless asked for, to keep `make test` within its time.
    extended: bool,
    body: BoxedBody,
}

/// The runs of a test that was just registered.
pub struct Added<'a>(&'a mut [Test]);

impl Added<'_> {
    /// Leaves a slow test to `make test-all`.
    pub fn extended(self) {
        self.0.iter_mut().for_each(|test| test.extended = true);
    }
}

/// A test runs once on each of its setups, and is named `SETUP::MODULE::FUNCTION`.
#[derive(Default)]
pub struct Suite(Vec<Test>);

impl Suite {
    /// A test that disturbs nothing, and runs beside others like it.
    pub fn shared(&mut self, setups: &[Setup], body: impl Body) {
        self.add(setups, Access::Shared, &[], body);
    }

    /// A test whose policies or Egresses select only its own Pods. It runs beside others like it.
    pub fn with_policy(&mut self, setups: &[Setup], body: impl Body) {
        self.add(setups, Access::SharedWithPolicy, &[], body);
    }

    /// The same, on a [`Grid`].
    pub fn on_grid<F>(&mut self, setups: &[Setup], body: F)
    where
        F: Fn(&Grid) -> Result<()> + Copy + Send + 'static,
    {
        let lent = move |cluster: &Cluster| Grid::lend(cluster, body);
        self.add_as(
            type_name::<F>(),
            setups,
            Access::SharedWithPolicy,
            &[],
            lent,
        );
    }

    /// A test that has the lab to itself, and leaves it fit for the next. Helm values are reset.
    /// On any setup but the first it is [extended](Added::extended), as are the next two kinds.
    pub fn alone(&mut self, setups: &[Setup], body: impl Body) -> Added<'_> {
        self.add(setups, Access::Alone, &[], body)
    }

    /// Like [`alone`](Self::alone), after an upgrade to these Helm values.
    pub fn with_values(
        &mut self,
        setups: &[Setup],
        values: &'static [&str],
        body: impl Body,
    ) -> Added<'_> {
        self.add(setups, Access::Alone, values, body)
    }

    /// A test after which the lab is thrown away.
    pub fn last(&mut self, setups: &[Setup], body: impl Body) -> Added<'_> {
        self.add(setups, Access::Last, &[], body)
    }

    fn add<F: Body>(
        &mut self,
        setups: &[Setup],
        access: Access,
        values: &'static [&str],
        body: F,
    ) -> Added<'_> {
        self.add_as(type_name::<F>(), setups, access, values, body)
    }

    fn add_as(
        &mut self,
        path: &str,
        setups: &[Setup],
        access: Access,
        values: &'static [&str],
        body: impl Body,
    ) -> Added<'_> {
        let start = self.0.len();
        let path = path.split_once("::").map_or(path, |(_crate, rest)| rest);
        self.0.extend(setups.iter().map(|&setup| Test {
            name: format!("{}::{path}", setup.name()),
            needs: Needs {
                setup,
                access,
                values,
            },
            extended: access >= Access::Alone && setup != setups[0],
            body: Box::new(body),
        }));
        Added(&mut self.0[start..])
    }

    pub fn run(mut self) -> ExitCode {
        let mut arguments = Arguments::from_args();
        arguments.test_threads.get_or_insert(THREADS);
        self.0.sort_by_key(|test| test.needs);

        let queue = Arc::new(Queue::default());
        let mut trials = Vec::new();
        for (place, test) in self.0.into_iter().enumerate() {
            let shared = Arc::clone(&queue);
            let extended = test.extended;
            let trial = Trial::ignorable_test(test.name.clone(), move || shared.run(place, &test));
            let trial = trial.with_ignored_flag(extended);
            if !arguments.is_filtered_out(&trial) && !arguments.is_ignored(&trial) {
                queue.lock().waiting.insert(place);
            }
            trials.push(trial);
        }
        let conclusion = libtest_mimic::run(&arguments, trials);
        if let Err(error) = queue.lock().stop() {
            eprintln!("the lab could not be removed: {error:#}");
            return ExitCode::FAILURE;
        }
        conclusion.exit_code()
    }
}

/// Lets tests in strictly in their order, so that no lab is started twice.
#[derive(Default)]
struct Queue {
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
    lab: Option<(Setup, Result<Arc<Cluster>, String>)>,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, place: usize, test: &Test) -> Result<Completion, Failed> {
        let needs = test.needs;
        let must_wait = |state: &mut State| {
            let fits = needs.access < Access::Alone && state.needs == Some(needs);
            state.waiting.first() != Some(&place) || (state.running > 0 && !fits)
        };
        let state = self.changed.wait_while(self.lock(), must_wait);
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let cluster = catching(|| state.prepare(needs.setup));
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
    fn prepare(&mut self, setup: Setup) -> Result<Arc<Cluster>> {
        if self.lab.as_ref().is_some_and(|(old, _)| *old != setup) {
            self.stop()?;
        }
        let (_, cluster) = self.lab.get_or_insert_with(|| {
            let cluster = Cluster::start(setup).map(Arc::new);
            (setup, cluster.map_err(|error| format!("{error:#}")))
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
