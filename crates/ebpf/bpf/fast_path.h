/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Writes and strips the tunnel's headers without the tunnel device.
 *
 * The packets on the wire are the device's, so either end may go without. Whatever is not plainly
 * safe is left untouched, for the device.
 */
#pragma once

#include "connection.h"
#include "rewrite.h"

#define AF_INET 2
#define LOOPBACK_IFINDEX 1
#define ECN_MASK 3
#define ECN_CAPABLE 2
#define ECN_CONGESTED 3
/* The kernel's default range of local ports, from which its VXLAN device picks in the same way. */
#define FIRST_SOURCE_PORT 32768
#define SOURCE_PORTS (60999 - FIRST_SOURCE_PORT)

/* All that comes before the inner IP header. VXLAN and Geneve differ only in `kind`. */
struct envelope {
	__u16 alignment;
	struct ethhdr link;
	struct iphdr ip;
	__be16 sport;
	__be16 dport;
	__be16 length;
	__u16 checksum;
	__be32 kind;
	__be32 vni;
	struct ethhdr inner;
};

#define TUNNEL_BYTES 50
#define ENVELOPE_BYTES (ETH_HLEN + TUNNEL_BYTES)
_Static_assert(sizeof(struct envelope) == ENVELOPE_BYTES + 4, "padding at the ends alone");

/* Zero for a header whose checksum is right. */
static __always_inline __u16 header_sum(const struct iphdr *ip)
{
	const __u32 *words = (const __u32 *)ip;
	__u64 sum = 0;

	/* The header was written field by field. */
	barrier();
#pragma unroll
	for (int i = 0; i < sizeof(*ip) / sizeof(*words); i++)
		sum += words[i];
	barrier();
#pragma unroll
	for (int i = 0; i < 4; i++)
		sum = (sum & 0xffff) + (sum >> 16);
	return ~sum;
}

static __always_inline bool is_whole_tcp_or_udp(const struct packet *p)
{
	return p->kind == PACKET_PLAIN && !p->more_fragments &&
	       (p->flow.protocol == IPPROTO_TCP || p->flow.protocol == IPPROTO_UDP);
}

/* Of the longest IP packet that `skb` becomes on the wire, or a byte less with a FIN. */
static __always_inline __u32 segment_length(const struct __sk_buff *skb, const struct packet *p)
{
	__u32 length = skb->len - ETH_HLEN;

	return skb->gso_size ? length - (p->seq_end - p->seq) + skb->gso_size : length;
}

/* Fails unless the Node's own routes lead to `hop->node` by the transport link, with room for
 * `length`. The device then resolves a neighbour that is not known yet.
 */
__verified_alone int find_next_hop(struct __sk_buff *skb, const struct iphdr *ip, __u32 length,
				   struct bpf_redir_neigh *next)
{
	const struct fast_path *fast = array_at(&fast_path, 0);
	struct bpf_fib_lookup route = {};

	if (!ip || !next || !fast)
		return false;
	route.family = AF_INET;
	route.l4_protocol = IPPROTO_UDP;
	route.dport = fast->port;
	route.tot_len = length;
	route.ifindex = LOOPBACK_IFINDEX;
	route.ipv4_src = ip->saddr;
	route.ipv4_dst = ip->daddr;
	if (bpf_fib_lookup(skb, &route, sizeof(route), 0) || route.ifindex != fast->ifindex)
		return false;
	next->nh_family = route.family;
	__builtin_memcpy(next->ipv6_nh, route.ipv6_dst, sizeof(next->ipv6_nh));
	return true;
}

/* As RFC 3168 has it for a tunnel's entry. */
static __always_inline __u8 outer_ecn(struct __sk_buff *skb, const struct packet *p)
{
	__u8 byte = 0, ecn;

	bpf_skb_load_bytes(skb, ETH_HLEN + 1, &byte, sizeof(byte));
	ecn = (is_ipv6(&p->flow.src) ? byte >> 4 : byte) & ECN_MASK;
	return ecn == ECN_CONGESTED ? ECN_CAPABLE : ecn;
}

static __always_inline __be16 source_port(struct __sk_buff *skb)
{
	__u32 hash = bpf_get_hash_recalc(skb);

	hash ^= hash << 16;
	return bpf_htons(FIRST_SOURCE_PORT + ((__u64)hash * SOURCE_PORTS >> 32));
}

/* Sends a rewritten packet to `hop->node`. Returns the program's verdict, or TC_ACT_UNSPEC if the
 * packet is as it was.
 */
__verified_alone int send_in_envelope(struct __sk_buff *skb, const struct packet *p,
				      const struct hop *hop)
{
	const __u64 flags = BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_ENCAP_L3_IPV4 |
			    BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
			    BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN);
	const struct node_settings *settings = array_at(&node, 0);
	const struct fast_path *fast = array_at(&fast_path, 0);
	__u32 length = skb->len - ETH_HLEN + TUNNEL_BYTES, segment;
	struct bpf_redir_neigh next;
	struct envelope e;

	if (!p || !hop || !settings || !fast || !fast->ifindex || is_ipv6(&hop->node))
		return TC_ACT_UNSPEC;
	if (!is_whole_tcp_or_udp(p) || (skb->gso_size && p->flow.protocol != IPPROTO_TCP))
		return TC_ACT_UNSPEC;
	segment = segment_length(skb, p);
	if (length > 0xffff || segment > settings->mtu)
		return TC_ACT_UNSPEC;

	__builtin_memset(&e, 0, sizeof(e));
	__builtin_memset(&next, 0, sizeof(next));
	e.ip.saddr = settings->transport[0].word[3];
	e.ip.daddr = hop->node.word[3];
	if (!find_next_hop(skb, &e.ip, segment + TUNNEL_BYTES, &next))
		return TC_ACT_UNSPEC;

	e.link.h_proto = bpf_htons(ETH_P_IP);
	e.ip.version = 4;
	e.ip.ihl = sizeof(e.ip) / 4;
	e.ip.tos = outer_ecn(skb, p);
	e.ip.tot_len = bpf_htons(length);
	e.ip.id = bpf_get_prandom_u32();
	e.ip.ttl = TUNNEL_TTL;
	e.ip.protocol = IPPROTO_UDP;
	e.ip.check = header_sum(&e.ip);
	e.sport = source_port(skb);
	e.dport = fast->port;
	e.length = bpf_htons(length - sizeof(e.ip));
	e.kind = fast->kind;
	e.vni = bpf_htonl(tunnel_vni << 8);
	copy_mac(e.inner.h_dest, hop->mac);
	copy_mac(e.inner.h_source, gateway_mac);
	e.inner.h_proto = skb->protocol;

	/* It refuses a packet that is in a tunnel already, before it changes anything. */
	if (bpf_skb_adjust_room(skb, TUNNEL_BYTES, BPF_ADJ_ROOM_MAC, flags))
		return TC_ACT_UNSPEC;
	if (bpf_skb_store_bytes(skb, 0, &e.link, ENVELOPE_BYTES, 0))
		return drop(DROP_INTERNAL);
	skb->mark = 0;
	/* Unlike the addresses that the route gave, this keeps the neighbour's entry fresh. */
	return bpf_redirect_neigh(fast->ifindex, &next, sizeof(next), 0);
}

/* A test that is cheap enough for all that the Node receives. */
static __always_inline bool may_be_envelope(const struct __sk_buff *skb)
{
	const __u8 *protocol = (void *)(long)skb->data + ETH_HLEN + offsetof(struct iphdr, protocol);

	return protocol + 1 > (const __u8 *)(long)skb->data_end || *protocol == IPPROTO_UDP;
}

/* Returns the inner ethertype and sets `sender`, or returns 0 if the packet is not ours to strip.
 * `bpf_skb_adjust_room` would leave a GSO packet marked as a tunnel's.
 */
__verified_alone int read_envelope(struct __sk_buff *skb, struct addr *sender)
{
	const struct node_settings *settings = array_at(&node, 0);
	const struct fast_path *fast = array_at(&fast_path, 0);
	__u32 length = skb->len - ETH_HLEN;
	struct envelope e;

	if (!sender || !settings || !fast || skb->ifindex != fast->ifindex)
		return 0;
	if (skb->protocol != bpf_htons(ETH_P_IP) || skb->pkt_type != PACKET_HOST ||
	    skb->vlan_present || skb->gso_size)
		return 0;
	if (bpf_skb_load_bytes(skb, 0, &e.link, ENVELOPE_BYTES) || e.ip.protocol != IPPROTO_UDP ||
	    e.dport != fast->port || e.ip.version != 4 || e.ip.ihl != sizeof(e.ip) / 4)
		return 0;
	if (e.ip.frag_off & ~bpf_htons(IPV4_DONT_FRAGMENT) || (e.ip.tos & ECN_MASK) == ECN_CONGESTED)
		return 0;
	if (e.checksum || header_sum(&e.ip) || bpf_ntohs(e.ip.tot_len) != length ||
	    bpf_ntohs(e.length) != length - sizeof(e.ip))
		return 0;
	if (e.ip.daddr != settings->transport[0].word[3] || e.kind != fast->kind ||
	    e.vni != bpf_htonl(tunnel_vni << 8))
		return 0;
	*sender = from_ipv4(e.ip.saddr);
	return bpf_ntohs(e.inner.h_proto);
}

/* Fills a zeroed `p` as it will be without its envelope. Fails for all but plain TCP and UDP. */
static __always_inline bool parse_contents(struct __sk_buff *skb, struct packet *p, __u32 ethertype)
{
	if (ethertype != ETH_P_IP && ethertype != ETH_P_IPV6)
		return false;
	if (parse_flow(skb, p, ENVELOPE_BYTES, ethertype == ETH_P_IPV6) || !is_whole_tcp_or_udp(p))
		return false;
	if (p->l4 != ENVELOPE_BYTES + ip_header_length(&p->flow) || p->l4 + p->l4_length != skb->len)
		return false;
	if (p->flow.protocol == IPPROTO_TCP && parse_tcp(skb, p))
		return false;
	p->l4 -= TUNNEL_BYTES;
	return !opens_connection(p);
}

/* Fills `hop` if a connection expects `p` from the Node `hop->node`, for a Pod, and needs no review.
 * That Node was known when the connection was last reviewed, and no row has changed since.
 */
static __always_inline bool carry_from_node(const struct packet *p, struct hop *hop)
{
	const struct node_settings *settings = array_at(&node, 0);
	__u32 now = now_seconds();
	struct doubt d = {};
	struct match m;

	if (!settings)
		return false;
	d.epoch = READ_ONCE(settings->epoch);
	if (!find_connection(&p->flow, now, &m) || is_stale(&m, &d))
		return false;
	if (!is_pod_link(m.receiver->flow.link) || !same_addr(&m.connection->node, &hop->node))
		return false;
	/* A segment must not overtake one that is still on its way through the device. */
	if (p->flow.protocol == IPPROTO_TCP && m.sender->seen && p->seq != m.sender->sent)
		return false;
	return !carry(&m, p, hop, now);
}

static __always_inline long strip_envelope(struct __sk_buff *skb, bool ipv6)
{
	const __be16 ethertype = bpf_htons(ETH_P_IPV6);
	const int growth = sizeof(struct ipv6hdr) - sizeof(struct iphdr);

	if (!ipv6)
		return bpf_skb_adjust_room(skb, -TUNNEL_BYTES, BPF_ADJ_ROOM_MAC, 0);
	/* On Linux 6.1 only this changes the packet's protocol. It makes room for a longer header. */
	return bpf_skb_change_proto(skb, ethertype, 0) ?:
	       bpf_skb_adjust_room(skb, -TUNNEL_BYTES - growth, BPF_ADJ_ROOM_MAC, 0) ?:
	       bpf_skb_store_bytes(skb, offsetof(struct ethhdr, h_proto), &ethertype,
				   sizeof(ethertype), 0);
}
