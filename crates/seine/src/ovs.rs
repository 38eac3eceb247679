//! `seine ovs`, which is the Open vSwitch container's command and its probe.

use std::path::PathBuf;
use std::thread;

use clap::{Subcommand, ValueEnum};
use nix::sys::signal::{SigSet, Signal};
use seine_ovs::daemon::{RunDir, Supervisor};

use crate::logging::Logging;
use crate::privileges;

#[derive(Subcommand)]
pub enum Command {
    /// Run ovsdb-server and ovs-vswitchd, and start each again if it ends
    Run {
        #[command(flatten)]
        place: Place,
        /// As the agent's ovsDatapathType
        #[arg(long, value_name = "TYPE", default_value = "system")]
        datapath_type: DatapathType,
        #[command(flatten)]
        logging: Logging,
    },
    /// Succeed if both daemons answer
    Check {
        #[command(flatten)]
        place: Place,
        /// Fail also while the switch waits for the agent's flows
        #[arg(long)]
        forwarding: bool,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The folder for the database and the sockets
    #[arg(long, value_name = "DIR", default_value = "/var/run/openvswitch")]
    run_dir: PathBuf,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum DatapathType {
    System,
    Netdev,
}

pub fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Check { place, forwarding } => {
            let run_dir = RunDir::new(place.run_dir);
            run_dir.check()?;
            let is_waiting = forwarding && run_dir.is_waiting()?;
            anyhow::ensure!(
                !is_waiting,
                "the switch waits for seine-agent to write its flows"
            );
            Ok(())
        }
        Command::Run {
            place,
            datapath_type,
            logging,
        } => {
            privileges::keep_only(privileges::SWITCH)?;
            logging.start();
            supervise(RunDir::new(place.run_dir), datapath_type)
        }
    }
}

fn supervise(run_dir: RunDir, datapath: DatapathType) -> anyhow::Result<()> {
    // Before any thread starts. A child process gets an empty mask.
    let ending = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT]);
    ending.thread_block()?;
    let datapath = match datapath {
        DatapathType::System => seine_ovs::DatapathType::System,
        DatapathType::Netdev => seine_ovs::DatapathType::Netdev,
    };
    let mut supervisor = Supervisor::start(run_dir, datapath)?;
    let stopper = supervisor.stopper();
    thread::spawn(move || {
        if ending.wait().is_ok() {
            stopper.stop();
        }
    });
    Ok(supervisor.watch()?)
}
