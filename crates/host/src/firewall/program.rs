//! Runs a firewall program, in the calling thread's network namespace.

use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::Error;
use crate::error::Context;

/// `nft` repeats each faulty line, and a line can hold thousands of elements.
const LONGEST_COMPLAINT: usize = 400;
/// `nft` starts again whenever another program commits while it reads the ruleset, which beside a
/// large and busy one can go on for ever. All other rows wait meanwhile.
const PATIENCE: Duration = Duration::from_secs(8);

pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<(), Error> {
    run_within(PATIENCE, program, arguments, input)
}

fn run_within(
    limit: Duration,
    program: &str,
    arguments: &[&str],
    input: &str,
) -> Result<(), Error> {
    let action = format!("run {program} {}", arguments.join(" "));
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .to(&action)?;
    let (stdin, stderr) = (child.stdin.take(), child.stderr.take());
    let (finished, outcome) = mpsc::channel();
    let outcome = thread::scope(|scope| {
        scope.spawn(move || {
            // `nft` reads all its input before it says anything, so this cannot block on its output.
            let fed = stdin.map_or(Ok(()), |mut stdin| stdin.write_all(input.as_bytes()));
            let mut complaint = Vec::new();
            let heard = stderr.map_or(Ok(0), |mut stderr| stderr.read_to_end(&mut complaint));
            drop(finished.send((heard.and(fed), complaint)));
        });
        // Killing it closes the pipes, which ends the thread. Its transaction is all or nothing.
        outcome
            .recv_timeout(limit)
            .inspect_err(|_| drop(child.kill()))
    });
    let status = child.wait().to(&action)?;
    let (piped, complaint): (io::Result<()>, _) = outcome.map_err(|_| Error::Stalled {
        program: program.to_owned(),
        limit,
    })?;
    if status.success() {
        return piped.to(&action);
    }
    let complaint = String::from_utf8_lossy(&complaint);
    let words: Vec<_> = complaint.split_whitespace().collect();
    let complaint: String = words.join(" ").chars().take(LONGEST_COMPLAINT).collect();
    Err(Error::system(action, format!("{status}: {complaint}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_neither_reads_nor_ends_is_stopped() {
        let input = "x".repeat(1 << 20);
        let result = run_within(Duration::from_millis(20), "sleep", &["infinity"], &input);
        assert!(matches!(result, Err(Error::Stalled { .. })), "{result:?}");
    }
}
