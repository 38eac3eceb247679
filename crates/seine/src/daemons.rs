//! `seine agent` and `seine controller`.

use std::path::PathBuf;

use clap::Args;
use seine_api::config::{AgentConfig, ControllerConfig};

use crate::logging::Logging;
use crate::privileges;

#[derive(Args)]
pub struct AgentArgs {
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
    /// The name of this agent's Pod, for AntreaAgentInfo
    #[arg(long, value_name = "NAME", env = "POD_NAME")]
    pod_name: Option<String>,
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
pub struct ControllerArgs {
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
    /// The name of its Node, for AntreaControllerInfo
    #[arg(long, value_name = "NAME", env = "NODE_NAME")]
    node_name: Option<String>,
    #[command(flatten)]
    logging: Logging,
}

pub fn agent(args: AgentArgs) -> anyhow::Result<()> {
    privileges::keep_only(privileges::AGENT)?;
    let log = args.logging.start();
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
        pod_name: args.pod_name,
        state_dir: args.state_dir,
        cni_bin_dir: args.cni_bin_dir,
        cni_conf_dir: args.cni_conf_dir,
        namespace: args.namespace,
        token_file: args.token_file,
        log_dir: args.log_dir,
        log,
    })?)
}

pub fn controller(args: ControllerArgs) -> anyhow::Result<()> {
    let log = args.logging.start();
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
        node_name: args.node_name,
        log,
    })?)
}
