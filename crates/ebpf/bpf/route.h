/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Which link an address is behind, and sending a packet out of a link. */
#pragma once

#include <linux/if_ether.h>

#include "address.h"
#include "drop.h"
#include "packet.h"

#define PACKET_HOST 0
#define TUNNEL_TTL 64

static __always_inline bool is_pod_link(__u32 link)
{
	return link < LINK_EGRESS;
}

static __always_inline bool is_tunnel_link(__u32 link)
{
	return link == LINK_TUNNEL || link == LINK_EGRESS;
}

static __always_inline struct pod *pod_at(struct addr address)
{
	return bpf_map_lookup_elem(&pods, &address);
}

static __always_inline bool is_peer(struct addr address)
{
	return bpf_map_lookup_elem(&peer_nodes, &address);
}

/* The Pod that owns a flow's source, if the flow arrives on that Pod's link. */
static __always_inline struct pod *sending_pod(const struct flow *flow)
{
	struct pod *pod = pod_at(flow->src);

	return pod && pod->ifindex == flow->link ? pod : NULL;
}

static __always_inline bool is_spoofed(const struct flow *flow)
{
	return is_pod_link(flow->link) && !sending_pod(flow);
}

static __always_inline struct addr *node_of(const struct addr *address)
{
	struct prefix key = { .length = 128, .addr = *address };

	return bpf_map_lookup_elem(&peers, &key);
}

static __always_inline bool is_gateway(const struct addr *address)
{
	const struct node_settings *settings = array_at(&node, 0);

	return settings && same_addr(address, of_family(settings->gateway, address));
}

static __always_inline bool is_transport(const struct node_settings *settings, const struct addr *a)
{
	return same_addr(a, of_family(settings->transport, a));
}

static __always_inline enum egress_mode egress_mode(void)
{
	const struct egress_settings *settings = array_at(&egress_node, 0);

	return settings ? settings->mode : EGRESS_OFF;
}

/* The transport address of a Pod's Node, which may be this one. */
static __always_inline const struct addr *home_of(const struct addr *address)
{
	const struct node_settings *settings = array_at(&node, 0);
	const struct addr *peer = node_of(address);

	if (peer || !settings || !pod_at(*address))
		return peer;
	return of_family(settings->transport, address);
}

struct route {
	__u32 link;
	const struct pod *pod;
	const struct addr *node;
};

/* In place of the link that a packet came in on: a Service leads wherever a Pod may send. */
#define FROM_SERVICE LINK_NONE

/* For a packet that came in on `from`. The link is LINK_NONE if there is no way. */
static __always_inline struct route route_to(const struct addr *dst, __u32 from)
{
	const struct pod *pod = pod_at(*dst);
	const struct addr *peer;

	if (pod)
		return (struct route){ from == LINK_EGRESS ? LINK_NONE : pod->ifindex, .pod = pod };
	/* The gateway takes this range, for replies. Those follow their connections. */
	if (is_ipv4_loopback(dst))
		return (struct route){ LINK_NONE };
	/* A peer may reach this Node's gateway address, but not use the Node as a router. */
	if (from == LINK_TUNNEL)
		return (struct route){ is_gateway(dst) ? LINK_GATEWAY : LINK_NONE };
	peer = node_of(dst);
	/* What is relayed leaves the cluster, and a link-local address would be the wrong Node's. */
	if (from == LINK_EGRESS)
		return (struct route){ peer || is_ipv4_link_local(dst) ? LINK_NONE : LINK_GATEWAY };
	if (peer)
		return (struct route){ LINK_TUNNEL, .node = peer };
	return (struct route){ from == LINK_GATEWAY ? LINK_NONE : LINK_GATEWAY };
}

/* Completes `hop` for its flow's destination. */
__verified_alone int route(struct hop *hop, __u32 from)
{
	struct route found;

	if (!hop)
		return DROP_INTERNAL;
	found = route_to(&hop->flow.dst, from);
	hop->flow.link = found.link;
	if (found.pod)
		copy_mac(hop->mac, found.pod->mac);
	else
		copy_mac(hop->mac, gateway_mac);
	if (found.node)
		hop->node = *found.node;
	return found.link == LINK_NONE ? DROP_NO_ROUTE : 0;
}

/* Whether both ends are still behind the links that the connection has for them. */
__verified_alone int is_still_routed(struct connection *c)
{
	const struct flow *client, *server;
	struct route found;
	__u32 version;

	if (!c)
		return false;
	version = READ_ONCE(c->version);
	client = &c->side[CLIENT].flow;
	server = &c->side[SERVER].flow;
	found = route_to(&server->src, c->traits & TRAIT_SERVICE ? FROM_SERVICE : client->link);
	/* Whether it is still captured is for the client's next packet to find. */
	if (found.link != (server->link == LINK_EGRESS ? LINK_GATEWAY : server->link) ||
	    is_spoofed(client))
		return false;
	if (client->link == LINK_TUNNEL) {
		found.node = node_of(&client->src);
		if (!found.node)
			return is_peer(c->node);
	} else if (client->link == LINK_EGRESS) {
		found.node = home_of(&client->src);
		if (!found.node)
			return false;
	}
	/* The other Node may have a new address, and the slot may be another connection's by now. */
	if (found.node && !same_addr(&c->node, found.node) && (version & SLOT_PHASE_MASK) == SLOT_LIVE &&
	    READ_ONCE(c->version) == version)
		c->node = *found.node;
	return true;
}

/* Reads a tunnel packet's outer addresses. Returns its network identifier, or 0. */
static __always_inline __u32 read_tunnel(struct __sk_buff *skb, struct addr *sender,
					 struct addr *local)
{
	struct bpf_tunnel_key key;

	if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), 0)) {
		*sender = from_ipv4(bpf_htonl(key.remote_ipv4));
		*local = from_ipv4(bpf_htonl(key.local_ipv4));
	} else if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6)) {
		__builtin_memcpy(sender, key.remote_ipv6, sizeof(*sender));
		__builtin_memcpy(local, key.local_ipv6, sizeof(*local));
	} else {
		return 0;
	}
	return key.tunnel_id;
}

/* Finds the Node that sent a tunnel packet. Only known Nodes may, and only to our own address.
 * Returns CAPTURED in place of 0 for LINK_EGRESS, which this Node may use too, and whose packets
 * `check_egress_packet` looks at further.
 */
__verified_alone int tunnel_sender(struct __sk_buff *skb, struct addr *sender)
{
	struct node_settings *settings = array_at(&node, 0);
	struct addr local = {};
	__u32 vni;

	if (!sender || !settings)
		return DROP_INTERNAL;
	vni = read_tunnel(skb, sender, &local);
	if (vni == tunnel_vni && is_transport(settings, &local) && is_peer(*sender))
		return 0;
	if (vni == egress_vni && egress_mode() != EGRESS_OFF && !is_unset(sender) &&
	    (is_transport(settings, sender) || is_peer(*sender)))
		return CAPTURED;
	return DROP_UNKNOWN_TUNNEL_PEER;
}

static __always_inline long set_tunnel(struct __sk_buff *skb, const struct node_settings *settings,
				       const struct hop *hop)
{
	const struct addr *peer = &hop->node;
	struct bpf_tunnel_key key;
	__u64 flags;

	__builtin_memset(&key, 0, sizeof(key));
	key.tunnel_id = hop->flow.link == LINK_EGRESS ? egress_vni : tunnel_vni;
	key.tunnel_ttl = TUNNEL_TTL;
	if (is_ipv6(peer)) {
		__builtin_memcpy(key.remote_ipv6, peer, sizeof(*peer));
		__builtin_memcpy(key.local_ipv6, &settings->transport[1], sizeof(*peer));
		flags = BPF_F_TUNINFO_IPV6;
	} else {
		key.remote_ipv4 = bpf_ntohl(peer->word[3]);
		key.local_ipv4 = bpf_ntohl(settings->transport[0].word[3]);
		flags = settings->tunnel_checksum ? 0 : BPF_F_ZERO_CSUM_TX;
	}
	return bpf_skb_set_tunnel_key(skb, &key, sizeof(key), flags);
}

/* Straight into the Pod's namespace, without a second pass through the receive queue. */
static __always_inline int send_to_pod(struct __sk_buff *skb, __u32 ifindex)
{
	bpf_skb_change_type(skb, PACKET_HOST);
	return bpf_redirect_peer(ifindex, 0);
}

enum send_mode {
	SEND_PACKET,
	SEND_COPY, /* the packet stays with the program */
};

/* Returns the program's verdict. */
__verified_alone int send(struct __sk_buff *skb, const struct packet *p, const struct hop *hop,
			  enum send_mode mode)
{
	struct node_settings *settings = array_at(&node, 0);
	__u8 macs[2 * ETH_ALEN];
	__u32 ifindex;
	__u64 flags = 0;

	if (!p || !hop || !settings)
		return drop(DROP_INTERNAL);
	ifindex = hop->flow.link;
	copy_mac(macs, hop->mac);
	copy_mac(macs + ETH_ALEN, ifindex == LINK_GATEWAY ? port_mac : gateway_mac);
	if (bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0))
		return drop(DROP_INTERNAL);
	/* A mark means nothing in a Pod, and would be misread on the tunnel's outer packet. */
	skb->mark = 0;

	if (ifindex == LINK_GATEWAY) {
		skb->mark = hop->unjudged ? unjudged_mark : p->egress_mark;
		ifindex = settings->gateway_ifindex;
		flags = BPF_F_INGRESS;
	} else if (is_tunnel_link(ifindex)) {
		ifindex = settings->tunnel_ifindex;
		if (!ifindex)
			return drop(DROP_NO_ROUTE);
		if (set_tunnel(skb, settings, hop))
			return drop(DROP_INTERNAL);
	} else if (mode == SEND_PACKET) {
		return send_to_pod(skb, ifindex);
	}
	if (mode == SEND_PACKET)
		return bpf_redirect(ifindex, flags);
	return bpf_clone_redirect(skb, ifindex, flags) ? drop(DROP_INTERNAL) : TC_ACT_STOLEN;
}
