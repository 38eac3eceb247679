//! Running a program to its end, with its complaint as the error.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;

use crate::error::Context;
use crate::{Error, Result};

/// Feeds `input` to the command and returns its standard output.
pub fn pipe(command: &mut Command, input: &[u8]) -> Result<Vec<u8>> {
    let line = describe(command);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .could_not(format_args!("run `{line}`"))?;
    let stdin = child.stdin.take();
    let output = thread::scope(|scope| {
        // A program that stops reading says why in its status.
        scope.spawn(|| stdin.map(|mut stdin| stdin.write_all(input)));
        child.wait_with_output()
    })
    .could_not(format_args!("wait for `{line}`"))?;
    if output.status.success() {
        return Ok(output.stdout);
    }
    Err(Error::Failed(format!(
        "`{line}` failed ({}): {}",
        output.status,
        String::from_utf8_lossy(&output.stderr).trim()
    )))
}

pub fn run(command: &mut Command, input: &str) -> Result<String> {
    Ok(String::from_utf8_lossy(&pipe(command, input.as_bytes())?).into_owned())
}

fn describe(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    let words: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
    words.join(" ")
}
