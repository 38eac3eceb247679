//! kubectl, as the cluster's administrator.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::error::Context;
use crate::{Result, process, tools};

/// Runs kubectl. A failure is an error that holds what kubectl said.
#[derive(Clone, Debug)]
pub struct Kubectl {
    pub(crate) kubeconfig: PathBuf,
    pub(crate) cache: PathBuf,
}

impl Kubectl {
    /// A command with no arguments yet.
    pub fn command(&self) -> Result<Command> {
        let mut command = tools::command("kubectl")?;
        command
            .env("KUBECONFIG", &self.kubeconfig)
            .env("KUBECACHEDIR", &self.cache);
        Ok(command)
    }

    /// Returns the standard output.
    pub fn run(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<String> {
        self.run_with_input(args, "")
    }

    pub fn run_with_input(
        &self,
        args: impl IntoIterator<Item: AsRef<OsStr>>,
        input: &str,
    ) -> Result<String> {
        process::run(self.command()?.args(args), input)
    }

    /// Adds `--output=json` and parses the answer.
    pub fn json(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Value> {
        let text = process::run(self.command()?.args(args).arg("--output=json"), "")?;
        serde_json::from_str(&text).could_not("parse kubectl's output")
    }

    /// Creates or updates an object, or the items of a `List`.
    pub fn apply(&self, object: &Value) -> Result<()> {
        self.run_with_input(["apply", "--filename=-"], &object.to_string())?;
        Ok(())
    }

    /// The items of a list.
    pub(crate) fn items(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<Vec<Value>> {
        serde_json::from_value(self.json(args)?["items"].take()).could_not("parse kubectl's list")
    }
}
