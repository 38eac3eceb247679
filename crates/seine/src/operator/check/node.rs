//! `seine check node`, which `check cluster` runs in a privileged Pod on each Node's network.

use std::path::PathBuf;

use anyhow::Result;
use seine_agent::preflight;
use seine_api::config::AgentConfig;

use super::{Check, report};
use crate::operator::Ending;
use crate::operator::output::Format;

#[derive(clap::Args)]
pub struct Args {
    /// The text of the agent's config file
    #[arg(long, env = "SEINE_CONFIG", default_value = "")]
    config_text: String,
    #[arg(long, default_value = "/host/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    #[arg(long, default_value = "/host/etc/cni/net.d")]
    cni_conf_dir: PathBuf,
    /// Seine runs here already, and has its ports
    #[arg(long)]
    installed: bool,
}

pub fn run(args: &Args, format: Format) -> Result<Ending> {
    let config = AgentConfig::parse(args.config_text.as_bytes())?;
    let ports = match args.installed {
        true => Ok("Seine's agent has them".to_owned()),
        false => preflight::ports(&config),
    };
    let checks = [
        Check::of("ports", ports),
        Check::of("cni-config", preflight::other_plugins(&args.cni_conf_dir)),
        Check::of(
            "loopback-plugin",
            preflight::loopback_plugin(&args.cni_bin_dir),
        ),
        // Last, as it leaves the Node's network namespace.
        Check::of("kernel-features", preflight::kernel(&config)),
    ];
    report(&checks, format)
}
