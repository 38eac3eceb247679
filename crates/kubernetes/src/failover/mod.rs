//! Moving between several API servers.
//!
//! One thread, the [`Chooser`], decides which server a process uses, from the servers' `/readyz`.
//! A request that fails never moves the process by itself: it asks for a check, and follows.

mod chooser;
mod damper;
mod health;
mod request;

use std::future::pending;
use std::time::Duration;
use std::{io, thread};

use hyper::Uri;
use tokio::runtime::Builder;
use tokio::sync::{mpsc, oneshot, watch};

use self::chooser::Chooser;
pub use self::request::send;
use crate::transport::Transport;

/// Asks for a check, and is dropped when one that began later has ended.
type Doubt = oneshot::Sender<()>;

/// The server in use.
#[derive(Clone)]
pub struct Choice {
    server: watch::Receiver<Uri>,
    doubts: mpsc::UnboundedSender<Doubt>,
}

/// Starts with the first of `servers`, which must not be empty.
pub fn start(transport: Transport, servers: Vec<Uri>, interval: Duration) -> io::Result<Choice> {
    let (chosen, server) = watch::channel(servers[0].clone());
    let (doubts, inbox) = mpsc::unbounded_channel();
    let chooser = Chooser::new(transport, servers, chosen);
    // A thread of its own, so that a busy process does not mistake its own delay for the server's.
    let runtime = Builder::new_current_thread().enable_all().build()?;
    thread::Builder::new()
        .name("api-servers".to_owned())
        .spawn(move || runtime.block_on(chooser.run(inbox, interval)))?;
    Ok(Choice { server, doubts })
}

impl Choice {
    fn current(&mut self) -> Uri {
        self.server.borrow_and_update().clone()
    }

    /// Resolves once the process has left the server that [`Self::current`] last gave.
    async fn moved(&mut self) {
        if self.server.changed().await.is_err() {
            pending().await
        }
    }

    /// Has the server checked soon. The receiver resolves when that is done.
    fn doubt(&self) -> oneshot::Receiver<()> {
        let (doubt, checked) = oneshot::channel();
        // The chooser outlives every `Choice`.
        let _ = self.doubts.send(doubt);
        checked
    }

    /// Has the server checked, and says whether the process has left it.
    async fn moves_after_check(&mut self) -> bool {
        let checked = self.doubt();
        tokio::select! {
            biased;
            () = self.moved() => true,
            _ = checked => self.server.has_changed().unwrap_or(false),
        }
    }
}
