/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Picks a Service's endpoint.
 *
 * The agent replaces a list of endpoints by writing a new revision, switching the Service to it and
 * deleting the old one. The kernel gives a deleted entry's memory to the next new one at once, so a
 * reader trusts what it has read only if the Service is unchanged afterwards.
 */
#pragma once

#include "address.h"

#define REVISION_ATTEMPTS 4

enum service_answer {
	SERVICE_ENDPOINT,
	SERVICE_NO_SUCH_ENDPOINT,
	SERVICE_NONE, /* the destination is not a Service */
	SERVICE_REFUSE,
	SERVICE_DROP,
	SERVICE_REVISED,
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

static __always_inline bool is_current(const struct endpoint_key *key, __u32 count)
{
	const struct service *service = bpf_map_lookup_elem(&services, &key->frontend);

	return service && service->revision == key->revision && service->count == count;
}

struct search {
	struct endpoint_key key;
	struct endpoint wanted;
	__u32 low;
	__u32 high;
};

/* Halves the range of a search. SERVICE_NO_SUCH_ENDPOINT is about the middle endpoint alone. */
__verified_alone int search_step(struct search *s)
{
	const struct endpoint *middle;
	struct endpoint_key key;
	__s64 order = 0;

	if (!s)
		return SERVICE_REVISED;
	key = s->key;
	key.index = s->low + (s->high - s->low) / 2;
	middle = bpf_map_lookup_elem(&endpoints, &key);
	if (!middle)
		return SERVICE_REVISED;
#pragma unroll
	for (int i = 0; i < 4; i++)
		order = order ?: (__s64)bpf_ntohl(middle->addr.word[i]) -
					 bpf_ntohl(s->wanted.addr.word[i]);
	order = order ?: bpf_ntohs(middle->port) - bpf_ntohs(s->wanted.port);
	if (!order)
		return SERVICE_ENDPOINT;
	if (order < 0)
		s->low = key.index + 1;
	else
		s->high = key.index;
	return SERVICE_NO_SUCH_ENDPOINT;
}

/* Whether the Service that `flow` dials still has this endpoint. */
__verified_alone int find_endpoint(const struct flow *flow, const struct endpoint *wanted)
{
	const struct service *service;
	struct search s = {};
	__u32 count;
	int answer;

	if (!flow || !wanted)
		return SERVICE_NONE;
	s.key.frontend = frontend_of(flow);
	s.wanted = *wanted;
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		service = service_at(&s.key.frontend);
		if (!service)
			return SERVICE_NONE;
		s.key.revision = service->revision;
		s.low = 0;
		s.high = count = service->count;
		answer = SERVICE_NO_SUCH_ENDPOINT;
		for (int step = 0; step < 32 && s.low < s.high; step++) {
			answer = search_step(&s);
			if (answer != SERVICE_NO_SUCH_ENDPOINT)
				break;
		}
		if (answer != SERVICE_REVISED && is_current(&s.key, count))
			return answer;
	}
	return SERVICE_NO_SUCH_ENDPOINT;
}

struct choice {
	struct endpoint endpoint;
	__u32 affinity_seconds;
};

/* Picks an endpoint at random. */
__verified_alone int pick_endpoint(const struct flow *flow, struct choice *choice)
{
	const struct endpoint *endpoint;
	const struct service *service;
	struct endpoint_key key;
	__u32 count;
	int answer;

	if (!flow || !choice)
		return SERVICE_DROP;
	key.frontend = frontend_of(flow);
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		service = service_at(&key.frontend);
		if (!service)
			return SERVICE_NONE;
		key.revision = service->revision;
		count = service->count;
		choice->affinity_seconds = service->affinity_seconds;
		answer = service->drop_when_empty ? SERVICE_DROP : SERVICE_REFUSE;
		if (count) {
			key.index = (__u64)bpf_get_prandom_u32() * count >> 32;
			endpoint = bpf_map_lookup_elem(&endpoints, &key);
			if (!endpoint)
				continue;
			choice->endpoint = *endpoint;
			answer = SERVICE_ENDPOINT;
		}
		if (is_current(&key, count))
			return answer;
	}
	return SERVICE_DROP;
}
