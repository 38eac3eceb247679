//! What stops the controller. Agents keep enforcing what they last heard.

use std::io;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot set up a client for the Kubernetes API")]
    Client(#[source] Box<dyn std::error::Error + Send + Sync>),
    #[error(
        "cannot listen on apiPort {port}; is Antrea's controller or another Seine controller running on this Node?"
    )]
    Listen { port: u16, source: io::Error },
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error("cannot start the controller's threads")]
    Process(#[source] io::Error),
    #[error("the {0} thread stopped")]
    Stopped(&'static str),
}
