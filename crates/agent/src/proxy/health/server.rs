//! The health ports' sockets, and the limit on their clients.

use std::future::ready;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use seine_api::shares::Shares;
use seine_model::Family;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::AbortHandle;

use super::board::Board;
use super::{Subject, answers};
use crate::http::{self, Answer};

/// For all ports together.
pub const CONNECTIONS: usize = 256;
const ACCEPT_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Server {
    board: Arc<Mutex<Board>>,
    places: Shares,
}

/// Closes its socket when dropped.
pub struct Listener(AbortHandle);

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Server {
    pub fn new(settled: watch::Receiver<Option<Instant>>) -> Self {
        Self {
            board: Arc::new(Mutex::new(Board::new(settled))),
            places: Shares::new(CONNECTIONS),
        }
    }

    pub fn board(&self) -> MutexGuard<'_, Board> {
        self.board.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn listen(&self, address: SocketAddr, subject: Subject) -> io::Result<Listener> {
        let task = tokio::spawn(self.clone().serve(http::bind(address)?, subject));
        Ok(Listener(task.abort_handle()))
    }

    async fn serve(self, listener: TcpListener, subject: Subject) {
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => self.admit(stream, peer.ip(), subject),
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a health check");
                    tokio::time::sleep(ACCEPT_PAUSE).await;
                }
            }
            // So that a flood of connections keeps neither those accepted nor the agent waiting.
            tokio::task::yield_now().await;
        }
    }

    fn admit(&self, stream: TcpStream, peer: IpAddr, subject: Subject) {
        let Ok(local) = stream.local_addr().map(|it| it.ip().to_canonical()) else {
            return;
        };
        if matches!(subject, Subject::Service { port } if !self.board().answers_at(port, local)) {
            return;
        }
        let server = self.clone();
        let respond = move |path: String| ready(server.respond(subject, local, &path));
        tokio::spawn(self.places.seat(peer, http::answer(stream, respond)));
    }

    fn respond(&self, subject: Subject, local: IpAddr, path: &str) -> Answer {
        let (mut board, now) = (self.board(), Instant::now());
        match subject {
            Subject::Node => answers::node(path, &board.node(now), Timestamp::now()),
            Subject::Service { port } => board
                .service(port, Family::of(local), now)
                .map_or_else(answers::not_found, |health| answers::service(&health)),
        }
    }
}
