//! The commands with which an operator asks about a cluster.
//!
//! They read the API under the caller's own rights. What only a running program knows, they ask by
//! running `seine ask` in its Pod, so Seine needs no port and no login of its own for them.

mod api;
mod check;
mod explain;
mod fleet;
mod get;
mod log_level;
mod manifests;
mod migrate;
mod output;
mod progress;
mod query;
mod relay;
mod session;
mod status;
mod supportbundle;
mod version;
mod watch;
mod words;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Args, Subcommand};
use tokio::signal::unix::{SignalKind, signal};

use self::output::Format;
pub use self::output::print;
use self::session::Session;

#[derive(Args, Clone)]
#[command(next_help_heading = "Options for a cluster")]
pub struct Globals {
    /// The kubeconfig [default: $KUBECONFIG, or ~/.kube/config]
    #[arg(short, long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The user to act as
    #[arg(long = "as", global = true, value_name = "USER")]
    user: Option<String>,
    /// A group of that user. It may be repeated
    #[arg(
        long = "as-group",
        global = true,
        value_name = "GROUP",
        requires = "user"
    )]
    user_groups: Vec<String>,
    /// The Namespace that Seine is installed in [default: it is looked up]
    #[arg(long, global = true, value_name = "NAME", env = "SEINE_NAMESPACE")]
    seine_namespace: Option<String>,
    /// Only this Namespace
    #[arg(short, long, global = true, value_name = "NAME")]
    namespace: Option<String>,
    /// Every Namespace, which is the default
    #[arg(short = 'A', long, global = true)]
    all_namespaces: bool,
    /// Only this Node. It may be repeated
    #[arg(long = "node", global = true, value_name = "NAME")]
    nodes: Vec<String>,
    /// How to print the answer
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "table"
    )]
    output: Format,
    /// How long to wait for the API server or for one Node
    #[arg(long, global = true, value_name = "TIME", default_value = "20s", value_parser = duration)]
    request_timeout: Duration,
}

impl Globals {
    pub fn names_a_cluster(&self) -> bool {
        self.kubeconfig.is_some() || self.context.is_some() || !self.nodes.is_empty()
    }

    /// `None` is all of them.
    fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|_| !self.all_namespaces)
    }

    /// For an object that is named without one.
    fn home(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }
}

fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse::<jiff::SignedDuration>().ok();
    let parsed = parsed.and_then(|it| Duration::try_from(it).ok());
    let parsed = parsed.filter(|it| !it.is_zero() && *it <= Duration::from_hours(24 * 365));
    parsed.ok_or_else(|| "write a time such as 30s, 5m or 2h".to_owned())
}

#[derive(Subcommand)]
pub enum Command {
    /// Show how each agent and controller is, and anything that is failing
    Status,
    /// List what the agents have installed
    #[command(subcommand)]
    Get(get::Resource),
    /// Say what becomes of a connection, and why
    Explain(explain::Args),
    /// Show new connections and drops as they happen
    Watch(watch::Args),
    /// Find the policies that concern a Pod, or a pair of Pods
    #[command(subcommand)]
    Query(query::Command),
    /// Test a cluster, before or after installing Seine
    #[command(subcommand)]
    Check(check::Command),
    /// List what a move from Antrea would change, and its steps
    Migrate(migrate::Args),
    /// Collect logs and state for a bug report
    Supportbundle(supportbundle::Args),
    /// Show or set how much the running programs log
    LogLevel(log_level::Args),
    /// Show the release of this command and of the running programs
    Version(version::Args),
    /// Serve or dial the probes of `check installation`
    #[command(subcommand)]
    Probe(check::probe::Command),
    #[command(hide = true)]
    Ask(relay::Args),
}

/// How a command ended, if it could say anything. The worst of several counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Ending {
    Fine = 0,
    BadNews = 1,
    Incomplete = 3,
}

impl Ending {
    fn bad_if(is_bad: bool) -> Self {
        if is_bad { Self::BadNews } else { Self::Fine }
    }
}

/// A command line that clap could not know to be wrong.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Misuse(String);

pub fn run(command: Command, globals: Globals) -> ExitCode {
    let ending = match command {
        // These must have no runtime's threads about them.
        Command::Ask(args) => relay::run(&args),
        Command::Probe(command) => check::probe::run(command),
        Command::Check(check::Command::Node(args)) => check::node::run(&args, globals.output),
        // As in antctl, -n is there the Namespace that is checked.
        command @ Command::Check(_) => {
            let seine_namespace = globals
                .seine_namespace
                .clone()
                .or(globals.namespace.clone());
            in_session(
                command,
                Session::new(Globals {
                    seine_namespace,
                    ..globals
                }),
            )
        }
        command => in_session(command, Session::new(globals)),
    };
    match ending {
        Ok(ending) => ExitCode::from(ending as u8),
        Err(error) => {
            output::complain(format_args!("{error:#}"));
            let misuse = error.is::<Misuse>().then_some(2);
            ExitCode::from(misuse.unwrap_or(Ending::Incomplete as u8))
        }
    }
}

fn in_session(command: Command, session: Session) -> Result<Ending> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let session = &session;
        match command {
            Command::Status => status::run(session).await,
            Command::Get(resource) => get::run(session, resource).await,
            Command::Explain(args) => explain::run(session, args).await,
            Command::Watch(args) => watch::run(session, args).await,
            Command::Query(command) => query::run(session, command).await,
            Command::Check(command) => check::run(session, command).await,
            Command::Migrate(args) => migrate::run(session, args).await,
            Command::Supportbundle(args) => supportbundle::run(session, args).await,
            Command::LogLevel(args) => log_level::run(session, args).await,
            Command::Version(args) => version::run(session, &args).await,
            Command::Ask(_) | Command::Probe(_) => unreachable!("they need no session"),
        }
    })
}

/// From now on a signal to stop no longer ends the process, but this future.
fn interruption() -> Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    })
}
