//! Finds the leader among the controller's addresses. Each is retried on its own, so one that is
//! dead or frozen holds up no other.

use std::collections::{HashMap, HashSet};
use std::mem::{self, Discriminant};
use std::net::SocketAddr;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use seine_api::protocol::client::Failure;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Code;
use tracing::{info, warn};

use super::directory::Directory;

/// How long an address has to itself, unless it fails sooner.
const HEAD_START: Duration = Duration::from_millis(200);
/// The longest pauses between attempts on one address. The shortest are half as long.
const RETRY: Duration = Duration::from_millis(800);
const SLOW_RETRY: Duration = Duration::from_secs(5);

/// Why each address last failed, so that a retry that meets the same is not logged. The text is
/// not compared, since it may hold a time or a port.
#[derive(Default)]
pub struct Refusals(HashMap<SocketAddr, (Kind, String)>);

type Kind = (Discriminant<Failure>, Option<Code>);

impl Refusals {
    /// Returns whether it is news.
    fn note(&mut self, address: SocketAddr, failure: &Failure) -> bool {
        let kind = (mem::discriminant(failure), failure.code());
        let before = self.0.insert(address, (kind, failure.to_string()));
        before.is_none_or(|(before, _)| before != kind)
    }

    fn summary(&self, addresses: &[SocketAddr]) -> String {
        let reason = |address| match self.0.get(address) {
            Some((_, reason)) => format!("{address}: {reason}"),
            None => format!("{address}: no answer yet"),
        };
        Vec::from_iter(addresses.iter().map(reason)).join(", and ")
    }
}

/// Resolves once `dial` succeeds for one of the directory's addresses, and meanwhile tells `explain`
/// why none has.
///
/// An attempt ends early only if its own address goes. Endpoints change just when a new leader is
/// holding every agent's first snapshot, and each redial would cost it a TokenReview.
pub async fn search<T>(
    directory: &watch::Receiver<Directory>,
    lost: Option<SocketAddr>,
    refusals: &mut Refusals,
    dial: impl AsyncFn(SocketAddr) -> Result<T, Failure>,
    explain: impl Fn(String),
) -> (SocketAddr, T) {
    let dial = &dial;
    let attempt = |address, pause| async move {
        let mut directory = directory.clone();
        tokio::select! {
            biased;
            Ok(_) = directory.wait_for(|known| !known.lists(address)) => (address, Err(Failure::Unlisted)),
            result = async { sleep(pause).await; dial(address).await } => (address, result),
        }
    };
    let mut changes = directory.clone();
    let mut attempts = FuturesUnordered::new();
    // The addresses of `attempts`.
    let mut started = HashSet::new();
    loop {
        let addresses = changes.borrow_and_update().in_order(lost);
        refusals.0.retain(|address, _| addresses.contains(address));
        explain(refusals.summary(&addresses));
        let next = addresses.iter().find(|address| started.insert(**address));
        attempts.extend(next.map(|next| attempt(*next, Duration::ZERO)));
        let untried = addresses.iter().any(|address| !started.contains(address));
        let (address, failure) = tokio::select! {
            Some((address, result)) = attempts.next() => match result {
                Ok(opened) => return (address, opened),
                Err(Failure::Unlisted) => {
                    started.remove(&address);
                    continue;
                }
                Err(failure) => (address, failure),
            },
            () = sleep(HEAD_START), if untried => continue,
            Ok(()) = changes.changed() => continue,
            else => return std::future::pending().await,
        };
        if refusals.note(address, &failure) {
            match failure.code() {
                // A standby says so as a matter of course.
                Some(Code::Unavailable) => {
                    info!(%address, reason = %failure, "this controller does not serve agents");
                }
                _ => {
                    warn!(%address, reason = %failure, "cannot follow this controller; will retry")
                }
            }
        }
        attempts.push(attempt(address, pause_after(&failure)));
    }
}

/// With jitter, because every agent loses the controller at the same moment.
pub fn pause_after(failure: &Failure) -> Duration {
    let longest = match failure.is_lasting() {
        true => SLOW_RETRY,
        false => RETRY,
    };
    longest.mul_f64(0.5 + fastrand::f64() / 2.0)
}

#[cfg(test)]
mod tests {
    use tokio::sync::{Notify, mpsc};
    use tonic::Status;

    use super::*;
    use crate::link::directory::set_addresses;

    #[tokio::test]
    async fn a_change_of_endpoints_ends_only_the_attempts_on_addresses_that_went() {
        let host = |number| SocketAddr::from(([192, 0, 2, number], 1));
        let directory = watch::Sender::new(Directory::default());
        let list = |hosts: &[u8]| {
            let addresses = hosts.iter().map(|number| (host(*number), true)).collect();
            directory.send_if_modified(|known| set_addresses(known, addresses));
        };
        let (dialled, mut dials) = mpsc::unbounded_channel();
        let snapshot = Notify::new();
        let dial = async |address| {
            dialled.send(address).unwrap();
            if address != host(1) {
                std::future::pending::<()>().await;
            }
            snapshot.notified().await;
            Ok(())
        };
        let cluster = async {
            list(&[1, 2]);
            assert_eq!(dials.recv().await, Some(host(1)));
            assert_eq!(dials.recv().await, Some(host(2)));
            list(&[1, 3]);
            assert_eq!(dials.recv().await, Some(host(3)));
            list(&[1, 2, 3]);
            assert_eq!(dials.recv().await, Some(host(2)));
            snapshot.notify_one();
        };
        let (known, mut refusals) = (directory.subscribe(), Refusals::default());
        let search = search(&known, None, &mut refusals, dial, drop);
        let both = futures::future::join(search, cluster);
        let found = tokio::time::timeout(Duration::from_secs(60), both).await;
        assert_eq!(found.unwrap().0, (host(1), ()));
        assert!(dials.is_empty());
    }

    #[test]
    fn a_failure_is_news_only_if_it_differs_in_kind_from_that_address_s_last() {
        let [one, other] = [1, 2].map(|host| SocketAddr::from(([192, 0, 2, host], 1)));
        let mut refusals = Refusals::default();
        assert!(refusals.note(one, &Status::unavailable("standby").into()));
        assert!(refusals.note(other, &Failure::Silent));
        assert!(!refusals.note(one, &Status::unavailable("still standby").into()));
        assert!(refusals.note(one, &Status::unauthenticated("bad\ntoken").into()));
        assert_eq!(
            refusals.summary(&[one, other]),
            r"192.0.2.1:1: it answered Unauthenticated: bad\ntoken, and 192.0.2.2:1: it does not answer"
        );
    }
}
