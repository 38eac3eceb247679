//! The `seine` command.

mod cleanup;
mod get;
mod ovs;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use seine_api::config::{AgentConfig, ControllerConfig};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Parser)]
#[command(version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the Node agent, as the DaemonSet does
    Agent(AgentArgs),
    /// Run a controller, as the Deployment does
    Controller(ControllerArgs),
    /// Show what this Node's agent has installed
    Get(get::Args),
    /// Remove all that Seine put on this Node, once its agent has stopped
    Cleanup(cleanup::Args),
    /// Run or check Open vSwitch, as its DaemonSet does
    #[command(subcommand)]
    Ovs(ovs::Command),
}

#[derive(Args)]
struct AgentArgs {
    /// The config file, with Antrea's keys
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/etc/seine/antrea-agent.conf"
    )]
    config: PathBuf,
    /// The name of this Node's object
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: String,
    /// Where the agent keeps what must outlive it
    #[arg(long, value_name = "DIR", default_value = "/var/lib/seine")]
    state_dir: PathBuf,
    /// Where the container runtime looks for CNI plugins
    #[arg(long, value_name = "DIR", default_value = "/host/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Where the container runtime looks for the CNI config
    #[arg(long, value_name = "DIR", default_value = "/host/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// The Namespace that Seine is installed in
    #[arg(long, value_name = "NAME", env = "POD_NAMESPACE")]
    namespace: String,
    /// The ServiceAccount token to show the controller
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/var/run/secrets/seine/token"
    )]
    token_file: PathBuf,
    /// Where the policy log, networkpolicy/np.log, is written
    #[arg(long, value_name = "DIR", default_value = "/var/log/antrea")]
    log_dir: PathBuf,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
struct ControllerArgs {
    /// The config file, with Antrea's keys
    #[arg(
        long,
        value_name = "FILE",
        default_value = "/etc/seine/antrea-controller.conf"
    )]
    config: PathBuf,
    /// The Namespace that Seine is installed in
    #[arg(long, value_name = "NAME", env = "POD_NAMESPACE")]
    namespace: String,
    /// This replica's name in the Lease, which no other replica may have
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    identity: String,
    #[command(flatten)]
    logging: Logging,
}

#[derive(Args)]
struct Logging {
    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

impl Logging {
    fn start(&self) {
        // Libraries speak only of trouble: at finer levels they would bury Seine's own lines.
        let levels = Targets::new()
            .with_default(self.log_level.min(LevelFilter::WARN))
            .with_target("seine", self.log_level);
        let lines = tracing_subscriber::fmt::layer()
            .with_ansi(false)
            .with_writer(std::io::stderr);
        tracing_subscriber::registry()
            .with(lines)
            .with(levels)
            .init();
    }
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Agent(args) => agent(args),
        Command::Controller(args) => controller(args),
        Command::Get(args) => get::run(&args),
        Command::Cleanup(args) => cleanup::run(args),
        Command::Ovs(command) => ovs::run(command),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("seine: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn agent(args: AgentArgs) -> anyhow::Result<()> {
    args.logging.start();
    // Before anything else, so that a bad file leaves the running network as it is.
    let config = AgentConfig::load(&args.config)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        node = args.node_name,
        "starting"
    );
    Ok(seine_agent::run(&seine_agent::Options {
        config,
        node_name: args.node_name,
        state_dir: args.state_dir,
        cni_bin_dir: args.cni_bin_dir,
        cni_conf_dir: args.cni_conf_dir,
        namespace: args.namespace,
        token_file: args.token_file,
        log_dir: args.log_dir,
    })?)
}

fn controller(args: ControllerArgs) -> anyhow::Result<()> {
    args.logging.start();
    let config = ControllerConfig::load(&args.config)?;
    tracing::info!(
        version = env!("CARGO_PKG_VERSION"),
        identity = args.identity,
        "starting"
    );
    Ok(seine_controller::run(&seine_controller::Options {
        config,
        namespace: args.namespace,
        identity: args.identity,
    })?)
}
