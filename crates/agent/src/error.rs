//! What stops the agent. The network that it has set up keeps running.

use std::io;
use std::path::PathBuf;

use seine_model::WriteError;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot set up the Node's network: {0}")]
    NodeNetwork(WriteError),
    #[error("cannot set up a client for the Kubernetes API")]
    Client(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error("cannot listen on apiPort {port}; is Antrea's agent or another Seine agent running?")]
    Listen { port: u16, source: io::Error },
    #[error(
        "Antrea's agent is running on this Node; take the Node out of the antrea-agent DaemonSet first, as `seine migrate` says"
    )]
    AntreaRuns,
    #[error("cannot list the Node's sockets")]
    Sockets(#[source] io::Error),
    #[error("cannot listen on {}", seine_api::query::AGENT_SOCKET)]
    QuerySocket(#[source] io::Error),
    #[error("cannot read the datapath's events: {0}")]
    Events(WriteError),
    #[error("cannot start the agent's threads")]
    Process(#[source] io::Error),
    #[error("the {0} thread stopped")]
    Stopped(&'static str),
    #[error("cannot raise the limit of open files")]
    OpenFiles(#[source] io::Error),
    #[error(transparent)]
    StateFile(#[from] crate::state_file::Error),
    #[error(transparent)]
    Cni(#[from] crate::cni::Error),
    #[error(transparent)]
    Host(#[from] seine_host::Error),
    #[error(transparent)]
    Ebpf(#[from] seine_ebpf::Error),
    #[error(transparent)]
    Ovs(#[from] seine_ovs::daemon::Error),
    #[error(
        "this Node's Pods run on {running}, and the config has {wanted}. They go on as they are. \
         To change over, drain the Node and reboot it"
    )]
    OtherDatapath {
        running: String,
        wanted: &'static str,
    },
    #[error("cannot write {}", path.display())]
    DatapathClaim { path: PathBuf, source: io::Error },
}
