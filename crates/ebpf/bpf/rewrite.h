/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Changes a packet's addresses and ports, and the checksums that cover them.
 *
 * A NIC may also have summed the whole packet (CHECKSUM_COMPLETE). A change that a checksum field
 * in the packet cancels leaves that sum right; any other must be stored with BPF_F_RECOMPUTE_CSUM.
 */
#pragma once

#include "packet.h"
#include "sctp.h"

#define UDP_CHECKSUM_OFFSET 6

static __always_inline __u32 address_change(const struct flow *from, const struct flow *to)
{
	__u64 sum;

	if (is_ipv6(&to->src))
		return bpf_csum_diff((__be32 *)&from->src, 2 * sizeof(struct addr), (__be32 *)&to->src,
				     2 * sizeof(struct addr), 0);
	/* The same in ones' complement, without the call. */
	sum = (__u64)~from->src.word[3] + ~from->dst.word[3] + to->src.word[3] + to->dst.word[3];
	sum = (sum & 0xffffffff) + (sum >> 32);
	return sum + (sum >> 32);
}

/* `ipv6_flags` are for the store, as IPv6 has no header checksum to cancel the change. */
static __always_inline long store_addresses(struct __sk_buff *skb, __u32 l3, const struct flow *to,
					    __u32 change, __u64 ipv6_flags)
{
	__be32 pair[2] = { to->src.word[3], to->dst.word[3] };

	if (is_ipv6(&to->src))
		return bpf_skb_store_bytes(skb, l3 + offsetof(struct ipv6hdr, saddr), &to->src,
					   2 * sizeof(struct addr), ipv6_flags);
	return bpf_skb_store_bytes(skb, l3 + offsetof(struct iphdr, saddr), pair, sizeof(pair), 0) ?:
		       bpf_l3_csum_replace(skb, l3 + offsetof(struct iphdr, check), 0, change, 0);
}

/* Where the checksum is that covers the addresses too, or 0. */
static __always_inline __u32 transport_checksum(const struct packet *p)
{
	if (p->kind == PACKET_LATER_FRAGMENT)
		return 0;
	switch (p->flow.protocol) {
	case IPPROTO_TCP:
		return p->l4 + offsetof(struct tcp_header, checksum);
	case IPPROTO_UDP:
		return p->l4 + UDP_CHECKSUM_OFFSET;
	case IPPROTO_ICMPV6:
		return p->l4 + offsetof(struct icmp_header, checksum);
	default:
		return 0;
	}
}

__verified_alone int rewrite(struct __sk_buff *skb, const struct packet *p, const struct flow *to)
{
	__u32 checksum, change;
	__be32 ports;
	__u64 flags;

	if (!p || !to)
		return DROP_INTERNAL;
	checksum = transport_checksum(p);
	/* UDP's zero means that there is no checksum. */
	flags = p->flow.protocol == IPPROTO_UDP ? BPF_F_MARK_MANGLED_0 : 0;

	if (!same_addresses(&p->flow, to)) {
		change = address_change(&p->flow, to);
		if (store_addresses(skb, ETH_HLEN, to, change, BPF_F_RECOMPUTE_CSUM))
			return DROP_INTERNAL;
		if (checksum && bpf_l4_csum_replace(skb, checksum, 0, change, flags | BPF_F_PSEUDO_HDR))
			return DROP_INTERNAL;
	}

	ports = ports_of(to);
	if (p->kind != PACKET_PLAIN || ports == ports_of(&p->flow))
		return 0;
	if (bpf_skb_store_bytes(skb, p->l4, &ports, sizeof(ports), checksum ? 0 : BPF_F_RECOMPUTE_CSUM))
		return DROP_INTERNAL;
	if (p->flow.protocol == IPPROTO_SCTP)
		return correct_sctp_checksum(skb, p, ports);
	return bpf_l4_csum_replace(skb, checksum, ports_of(&p->flow), ports, flags | sizeof(ports)) ?
		       DROP_INTERNAL :
		       0;
}
