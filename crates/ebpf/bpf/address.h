/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Small operations on addresses and flows. */
#pragma once

#include <linux/in.h>
#include <linux/in6.h>

#include "maps.h"

static __always_inline bool is_ipv6(const struct addr *a)
{
	return a->word[0] | a->word[1] | (a->word[2] ^ bpf_htonl(0xffff));
}

static __always_inline struct addr from_ipv4(__be32 address)
{
	return (struct addr){ { 0, 0, bpf_htonl(0xffff), address } };
}

/* Branchless, so that the verifier follows one path and not one for each word. */
static __always_inline __u32 addr_difference(const struct addr *a, const struct addr *b)
{
	__u32 bits = 0;

#pragma unroll
	for (int i = 0; i < 4; i++) {
		bits |= a->word[i] ^ b->word[i];
		barrier_var(bits);
	}
	return bits;
}

static __always_inline bool same_addr(const struct addr *a, const struct addr *b)
{
	return !addr_difference(a, b);
}

static __always_inline bool same_addresses(const struct flow *a, const struct flow *b)
{
	return !(addr_difference(&a->src, &b->src) | addr_difference(&a->dst, &b->dst));
}

/* Both ports, as they stand in a header. */
static __always_inline __be32 ports_of(const struct flow *flow)
{
	__be32 ports;

	__builtin_memcpy(&ports, &flow->sport, sizeof(ports));
	return ports;
}

/* The protocol and ICMP's fields. */
static __always_inline __u32 kind_of(const struct flow *flow)
{
	return *(const __u32 *)&flow->protocol;
}

static __always_inline bool same_flow(const struct flow *a, const struct flow *b)
{
	return same_addresses(a, b) && ports_of(a) == ports_of(b) && a->link == b->link &&
	       kind_of(a) == kind_of(b);
}

static __always_inline bool is_icmp(const struct flow *flow)
{
	if (flow->protocol != IPPROTO_ICMP && flow->protocol != IPPROTO_ICMPV6)
		return false;
	return is_ipv6(&flow->src) == (flow->protocol == IPPROTO_ICMPV6);
}

/* Field by field: a compound literal would be built on the stack first. */
static __always_inline void reverse_flow(struct flow *to, const struct flow *from)
{
	to->src = from->dst;
	to->dst = from->src;
	to->sport = from->dport;
	to->dport = from->sport;
	to->link = from->link;
	to->protocol = from->protocol;
	to->icmp_type = from->icmp_type;
	to->icmp_code = from->icmp_code;
	to->icmp_reply = from->icmp_reply ^ is_icmp(from);
}

/* IPv4's link-local range counts: node-local DNS caches and cloud services live there. */
static __always_inline bool is_routable(const struct addr *a)
{
	__u32 top;

	if (!is_ipv6(a))
		return bpf_ntohl(a->word[3]) >> 28 != 0xe && a->word[3] != 0xffffffff;
	top = bpf_ntohl(a->word[0]);
	return top >> 24 != 0xff && top >> 22 != 0xfe80 >> 6;
}

static __always_inline const struct addr *of_family(const struct addr both[2], const struct addr *a)
{
	return is_ipv6(a) ? &both[1] : &both[0];
}

static __always_inline bool is_unset(const struct addr *a)
{
	return !(a->word[0] | a->word[1] | a->word[2] | a->word[3]);
}

static __always_inline struct addr unspecified_like(const struct addr *a)
{
	return is_ipv6(a) ? (struct addr){} : from_ipv4(0);
}

static __always_inline bool is_ipv4_link_local(const struct addr *a)
{
	return !is_ipv6(a) && bpf_ntohl(a->word[3]) >> 16 == 0xa9fe;
}

static __always_inline bool is_ipv4_loopback(const struct addr *a)
{
	return !is_ipv6(a) && bpf_ntohl(a->word[3]) >> 24 == 127;
}

/* Given a range for each family. A mask of zero is none. */
static __always_inline bool is_in_range(const struct addr *a, const struct addr ranges[2],
					const struct addr masks[2])
{
	const struct addr *range = of_family(ranges, a), *mask = of_family(masks, a);
	__u32 outside = 0, bits = 0;

#pragma unroll
	for (int i = 0; i < 4; i++) {
		outside |= (a->word[i] ^ range->word[i]) & mask->word[i];
		bits |= mask->word[i];
	}
	return bits && !outside;
}

static __always_inline void *block_at(void *map, const struct addr *address)
{
	struct block key = { .length = BLOCK_KEY_BITS, .ipv6 = is_ipv6(address), .addr = *address };

	return bpf_map_lookup_elem(map, &key);
}

static __always_inline void copy_mac(__u8 *to, const volatile __u8 *from)
{
#pragma unroll
	for (int i = 0; i < 6; i++)
		to[i] = from[i];
}
