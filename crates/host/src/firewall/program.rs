//! Runs a firewall program, in the calling thread's network namespace.

use std::io::Write;
use std::process::{Command, Stdio};

use crate::Error;
use crate::error::Context;

/// `nft` repeats each faulty line, and a line can hold thousands of elements.
const LONGEST_COMPLAINT: usize = 400;

pub fn run(program: &str, arguments: &[&str], input: &str) -> Result<(), Error> {
    let action = format!("run {program} {}", arguments.join(" "));
    let mut child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .to(&action)?;
    // `nft` reads all its input before it says anything, so this cannot block on its output.
    let fed = child
        .stdin
        .take()
        .map(|mut i| i.write_all(input.as_bytes()));
    let output = child.wait_with_output().to(&action)?;
    if output.status.success() {
        return fed.unwrap_or(Ok(())).to(&action);
    }
    let complaint = String::from_utf8_lossy(&output.stderr);
    let words: Vec<_> = complaint.split_whitespace().collect();
    let complaint: String = words.join(" ").chars().take(LONGEST_COMPLAINT).collect();
    let cause = format!("{}: {complaint}", output.status);
    Err(Error::system(action, cause))
}
