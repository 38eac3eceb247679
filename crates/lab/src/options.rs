//! What kind of cluster to start.

use std::fmt;
use std::path::PathBuf;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::plan::MAX_NODES;
use crate::underlay::LARGEST_MTU;
use crate::{Error, Result};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    pub nodes: u8,
    pub datapath: Datapath,
    pub ip_family: IpFamily,
    pub kube_proxy: KubeProxy,
    pub network: Network,
    /// Helm values, each `KEY=VALUE`.
    pub set: Vec<String>,
    /// The MTU of the link between the hosts.
    pub mtu: u16,
    /// The prefix length of each Node's IPv4 Pod CIDR.
    pub pod_cidr_bits: u8,
    /// The folder of `seine`, `seine-cni` and `seine-lab`. By default that of the running
    /// program or, for a test, Cargo's output folder above it.
    pub binaries: Option<PathBuf>,
    /// A chart to install in place of the lab's own, such as another release's.
    pub chart: Option<PathBuf>,
    /// Leave a lab that failed to start in place, to look into.
    pub keep_failed: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            nodes: 3,
            datapath: Datapath::Ebpf,
            ip_family: IpFamily::Ipv4,
            kube_proxy: KubeProxy::Off,
            network: Network::Seine,
            set: Vec::new(),
            mtu: 1500,
            pod_cidr_bits: 24,
            binaries: None,
            chart: None,
            keep_failed: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum Datapath {
    Ebpf,
    /// Open vSwitch
    Ovs,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum IpFamily {
    Ipv4,
    Ipv6,
    Dual,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ValueEnum)]
pub enum KubeProxy {
    Off,
    Iptables,
    IptablesLegacy,
    Nftables,
}

impl KubeProxy {
    pub(crate) const MODES: [Self; 3] = [Self::Iptables, Self::IptablesLegacy, Self::Nftables];
}

impl fmt::Display for KubeProxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Iptables => "iptables",
            Self::IptablesLegacy => "iptables-legacy",
            Self::Nftables => "nftables",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
pub enum Network {
    Seine,
    /// The CNI bridge plugin and kernel VXLAN
    Reference,
}

impl Options {
    /// With the datapath that `set` names, if any, since the Nodes need its image.
    pub(crate) fn validated(&self) -> Result<Self> {
        let mut options = self.clone();
        for value in self.set.iter().flat_map(|values| values.split(',')) {
            match value {
                "datapath=ebpf" => options.datapath = Datapath::Ebpf,
                "datapath=ovs" => options.datapath = Datapath::Ovs,
                _ => {}
            }
        }
        options.fault().map(Error::Invalid).map_or(Ok(options), Err)
    }

    fn fault(&self) -> Option<String> {
        let Self {
            nodes,
            mtu,
            pod_cidr_bits: bits,
            ..
        } = *self;
        // An IPv6 link carries at least 1280 bytes, and the tunnel takes up to 70 more.
        let least_mtu = if self.ip_family == IpFamily::Ipv4 {
            1280
        } else {
            1350
        };
        Some(
            if self.datapath == Datapath::Ovs && self.network == Network::Reference {
                "--datapath chooses Seine's, which --network reference does not install".into()
            } else if !(1..=MAX_NODES).contains(&nodes) {
                format!("--nodes must be from 1 to {MAX_NODES}, not {nodes}")
            } else if !(least_mtu..=LARGEST_MTU).contains(&mtu) {
                format!("--mtu must be from {least_mtu} to {LARGEST_MTU}, not {mtu}")
            } else if !(17..=30).contains(&bits) {
                format!("--pod-cidr-bits must be from 17 to 30, not {bits}")
            } else if u32::from(nodes) > 1 << (bits - 16) {
                format!("the Pod range has no room for {nodes} Nodes with --pod-cidr-bits {bits}")
            } else if self.network == Network::Reference && !self.set.is_empty() {
                "--set changes Seine's chart, which --network reference does not install".into()
            } else {
                let value = self.set.iter().find(|value| !value.contains('='))?;
                format!("--set takes KEY=VALUE, not {value:?}")
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(change: impl FnOnce(&mut Options)) -> String {
        let mut options = Options::default();
        change(&mut options);
        options.fault().unwrap_or_default()
    }

    #[test]
    fn an_impossible_option_is_refused_by_name() {
        assert_eq!(fault(|_| ()), "");
        let without_seine =
            fault(|o| (o.datapath, o.network) = (Datapath::Ovs, Network::Reference));
        assert!(without_seine.contains("--datapath"));
        assert!(fault(|o| o.nodes = 0).contains("--nodes"));
        assert!(fault(|o| o.mtu = 100).contains("--mtu"));
        assert!(fault(|o| o.pod_cidr_bits = 8).contains("--pod-cidr-bits"));
        assert!(fault(|o| o.pod_cidr_bits = 17).contains("no room for 3 Nodes"));
        assert!(fault(|o| o.set = vec!["noSNAT".into()]).contains("KEY=VALUE"));
    }
}
