//! `seine check`.

pub mod cluster;
mod installation;
pub mod node;
pub mod probe;
mod stage;

use std::time::Duration;

use anyhow::Result;
use clap::Subcommand;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::Ending;
use super::fleet::Role;
use super::output::{Format, Table};
use super::session::Session;

const POLL: Duration = Duration::from_millis(250);

#[derive(Subcommand)]
pub enum Command {
    /// Before installing: the Nodes' kernels, Pod CIDRs and ports, and other plugins
    Cluster(cluster::Args),
    /// After installing: send real packets for each feature, from Pods that are then removed
    Installation(installation::Args),
    /// What `check cluster` runs on each Node
    #[command(hide = true)]
    Node(node::Args),
}

pub async fn run(session: &Session, command: Command) -> Result<Ending> {
    let checks = match command {
        Command::Cluster(args) => cluster::run(session, args).await?,
        Command::Installation(args) => installation::run(session, args).await?,
        Command::Node(_) => unreachable!("it needs no session"),
    };
    report(&checks, session.globals.output)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub enum Outcome {
    Passed,
    /// It may be as intended.
    Warning,
    Failed,
    Skipped,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, serde::Deserialize)]
pub struct Check {
    pub name: String,
    pub result: Outcome,
    /// Those that it is about, if it is not about the whole cluster.
    #[serde(default)]
    pub nodes: Vec<String>,
    /// What was seen, and what to do if that is wrong.
    pub detail: String,
}

impl Check {
    pub fn new(name: &str, result: Outcome, detail: impl Into<String>) -> Self {
        let (name, detail) = (name.to_owned(), detail.into());
        Self {
            name,
            result,
            nodes: Vec::new(),
            detail,
        }
    }

    pub fn of(name: &str, finding: Result<String, String>) -> Self {
        match finding {
            Ok(detail) => Self::new(name, Outcome::Passed, detail),
            Err(detail) => Self::new(name, Outcome::Failed, detail),
        }
    }

    /// Adds it to `all`, as one with any that says the same of other Nodes.
    pub fn join(mut self, node: &str, all: &mut Vec<Self>) {
        let is_same = |it: &&mut Self| {
            (&it.name, it.result, &it.detail) == (&self.name, self.result, &self.detail)
        };
        match all.iter_mut().find(is_same) {
            Some(same) => same.nodes.push(node.to_owned()),
            None => {
                self.nodes.push(node.to_owned());
                all.push(self);
            }
        }
    }
}

fn report(checks: &[Check], format: Format) -> Result<Ending> {
    let count = |outcome| checks.iter().filter(|it| it.result == outcome).count();
    format.show(&checks, |checks| {
        let table = Table::of(&["RESULT", "CHECK", "DETAIL"], *checks, |table, it| {
            let detail = match it.nodes.is_empty() {
                true => it.detail.clone(),
                false => format!("{}: {}", super::output::some(&it.nodes), it.detail),
            };
            table.row(&[&format!("{:?}", it.result).to_lowercase(), &it.name, &detail]);
        });
        let [passed, warned, failed, skipped] =
            [Outcome::Passed, Outcome::Warning, Outcome::Failed, Outcome::Skipped].map(count);
        format!("{table}\n{passed} passed, {failed} failed, {warned} with a warning, {skipped} skipped.\n")
    })?;
    Ok(Ending::bad_if(count(Outcome::Failed) > 0))
}

/// The first success, or the last failure.
async fn within<T>(limit: Duration, attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let end = Instant::now() + limit;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < end => sleep(POLL).await,
            outcome => return outcome,
        }
    }
}

/// That of the installed agents, which is on their Nodes already.
async fn installed_image(session: &Session) -> Result<Option<String>> {
    let agents = session.all_programs(Role::Agent).await?;
    let mut specs = agents.into_iter().filter_map(|it| it.pod?.spec);
    Ok(specs.find_map(|it| it.containers.into_iter().next()?.image))
}

/// Why a Pod will never start, if it has said so.
fn doomed(pod: &serde_json::Value) -> Option<String> {
    let waiting = &pod["status"]["containerStatuses"][0]["state"]["waiting"];
    let reason = waiting["reason"]
        .as_str()
        .filter(|it| it.contains("Image"))?;
    let image = pod["spec"]["containers"][0]["image"].as_str()?;
    Some(format!(
        "{reason} for {image}: give Seine's image with --test-image"
    ))
}
