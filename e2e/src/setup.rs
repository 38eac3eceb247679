//! The labs that tests share. Each has two Nodes, unless it says otherwise.

use seine_lab::{Datapath, IpFamily, KubeProxy, Network, Options};

/// Dual-stack, with a tunnel and no kube-proxy, unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    /// The lab's defaults, which are the chart's with `proxyAll` and NodePortLocal on.
    Dual,
    /// For tests that change Helm values.
    Tuned,
    Ipv6,
    /// IPv4 only, with kube-proxy in that mode.
    Iptables,
    /// With kube-proxy in that mode, on a link with an MTU of 1400.
    Nftables,
    NoEncap,
    /// Each Node's IPv4 Pod CIDR is a /28, and the link's MTU is 9000.
    SmallRange,
    /// Three Nodes, and a range in each family that no Egress captures.
    Egress,
    /// No Seine: kube-proxy in iptables mode on the reference network.
    Reference,
}

impl Setup {
    /// The first part of its tests' names.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Dual => "dual",
            Self::Tuned => "tuned",
            Self::Ipv6 => "ipv6",
            Self::Iptables => "iptables",
            Self::Nftables => "nftables",
            Self::NoEncap => "no_encap",
            Self::SmallRange => "small_range",
            Self::Egress => "three_nodes",
            Self::Reference => "reference",
        }
    }

    pub(crate) fn options(self, datapath: Datapath) -> Options {
        let mut options = Options {
            nodes: 2,
            datapath,
            ip_family: IpFamily::Dual,
            ..Options::default()
        };
        if !matches!(self, Self::Dual | Self::Reference) {
            // Rolling the agents together cuts the cost of a change of values.
            let together = "agent.updateStrategy.rollingUpdate.maxUnavailable=3";
            options.set.push(together.into());
        }
        match self {
            Self::Dual | Self::Tuned => {}
            Self::Ipv6 => options.ip_family = IpFamily::Ipv6,
            Self::Iptables => {
                options.ip_family = IpFamily::Ipv4;
                options.kube_proxy = KubeProxy::Iptables;
            }
            Self::Nftables => {
                options.kube_proxy = KubeProxy::Nftables;
                options.mtu = 1400;
            }
            Self::NoEncap => options.set.push("trafficEncapMode=noEncap".into()),
            Self::SmallRange => {
                options.pod_cidr_bits = 28;
                options.mtu = 9000;
            }
            Self::Egress => {
                options.nodes = 3;
                let excepted = "egress.exceptCIDRs={198.19.17.0/24,fd5e:0:0:21::/64}";
                options.set.push(excepted.into());
            }
            Self::Reference => {
                options.network = Network::Reference;
                options.kube_proxy = KubeProxy::Iptables;
            }
        }
        options
    }
}
