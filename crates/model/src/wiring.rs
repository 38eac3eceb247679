//! The fixed names and numbers on which the host, the datapath and other Nodes agree.
//!
//! ```text
//!  Node's stack ── gateway ═veth═ GATEWAY_PORT ─┐
//!                    Pod's eth0 ═veth═ PodLink ─┼─ switch
//!                       other Nodes ── TUNNEL ──┘
//! ```
//!
//! The switch forwards by IP address and writes both hardware addresses itself. It answers a Pod's
//! ARP and neighbour solicitations with [`GATEWAY_MAC`]; the gateway is `NOARP` and asks nothing.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipnet::{Ipv4Net, Ipv6Net};

use crate::MacAddr;

/// The gateway's name, unless `hostGateway` gives another.
pub const DEFAULT_GATEWAY: &str = "seine-gw0";
/// The switch's end of the gateway's veth.
pub const GATEWAY_PORT: &str = "seine-sw0";
/// The tunnel device, which takes its destination from each packet's metadata.
pub const TUNNEL: &str = "seine-tun0";
/// Of Seine's tc filters, in every version and on both datapaths, so that attaching replaces atomically.
pub const FILTER_HANDLE: u32 = 1;
pub const FILTER_PRIORITY: u32 = 1;
/// The network identifier in the tunnel's header.
pub const TUNNEL_VNI: u32 = 1;

/// What a datapath asks of the links that the host makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Needs {
    /// Whether the host makes [`TUNNEL`]. If not, the switch binds the tunnel's port itself.
    pub tunnel_device: bool,
    /// Whether the switch can take a packet whose checksum or segmentation was left to a device.
    pub offloads: bool,
    /// Whether the switch answers ARP and neighbour solicitations also while no agent runs. If not,
    /// Pods' links are `NOARP`.
    pub answers_neighbours: bool,
    pub ducts: &'static [Duct],
}

impl Needs {
    /// Those of a switch that works on the links of the picture above, as they are.
    pub const PLAIN: Self = Self {
        tunnel_device: true,
        offloads: true,
        answers_neighbours: true,
        ducts: &[],
    };
}

/// A veth that is the datapath's own, with both ends on the Node. The Node's stack ignores both, and
/// the kernel segments and sums whatever is sent into either. It fits any Pod's packets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Duct {
    /// The switch's end.
    pub port: &'static str,
    pub far: &'static str,
}

/// Between the switch and the agent.
pub const AGENT_DUCT: Duct = Duct {
    port: "seine-da0",
    far: "seine-da1",
};
/// Between the switch and [`GATEWAY_PORT`], for a switch that cannot see marks.
pub const GATEWAY_DUCT: Duct = Duct {
    port: "seine-dg0",
    far: "seine-dg1",
};
/// Between the switch and [`TUNNEL`], for a switch that cannot see outer addresses.
pub const TUNNEL_DUCT: Duct = Duct {
    port: "seine-dt0",
    far: "seine-dt1",
};
pub const DUCTS: [Duct; 3] = [AGENT_DUCT, GATEWAY_DUCT, TUNNEL_DUCT];

/// The gateway's address, on every Node.
pub const GATEWAY_MAC: MacAddr = MacAddr([0x02, 0x5e, 0x10, 0xe0, 0x00, 0x01]);
/// The address of every link on the switch's side: Pod links, the gateway's port and the tunnel.
///
/// No frame is addressed to it, so the Node's stack ignores a link that has no program yet.
pub const PORT_MAC: MacAddr = MacAddr([0x02, 0x5e, 0x10, 0xe0, 0x00, 0x02]);

/// The addresses of every [`crate::Alias`]. The host routes them to the gateway.
pub const ALIASES_V4: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 94, 16), 28);
/// Not link-local, which Linux does not forward in IPv6.
pub const ALIASES_V6: Ipv6Net =
    Ipv6Net::new_assert(Ipv6Addr::new(0xfd5e, 0x10e0, 0x5e5e, 0, 0, 0, 0, 0x10), 124);
/// The source of a Service connection that enters the switch by the gateway and leaves by it too.
/// The host routes it to the gateway, so that replies return there, and translates it to its own.
pub const TURNAROUND_V4: Ipv4Addr = Ipv4Addr::new(169, 254, 94, 2);
pub const TURNAROUND_V6: Ipv6Addr = Ipv6Addr::new(0xfd5e, 0x10e0, 0x5e5e, 0, 0, 0, 0, 2);

/// The bit of a packet's mark that says that the Node itself sent it into the gateway. Such a
/// connection to one of the Node's Pods skips ingress policy, as the kubelet's probes must. At a
/// Service it is a client in the cluster, and not one from [`crate::Outside`].
pub const FROM_NODE_MARK: u32 = 1 << 31;
/// The bit for a Pod's packet to a ClusterIP that is left to kube-proxy, where egress policy denies
/// that address but may allow the endpoint. The host lets such a packet go nowhere but back into
/// the gateway, where it is judged by its real destination.
pub const UNJUDGED_MARK: u32 = 1 << 30;
/// The bits for the [`crate::EgressMark`] of a packet that the datapath hands to the host, to leave
/// from that Egress IP. They are zero in all others.
pub const EGRESS_MARK_MASK: u32 = 0x3ff;
/// The bit that the host sets on a reply to an Egress IP as it forwards it into the gateway. Such a
/// packet opens no connection, or the Pod's packets would pass as its replies and miss their exit.
pub const EGRESS_REPLY_MARK: u32 = 1 << 29;
