//! Waiting for a condition, and keeping something going meanwhile.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};
use std::{panic, thread};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

#[track_caller]
pub fn eventually(what: &str, holds: impl FnMut() -> bool) {
    assert!(comes_true(holds), "gave up waiting until {what}");
}

pub(super) fn comes_true(mut holds: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        if start.elapsed() > PATIENCE {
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
