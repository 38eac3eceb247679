//! An agent's end of the stream. One attempt on one address is TCP, TLS, HTTP/2, a Hello, and the
//! snapshot in answer.

use std::error::Error;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, iter};

use futures::{StreamExt, stream};
use hyper::Uri;
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, NamedGroup, RootCertStore};
use seine_model::policy::View;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tonic::body::Body;
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Request, Status, Streaming};

use super::wire::controller_client::ControllerClient;
use crate::protocol::{self, Attachments, Batch, FromAgent, Malformed, wire};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// A large snapshot may take long. Other addresses are tried meanwhile.
const SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(60);
/// A frozen controller's kernel still answers TCP, so only HTTP/2's pings show it.
const PING_AFTER: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("cannot read a token from {}: {cause}", path.display())]
    Token { path: PathBuf, cause: io::Error },
    #[error("cannot connect: {0}")]
    Connect(io::Error),
    #[error("cannot set up TLS: {0}")]
    Tls(io::Error),
    #[error("it does not answer")]
    Silent,
    /// hyper shows an unanswered ping as a broken pipe.
    #[error("the connection broke or fell silent: {0}")]
    Broken(String),
    #[error("it answered {:?}: {}", .0.code(), .0.message().escape_debug())]
    Refused(Box<Status>),
    #[error("it ended the stream")]
    Ended,
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("it began without a snapshot")]
    NoSnapshot,
    #[error("its address has left the Service")]
    Unlisted,
}

impl Failure {
    pub fn code(&self) -> Option<Code> {
        match self {
            Self::Refused(status) => Some(status.code()),
            _ => None,
        }
    }

    /// Whether a retry is likely to meet the same, at some cost to the controller.
    pub fn is_lasting(&self) -> bool {
        match self {
            Self::Refused(status) => status.code() != Code::Unavailable,
            Self::Malformed(_) | Self::NoSnapshot => true,
            _ => false,
        }
    }

    fn broken(error: &(dyn Error + 'static)) -> Self {
        let causes = iter::successors(Some(error), |error| (*error).source());
        Self::Broken(causes.last().unwrap_or(error).to_string())
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        // Only a status that was made on this side, from an error of the transport, has a source.
        match status.source() {
            Some(cause) => Self::broken(cause),
            None => Self::Refused(Box::new(status)),
        }
    }
}

/// The CAs that the controller's certificate may be signed by.
#[derive(Clone, Debug)]
pub struct Trust(Arc<ClientConfig>);

impl Trust {
    /// `None` if `pem` has no usable certificate.
    pub fn new(pem: &str) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten());
        if roots.is_empty() {
            return None;
        }
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but is what kube uses"
        )]
        let mut provider = rustls::crypto::ring::default_provider();
        // Given the choice, the controller takes P-384, which costs it a millisecond for each agent.
        provider
            .kx_groups
            .retain(|group| group.name() == NamedGroup::X25519);
        let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .ok()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        Some(Self(Arc::new(config)))
    }
}

/// A ServiceAccount token that is bound to a Pod on the agent's Node.
#[derive(Clone)]
pub struct Token(AsciiMetadataValue);

impl Token {
    pub fn new(text: &str) -> io::Result<Self> {
        let header = format!("Bearer {}", text.trim());
        let mut header = AsciiMetadataValue::try_from(header).map_err(io::Error::other)?;
        header.set_sensitive(true);
        Ok(Self(header))
    }

    pub fn read(path: &Path) -> Result<Self, Failure> {
        let token = fs::read_to_string(path).and_then(|text| Self::new(&text));
        token.map_err(|cause| Failure::Token {
            path: path.to_owned(),
            cause,
        })
    }
}

pub struct Dialer<'a> {
    pub node: &'a str,
    /// The one that Seine is installed in.
    pub namespace: &'a str,
    pub trust: Trust,
    pub token: Token,
}

pub struct Opened {
    pub stream: Stream,
    /// What the Hello said.
    pub told: Attachments,
    pub snapshot: View,
}

/// Dropping it closes the connection.
pub struct Stream {
    batches: Streaming<wire::Batch>,
    sender: mpsc::Sender<wire::AgentMessage>,
    _connection: SendRequest<Body>,
}

impl Stream {
    pub fn sender(&self) -> mpsc::Sender<wire::AgentMessage> {
        self.sender.clone()
    }

    pub async fn receive(&mut self) -> Result<Batch, Failure> {
        let batch = self.batches.message().await?;
        Ok(batch.ok_or(Failure::Ended)?.try_into()?)
    }
}

impl Dialer<'_> {
    pub async fn open(&self, address: SocketAddr, told: Attachments) -> Result<Opened, Failure> {
        let connection = timeout(HANDSHAKE_TIMEOUT, self.connect(address)).await;
        let connection = connection.map_err(|_| Failure::Silent)??;
        let opened = timeout(SNAPSHOT_TIMEOUT, self.follow(connection, told)).await;
        opened.map_err(|_| Failure::Silent)?
    }

    async fn connect(&self, address: SocketAddr) -> Result<SendRequest<Body>, Failure> {
        let name = ServerName::try_from(protocol::server_name(self.namespace));
        let name = name.map_err(|error| Failure::Tls(io::Error::other(error)))?;
        let tcp = TcpStream::connect(address).await;
        let tcp = tcp.and_then(|tcp| tcp.set_nodelay(true).map(|()| tcp));
        let tls = TlsConnector::from(self.trust.0.clone())
            .connect(name, tcp.map_err(Failure::Connect)?)
            .await
            .map_err(Failure::Tls)?;
        let (requests, connection) = http2::Builder::new(TokioExecutor::new())
            .timer(TokioTimer::new())
            .keep_alive_interval(PING_AFTER)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true)
            .handshake(TokioIo::new(tls))
            .await
            .map_err(|error| Failure::broken(&error))?;
        // It ends with `requests`, and its error reaches the stream.
        tokio::spawn(connection);
        Ok(requests)
    }

    async fn follow(
        &self,
        connection: SendRequest<Body>,
        told: Attachments,
    ) -> Result<Opened, Failure> {
        let hello = wire::AgentMessage::from(&FromAgent::Hello {
            node: self.node.to_owned(),
            revision: protocol::REVISION,
            attachments: told.clone(),
        });
        let (sender, mut later) = mpsc::channel(1);
        let later = stream::poll_fn(move |context| later.poll_recv(context));
        let mut request = Request::new(stream::iter([hello]).chain(later));
        request
            .metadata_mut()
            .insert("authorization", self.token.0.clone());

        let origin = format!("https://{}", protocol::server_name(self.namespace));
        let origin = Uri::try_from(origin).map_err(|error| Failure::broken(&error))?;
        let mut requests = connection.clone();
        let service = tower::service_fn(move |request| requests.send_request(request));
        let response = ControllerClient::with_origin(service, origin)
            .max_decoding_message_size(protocol::MAX_BATCH_BYTES)
            .max_encoding_message_size(protocol::MAX_AGENT_MESSAGE_BYTES)
            .follow(request)
            .await?;
        let mut stream = Stream {
            batches: response.into_inner(),
            sender,
            _connection: connection,
        };
        match stream.receive().await? {
            Batch::Snapshot(snapshot) => Ok(Opened {
                stream,
                told,
                snapshot,
            }),
            Batch::Delta(_) => Err(Failure::NoSnapshot),
        }
    }
}
