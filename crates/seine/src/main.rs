//! The `seine` command.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use seine_api::config::AgentConfig;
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
    /// One of error, warn, info, debug and trace
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,
}

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Agent(args) => agent(args),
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
    // Libraries speak only of trouble: at finer levels they would bury the agent's own lines.
    let levels = Targets::new()
        .with_default(args.log_level.min(LevelFilter::WARN))
        .with_target("seine", args.log_level);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(std::io::stderr);
    tracing_subscriber::registry()
        .with(lines)
        .with(levels)
        .init();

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
    })?)
}
