/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Finds the Service that a flow dials, and reads its lists.
 *
 * The agent replaces the lists by writing a new revision, switching the Service to it and deleting
 * the old one. The kernel gives a deleted entry's memory to the next new one at once, so a reader
 * works from a copy of the Service, and trusts what it has read only if that `is_current` afterwards.
 */
#pragma once

#include "route.h"

#define REVISION_ATTEMPTS 4

/* One client's view of a Service. */
struct inquiry {
	struct frontend frontend; /* the row's, which need not be the one dialled */
	struct service service;
	struct endpoint endpoint; /* what is looked for, or was picked */
	__u32 local;		  /* the client is outside, and the Service is Local to those */
};

static __always_inline struct frontend frontend_of(const struct flow *flow)
{
	return (struct frontend){ .addr = flow->dst, .port = flow->dport, .protocol = flow->protocol };
}

/* A lookup can miss an entry that is being replaced, but hardly twice. */
static __always_inline const struct service *service_at(const struct frontend *frontend)
{
	return bpf_map_lookup_elem(&services, frontend) ?: bpf_map_lookup_elem(&services, frontend);
}

/* These two change the frontend that was dialled to the row's. */
static __always_inline const struct service *service_for_gateway(struct alias_key *key)
{
	const struct frontend *frontend = bpf_map_lookup_elem(&aliases, key);

	if (!frontend)
		return NULL;
	key->frontend = *frontend;
	return service_at(&key->frontend);
}

static __always_inline const struct service *service_for_pod(struct frontend *frontend)
{
	struct addr on_node = unspecified_like(&frontend->addr);
	const struct service *service;

	if (same_addr(&frontend->addr, &on_node))
		return NULL;
	service = service_at(frontend);
	if (service || !block_at(&node_addresses, &frontend->addr))
		return service;
	frontend->addr = on_node;
	return service_at(frontend);
}

/* Returns whether `flow` dials a Service. Of `traits`, TRAIT_FROM_NODE counts. */
__verified_alone int read_service(const struct flow *flow, __u32 traits, struct inquiry *q)
{
	struct alias_key key = { .length = ALIAS_KEY_BITS };
	const struct service *service;

	if (!flow || !q || !has_ports(flow->protocol) || is_tunnel_link(flow->link))
		return false;
	key.frontend = frontend_of(flow);
	service = is_pod_link(flow->link) ? service_for_pod(&key.frontend) : service_for_gateway(&key);
	if (!service)
		return false;
	q->frontend = key.frontend;
	q->service = *service;
	q->local = q->service.traits & SERVICE_LOCAL && flow->link == LINK_GATEWAY &&
		   !(traits & TRAIT_FROM_NODE);
	return true;
}

__verified_alone int is_current(const struct inquiry *q)
{
	struct frontend frontend;
	const __u32 *now, *then;
	__u32 bits = 0;

	if (!q)
		return false;
	frontend = q->frontend;
	now = bpf_map_lookup_elem(&services, &frontend);
	then = (const __u32 *)&q->service;
	if (!now)
		return false;
#pragma unroll
	for (int i = 0; i < sizeof(q->service) / sizeof(*now); i++) {
		bits |= now[i] ^ then[i];
		barrier_var(bits);
	}
	return !bits;
}

enum search_result {
	LISTED,
	NOT_LISTED,
	LIST_GONE,
};

struct search {
	struct endpoint_key key;
	struct endpoint wanted;
	__u32 low;
	__u32 high;
};

/* Word `i` of an address, in the host's order and without the address's last `host_bits`. */
static __always_inline __u32 network_word(const struct addr *a, const int i, int host_bits)
{
	int here = host_bits - 32 * (3 - i);

	return here >= 32 ? 0 : bpf_ntohl(a->word[i]) & ~0U << (here > 0 ? here : 0);
}

/* Halves the range of a search. NOT_LISTED is about the middle entry alone. */
__verified_alone int search_step(struct search *s)
{
	const struct endpoint *middle;
	struct endpoint_key key;
	__s64 order = 0;

	if (!s)
		return LIST_GONE;
	key = s->key;
	key.index = s->low + (s->high - s->low) / 2;
	middle = bpf_map_lookup_elem(&endpoints, &key);
	if (!middle)
		return LIST_GONE;
#pragma unroll
	for (int i = 0; i < 4; i++)
		order = order ?: (__s64)bpf_ntohl(middle->addr.word[i]) -
					 network_word(&s->wanted.addr, i, middle->host_bits);
	order = order ?: bpf_ntohs(middle->port) - bpf_ntohs(s->wanted.port);
	if (!order)
		return LISTED;
	if (order < 0)
		s->low = key.index + 1;
	else
		s->high = key.index;
	return NOT_LISTED;
}

/* Looks for `q->endpoint` in the list that has `count` entries from `first` on. */
__verified_alone int search_list(const struct inquiry *q, __u32 first, __u32 count)
{
	struct search s = { .low = first, .high = first + count };
	int result = NOT_LISTED;

	if (!q)
		return LIST_GONE;
	s.key.frontend = q->frontend;
	s.key.revision = q->service.revision;
	s.wanted = q->endpoint;
	for (int step = 0; step < 32 && s.low < s.high && result == NOT_LISTED; step++)
		result = search_step(&s);
	return result;
}

static __always_inline __u32 first_endpoint(const struct inquiry *q)
{
	return q->local ? q->service.endpoints : 0;
}

static __always_inline __u32 endpoint_count(const struct inquiry *q)
{
	return q->local ? q->service.local_endpoints : q->service.endpoints;
}

/* Whether the client may have `q->endpoint`. */
static __always_inline bool offers_endpoint(const struct inquiry *q)
{
	return search_list(q, first_endpoint(q), endpoint_count(q)) == LISTED;
}

/* Uses `q->endpoint` for room. */
static __always_inline bool admits_client(struct inquiry *q, const struct flow *flow)
{
	const struct service *service = &q->service;

	if (!(service->traits & SERVICE_RESTRICTED))
		return true;
	q->endpoint.addr = flow->src;
	q->endpoint.port = 0;
	return search_list(q, service->endpoints + service->local_endpoints, service->sources) == LISTED;
}

/* Sets `q->endpoint` at random. Returns 0, or what becomes of a client that gets none. */
__verified_alone int pick_endpoint(struct inquiry *q)
{
	const struct endpoint *endpoint;
	struct endpoint_key key;

	if (!q)
		return DROP_INTERNAL;
	if (!endpoint_count(q))
		return q->service.traits & (q->local ? SERVICE_LOCAL_DROPS : SERVICE_DROPS) ?
			       DROP_NO_ENDPOINT :
			       REFUSE_EMPTY_SERVICE;
	key.frontend = q->frontend;
	key.revision = q->service.revision;
	key.index = first_endpoint(q) + ((__u64)bpf_get_prandom_u32() * endpoint_count(q) >> 32);
	endpoint = bpf_map_lookup_elem(&endpoints, &key);
	if (!endpoint)
		return DROP_NO_ENDPOINT;
	q->endpoint = *endpoint;
	return 0;
}
