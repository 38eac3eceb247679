//! Finds the leader among the controller's addresses. Each is retried on its own, so one that is
//! dead or frozen holds up no other.

use std::collections::HashMap;
use std::mem::{self, Discriminant};
use std::net::SocketAddr;
use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;
use tonic::Code;
use tracing::{info, warn};

use super::Follower;
use super::dial::{Dialer, Failure, Opened};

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

/// Resolves once one of `addresses` has sent a snapshot.
pub async fn search(
    dialer: &Dialer<'_>,
    addresses: &[SocketAddr],
    refusals: &mut Refusals,
    follower: &impl Follower,
) -> (SocketAddr, Opened) {
    refusals.0.retain(|address, _| addresses.contains(address));
    follower.disconnected(refusals.summary(addresses));
    let attempt = |address, pause| async move {
        sleep(pause).await;
        (address, dialer.open(address, follower.attachments()).await)
    };
    let mut untried = addresses.iter().copied();
    let mut attempts = FuturesUnordered::new();
    loop {
        attempts.extend(untried.next().map(|next| attempt(next, Duration::ZERO)));
        let (address, failure) = tokio::select! {
            Some((address, result)) = attempts.next() => match result {
                Ok(opened) => return (address, opened),
                Err(failure) => (address, failure),
            },
            () = sleep(HEAD_START), if untried.len() > 0 => continue,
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
            follower.disconnected(refusals.summary(addresses));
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
    use tonic::Status;

    use super::*;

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
