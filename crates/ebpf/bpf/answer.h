/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Turns a Pod's packet into the switch's own answer to it, and sends that back. */
#pragma once

#include "packet.h"
#include "route.h"

struct answer {
	struct addr src;
	__u32 length; /* of all that follows the IP header */
	__u32 sum;    /* of those bytes, with a zero checksum field */
	__u32 checksum_offset; /* 0 where the checksum is in place already */
	__u32 protocol;
};

static __always_inline __u32 sum_of(const void *bytes, __u32 length, __u32 seed)
{
	return bpf_csum_diff(NULL, 0, (__be32 *)bytes, length, seed);
}

static __always_inline long turn_frame_around(struct __sk_buff *skb)
{
	__u8 macs[2 * ETH_ALEN];

	copy_mac(macs + ETH_ALEN, gateway_mac);
	return bpf_skb_load_bytes(skb, ETH_ALEN, macs, ETH_ALEN) ?:
		       bpf_skb_store_bytes(skb, 0, macs, sizeof(macs), 0);
}

static __always_inline long store_ip_header(struct __sk_buff *skb, const struct answer *a,
					    const struct addr *dst)
{
	union {
		struct iphdr v4;
		struct ipv6hdr v6;
	} ip;

	__builtin_memset(&ip, 0, sizeof(ip));
	if (is_ipv6(dst)) {
		ip.v6.version = 6;
		ip.v6.payload_len = bpf_htons(a->length);
		ip.v6.nexthdr = a->protocol;
		/* Neighbour discovery accepts no less. */
		ip.v6.hop_limit = 255;
		__builtin_memcpy(&ip.v6.saddr, &a->src, sizeof(a->src));
		__builtin_memcpy(&ip.v6.daddr, dst, sizeof(*dst));
		return bpf_skb_store_bytes(skb, ETH_HLEN, &ip.v6, sizeof(ip.v6), 0);
	}
	ip.v4.version = 4;
	ip.v4.ihl = sizeof(ip.v4) / 4;
	ip.v4.tot_len = bpf_htons(sizeof(ip.v4) + a->length);
	ip.v4.ttl = 64;
	ip.v4.protocol = a->protocol;
	ip.v4.saddr = a->src.word[3];
	ip.v4.daddr = dst->word[3];
	return bpf_skb_store_bytes(skb, ETH_HLEN, &ip.v4, sizeof(ip.v4), 0) ?:
		       bpf_l3_csum_replace(skb, ETH_HLEN + offsetof(struct iphdr, check), 0,
					   sum_of(&ip.v4, sizeof(ip.v4), 0), 0);
}

static __always_inline __u32 pseudo_header_sum(const struct answer *a, const struct addr *dst)
{
	__be32 rest = bpf_htonl(a->protocol + a->length);

	/* The ffff of a mapped IPv4 address is a zero in ones' complement. */
	return sum_of(&a->src, sizeof(a->src),
		      sum_of(dst, sizeof(*dst), sum_of(&rest, sizeof(rest), 0)));
}

/* Adds the headers and the checksum to what `store_answer` stored. Returns the program's verdict. */
__verified_alone int send_answer(struct __sk_buff *skb, const struct packet *p, const struct answer *a)
{
	__u32 checksum;

	if (!p || !a)
		return drop(DROP_INTERNAL);
	checksum = ETH_HLEN + ip_header_length(&p->flow) + a->checksum_offset;
	if (turn_frame_around(skb) || store_ip_header(skb, a, &p->flow.src))
		return drop(DROP_INTERNAL);
	if (!a->checksum_offset)
		return send_to_pod(skb, p->flow.link);
	/* Not bpf_l4_csum_replace, which would leave the sum to a device if the Pod's packet did. */
	if (bpf_l3_csum_replace(skb, checksum, 0, a->sum, 0) ||
	    (a->protocol != IPPROTO_ICMP &&
	     bpf_l3_csum_replace(skb, checksum, 0, pseudo_header_sum(a, &p->flow.src), 0)))
		return drop(DROP_INTERNAL);
	return send_to_pod(skb, p->flow.link);
}

/* Moves the transport header up. The kernel would not cut the packet short of a checksum field that
 * the Pod left to its device.
 */
static __always_inline long remove_options(struct __sk_buff *skb, __u32 length)
{
	if (!length)
		return 0;
	return bpf_skb_adjust_room(skb, -length, BPF_ADJ_ROOM_NET, BPF_F_ADJ_ROOM_FIXED_GSO);
}

/* Replaces what follows the IP header with `length` bytes of a zero-padded buffer. */
static __always_inline long store_answer(struct __sk_buff *skb, const struct packet *p,
					 struct answer *a, const void *buffer, __u64 length,
					 const __u32 room)
{
	__u32 l4 = ETH_HLEN + ip_header_length(&p->flow);

	a->length = length;
	a->sum = sum_of(buffer, room, 0);
	if (remove_options(skb, p->l4 - l4) || bpf_skb_change_tail(skb, l4 + length, 0) ||
	    !check_length(&length, room))
		return -1;
	return bpf_skb_store_bytes(skb, l4, buffer, length, 0);
}
