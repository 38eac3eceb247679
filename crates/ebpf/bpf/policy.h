/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Judges a connection by the rules of the Pods at its two ends. Nothing here has an effect. */
#pragma once

#include "packet.h"
#include "route.h"

#define JUDGE_ATTEMPTS 4
#define PROTOCOL_UNASSIGNED 255

struct judgement {
	__u64 revision;
	__u64 rules[RULES_MET];
	struct frontend service; /* given: what was dialled, or the ClusterIP of its Service */
	__u32 client_link; /* given */
	__u8 logged;	 /* a bit for each of `rules` */
	__u8 traits;	 /* TRAIT_FROM_NODE is given, and TRAIT_UNJUDGED found */
	__u8 rejects;	 /* the last deciding rule is a Reject */
	__u8 by_service; /* a Drop or a Reject names the Service that was dialled */
};

/* The search for one Pod's first matching rules. */
struct hearing {
	struct verdict tiered;
	struct verdict later;
	__u64 profile;
	__u64 revision;
	__be16 port;
	__be16 source_port;
	__u8 protocol;
};

static __always_inline __u64 index_at(const struct policy_key *key, __u64 revision)
{
	const struct policy_entry *entry = bpf_map_lookup_elem(&policy_index, key);

	if (!entry)
		return 0;
	return entry->revision <= revision ? entry->after : entry->before;
}

static __always_inline const struct port_entry *ports_at(struct port_key *key, __u64 table,
							 __u8 protocol, __be16 port)
{
	key->length = PORT_KEY_BITS;
	__builtin_memcpy(key->table, &table, sizeof(table));
	key->protocol = protocol;
	__builtin_memcpy(key->port, &port, sizeof(port));
	key->zero = 0;
	return bpf_map_lookup_elem(&policy_ports, key);
}

static __always_inline bool comes_first(const struct verdict *a, const struct verdict *b)
{
	if (!a->rule || !b->rule)
		return a->rule;
	if (a->rank != b->rank)
		return a->rank < b->rank;
	if (a->index != b->index)
		return a->index < b->index;
	return a->action != b->action ? a->action < b->action : a->rule < b->rule;
}

/* Hears the rules that have a class among their peers. */
__verified_alone int hear_class(struct hearing *h, __u64 class)
{
	const struct port_entry *entry;
	union {
		struct policy_key pair;
		struct port_key ports;
	} __attribute__((aligned(8))) key = { { .length = POLICY_KEY_BITS, .space = POLICY_PAIR } };
	__u64 table;

	if (!h)
		return 0;
	*(__u64 *)key.pair.bytes = h->profile;
	*(__u64 *)(key.pair.bytes + sizeof(h->profile)) = class;
	table = index_at(&key.pair, h->revision);
	entry = table ? ports_at(&key.ports, table, h->protocol, h->port) : NULL;
	if (!entry)
		return 0;
	if (entry->by_source)
		entry = ports_at(&key.ports, entry->by_source, 0, h->source_port) ?: entry;
	if (comes_first(&entry->tiered, &h->tiered))
		h->tiered = entry->tiered;
	if (comes_first(&entry->later, &h->later))
		h->later = entry->later;
	return 0;
}

static __always_inline void hear_member(struct hearing *h, struct policy_key *key,
					enum policy_space space, __u8 variant,
					const struct addr *address, __be16 port)
{
	__u64 class;

	key->space = space;
	key->variant = variant;
	key->port = port;
	*(struct addr *)key->bytes = *address;
	class = index_at(key, h->revision);
	if (class)
		hear_class(h, class);
}

static __always_inline void describe_traffic(struct hearing *h, const struct flow *dialled,
					     const struct flow *real)
{
	h->protocol = dialled->protocol;
	if (has_ports(h->protocol)) {
		h->port = real->dport;
		h->source_port = dialled->sport;
	} else if (is_icmp(dialled)) {
		h->port = bpf_htons(icmp_type_of(dialled));
		h->source_port = bpf_htons(dialled->icmp_code);
	} else if (h->protocol == IPPROTO_ICMPV6 || h->protocol == IPPROTO_ICMP) {
		/* Tables serve both families, and this is the other's ICMP. */
		h->protocol = PROTOCOL_UNASSIGNED;
	}
}

static __always_inline void meet_rule(struct judgement *j, const __u32 place, const struct verdict *v)
{
	j->rules[place] = v->rule;
	j->logged |= (v->log & 1) << place;
}

static __always_inline bool is_drop_or_reject(const struct verdict *v)
{
	return v->rule && (v->action == RULE_DROP || v->action == RULE_REJECT);
}

/* Returns whether the connection is denied. */
static __always_inline bool decide(struct judgement *j, const struct hearing *h, const __u32 pass)
{
	const struct verdict *deciding = &h->tiered;

	if (!deciding->rule || deciding->action == RULE_PASS) {
		meet_rule(j, pass, deciding);
		deciding = &h->later;
	}
	meet_rule(j, pass + 1, deciding);
	j->rejects = deciding->action == RULE_REJECT;
	return deciding->rule && deciding->action != RULE_ALLOW;
}

/* Who the client is to ingress rules. One that takes the gateway's address is judged under that, as
 * it is on any other Node, so that the verdict does not depend on the endpoint that it gets.
 */
static __always_inline const struct addr *client_address(const struct flow *dialled,
							 const struct flow *real)
{
	return dialled->link == LINK_GATEWAY && is_gateway(&real->src) ? &real->src : &dialled->src;
}

/* Judges for the Pod at one end. Only a client behind the gateway may be no Pod: any other end was
 * one a moment ago, and is being removed. Returns 0 or a drop reason.
 */
__verified_alone int judge_end(const struct flow *dialled, const struct flow *real,
			       struct judgement *j, enum policy_direction direction)
{
	struct policy_key key __attribute__((aligned(8))) = {
		.length = POLICY_KEY_BITS, .space = POLICY_SUBJECT, .variant = direction
	};
	bool egress = direction == POLICY_EGRESS;
	const struct addr *peer;
	struct hearing h = {};
	const struct pod *pod;

	if (!dialled || !real || !j)
		return DROP_INTERNAL;
	*(struct addr *)key.bytes = *(egress ? &dialled->src : &real->dst);
	pod = bpf_map_lookup_elem(&pods, key.bytes);
	if (!pod)
		return egress && j->client_link == LINK_GATEWAY ? 0 : DROP_POLICY_MISSING;
	__builtin_memset(key.bytes, 0, sizeof(key.bytes));
	copy_mac(key.bytes, pod->mac);
	h.revision = j->revision;
	h.profile = index_at(&key, h.revision);
	if (h.profile == PROFILE_OPEN)
		return 0;
	if (!h.profile)
		return DROP_POLICY_MISSING;

	describe_traffic(&h, dialled, real);
	if (egress && has_ports(h.protocol)) {
		hear_member(&h, &key, POLICY_SERVICE, h.protocol, &j->service.addr, j->service.port);
		/* Even if another rule comes first, for that one may not match the endpoint. */
		j->by_service = is_drop_or_reject(&h.tiered) || is_drop_or_reject(&h.later);
		hear_member(&h, &key, POLICY_ENDPOINT, h.protocol, &real->dst, real->dport);
	}
	peer = egress ? &real->dst : client_address(dialled, real);
	hear_member(&h, &key, POLICY_HOST, 0, peer, 0);
	hear_member(&h, &key, POLICY_BLOCK, is_ipv6(peer) ? 6 : 4, peer, 0);
	hear_class(&h, 0);
	if (egress)
		return decide(j, &h, RULE_EGRESS_PASS) ? DROP_EGRESS_POLICY : 0;
	return decide(j, &h, RULE_INGRESS_PASS) ? DROP_INGRESS_POLICY : 0;
}

/* Whether a Pod's connection goes to the Node for kube-proxy to translate. */
__verified_alone int is_for_kube_proxy(const struct flow *dialled, const struct flow *real)
{
	const struct node_settings *settings = array_at(&node, 0);

	if (!dialled || !real || !settings || !is_pod_link(dialled->link) ||
	    real->link != LINK_GATEWAY || !has_ports(dialled->protocol) ||
	    !same_addr(&dialled->dst, &real->dst))
		return false;
	return is_in_range(&real->dst, settings->kube_proxy_range, settings->kube_proxy_mask);
}

static __always_inline void forget_rules(struct judgement *j)
{
	__builtin_memset(j->rules, 0, sizeof(j->rules));
	j->logged = j->rejects = j->by_service = 0;
}

static __always_inline int judge_ends(const struct flow *dialled, const struct flow *real,
				      struct judgement *j)
{
	int reason = 0;

	forget_rules(j);
	j->traits &= TRAIT_FROM_NODE;
	/* A Pod's address comes from the gateway when the Node has translated the destination. */
	if (!is_tunnel_link(j->client_link))
		reason = judge_end(dialled, real, j, POLICY_EGRESS);
	if (reason == DROP_EGRESS_POLICY && !j->by_service && is_for_kube_proxy(dialled, real)) {
		forget_rules(j);
		j->traits |= TRAIT_UNJUDGED;
		return 0;
	}
	/* The Node may reach its Pods, and a Pod itself. */
	if (reason || !is_pod_link(real->link) || j->traits & TRAIT_FROM_NODE ||
	    real->link == j->client_link)
		return reason;
	return judge_end(dialled, real, j, POLICY_INGRESS);
}

/* `dialled` is the client's flow as it arrives, and `real` as it leaves. Returns 0 or a drop reason,
 * which is DROP_INTERNAL if policy changed during every attempt.
 */
__verified_alone int judge(const struct flow *dialled, const struct flow *real, struct judgement *j)
{
	const struct policy_state *state = array_at(&policy_state, 0);
	int reason;

	if (!dialled || !real || !j || !state)
		return DROP_INTERNAL;
	for (int attempt = 0; attempt < JUDGE_ATTEMPTS; attempt++) {
		j->revision = READ_ONCE(state->revision);
		reason = judge_ends(dialled, real, j);
		if (READ_ONCE(state->revision) == j->revision)
			return reason;
	}
	forget_rules(j);
	return DROP_INTERNAL;
}
