//! The stream to the controller: finds the leader, follows it, and finds the next when it is lost.
//!
//! What the messages mean is the business of the [`Follower`].

mod directory;
mod search;

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use kube::Client;
use seine_api::protocol::client::{Dialer, Failure, Stream, Token};
use seine_api::protocol::{Attachments, Batch, FromAgent};
use seine_model::policy::View;
use tokio::sync::watch;
use tracing::{info, warn};

use directory::Directory;
use search::{Refusals, search};

/// A stream that breaks sooner than this is not replaced at once, since the next may break too.
const STEADY: Duration = Duration::from_secs(1);

pub struct Options<'a> {
    pub node_name: &'a str,
    pub namespace: &'a str,
    pub token_file: &'a Path,
}

pub trait Follower {
    /// All of them, for a Hello.
    fn attachments(&self) -> Attachments;
    /// A stream is up, whose Hello had `told`.
    fn connected(&self, told: Attachments, snapshot: View);
    fn received(&self, batch: Batch);
    /// Resolves once there is something to send. If it is dropped first, nothing is lost.
    fn next_message(&self) -> impl Future<Output = FromAgent>;
    /// No stream is up. Called again whenever the reason may have changed.
    fn disconnected(&self, reason: String);
}

pub async fn run(client: Client, options: Options<'_>, follower: &impl Follower) -> Infallible {
    let directory = watch::Sender::new(Directory::default());
    tokio::select! {
        never = directory::watch(client, options.namespace, &directory) => never,
        never = connect(&options, directory.subscribe(), follower) => never,
    }
}

async fn connect(
    options: &Options<'_>,
    mut directory: watch::Receiver<Directory>,
    follower: &impl Follower,
) -> Infallible {
    let mut refusals = Refusals::default();
    let mut lost = None;
    loop {
        let usable = directory.borrow_and_update().usable();
        let trust = match usable {
            Ok(trust) => trust,
            Err(lack) => {
                follower.disconnected(lack.to_string());
                // The sender outlives this future.
                let _ = directory.changed().await;
                continue;
            }
        };
        let known = directory.clone();
        let dial = async |address| {
            // The CA may have been renewed since the search began, and the token replaced.
            let dialer = Dialer {
                node: options.node_name,
                namespace: options.namespace,
                trust: known.borrow().usable().unwrap_or_else(|_| trust.clone()),
                token: Token::read(options.token_file)?,
            };
            dialer.open(address, follower.attachments()).await
        };
        let explain = |reason| follower.disconnected(reason);
        let (address, opened) = tokio::select! {
            biased;
            Ok(_) = directory.wait_for(|known| known.usable().is_err()) => continue,
            found = search(&known, lost, &mut refusals, dial, explain) => found,
        };
        info!(%address, "connected to the controller");
        refusals = Refusals::default();
        let since = Instant::now();
        follower.connected(opened.told, opened.snapshot);

        let failure = tokio::select! {
            failure = follow(opened.stream, follower) => failure,
            Ok(_) = directory.wait_for(|known| !known.lists(address)) => Failure::Unlisted,
        };
        warn!(%address, reason = %failure, "lost the controller; the policies stay in force");
        follower.disconnected(format!("{address}: {failure}"));
        lost = Some(address);
        if since.elapsed() < STEADY || failure.is_lasting() {
            tokio::time::sleep(search::pause_after(&failure)).await;
        }
    }
}

/// A batch that cannot be read ends the stream, because those after it build on it.
async fn follow(mut stream: Stream, follower: &impl Follower) -> Failure {
    let sender = stream.sender();
    let send = async {
        // Room comes first, so that what piles up behind a slow controller is merged.
        while let Ok(room) = sender.reserve().await {
            room.send((&follower.next_message().await).into());
        }
        // The receiving half learns the reason.
        std::future::pending().await
    };
    let receive = async {
        loop {
            match stream.receive().await {
                Ok(batch) => follower.received(batch),
                Err(failure) => return failure,
            }
        }
    };
    tokio::select! {
        failure = send => failure,
        failure = receive => failure,
    }
}
