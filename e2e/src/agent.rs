//! A Node's agent, seen from its Node. Nothing here needs the API server.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use seine_lab::{Lab, Node};

use crate::log::container_log;
use crate::{TIMEOUT, eventually, program};

const API_PORT: u16 = 10350;

pub struct Agent<'a> {
    lab: &'a Lab,
    node: Node,
}

impl<'a> Agent<'a> {
    pub(crate) fn new(lab: &'a Lab, node: Node) -> Self {
        Self { lab, node }
    }

    /// The body of the answer, if its status is 200.
    pub fn get(&self, path: &str) -> Result<String> {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, API_PORT));
        let mut stream = self.lab.namespace(self.node)?.run(connect)??;
        stream.set_read_timeout(Some(TIMEOUT))?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        let mut answer = String::new();
        stream.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").context("not HTTP")?;
        let ok = head.split(' ').nth(1) == Some("200");
        ensure!(ok, "{path} on {}: {}", self.node, body.trim());
        Ok(body.into())
    }

    /// The sum of the series that start with `prefix`, of which there must be one.
    pub fn metric(&self, prefix: &str) -> Result<u64> {
        let page = self.get("/metrics")?;
        let series = page.lines().filter(|line| line.starts_with(prefix));
        let values = series.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok());
        let sum = values.reduce(|sum, value| sum + value);
        sum.with_context(|| format!("no metric {prefix}"))
    }

    pub fn drops(&self, reason: &str) -> Result<u64> {
        self.metric(&format!("seine_drops_total{{reason=\"{reason}\"}}"))
    }

    pub fn entries(&self, table: &str) -> Result<u64> {
        self.metric(&format!("seine_table_entries{{table=\"{table}\"}}"))
    }

    /// Waits until the count of drops for `reason` is at least `least`.
    pub fn counts_drops(&self, reason: &str, least: u64) -> Result<()> {
        eventually(&format!("{least} drops for {reason}"), || {
            let drops = self.drops(reason)?;
            ensure!(drops >= least, "there are {drops}");
            Ok(())
        })
    }

    /// The table of `seine get networkpolicy`.
    pub fn rules(&self) -> Result<String> {
        let root = format!("/proc/{}/root", self.lab.agent_pid(self.node)?);
        let get = [&root, "/usr/local/bin/seine", "get", "networkpolicy"];
        program::run(Command::new("/usr/sbin/chroot").args(get), "")
    }

    /// What kubelet keeps of the logs of this Node's agents, oldest line first.
    pub fn log(&self) -> String {
        container_log(self.lab, self.node, "seine-agent")
    }

    /// Stops the process where it is, so that it misses what happens until it is killed.
    pub fn freeze(&self) -> Result<()> {
        Ok(kill(self.lab.agent_pid(self.node)?, Signal::SIGSTOP)?)
    }

    /// Kills the process, and waits until kubelet has started another that answers.
    pub fn kill(&self) -> Result<()> {
        let old = self.lab.agent_pid(self.node)?;
        kill(old, Signal::SIGKILL)?;
        eventually(&format!("a new agent on {}", self.node), || {
            ensure!(
                self.lab.agent_pid(self.node)? != old,
                "the old one is there"
            );
            self.get("/livez").map(drop)
        })
    }

    /// Waits until it is ready and has written every row.
    pub fn settle(&self) -> Result<()> {
        eventually(&format!("the agent on {} to settle", self.node), || {
            self.get("/readyz")?;
            let dirty = self.metric("seine_rows_dirty{")?;
            ensure!(dirty == 0, "{dirty} rows are dirty");
            Ok(())
        })
    }

    pub fn restart(&self) -> Result<()> {
        self.kill()?;
        self.settle()
    }
}
