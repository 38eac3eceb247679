//! A client of a controller's port, which dials from the host `outside` as an agent would.

use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, bail};
use futures::channel::{mpsc, oneshot};
use futures::future::select_all;
use futures::{Stream, StreamExt, stream};
use http_body_util::StreamBody;
use hyper::StatusCode;
use hyper::body::{Bytes, Frame, Incoming};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use seine_api::protocol::wire::controller_client::ControllerClient;
use seine_api::protocol::{
    self, Attachments, Batch, CA_CONFIG_MAP, CA_KEY, FromAgent, Realization, Report, wire,
};
use seine_lab::{Controller, Node};
use seine_model::policy::View;
use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::body::Body;
use tonic::{Code, Request, Status, Streaming};
use tower::util::BoxCloneService;
use tower::{Service, ServiceExt};

use crate::{Cluster, TIMEOUT};

const NAMESPACE: &str = "kube-system";
const API_PORT: u16 = 10349;

type Connection = BoxCloneService<hyper::Request<Body>, hyper::Response<Incoming>, hyper::Error>;

pub struct Caller<'a> {
    cluster: &'a Cluster,
    /// The CAs that it trusts: those of the ConfigMap when it was made.
    pub authorities: Vec<CertificateDer<'static>>,
    runtime: Runtime,
}

impl<'a> Caller<'a> {
    pub fn new(cluster: &'a Cluster) -> Result<Self> {
        let map = cluster.get(&format!(
            "--namespace={NAMESPACE} configmap/{CA_CONFIG_MAP}"
        ))?;
        let bundle = map["data"][CA_KEY].as_str().context("no CA bundle")?;
        let authorities = CertificateDer::pem_slice_iter(bundle.as_bytes());
        Ok(Self {
            cluster,
            authorities: authorities.collect::<Result<_, _>>()?,
            runtime: Builder::new_current_thread().enable_all().build()?,
        })
    }

    /// The certificate that the controller shows. Fails unless a trusted CA signed it.
    pub fn certificate(&self, controller: &Controller) -> Result<CertificateDer<'static>> {
        let connection = self.run(self.connect(controller))?;
        let chain = connection.get_ref().1.peer_certificates();
        chain.and_then(<[_]>::first).cloned().context("no chain")
    }

    /// Asks for the view of `node`, and hangs up. A refusal is what came before any data.
    ///
    /// A stream that is accepted ends that of the Node's agent.
    pub fn follow(
        &self,
        controller: &Controller,
        token: Option<&str>,
        node: Node,
    ) -> Result<Result<View, Status>> {
        let opened = self.open(controller, token, node, stream::pending())?;
        Ok(opened.map(|(view, _)| view))
    }

    /// Runs `work` while it tells the controller that `node` has every policy of its view in force.
    pub fn reporting_all(
        &self,
        controller: &Controller,
        token: &str,
        node: Node,
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<()> {
        let (sender, later) = mpsc::unbounded();
        let (view, _stream) = self.open(controller, Some(token), node, later)??;
        let policies = view.policies.iter().map(|(id, policy)| {
            let (generation, failure) = (policy.generation, None);
            (
                *id,
                Some(Realization {
                    generation,
                    failure,
                }),
            )
        });
        let (complete, policies) = (true, policies.collect());
        sender.unbounded_send((&FromAgent::Report(Report { complete, policies })).into())?;
        self.beside(work)
    }

    /// Starts `count` reviews of `size` bytes and ends none. Runs `work` once one has been refused,
    /// and returns that one's status.
    pub fn withholding(
        &self,
        controller: &Controller,
        (count, size): (usize, usize),
        work: impl FnOnce() -> Result<()> + Send,
    ) -> Result<StatusCode> {
        let url = format!("https://{}/validate", protocol::server_name(NAMESPACE));
        let data = Bytes::from(vec![b' '; size]);
        let (first, _, _others) = self.run(async {
            let (mut connection, mut reviews) = (self.connection(controller).await?, Vec::new());
            for _ in 0..count {
                let start = stream::iter([Ok::<_, Status>(Frame::data(data.clone()))]);
                let body = Body::new(StreamBody::new(start.chain(stream::pending())));
                let request = hyper::Request::post(&url).body(body)?;
                reviews.push(connection.ready().await?.call(request));
            }
            Ok(select_all(reviews).await)
        })?;
        self.beside(work)?;
        Ok(first?.status())
    }

    /// Keeps its connections going meanwhile.
    fn beside(&self, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        thread::scope(|scope| {
            scope.spawn(|| done.send(work()));
            self.runtime.block_on(outcome)?
        })
    }

    /// `later` is what it says after its Hello.
    fn open(
        &self,
        controller: &Controller,
        token: Option<&str>,
        node: Node,
        later: impl Stream<Item = wire::AgentMessage> + Send + 'static,
    ) -> Result<Result<(View, Streaming<wire::Batch>), Status>> {
        let hello = wire::AgentMessage::from(&FromAgent::Hello {
            node: node.to_string(),
            revision: protocol::REVISION,
            attachments: Attachments::new(),
        });
        let mut request = Request::new(stream::iter([hello]).chain(later));
        if let Some(token) = token {
            let header = format!("Bearer {token}").parse()?;
            request.metadata_mut().insert("authorization", header);
        }
        self.run(async {
            let mut batches = match self.client(controller).await?.follow(request).await {
                Ok(response) => response.into_inner(),
                Err(refusal) => return Ok(Err(refusal)),
            };
            match batches.message().await {
                Ok(batch) => match Batch::try_from(batch.context("the stream ended")?)? {
                    Batch::Snapshot(view) => Ok(Ok((view, batches))),
                    Batch::Delta(_) => bail!("the stream began with a delta"),
                },
                Err(refusal) => Ok(Err(refusal)),
            }
        })
    }

    /// Asks without a token, many at a time, until it is refused for another cause than that.
    pub fn pester(&self, controller: &Controller) -> Result<Status> {
        self.run(async {
            let client = self.client(controller).await?;
            let ask = |_| {
                let mut client = client.clone();
                async move { client.follow(stream::pending()).await.err() }
            };
            let mut refusals = stream::repeat(()).map(ask).buffer_unordered(32);
            loop {
                let refusal = refusals.next().await.flatten().context("it was let in")?;
                if refusal.code() != Code::Unauthenticated {
                    return Ok(refusal);
                }
            }
        })
    }

    async fn client(&self, controller: &Controller) -> Result<ControllerClient<Connection>> {
        let origin = format!("https://{}", protocol::server_name(NAMESPACE)).parse()?;
        let connection = self.connection(controller).await?;
        Ok(ControllerClient::with_origin(connection, origin))
    }

    async fn connection(&self, controller: &Controller) -> Result<Connection> {
        let tls = TokioIo::new(self.connect(controller).await?);
        let (mut requests, connection) = http2::handshake(TokioExecutor::new(), tls).await?;
        tokio::spawn(connection);
        let service = tower::service_fn(move |request| requests.send_request(request));
        Ok(Connection::new(service))
    }

    fn run<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        // A new leader holds snapshots back for a while, on top of the usual delays.
        let limited = self
            .runtime
            .block_on(async { timeout(4 * TIMEOUT, work).await });
        limited.context("the controller does not answer")?
    }

    async fn connect(&self, controller: &Controller) -> Result<TlsStream<tokio::net::TcpStream>> {
        let address = SocketAddr::new(self.cluster.lab.addresses(controller.node)?[0], API_PORT);
        let dial = || TcpStream::connect_timeout(&address, TIMEOUT);
        let tcp = self.cluster.outside.namespace.run(dial)??;
        tcp.set_nonblocking(true)?;

        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(self.authorities.iter().cloned());
        #[expect(deprecated, reason = "it is what agents use")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let mut config = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"h2".to_vec()];
        let name = ServerName::try_from(protocol::server_name(NAMESPACE))?;
        let tls = TlsConnector::from(Arc::new(config)).connect(name, tcp.try_into()?);
        let what = || format!("TLS with {}", controller.pod);
        tls.await.with_context(what)
    }
}
