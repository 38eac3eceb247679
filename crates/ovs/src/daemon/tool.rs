//! Runs a program such as `ovs-vsctl`, which would wait for ever for a daemon that hangs.

use std::io::{self, ErrorKind, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use super::Error;

/// Far more than the largest bundle takes. All other rows wait meanwhile.
pub const PATIENCE: Duration = Duration::from_secs(60);

pub fn spawn(command: &mut Command) -> Result<Child, Error> {
    command.spawn().map_err(|cause| match cause.kind() {
        ErrorKind::NotFound => Error::NotInstalled(name(command)),
        _ => Error::failed_to(format_args!("start {}", name(command)))(cause),
    })
}

pub fn run(command: &mut Command, input: &str, limit: Duration) -> Result<String, Error> {
    command.stdin(Stdio::piped());
    let mut child = spawn(command.stdout(Stdio::piped()).stderr(Stdio::piped()))?;
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let (finished, outcome) = mpsc::channel();
    let outcome = thread::scope(|scope| {
        if let Some(mut stdin) = stdin.filter(|_| !input.is_empty()) {
            // A program that stops reading says why itself.
            scope.spawn(move || drop(stdin.write_all(input.as_bytes())));
        }
        let complaint = scope.spawn(|| read(stderr).unwrap_or_default());
        scope.spawn(move || drop(finished.send((read(stdout), complaint.join()))));
        // Killing it closes the pipes, which ends the threads.
        let outcome = outcome.recv_timeout(limit);
        outcome.inspect_err(|_| drop(child.kill()))
    });
    let command = name(command);
    let status = child.wait();
    let status = status.map_err(Error::failed_to(format_args!("wait for {command}")))?;
    let Ok((output, complaint)) = outcome else {
        return Err(Error::Stalled { command, limit });
    };
    if !status.success() {
        let complaint = format!("{} ({status})", complaint.unwrap_or_default());
        return Err(Error::refused(&command, &complaint));
    }
    output.map_err(Error::failed_to(format_args!("read from {command}")))
}

fn name(command: &Command) -> String {
    command.get_program().display().to_string()
}

fn read(pipe: Option<impl Read>) -> io::Result<String> {
    let mut bytes = Vec::new();
    pipe.map_or(Ok(0), |mut pipe| pipe.read_to_end(&mut bytes))?;
    let text = String::from_utf8(bytes);
    Ok(text.unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_and_output_may_both_exceed_a_pipe() {
        let input = "x".repeat(1 << 20);
        assert!(run(&mut Command::new("cat"), &input, PATIENCE).unwrap() == input);
    }

    #[test]
    fn a_program_that_neither_reads_nor_ends_is_stopped() {
        let (input, limit) = ("x".repeat(1 << 20), Duration::from_millis(20));
        let result = run(Command::new("sleep").arg("infinity"), &input, limit);
        assert!(matches!(result, Err(Error::Stalled { .. })), "{result:?}");
    }
}
