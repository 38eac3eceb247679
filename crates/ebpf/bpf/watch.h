/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Tells whoever watches of each new connection and each drop.
 *
 * While nobody does, each of those costs one read of an array, and other packets nothing.
 */
#pragma once

#include "budget.h"
#include "policy.h"

static __always_inline bool is_watched(void)
{
	const __u32 *on = array_at(&watched, 0);

	return on && *on;
}

/* `real` and `j` are null for a packet that was not judged. */
__verified_alone int sight(const struct packet *p, const struct flow *real,
			   const struct judgement *j, __u32 reason, __u32 refused)
{
	struct log_budget *budget;
	struct sighting *s = NULL;
	bool ports;
	__u64 now;

	if (!p || !is_watched() || !(budget = array_at(&watch_budget, 0)))
		return 0;
	now = bpf_ktime_get_ns();
	if (take_token(budget, now))
		s = bpf_ringbuf_reserve(&sightings, sizeof(*s), 0);
	if (!s) {
		__sync_fetch_and_add(&budget->lost, 1);
		return 0;
	}
	__builtin_memset(s, 0, sizeof(*s));
	ports = has_ports(p->flow.protocol);
	s->at_ns = now;
	s->src = p->flow.src;
	s->server = s->dst = p->flow.dst;
	s->sport = ports ? p->flow.sport : 0;
	s->server_port = s->dport = ports ? p->flow.dport : 0;
	s->protocol = p->flow.protocol;
	s->reason = reason;
	s->refused = refused;
	if (real) {
		s->server = real->dst;
		s->server_port = ports ? real->dport : 0;
	}
	if (j) {
		s->egress_rule = j->rules[RULE_EGRESS];
		s->ingress_rule = j->rules[RULE_INGRESS];
	}
	bpf_ringbuf_submit(s, 0);
	return 0;
}

static __always_inline bool is_by_rule(int reason)
{
	return reason == DROP_EGRESS_POLICY || reason == DROP_INGRESS_POLICY;
}

/* A rule's denial is told of where the rule is known, and any other drop where it is counted. */
static __always_inline void sight_denial(const struct packet *p, const struct flow *real,
					 const struct judgement *j, int reason, bool refused)
{
	if (is_by_rule(reason))
		sight(p, real, j, reason, refused);
}

static __always_inline int drop_packet(const struct packet *p, enum drop_reason reason)
{
	sight(p, NULL, NULL, reason, false);
	return drop(reason);
}

/* For a packet that has not been parsed. */
__verified_alone int drop_unread(struct __sk_buff *skb, enum drop_reason reason)
{
	struct packet p = {};

	if (!is_watched())
		return drop(reason);
	parse_packet(skb, &p);
	return drop_packet(&p, reason);
}
