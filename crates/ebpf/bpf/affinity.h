/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Gives a client the endpoint that it had last, for a Service with ClientIP affinity. All frontends
 * of a Service's port remember it under the ClusterIP.
 */
#pragma once

#include "service.h"

static __always_inline struct affinity_key affinity_key_of(const struct flow *flow,
							   const struct frontend *cluster_ip)
{
	return (struct affinity_key){ .frontend = *cluster_ip, .client = flow->src };
}

/* Replaces `q->endpoint` with the client's last and returns true, if that is recent. */
__verified_alone int recall_endpoint(const struct flow *flow, struct inquiry *q)
{
	struct affinity fresh = { .used_ns = bpf_ktime_get_coarse_ns() }, *last;
	struct affinity_key key;

	if (!flow || !q)
		return false;
	key = affinity_key_of(flow, &q->service.cluster_ip);
	fresh.endpoint = q->endpoint;
	/* Of a client's first connections on two CPUs, one inserts and the other follows it. */
	last = bpf_map_lookup_elem(&affinities, &key);
	if (!last && bpf_map_update_elem(&affinities, &key, &fresh, BPF_NOEXIST))
		last = bpf_map_lookup_elem(&affinities, &key);
	if (!last ||
	    (__s64)(fresh.used_ns - last->used_ns) >= q->service.affinity_seconds * 1000000000LL)
		return false;
	q->endpoint = last->endpoint;
	return true;
}

__verified_alone int remember_endpoint(const struct flow *flow, const struct inquiry *q)
{
	struct affinity fresh = { .used_ns = bpf_ktime_get_coarse_ns() }, *last;
	struct affinity_key key;

	if (!flow || !q)
		return 0;
	key = affinity_key_of(flow, &q->service.cluster_ip);
	fresh.endpoint = q->endpoint;
	last = bpf_map_lookup_elem(&affinities, &key);
	if (last && same_addr(&last->endpoint.addr, &q->endpoint.addr) &&
	    last->endpoint.port == q->endpoint.port)
		last->used_ns = fresh.used_ns;
	else
		bpf_map_update_elem(&affinities, &key, &fresh, BPF_ANY);
	return 0;
}

/* So that a client is not held to an endpoint that it may not use. */
__verified_alone int forget_endpoint(const struct flow *flow, const struct frontend *cluster_ip)
{
	struct affinity_key key;

	if (!flow || !cluster_ip)
		return 0;
	key = affinity_key_of(flow, cluster_ip);
	bpf_map_delete_elem(&affinities, &key);
	return 0;
}

static __always_inline void prefer_last_endpoint(const struct flow *flow, struct inquiry *q)
{
	struct endpoint picked = q->endpoint;

	if (recall_endpoint(flow, q) && !offers_endpoint(q))
		q->endpoint = picked;
}
