//! Holds any line but an Allow's back for a second, and counts its repeats into it.

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use super::line::{Line, stamped};

const WINDOW: Duration = Duration::from_secs(1);
/// Beyond this many different lines, as in a port scan, the oldest goes out early.
const MAX_HELD: usize = 4096;

#[derive(Default)]
pub struct Merger {
    /// Oldest first.
    held: VecDeque<(SystemTime, Rc<str>)>,
    counts: HashMap<Rc<str>, u64>,
}

impl Merger {
    /// It goes by the packets' times, so a backlog is merged as it would have been then.
    pub fn push(&mut self, line: Line, out: &mut Vec<String>) {
        self.release(line.at, out);
        if !line.merged {
            out.push(stamped(line.at, &line.text));
        } else if let Some(count) = self.counts.get_mut(line.text.as_str()) {
            *count += 1;
        } else {
            if self.held.len() == MAX_HELD {
                out.extend(self.pop(line.at));
            }
            let text = Rc::<str>::from(line.text);
            self.counts.insert(text.clone(), 1);
            self.held.push_back((line.at, text));
        }
    }

    /// Gives out the lines whose second is over.
    pub fn release(&mut self, now: SystemTime, out: &mut Vec<String>) {
        while self.patience(now) == Some(Duration::ZERO) {
            out.extend(self.pop(now));
        }
    }

    /// How long until a line is to be released.
    pub fn patience(&self, now: SystemTime) -> Option<Duration> {
        let (first, _) = self.held.front()?;
        Some(WINDOW.saturating_sub(apart(*first, now)))
    }

    fn pop(&mut self, now: SystemTime) -> Option<String> {
        let (first, text) = self.held.pop_front()?;
        let seconds = apart(first, now).min(WINDOW).as_secs_f64();
        Some(match self.counts.remove(&text)? {
            1 => stamped(first, &text),
            count => stamped(first, &format!("{text} [{count} packets in {seconds}s]")),
        })
    }
}

/// Either way round, since the clock may be set back.
fn apart(one: SystemTime, other: SystemTime) -> Duration {
    let later = other.duration_since(one);
    later.unwrap_or_else(|earlier| earlier.duration())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(millis)
    }

    fn line(millis: u64, text: &str) -> Line {
        Line {
            at: at(millis),
            text: text.into(),
            merged: text != "allow",
        }
    }

    #[test]
    fn denials_within_a_second_of_the_first_are_one_line_and_allows_never_are() {
        let (mut merger, mut out) = (Merger::default(), Vec::new());
        for (millis, text) in [
            (0, "drop"),
            (100, "allow"),
            (200, "allow"),
            (300, "reject"),
            (999, "drop"),
            (1000, "drop"),
        ] {
            merger.push(line(millis, text), &mut out);
        }
        assert_eq!(merger.patience(at(1000)), Some(Duration::from_millis(300)));
        merger.release(at(2000), &mut out);
        let expected = [
            "1970/01/01 00:00:00.100000 allow\n",
            "1970/01/01 00:00:00.200000 allow\n",
            "1970/01/01 00:00:00.000000 drop [2 packets in 1s]\n",
            "1970/01/01 00:00:00.300000 reject\n",
            "1970/01/01 00:00:01.000000 drop\n",
        ];
        assert_eq!(out, expected);
        assert_eq!(merger.patience(at(2000)), None);
    }

    #[test]
    fn a_flood_of_different_lines_takes_bounded_memory_and_loses_none() {
        let (mut merger, mut out) = (Merger::default(), Vec::new());
        for port in 0..2 * MAX_HELD {
            merger.push(line(9000, &port.to_string()), &mut out);
            assert!(merger.counts.len() <= MAX_HELD);
        }
        // The clock was set back.
        merger.release(at(0), &mut out);
        assert_eq!(out.len(), 2 * MAX_HELD);
    }
}
