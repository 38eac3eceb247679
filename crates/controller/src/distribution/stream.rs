//! One agent's gRPC stream, from its token to its end.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::stream::{self, BoxStream, StreamExt};
use seine_api::protocol::wire::controller_server::{Controller, ControllerServer};
use seine_api::protocol::{
    Attachments, Batch, FromAgent, MAX_AGENT_MESSAGE_BYTES, MAX_BATCH_BYTES, wire,
};
use seine_kubernetes::Retry;
use seine_model::policy::PodId;
use seine_policy::Name;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tonic::{Code, Request, Response, Status, Streaming};

use super::handle::{Event, Handle, News, StreamId};
use super::{Authenticator, Refusal};

const HELLO_LIMIT: Duration = Duration::from_secs(10);
const TOKEN_BYTES: usize = 16 * 1024;
/// Far more than a Node can run. It bounds what an agent can make the index hold.
const MAX_PODS: usize = 16_384;

pub struct Streams<A> {
    hub: Handle,
    authenticator: A,
    opened: AtomicU64,
    unchecked: Mutex<Retry>,
}

type Inbound = Streaming<wire::AgentMessage>;

impl<A: Authenticator> Streams<A> {
    pub fn service(hub: Handle, authenticator: A) -> ControllerServer<Self> {
        let streams = Self {
            hub,
            authenticator,
            opened: AtomicU64::new(0),
            unchecked: Mutex::default(),
        };
        ControllerServer::new(streams)
            .max_decoding_message_size(MAX_AGENT_MESSAGE_BYTES)
            .max_encoding_message_size(MAX_BATCH_BYTES)
    }

    /// No message is read before this.
    async fn authenticate(&self, authorization: Option<&str>) -> Result<Name, Refusal> {
        let token = authorization.and_then(|header| header.strip_prefix("Bearer "));
        let token = token.filter(|token| !token.is_empty());
        let token = token.ok_or(Refusal::NoToken)?;
        if token.len() > TOKEN_BYTES {
            return Err(Refusal::BadToken);
        }
        if !self.hub.is_serving() {
            return Err(Refusal::NotServing);
        }
        let node = self.authenticator.node_of(token).await;
        if let Ok(mut unchecked) = self.unchecked.lock() {
            match &node {
                Err(Refusal::Unchecked(error)) if unchecked.is_news(error) => {
                    tracing::warn!(%error, "cannot check an agent's token");
                }
                Err(_) => {}
                Ok(_) => unchecked.succeeded(),
            }
        }
        node
    }
}

#[tonic::async_trait]
impl<A: Authenticator> Controller for Streams<A> {
    type FollowStream = BoxStream<'static, Result<wire::Batch, Status>>;

    async fn follow(
        &self,
        request: Request<Inbound>,
    ) -> Result<Response<Self::FollowStream>, Status> {
        let (metadata, _, mut inbound) = request.into_parts();
        let authorization = metadata.get("authorization");
        let authorization = authorization.and_then(|header| header.to_str().ok());
        let node = self.authenticate(authorization).await?;
        let attachments = match timeout(HELLO_LIMIT, read(&mut inbound)).await {
            Ok(Ok(FromAgent::Hello { node: named, .. })) if *named != *node => {
                Err(Refusal::OtherNode)
            }
            Ok(Ok(FromAgent::Hello { attachments, .. })) => Ok(attachments),
            Ok(Ok(_)) | Err(_) => Err(Refusal::MisplacedHello),
            Ok(Err(refusal)) => Err(refusal),
        }?;
        let mut pods = AttachedPods::default();
        pods.update(&attachments)?;

        let serial = self.opened.fetch_add(1, Ordering::Relaxed);
        let session = Session {
            hub: self.hub.clone(),
            id: StreamId { node, serial },
        };
        let (outbound, mut batches) = mpsc::channel(1);
        let (ended, end) = oneshot::channel();
        tokio::spawn(async move {
            let reason = session.run(attachments, pods, inbound, outbound).await;
            let _ = ended.send(reason);
        });
        let batches = stream::poll_fn(move |context| batches.poll_recv(context)).map(|batch| {
            Ok(match &batch {
                Batch::Snapshot(view) => view.into(),
                Batch::Delta(delta) => delta.into(),
            })
        });
        let end = stream::once(async { Err(end.await.unwrap_or(Refusal::NotServing).into()) });
        Ok(Response::new(batches.chain(end).boxed()))
    }
}

struct Session {
    hub: Handle,
    id: StreamId,
}

impl Session {
    async fn run(
        self,
        attachments: Attachments,
        pods: AttachedPods,
        inbound: Inbound,
        outbound: mpsc::Sender<Batch>,
    ) -> Refusal {
        let (end, ended) = oneshot::channel();
        let opened = Event::Opened {
            stream: self.id.clone(),
            attachments,
            end,
        };
        self.hub.send(opened).await;
        let mut leadership = self.hub.leadership.clone();
        let term = leadership.term();
        let reason = tokio::select! {
            biased;
            // The hub would end it too, but may be busy.
            _ = leadership.change_from(term) => Refusal::NotServing,
            reason = ended => reason.unwrap_or(Refusal::NotServing),
            () = outbound.closed() => Refusal::Ended,
            () = self.send(&outbound) => Refusal::Ended,
            Err(reason) = self.receive(inbound, pods) => reason,
        };
        if reason != Refusal::NotServing {
            tracing::info!(node = ?self.id.node, reason = ?reason.to_string(), "an agent's stream ended");
        }
        self.hub.send(Event::Closed(self.id.clone())).await;
        reason
    }

    async fn send(&self, outbound: &mpsc::Sender<Batch>) {
        while let Ok(permit) = outbound.reserve().await {
            let (room, batch) = oneshot::channel();
            self.hub.send(Event::Pull(self.id.clone(), room)).await;
            match batch.await {
                Ok(batch) => permit.send(batch),
                // The hub has ended the stream, and says why.
                Err(_) => pending().await,
            }
        }
    }

    async fn receive(&self, mut inbound: Inbound, mut pods: AttachedPods) -> Result<(), Refusal> {
        loop {
            let news = match read(&mut inbound).await? {
                FromAgent::Hello { .. } => return Err(Refusal::MisplacedHello),
                FromAgent::Report(report) => News::Report(report),
                FromAgent::Attachments(changed) => {
                    pods.update(&changed)?;
                    News::Attachments(changed)
                }
            };
            let (taken, wait) = oneshot::channel();
            let event = Event::News(self.id.clone(), news, taken);
            self.hub.send(event).await;
            let _ = wait.await;
        }
    }
}

async fn read(inbound: &mut Inbound) -> Result<FromAgent, Refusal> {
    match inbound.message().await {
        Ok(Some(message)) => {
            FromAgent::try_from(message).map_err(|error| Refusal::Malformed(error.to_string()))
        }
        // Too long, or not protobuf. A broken connection has a cause beneath it.
        Err(status)
            if matches!(status.code(), Code::OutOfRange | Code::Internal)
                && std::error::Error::source(&status).is_none() =>
        {
            Err(Refusal::Malformed(status.message().to_owned()))
        }
        Ok(None) | Err(_) => Err(Refusal::Ended),
    }
}

/// The Pods that have an address, by this stream's word.
#[derive(Default)]
struct AttachedPods(HashSet<PodId>);

impl AttachedPods {
    fn update(&mut self, attachments: &Attachments) -> Result<(), Refusal> {
        for (pod, addresses) in attachments {
            match addresses.is_empty() {
                true => self.0.remove(pod),
                false => self.0.insert(*pod),
            };
        }
        match self.0.len() <= MAX_PODS {
            true => Ok(()),
            false => Err(Refusal::TooManyPods),
        }
    }
}
