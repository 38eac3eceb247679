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

use crate::policy;
use crate::reconcile::Rows;
use attachments::Attachments;
use server::Server;
use store::Store;

pub use install::{install_binary, install_config};

pub struct Options {
    pub socket: PathBuf,
    pub state_dir: PathBuf,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {}", path.display())]
    Io {
        action: &'static str,
        path: PathBuf,
        source: io::Error,
    },
    #[error("another agent is serving {}", .0.display())]
    AnotherAgent(PathBuf),
    #[error(
        "{} has format {found}, and this release reads format {}: run the newer release, or move \
         the file away to have it rebuilt from the running Pods",
        path.display(),
        store::FORMAT
    )]
    NewerFormat { path: PathBuf, found: u64 },
    #[error("cannot list the Pods' links")]
    PodLinks(#[source] seine_host::Error),
}

impl Error {
    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |source| Self::Io {
            action,
            path: path.to_owned(),
            source,
        }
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
    let attachments = Attachments::restore(store, rows, policy, observer)?;
    server
        .spawn(move |call| attachments.serve(call))
        .map_err(Error::io("start the thread that serves", &options.socket))
}
