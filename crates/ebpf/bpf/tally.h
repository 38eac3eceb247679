/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Counts traffic by rule.
 *
 * A connection adds its packets and bytes to one word of its own, so a packet costs no lookup and
 * busy connections share no cache line. The word is folded into its rules' counts now and then.
 */
#pragma once

#include "packet.h"

/* The word has bytes in these low bits, and packets above them. */
#define TRAFFIC_BYTE_BITS 40
/* Either part is half full. */
#define TRAFFIC_HIGH (1ULL << 63 | 1ULL << (TRAFFIC_BYTE_BITS - 1))

static __always_inline __u64 traffic_of(const struct packet *p)
{
	return 1ULL << TRAFFIC_BYTE_BITS | ip_length(p);
}

static __always_inline void count_rule(__u64 rule, bool opens, __u64 traffic)
{
	struct rule_counts *counts = rule ? bpf_map_lookup_elem(&rule_counts, &rule) : NULL;

	if (!counts)
		return;
	if (opens)
		__sync_fetch_and_add(&counts->connections, 1);
	if (traffic) {
		__sync_fetch_and_add(&counts->packets, traffic >> TRAFFIC_BYTE_BITS);
		__sync_fetch_and_add(&counts->bytes, traffic & ((1ULL << TRAFFIC_BYTE_BITS) - 1));
	}
}

__verified_alone int fold_traffic(struct connection *c)
{
	__u64 traffic;

	if (!c || !READ_ONCE(c->traffic))
		return 0;
	traffic = __sync_lock_test_and_set(&c->traffic, 0);
#pragma unroll
	for (int i = 0; i < RULES_MET; i++)
		count_rule(c->rules[i], false, traffic);
	return 0;
}

static __always_inline void count_packet(struct connection *c, const struct packet *p)
{
	if (c->traits & TRAIT_COUNTED &&
	    __sync_fetch_and_add(&c->traffic, traffic_of(p)) & TRAFFIC_HIGH)
		fold_traffic(c);
}
