//! Runs the tests grouped by lab, one lab at a time, with the command line and output of libtest.

mod queue;

use std::any::type_name;
use std::env;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use libtest_mimic::{Arguments, Completion, Trial};
use seine_lab::Datapath;

use self::queue::Queue;
use crate::{Cluster, Grid, Setup};

/// Chooses the datapath of every lab. Without it they have eBPF, and a sample runs on Open vSwitch.
const DATAPATH: &str = "SEINE_DATAPATH";

/// Tests mostly wait, so this need not follow the number of cores.
const THREADS: usize = 4;

/// The error of a test that this machine cannot run. It is reported as ignored, with the reason.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub &'static str);

pub trait Body: Fn(&Cluster) -> Result<()> + Copy + Send + Sync + 'static {}
impl<F: Fn(&Cluster) -> Result<()> + Copy + Send + Sync + 'static> Body for F {}

/// The order of the fields is the order in which tests run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Needs {
    venue: Venue,
    access: Access,
    values: &'static [&'static str],
}

/// Which lab.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Venue {
    datapath: Datapath,
    setup: Setup,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    Shared,
    /// Apart from the others: while any policy or Egress exists, a sandbox needs a Pod object.
    SharedWithPolicy,
    Alone,
    Last,
}

type SharedBody = Arc<dyn Fn(&Cluster) -> Result<()> + Send + Sync>;

#[derive(Clone)]
struct Test {
    name: String,
    needs: Needs,
    /// Ignored unless asked for, to keep `make test` within its time.
    extended: bool,
    /// The datapath that it is about, if it is about one.
    only_on: Option<Datapath>,
    body: SharedBody,
}

impl Test {
    fn move_to_ovs(&mut self) {
        self.name.insert_str(0, "ovs::");
        self.needs.venue.datapath = Datapath::Ovs;
    }

    fn ruled_out(&self) -> Option<&'static str> {
        let Venue { datapath, setup } = self.needs.venue;
        match (datapath, self.only_on) {
            (Datapath::Ebpf, Some(Datapath::Ovs)) => Some("it is about Open vSwitch"),
            (Datapath::Ovs, Some(Datapath::Ebpf)) => Some("it is about eBPF"),
            (Datapath::Ovs, _) if setup == Setup::Reference => Some("this lab has no Seine"),
            _ => None,
        }
    }
}

/// The runs of a test that was just registered.
pub struct Added<'a>(&'a mut [Test]);

impl Added<'_> {
    /// Leaves a slow test to `make test-all`.
    pub fn extended(self) {
        self.0.iter_mut().for_each(|test| test.extended = true);
    }

    /// For a test of something that only one datapath has. On the other it is reported as ignored.
    pub fn only_on(self, datapath: Datapath) -> Self {
        for test in &mut *self.0 {
            test.only_on = Some(datapath);
        }
        self
    }
}

/// A test runs once on each of its setups, and is named `SETUP::MODULE::FUNCTION`. On Open
/// vSwitch, `ovs::` comes before that.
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
        F: Fn(&Grid) -> Result<()> + Copy + Send + Sync + 'static,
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
                venue: Venue {
                    datapath: Datapath::Ebpf,
                    setup,
                },
                access,
                values,
            },
            extended: access >= Access::Alone && setup != setups[0],
            only_on: None,
            body: Arc::new(body),
        }));
        Added(&mut self.0[start..])
    }

    /// `sample` has the starts of the names of the tests that also run on Open vSwitch by default.
    pub fn run(mut self, sample: &[&str]) -> Result<ExitCode> {
        let mut arguments = Arguments::from_args();
        let sample = self.sample(sample)?;
        match env::var(DATAPATH).unwrap_or_default().as_str() {
            "" => self.0.extend(sample),
            "ebpf" => {}
            "ovs" => {
                self.0.iter_mut().for_each(Test::move_to_ovs);
                // One thread on each Node forwards every packet, and must not fall a second behind.
                arguments.test_threads.get_or_insert(2);
            }
            other => bail!("{DATAPATH} must be ebpf or ovs, not {other:?}"),
        }
        arguments.test_threads.get_or_insert(THREADS);
        self.0.sort_by_key(|test| test.needs);

        let queue = Arc::new(Queue::default());
        let mut trials = Vec::new();
        for (place, test) in self.0.into_iter().enumerate() {
            let name = test.name.clone();
            if let Some(reason) = test.ruled_out() {
                let ignore = move || Ok(Completion::ignored_with(reason));
                trials.push(Trial::ignorable_test(name, ignore));
                continue;
            }
            let (shared, extended) = (Arc::clone(&queue), test.extended);
            let trial = Trial::ignorable_test(name, move || shared.run(place, &test));
            let trial = trial.with_ignored_flag(extended);
            if !arguments.is_filtered_out(&trial) && !arguments.is_ignored(&trial) {
                queue.expect(place);
            }
            trials.push(trial);
        }
        let conclusion = libtest_mimic::run(&arguments, trials);
        queue.remove_lab().context("the lab could not be removed")?;
        Ok(conclusion.exit_code())
    }

    fn sample(&self, starts: &[&str]) -> Result<Vec<Test>> {
        for start in starts {
            let known = self.0.iter().any(|test| test.name.starts_with(start));
            ensure!(known, "no test's name starts with {start}");
        }
        let chosen = |test: &&Test| starts.iter().any(|start| test.name.starts_with(start));
        let mut sample = Vec::from_iter(self.0.iter().filter(chosen).cloned());
        sample.iter_mut().for_each(Test::move_to_ovs);
        Ok(sample)
    }
}
