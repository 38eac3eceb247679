//! Keeps servers that take turns at failing from throwing a process back and forth.

use std::time::{Duration, Instant};

const MEMORY: Duration = Duration::from_mins(1);
/// How long a server must have been failing, once the free moves are spent.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Damper {
    /// The moves within [`MEMORY`] that are made without a wait.
    free: usize,
    moves: Vec<Instant>,
    failing_since: Option<Instant>,
}

impl Damper {
    /// A free move for each server is enough to follow a rolling restart.
    pub fn new(servers: usize) -> Self {
        Self {
            free: servers,
            moves: Vec::new(),
            failing_since: None,
        }
    }

    /// No other server is better than the one in use.
    pub fn content(&mut self) {
        self.failing_since = None;
    }

    /// Another server is better. Says whether to move now, and counts the move.
    pub fn allows_move(&mut self, now: Instant) -> bool {
        self.moves.retain(|at| now - *at < MEMORY);
        let since = *self.failing_since.get_or_insert(now);
        let allowed = self.moves.len() < self.free || now - since >= PATIENCE;
        if allowed {
            self.moves.push(now);
            self.content();
        }
        allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a process moves, when it wants to at those for which `fails` holds.
    fn moves(seconds: u64, fails: impl Fn(u64) -> bool) -> Vec<u64> {
        let (start, mut damper) = (Instant::now(), Damper::new(2));
        let moves_at = |second: &u64| {
            if !fails(*second) {
                damper.content();
                return false;
            }
            damper.allows_move(start + Duration::from_secs(*second))
        };
        (0..seconds).filter(moves_at).collect()
    }

    #[test]
    fn brief_failures_give_one_move_for_each_server_in_a_minute() {
        assert_eq!(moves(100, |second| second % 2 == 0), [0, 2, 60, 62]);
    }

    #[test]
    fn a_lasting_failure_is_always_left() {
        assert_eq!(moves(30, |_| true), [0, 1, 12, 23]);
    }
}
