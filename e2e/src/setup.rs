//! The labs that tests share. Each has two Nodes.

use seine_lab::{IpFamily, KubeProxy, Options};

/// Dual-stack, with a tunnel and no kube-proxy, unless the name says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Setup {
    /// The chart's defaults.
    Dual,
    /// For tests that change Helm values.
    Tuned,
    Ipv6,
    /// IPv4 only, with kube-proxy in that mode.
    Iptables,
    /// With kube-proxy in that mode.
    Nftables,
    NoEncap,
    /// Each Node's IPv4 Pod CIDR is a /28.
    SmallRange,
    Mtu1400,
    Mtu9000,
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
            Self::Mtu1400 => "mtu_1400",
            Self::Mtu9000 => "mtu_9000",
        }
    }

    pub(crate) fn options(self) -> Options {
        let mut options = Options {
            nodes: 2,
            ip_family: IpFamily::Dual,
            ..Options::default()
        };
        if self != Self::Dual {
            // Rolling both agents together halves the cost of a change of values.
            let together = "agent.updateStrategy.rollingUpdate.maxUnavailable=2";
            options.set.push(together.into());
        }
        match self {
            Self::Dual | Self::Tuned => {}
            Self::Ipv6 => options.ip_family = IpFamily::Ipv6,
            Self::Iptables => {
                options.ip_family = IpFamily::Ipv4;
                options.kube_proxy = KubeProxy::Iptables;
            }
            Self::Nftables => options.kube_proxy = KubeProxy::Nftables,
            Self::NoEncap => options.set.push("trafficEncapMode=noEncap".into()),
            Self::SmallRange => options.pod_cidr_bits = 28,
            Self::Mtu1400 => options.mtu = 1400,
            Self::Mtu9000 => options.mtu = 9000,
        }
        options
    }
}
