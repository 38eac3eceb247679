/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Lets programs with a new connection table take over all links at one moment.
 *
 * Links get their programs one by one, and a request and its reply must meet the same table. So the
 * new programs at first pass every packet to those that they replace. Then they all take over, and
 * pass on only the packets of connections that the agent has not copied yet.
 *
 * The kernel empties `former_programs` if the agent dies, and a call that finds nothing returns.
 */
#pragma once

#include "connection.h"

enum succession {
	SUCCESSION_NONE,
	SUCCESSION_WAITING,
	SUCCESSION_TAKING_OVER,
	/* Only replies are passed on. A request on an expired flow opens a connection in the former
	 * table, and there would be no end of those to copy.
	 */
	SUCCESSION_ENDING,
};

enum role {
	ROLE_POD,
	ROLE_GATEWAY,
	ROLE_TUNNEL,
	ROLE_TRANSPORT,
	ROLE_COUNT,
};

const enum role *const shared_role;

/* The agent writes these three, and pins none. */
enum succession succession;

struct {
	__uint(type, BPF_MAP_TYPE_PROG_ARRAY);
	__uint(key_size, sizeof(__u32));
	__uint(value_size, sizeof(__u32));
	__uint(max_entries, ROLE_COUNT);
} former_programs SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__uint(key_size, sizeof(__u32));
	__uint(max_entries, 1);
	__array(values, struct {
		__uint(type, BPF_MAP_TYPE_HASH);
		__uint(key_size, sizeof(struct flow));
		__uint(value_size, sizeof(__u32));
		__uint(max_entries, 1);
		__uint(map_flags, BPF_F_NO_PREALLOC);
	});
} former_flows SEC(".maps");

/* Whether the former table knows better what becomes of `p`. A closed connection counts for nothing
 * here, as its flow may have been used again since it was copied.
 */
__verified_alone int is_left_behind(const struct packet *p, __u32 other_link)
{
	void *former = array_at(&former_flows, 0);
	const __u32 *side;
	struct flow flow;
	struct match m;

	if (!p || !former || opens_connection(p))
		return false;
	flow = p->flow;
	for (int attempt = 0; attempt < 2 && flow.link != LINK_NONE; attempt++) {
		if (find_connection(&flow, now_seconds(), &m) && !m.connection->closed)
			return false;
		side = bpf_map_lookup_elem(former, &flow);
		if (side)
			return (*side & 1) == SERVER || READ_ONCE(succession) == SUCCESSION_TAKING_OVER;
		flow.link = other_link;
	}
	return false;
}

/* These do not return if a former program takes the packet, which must be as it came. Only a
 * program's own frame may call them.
 */
static __always_inline void defer_while_waiting(struct __sk_buff *skb, enum role role)
{
	if (READ_ONCE(succession) == SUCCESSION_WAITING)
		bpf_tail_call(skb, &former_programs, role);
}

static __always_inline void defer(struct __sk_buff *skb, __u32 link)
{
	enum role role = is_pod_link(link) ? ROLE_POD : link == LINK_GATEWAY ? ROLE_GATEWAY : ROLE_TUNNEL;

	bpf_tail_call(skb, &former_programs, role);
}

static __always_inline bool is_taking_over(void)
{
	return READ_ONCE(succession) >= SUCCESSION_TAKING_OVER;
}
