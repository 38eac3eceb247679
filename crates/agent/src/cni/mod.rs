//! The agent's half of CNI: it gives each sandbox its addresses and its row, and installs the plugin.

mod attachments;
mod claims;
mod install;
mod ledger;
mod server;
mod store;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use seine_host::Observer;
use seine_model::{HostPort, PodLink};
use tokio::sync::mpsc;

use crate::policy::{self, Occupant};
use crate::reconcile::Rows;
use attachments::Attachments;
use server::Server;
use store::Store;

pub use install::{CONFIG_NAME, PLUGIN, install_binary, install_config};

pub struct Options {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
    /// Hears of each running sandbox before [`start`] returns, and then of every change.
    pub follower: Option<mpsc::UnboundedSender<SandboxChange>>,
}

/// Sent after a sandbox's row has been written, and before it is removed.
pub struct SandboxChange {
    pub link: PodLink,
    pub now: Option<Running>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Running {
    pub occupant: Occupant,
    pub host_ports: Vec<HostPort>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("another agent is serving {}", .0.display())]
    AnotherAgent(PathBuf),
    #[error(transparent)]
    File(#[from] crate::state_file::Error),
    #[error("cannot list the Pods' links")]
    PodLinks(#[source] seine_host::Error),
    #[error("cannot list the hostPorts")]
    HostPorts(#[source] seine_host::Error),
}

impl Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| crate::state_file::failed(action, path)(source).into()
    }
}

/// Publishes the rows of the Pods that are running, and serves the plugin until the process ends.
pub fn start(
    options: &Options,
    rows: Rows,
    policy: Arc<policy::Feature>,
    observer: Observer,
) -> Result<(), Error> {
    // The socket comes first, because holding it shows that no other agent is changing the state.
    // Plugins that connect meanwhile wait in its backlog.
    let server = Server::bind(&options.socket)?;
    let store = Store::open(&options.state_dir)?;
    let follower = options.follower.clone();
    let attachments = Attachments::restore(store, rows, policy, observer, follower)?;
    server
        .spawn(move |call| attachments.serve(call))
        .map_err(Error::io("start the thread that serves", &options.socket))
}
