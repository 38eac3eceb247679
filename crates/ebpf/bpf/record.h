/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* What a judgement leaves behind: counts, events for the log, and the rules of a connection. */
#pragma once

#include "tally.h"
#include "watch.h"

__verified_alone int log_rule(const struct packet *p, const struct flow *real, __u64 rule,
			      __u32 egress)
{
	struct log_budget *budget = array_at(&log_budget, 0);
	__u64 now = bpf_ktime_get_ns();
	struct event *event = NULL;
	const struct pod *pod;
	bool ports;

	if (!p || !real || !budget)
		return 0;
	pod = pod_at(*(egress ? &p->flow.src : &real->dst));
	if (pod && take_token(budget, now))
		event = bpf_ringbuf_reserve(&events, sizeof(*event), 0);
	if (!event) {
		__sync_fetch_and_add(&budget->lost, 1);
		return 0;
	}
	ports = has_ports(p->flow.protocol);
	event->at_ns = now;
	event->rule = rule;
	event->src = *(egress ? &p->flow.src : client_address(&p->flow, real));
	event->dst = real->dst;
	event->sport = ports ? p->flow.sport : 0;
	event->dport = ports ? real->dport : 0;
	event->length = ip_length(p);
	copy_mac(event->subject, pod->mac);
	event->protocol = p->flow.protocol;
	event->zero = 0;
	bpf_ringbuf_submit(event, 0);
	return 0;
}

/* Counts and logs a new connection, or an attempt. `traffic` is what no slot will count. */
__verified_alone int record(const struct packet *p, const struct flow *real,
			    const struct judgement *j, __u64 traffic)
{
	if (!j)
		return 0;
#pragma unroll
	for (int i = 0; i < RULES_MET; i++) {
		count_rule(j->rules[i], true, traffic);
		if (j->rules[i] && j->logged >> i & 1)
			log_rule(p, real, j->rules[i], i < RULE_INGRESS_PASS);
	}
	return 0;
}

static __always_inline void leave_out_repeats(struct judgement *j)
{
	if (j->traits & TRAIT_REPEATS_PASS)
		j->rules[RULE_EGRESS_PASS] = 0;
	if (j->traits & TRAIT_REPEATS_RULE)
		j->rules[RULE_EGRESS] = 0;
}

/* A connection that kube-proxy translates is judged on its way to the Node, and again when it comes
 * back. The first leaves a note, so that a rule which both meet counts it once. Notes may overwrite
 * each other, which is why no verdict depends on one.
 */
__verified_alone int spot_repeats(const struct flow *dialled, const struct flow *real,
				  struct judgement *j)
{
	struct handover *note;
	__u32 client;

	if (!dialled || !j)
		return 0;
	client = (dialled->src.word[3] * 0x9e3779b1 + (dialled->protocol << 16 | dialled->sport)) *
		 0x9e3779b1;
	note = array_at(&handovers, client >> (32 - HANDOVER_BITS));
	if (!note)
		return 0;
	if (dialled->link == LINK_GATEWAY && note->client == client) {
		if (note->pass && note->pass == j->rules[RULE_EGRESS_PASS])
			j->traits |= TRAIT_REPEATS_PASS;
		if (note->rule && note->rule == j->rules[RULE_EGRESS])
			j->traits |= TRAIT_REPEATS_RULE;
		leave_out_repeats(j);
	} else if (is_for_kube_proxy(dialled, real)) {
		note->client = client;
		note->pass = j->rules[RULE_EGRESS_PASS];
		note->rule = j->rules[RULE_EGRESS];
	}
	return 0;
}

/* Gives a connection what was found about it. */
static __always_inline void keep_judgement(struct connection *c, const struct judgement *j)
{
	__u64 any = 0;

#pragma unroll
	for (int i = 0; i < RULES_MET; i++)
		any |= c->rules[i] = j->rules[i];
	c->traits = (c->traits & (TRAIT_SERVICE | TRAIT_PICKED_UP)) | j->traits |
		    (any ? TRAIT_COUNTED : 0);
}

/* Records a packet that is denied, and returns what becomes of it. */
static __always_inline int deny(const struct packet *p, const struct flow *real,
				const struct judgement *j, int reason)
{
	record(p, real, j, traffic_of(p));
	sight_denial(p, real, j, reason, j->rejects);
	if (!j->rejects)
		return reason;
	return reason == DROP_EGRESS_POLICY ? REJECT_EGRESS : REJECT_INGRESS;
}
