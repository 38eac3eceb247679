//! `seine cleanup`.

use std::path::PathBuf;

use seine_agent::cleanup::{self, Options, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// Where the container runtime looks for CNI plugins, as the Helm value cni.hostBinPath
    #[arg(long, value_name = "DIR", default_value = "/opt/cni/bin")]
    cni_bin_dir: PathBuf,
    /// Go on although Pods still use Seine. They lose their network
    #[arg(long)]
    force: bool,
}

pub fn run(Args { cni_bin_dir, force }: Args) -> anyhow::Result<()> {
    let outcome = cleanup::run(&Options { cni_bin_dir, force })?;
    println!(
        "Seine is removed from this Node. Any policy log stays in /var/log/antrea/networkpolicy."
    );
    if outcome == Outcome::SwitchRemains {
        println!("Open vSwitch's own datapath and links remain until a reboot.");
    }
    Ok(())
}
