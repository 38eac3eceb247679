//! Waiting for a condition, and keeping something going meanwhile.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// How many times slower than real hardware this machine is, as `SEINE_TEST_SLOWDOWN` says.
pub fn slowdown() -> u32 {
    env::var("SEINE_TEST_SLOWDOWN").map_or(1, |text| {
        let factor = text.parse().ok().filter(|factor| *factor > 0);
        factor.expect("SEINE_TEST_SLOWDOWN is not a positive whole number")
    })
}

/// Only a failing test waits this long.
pub fn patience() -> Duration {
    stretched(Duration::from_secs(30))
}

/// A time that must outlast a test's own steps.
pub fn stretched(time: Duration) -> Duration {
    time * slowdown().isqrt()
}

/// Returns the results in the order of `items`.
pub fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    work: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    thread::scope(|scope| {
        let threads = Vec::from_iter(items.into_iter().map(|item| scope.spawn(|| work(item))));
        let results = threads.into_iter().map(|thread| thread.join());
        Vec::from_iter(results.map(|result| result.unwrap_or_else(|e| panic::resume_unwind(e))))
    })
}

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(comes_true(holds), "gave up waiting until {what}");
}

pub(super) fn comes_true(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > patience() {
            return false;
        }
        thread::sleep(start.elapsed().min(Duration::from_millis(100)));
    }
    true
}

/// The index of a socket that has something to read.
pub(super) fn first_readable<'a>(
    sockets: impl Iterator<Item = BorrowedFd<'a>>,
    within: Duration,
) -> Option<usize> {
    let mut polled: Vec<_> = sockets
        .map(|socket| PollFd::new(socket, PollFlags::POLLIN))
        .collect();
    poll(&mut polled, PollTimeout::try_from(within).unwrap()).unwrap();
    polled.iter().position(|socket| socket.any() == Some(true))
}

/// Repeats `round` from before `action` starts until after it has ended.
pub fn repeat_during(mut round: impl FnMut(), action: impl FnOnce() + Send) {
    round();
    thread::scope(|scope| {
        let action = scope.spawn(action);
        while !action.is_finished() {
            round();
        }
        action.join().unwrap_or_else(|e| panic::resume_unwind(e));
    });
    round();
}
