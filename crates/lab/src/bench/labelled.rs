//! Says which datapath a benchmark's figures are of.

use std::fmt::{self, Display};

use serde::Serialize;

use crate::{Lab, Result, chart};

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
enum Forwarder {
    Ebpf,
    OvsUserspace,
    OvsKernel,
}

#[derive(Debug, Serialize)]
pub struct Labelled<R> {
    datapath: Forwarder,
    #[serde(flatten)]
    pub report: R,
}

impl<R> Labelled<R> {
    pub(super) fn new(lab: &Lab, report: R) -> Result<Self> {
        let values = chart::installed_values(lab)?;
        let datapath = if values["datapath"] != "ovs" {
            Forwarder::Ebpf
        } else if values["ovsDatapathType"] == "netdev" {
            Forwarder::OvsUserspace
        } else {
            Forwarder::OvsKernel
        };
        Ok(Self { datapath, report })
    }
}

impl<R: Display> Display for Labelled<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.datapath {
            Forwarder::Ebpf => "eBPF",
            Forwarder::OvsUserspace => {
                "Open vSwitch's userspace datapath. These figures do not hold for its kernel module"
            }
            Forwarder::OvsKernel => "Open vSwitch's kernel module",
        };
        write!(f, "Seine on {name}\n\n{}", self.report)
    }
}
