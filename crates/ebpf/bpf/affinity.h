/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Gives a client the endpoint that it had last, for a Service with ClientIP affinity. */
#pragma once

#include "service.h"

static __always_inline struct affinity_key affinity_key_of(const struct flow *flow)
{
	return (struct affinity_key){ .frontend = frontend_of(flow), .client = flow->src };
}

/* Replaces the choice with the client's last endpoint and returns true, if that is recent. */
__verified_alone int recall_endpoint(const struct flow *flow, struct choice *choice)
{
	struct affinity fresh = { .used_ns = bpf_ktime_get_coarse_ns() }, *last;
	struct affinity_key key;

	if (!flow || !choice)
		return false;
	key = affinity_key_of(flow);
	fresh.endpoint = choice->endpoint;
	/* Of a client's first connections on two CPUs, one inserts and the other follows it. */
	last = bpf_map_lookup_elem(&affinities, &key);
	if (!last && bpf_map_update_elem(&affinities, &key, &fresh, BPF_NOEXIST))
		last = bpf_map_lookup_elem(&affinities, &key);
	if (!last || (__s64)(fresh.used_ns - last->used_ns) >= choice->affinity_seconds * 1000000000LL)
		return false;
	choice->endpoint = last->endpoint;
	return true;
}

__verified_alone int remember_endpoint(const struct flow *flow, const struct endpoint *endpoint)
{
	struct affinity fresh = { .used_ns = bpf_ktime_get_coarse_ns() }, *last;
	struct affinity_key key;

	if (!flow || !endpoint)
		return 0;
	key = affinity_key_of(flow);
	fresh.endpoint = *endpoint;
	last = bpf_map_lookup_elem(&affinities, &key);
	if (last && same_addr(&last->endpoint.addr, &endpoint->addr) &&
	    last->endpoint.port == endpoint->port)
		last->used_ns = fresh.used_ns;
	else
		bpf_map_update_elem(&affinities, &key, &fresh, BPF_ANY);
	return 0;
}

/* So that a client is not held to an endpoint that it may not use. */
__verified_alone int forget_endpoint(const struct flow *flow)
{
	struct affinity_key key;

	if (!flow)
		return 0;
	key = affinity_key_of(flow);
	bpf_map_delete_elem(&affinities, &key);
	return 0;
}

static __always_inline void keep_affinity(const struct flow *flow, struct choice *choice)
{
	struct choice last = *choice;

	if (recall_endpoint(flow, &last) && find_endpoint(flow, &last.endpoint) == SERVICE_ENDPOINT)
		*choice = last;
	remember_endpoint(flow, &choice->endpoint);
}
