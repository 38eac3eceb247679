//! A benchmark's results: as text, as JSON with every round, and as a chart.

mod figure;
mod svg;

use std::fmt::{self, Display};
use std::num::NonZero;
use std::thread;

use serde::{Deserialize, Serialize};

pub(super) use self::figure::{Figure, Target};
use crate::{Lab, Result, chart, files};

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// `None` where no lab took part.
    datapath: Option<Forwarder>,
    hardware: Hardware,
    debug_build: bool,
    figures: Vec<Figure>,
    /// What a reader must know of the method.
    note: String,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Forwarder {
    Ebpf,
    OvsUserspace,
    OvsKernel,
}

#[derive(Debug, Serialize, Deserialize)]
struct Hardware {
    cpu: String,
    cores: usize,
    /// Its major and minor version.
    linux: String,
}

impl Report {
    pub(super) fn new(
        lab: Option<&Lab>,
        figures: Vec<Figure>,
        note: impl ToString,
    ) -> Result<Self> {
        Ok(Self {
            datapath: lab.map(Forwarder::of).transpose()?,
            hardware: Hardware::here()?,
            debug_build: cfg!(debug_assertions),
            figures,
            note: note.to_string(),
        })
    }

    /// What the figures are of, a sentence a line.
    fn heading(&self) -> Vec<String> {
        let Hardware { cpu, cores, linux } = &self.hardware;
        let datapath = match self.datapath {
            None => "",
            Some(Forwarder::Ebpf) => " on eBPF",
            Some(Forwarder::OvsUserspace) => " on Open vSwitch's userspace datapath",
            Some(Forwarder::OvsKernel) => " on Open vSwitch's kernel module",
        };
        let mut lines = vec![format!(
            "Seine{datapath}, with {cores} cores of {cpu} and Linux {linux}."
        )];
        if let Some(Forwarder::OvsUserspace) = self.datapath {
            lines.push("These figures do not hold for its kernel module.".into());
        }
        if self.debug_build {
            lines.push("This is a debug build, which is far slower and larger.".into());
        }
        lines.push("Figures are medians, and ± is half the interquartile range.".into());
        lines
    }
}

impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}\n", self.heading().join("\n"))?;
        for figure in &self.figures {
            writeln!(f, "{figure}")?;
        }
        f.write_str(&self.note)
    }
}

impl Forwarder {
    fn of(lab: &Lab) -> Result<Self> {
        let values = chart::installed_values(lab)?;
        Ok(if values["datapath"] != "ovs" {
            Self::Ebpf
        } else if values["ovsDatapathType"] == "netdev" {
            Self::OvsUserspace
        } else {
            Self::OvsKernel
        })
    }
}

impl Hardware {
    fn here() -> Result<Self> {
        let cpus = files::read_text("/proc/cpuinfo")?;
        let model = cpus
            .lines()
            .find_map(|line| line.strip_prefix("model name"));
        let release = files::read_text("/proc/sys/kernel/osrelease")?;
        Ok(Self {
            cpu: model
                .map_or(std::env::consts::ARCH, |rest| {
                    rest.trim_start_matches([':', ' ', '\t'])
                })
                .into(),
            cores: thread::available_parallelism().map_or(1, NonZero::get),
            linux: Vec::from_iter(release.trim().split(['.', '-']).take(2)).join("."),
        })
    }
}
