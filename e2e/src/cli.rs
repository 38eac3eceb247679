//! The `seine` command, run with the lab's kubeconfig.

use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{Cluster, program};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    /// Its standard output, if it ended with `code`.
    pub fn ends(self, code: i32) -> Result<String> {
        ensure!(self.code == Some(code), "not {code}: {self:#?}");
        Ok(self.out)
    }

    pub fn json(self, code: i32) -> Result<Value> {
        Ok(serde_json::from_str(&self.ends(code)?)?)
    }

    /// That it ended with `code`, and named `cause`.
    pub fn complains(self, code: i32, cause: &str) -> Result<()> {
        ensure!(self.err.contains(cause), "no {cause:?}: {self:#?}");
        self.ends(code).map(drop)
    }
}

/// It is killed when it is dropped.
pub struct Running {
    pub child: Child,
    out: Receiver<String>,
    err: Receiver<String>,
}

fn lines(pipe: Option<impl Read + Send + 'static>) -> Result<Receiver<String>> {
    let (pipe, (sender, lines)) = (pipe.context("no pipe")?, mpsc::channel());
    thread::spawn(move || {
        BufReader::new(pipe)
            .lines()
            .map_while(Result::ok)
            .try_for_each(|it| sender.send(it))
    });
    Ok(lines)
}

impl Running {
    pub fn next_line(&self) -> Result<String> {
        let line = self.out.recv_timeout(PATIENCE);
        line.with_context(|| format!("no line; it said {:?}", Vec::from_iter(self.err.try_iter())))
    }

    /// Waits for a line of standard error that has `words`.
    pub fn says(&self, words: &str) -> Result<()> {
        let mut said = Vec::new();
        while said
            .last()
            .is_none_or(|line: &String| !line.contains(words))
        {
            let line = self.err.recv_timeout(PATIENCE);
            said.push(line.with_context(|| format!("no {words:?} in {said:?}"))?);
        }
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // It may have ended.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Cluster {
    fn seine_command(&self, line: &str) -> Result<Command> {
        let mut command = Command::new(seine_lab::own_binary(None, "seine")?);
        command.env("KUBECONFIG", self.lab.kubeconfig());
        command.args(line.split_whitespace());
        Ok(command)
    }

    /// Runs it with the words of `line`.
    pub fn seine(&self, line: &str) -> Result<Ran> {
        self.seine_reading(line, "")
    }

    pub fn seine_reading(&self, line: &str, input: &str) -> Result<Ran> {
        let output = program::output(&mut self.seine_command(line)?, input)?;
        Ok(Ran {
            code: output.status.code(),
            out: String::from_utf8(output.stdout)?,
            err: String::from_utf8(output.stderr)?,
        })
    }

    /// The list that a successful command gives with `-o json`.
    pub fn seine_list(&self, line: &str) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(
            self.seine(&format!("{line} -o json"))?.json(0)?,
        )?)
    }

    pub fn start_seine(&self, line: &str) -> Result<Running> {
        let mut command = self.seine_command(line)?;
        let mut child = command
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let (out, err) = (lines(child.stdout.take())?, lines(child.stderr.take())?);
        Ok(Running { child, out, err })
    }
}
