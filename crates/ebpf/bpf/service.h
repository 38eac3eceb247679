/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Picks a Service's endpoint.
 *
 * The agent replaces a list of endpoints by writing a new revision, switching the Service to it and
 * deleting the old one. A reader that loses its revision half-way starts again.
 */
#pragma once

#include "address.h"

#define REVISION_ATTEMPTS 3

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
	__s64 order = 0;

	if (!s)
		return SERVICE_REVISED;
	s->key.index = s->low + (s->high - s->low) / 2;
	middle = bpf_map_lookup_elem(&endpoints, &s->key);
	if (!middle)
		return SERVICE_REVISED;
#pragma unroll
	for (int i = 0; i < 4; i++)
		order = order ?: (__s64)bpf_ntohl(middle->addr.word[i]) - bpf_ntohl(s->wanted.addr.word[i]);
	order = order ?: bpf_ntohs(middle->port) - bpf_ntohs(s->wanted.port);
	if (!order)
		return SERVICE_ENDPOINT;
	if (order < 0)
		s->low = s->key.index + 1;
	else
		s->high = s->key.index;
	return SERVICE_NO_SUCH_ENDPOINT;
}

/* Whether the Service that `flow` dials still has this endpoint. */
__verified_alone int find_endpoint(const struct flow *flow, const struct endpoint *wanted)
{
	const struct service *service;
	struct search s = {};
	int answer;

	if (!flow || !wanted)
		return SERVICE_NONE;
	s.key.frontend = frontend_of(flow);
	s.wanted = *wanted;
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		service = bpf_map_lookup_elem(&services, &s.key.frontend);
		if (!service)
			return SERVICE_NONE;
		s.key.revision = service->revision;
		s.low = 0;
		s.high = service->count;
		answer = SERVICE_NO_SUCH_ENDPOINT;
		for (int step = 0; step < 32 && s.low < s.high && answer == SERVICE_NO_SUCH_ENDPOINT; step++)
			answer = search_step(&s);
		if (answer != SERVICE_REVISED)
			return answer;
	}
	return SERVICE_NO_SUCH_ENDPOINT;
}

/* Replaces `chosen` with the client's last endpoint, if that is recent and still there. */
__verified_alone int keep_affinity(const struct flow *flow, struct endpoint *chosen, __u32 seconds)
{
	struct affinity fresh = { .used_ns = bpf_ktime_get_coarse_ns() }, *last;
	struct affinity_key key;

	if (!flow || !chosen)
		return 0;
	key = (struct affinity_key){ .frontend = frontend_of(flow), .client = flow->src };
	fresh.endpoint = *chosen;
	/* Of a client's first connections on two CPUs, one inserts and the other follows it. */
	last = bpf_map_lookup_elem(&affinities, &key);
	if (!last && !bpf_map_update_elem(&affinities, &key, &fresh, BPF_NOEXIST))
		return 0;
	last = bpf_map_lookup_elem(&affinities, &key);
	if (last && (__s64)(fresh.used_ns - last->used_ns) < seconds * 1000000000LL) {
		*chosen = last->endpoint;
		if (find_endpoint(flow, chosen) == SERVICE_ENDPOINT) {
			last->used_ns = fresh.used_ns;
			return 0;
		}
		*chosen = fresh.endpoint;
	}
	bpf_map_update_elem(&affinities, &key, &fresh, BPF_ANY);
	return 0;
}

/* Picks an endpoint at random. `affinity` is the Service's timeout in seconds, or 0. */
__verified_alone int pick_endpoint(const struct flow *flow, struct endpoint *chosen, __u32 *affinity)
{
	const struct endpoint *endpoint;
	const struct service *service;
	struct endpoint_key key;

	if (!flow || !chosen || !affinity)
		return SERVICE_DROP;
	key.frontend = frontend_of(flow);
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		service = bpf_map_lookup_elem(&services, &key.frontend);
		if (!service)
			return SERVICE_NONE;
		if (!service->count)
			return service->drop_when_empty ? SERVICE_DROP : SERVICE_REFUSE;
		key.revision = service->revision;
		key.index = (__u64)bpf_get_prandom_u32() * service->count >> 32;
		*affinity = service->affinity_seconds;
		endpoint = bpf_map_lookup_elem(&endpoints, &key);
		if (endpoint) {
			*chosen = *endpoint;
			return SERVICE_ENDPOINT;
		}
	}
	return SERVICE_DROP;
}
