/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Turns a packet into the switch's own answer to it. */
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

/* Adds the headers and the checksum to what `store_answer` stored. */
__verified_alone int finish_answer(struct __sk_buff *skb, const struct packet *p,
				   const struct answer *a)
{
	__u32 checksum;

	if (!p || !a || turn_frame_around(skb) || store_ip_header(skb, a, &p->flow.src))
		return -1;
	if (!a->checksum_offset)
		return 0;
	checksum = ETH_HLEN + ip_header_length(&p->flow) + a->checksum_offset;
	if (bpf_l3_csum_replace(skb, checksum, 0, a->sum, 0))
		return -1;
	return a->protocol != IPPROTO_ICMP &&
	       bpf_l3_csum_replace(skb, checksum, 0, pseudo_header_sum(a, &p->flow.src), 0);
}

/* Gives the frame a length, and makes the kernel forget what it knew of its checksum.
 *
 * The sender may have left the checksum to a device, which would then spoil the answer's. That is
 * forgotten once more is cut from the front than came before the transport header. A sum that a NIC
 * made is forgotten when the tail moves.
 */
static __always_inline long resize_frame(struct __sk_buff *skb, const struct packet *p, __u32 length)
{
	__u32 cut = (p->l4 + 4) & ~3;

	if (length + cut == skb->len)
		cut += 4;
	return bpf_skb_change_tail(skb, length + cut, 0) ?:
		       bpf_skb_adjust_room(skb, -cut, BPF_ADJ_ROOM_NET, 0);
}

/* Replaces what follows the IP header with `length` bytes of a zero-padded buffer. */
static __always_inline long store_answer(struct __sk_buff *skb, const struct packet *p,
					 struct answer *a, const void *buffer, __u64 length,
					 const __u32 room)
{
	__u32 l4 = ETH_HLEN + ip_header_length(&p->flow);

	a->length = length;
	a->sum = sum_of(buffer, room, 0);
	if (resize_frame(skb, p, l4 + length) || !check_length(&length, room))
		return -1;
	return bpf_skb_store_bytes(skb, l4, buffer, length, 0);
}
