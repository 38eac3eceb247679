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

use crate::MacAddr;

/// The gateway's name, unless `hostGateway` gives another.
pub const DEFAULT_GATEWAY: &str = "seine-gw0";
/// The switch's end of the gateway's veth.
pub const GATEWAY_PORT: &str = "seine-sw0";
/// The tunnel device, which takes its destination from each packet's metadata.
pub const TUNNEL: &str = "seine-tun0";
/// The network identifier in the tunnel's header.
pub const TUNNEL_VNI: u32 = 1;

/// The gateway's address, on every Node.
pub const GATEWAY_MAC: MacAddr = MacAddr([0x02, 0x5e, 0x10, 0xe0, 0x00, 0x01]);
/// The address of every link on the switch's side: Pod links, the gateway's port and the tunnel.
///
/// No frame is addressed to it, so the Node's stack ignores a link that has no program yet.
pub const PORT_MAC: MacAddr = MacAddr([0x02, 0x5e, 0x10, 0xe0, 0x00, 0x02]);

/// The bit of a packet's mark that says that the Node itself sent it into the gateway. Such a
/// connection to one of the Node's Pods skips ingress policy, as the kubelet's probes must.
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
