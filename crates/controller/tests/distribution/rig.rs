//! A hub behind real gRPC on loopback, and agents that speak to it.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::{Duration, Instant};

use futures::stream;
use hyper::client::conn::http2 as client;
use hyper::server::conn::http2 as server;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use seine_api::protocol::wire::controller_client::ControllerClient;
use seine_api::protocol::{Attachments, Batch, FromAgent, REVISION, wire};
use seine_controller::distribution::{Authenticator, Handle, Hub, Refusal, Streams, Update};
use seine_controller::leadership::Seat;
use seine_controller::status::Write;
use seine_model::policy::View;
use seine_policy::{Input, Name};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tonic::{Code, Request, Streaming};

/// A token is `agent of NODE`.
struct Tokens;

impl Authenticator for Tokens {
    async fn node_of(&self, token: &str) -> Result<Name, Refusal> {
        match token.split_once(" of ") {
            Some(("agent", node)) => Ok(node.into()),
            Some(_) => Err(Refusal::OtherAccount),
            None => Err(Refusal::BadToken),
        }
    }
}

pub struct Rig {
    pub seat: Seat,
    pub hub: Handle,
    pub writes: mpsc::UnboundedReceiver<Write>,
    address: SocketAddr,
}

impl Rig {
    pub async fn standing_by() -> Self {
        let seat = Seat::default();
        let (hub, handle) = Hub::new(seat.leadership());
        let (write, writes) = mpsc::unbounded_channel();
        tokio::spawn(hub.run(move |due| drop(write.send(due))));

        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let address = listener.local_addr().unwrap();
        let service = TowerToHyperService::new(Streams::service(handle.clone(), Tokens));
        tokio::spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let server = server::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        handle.listed(None).await;
        Self {
            seat,
            hub: handle,
            writes,
            address,
        }
    }

    pub async fn leading(inputs: Vec<Input>) -> Self {
        let rig = Self::standing_by().await;
        rig.update(inputs).await;
        rig.take_lease();
        rig.relist().await;
        rig
    }

    pub fn take_lease(&self) {
        self.seat
            .hold_until(Instant::now() + Duration::from_hours(1));
    }

    pub async fn relist(&self) {
        self.hub.listed(self.seat.leadership().term()).await;
        while !self.hub.is_serving() {
            tokio::task::yield_now().await;
        }
    }

    pub async fn update(&self, inputs: Vec<Input>) {
        let updates = inputs.into_iter().map(Update::Input);
        self.hub.update(updates.collect()).await;
    }

    pub async fn connect(&self) -> Connection {
        let stream = TcpStream::connect(self.address).await.unwrap();
        stream.set_nodelay(true).unwrap();
        let (sender, connection) = client::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(65_535)
            .handshake(TokioIo::new(stream))
            .await
            .unwrap();
        tokio::spawn(connection);
        Connection(sender)
    }

    pub async fn agent(&self, node: &str) -> Agent {
        self.connect().await.agent(node, Attachments::new()).await
    }
}

pub struct Connection(client::SendRequest<tonic::body::Body>);

impl Connection {
    pub async fn agent(&self, node: &str, attachments: Attachments) -> Agent {
        let token = format!("agent of {node}");
        let opened = self.open(Some(&token), hello(node, attachments)).await;
        opened.unwrap()
    }

    pub async fn open(&self, token: Option<&str>, first: FromAgent) -> Result<Agent, Code> {
        let (outbound, mut messages) = mpsc::unbounded_channel();
        outbound.send((&first).into()).unwrap();
        let mut request = Request::new(stream::poll_fn(move |cx| messages.poll_recv(cx)));
        if let Some(token) = token {
            let header = format!("Bearer {token}").parse().unwrap();
            request.metadata_mut().insert("authorization", header);
        }
        let mut sender = self.0.clone();
        let channel = tower::service_fn(move |request| sender.send_request(request));
        let mut client = ControllerClient::with_origin(channel, "http://seine".parse().unwrap());
        let response = client.follow(request).await;
        Ok(Agent {
            inbound: response.map_err(|status| status.code())?.into_inner(),
            outbound,
            view: View::default(),
            batches: 0,
        })
    }
}

pub fn hello(node: &str, attachments: Attachments) -> FromAgent {
    FromAgent::Hello {
        node: node.to_owned(),
        revision: REVISION,
        attachments,
    }
}

pub struct Agent {
    inbound: Streaming<wire::Batch>,
    pub outbound: mpsc::UnboundedSender<wire::AgentMessage>,
    pub view: View,
    pub batches: usize,
}

impl Agent {
    pub fn send(&self, message: &FromAgent) {
        self.outbound.send(message.into()).unwrap();
    }

    pub async fn receive(&mut self) -> Result<&View, Code> {
        let next = tokio::time::timeout(Duration::from_mins(2), self.inbound.message());
        let batch = next.await.unwrap().map_err(|status| status.code())?;
        match (batch.unwrap().try_into().unwrap(), self.batches) {
            (Batch::Snapshot(view), 0) => self.view = view,
            (Batch::Delta(delta), 1..) => self.view.apply(delta),
            _ => panic!("a stream has one snapshot, at its start"),
        }
        self.batches += 1;
        Ok(&self.view)
    }

    pub async fn until(&mut self, wanted: impl Fn(&View) -> bool) {
        while !wanted(self.receive().await.unwrap()) {}
    }

    pub async fn end(&mut self) -> Code {
        loop {
            if let Err(code) = self.receive().await {
                return code;
            }
        }
    }
}
