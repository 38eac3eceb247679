/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Where connections are kept.
 *
 * `connections` is a ring of slots, and `flows` leads from each of a connection's two flows to its
 * slot. A new connection takes the next slot, evicting what has ended. So the table needs no agent
 * to stay usable, and unlike an LRU map it never evicts a quiet connection for a busy one.
 *
 * A slot changes hands by compare-and-swap on its version. Readers take no lock: they copy what
 * they need, then check that the slot is still theirs.
 */
#pragma once

#include <linux/errno.h>

#include "egress.h"
#include "tally.h"

#define NEXT_GENERATION (SLOT_PHASE_MASK + 1)
/* With nine slots in ten established and the rest free, under one claim in a thousand fails. */
#define GENTLE_PROBES 32
#define ORDERLY_PROBES 16
#define LAST_PROBES 32
#define PORT_ATTEMPTS 64

/* A value of `flows`. */
static __always_inline __u32 side_id(__u32 slot, __u32 side)
{
	return slot << 1 | side;
}

static __always_inline __u32 in_phase(__u32 version, enum slot_phase phase)
{
	return (version & ~SLOT_PHASE_MASK) | phase;
}

static __always_inline bool swap_version(struct connection *c, __u32 from, __u32 to)
{
	return __sync_val_compare_and_swap(&c->version, from, to) == from;
}

static __always_inline bool is_expired(const struct connection *c, __u32 now)
{
	return c->expires < now;
}

/* Makes a slot busy, and the caller's, if it is still live at this version. */
static __always_inline bool seize(struct connection *c, __u32 version)
{
	return swap_version(c, in_phase(version, SLOT_LIVE),
			    in_phase(version + NEXT_GENERATION, SLOT_BUSY));
}

/* Ends a connection, and leaves its slot busy. */
static __always_inline bool evict(struct connection *c, __u32 version)
{
	if (!seize(c, version))
		return false;
	fold_traffic(c);
	bpf_map_delete_elem(&flows, &c->side[CLIENT].flow);
	bpf_map_delete_elem(&flows, &c->side[SERVER].flow);
	return true;
}

static __always_inline void release_slot(struct connection *c)
{
	__u32 version = c->version;

	swap_version(c, version, in_phase(version, SLOT_FREE));
}

static __always_inline void remove_connection(struct connection *c, __u32 version)
{
	if (evict(c, version))
		release_slot(c);
}

__verified_alone int try_slot(__u32 slot, __u32 now, __u32 desperate)
{
	struct connection *c = array_at(&connections, slot);
	__u32 version;

	if (!c)
		return false;
	version = READ_ONCE(c->version);
	if ((version & SLOT_PHASE_MASK) == SLOT_FREE)
		return swap_version(c, version, in_phase(version, SLOT_BUSY));
	if ((version & SLOT_PHASE_MASK) == SLOT_BUSY)
		return false;
	if (c->closed || is_expired(c, now) || (desperate && !c->established))
		return evict(c, version);
	return false;
}

/* Returns a slot that is now busy, or -1. Failing a slot whose connection has ended, it takes one
 * that is not established: the oldest if it can, so that a query outlives the wait for its answer.
 */
__verified_alone int claim_slot(__u32 now)
{
	struct cursors *cursor = array_at(&cursors, 0);
	__u32 next, slot;

	if (!cursor)
		return -1;
	next = __sync_fetch_and_add(&cursor->connection, 1);
	for (int probe = 0; probe < GENTLE_PROBES + ORDERLY_PROBES + LAST_PROBES; probe++) {
		if (!probe || probe == GENTLE_PROBES)
			slot = next;
		else if (probe > GENTLE_PROBES && probe < GENTLE_PROBES + ORDERLY_PROBES)
			slot = __sync_fetch_and_add(&cursor->connection, 1);
		else /* Long-lived connections are often neighbours. */
			slot = bpf_get_prandom_u32();
		slot %= connection_capacity;
		if (try_slot(slot, now, probe >= GENTLE_PROBES))
			return slot;
	}
	return -1;
}

/* A connection, as one of its flows finds it. */
struct match {
	struct connection *connection;
	struct side *sender;
	struct side *receiver;
	__u32 version;
	__u32 side; /* the sender's id */
};

static __always_inline bool match_side(__u32 id, struct match *m)
{
	struct connection *c = array_at(&connections, id >> 1);

	if (!c)
		return false;
	*m = (struct match){ c, &c->side[id & 1], &c->side[~id & 1], READ_ONCE(c->version), id };
	return true;
}

/* Finds the connection of a flow. One that has expired is removed instead. */
static __always_inline bool find_connection(const struct flow *flow, __u32 now, struct match *m)
{
	const __u32 *found = bpf_map_lookup_elem(&flows, flow);

	if (!found || !match_side(READ_ONCE(*found), m))
		return false;
	if ((m->version & SLOT_PHASE_MASK) == SLOT_BUSY)
		return false;
	if ((m->version & SLOT_PHASE_MASK) == SLOT_FREE || !same_flow(&m->sender->flow, flow)) {
		/* An entry that an eviction failed to delete would block its flow for ever. */
		found = bpf_map_lookup_elem(&flows, flow);
		if (found && *found == m->side)
			bpf_map_delete_elem(&flows, flow);
		return false;
	}
	if (is_expired(m->connection, now)) {
		remove_connection(m->connection, m->version);
		return false;
	}
	return true;
}

/* Fills `hop` for the matched packet. Fails if the slot changed hands meanwhile. */
static __always_inline bool follow_connection(const struct match *m, struct hop *hop)
{
	reverse_flow(&hop->flow, &m->receiver->flow);
	hop->node = m->connection->node;
	__builtin_memcpy(hop->mac, m->receiver->mac, sizeof(hop->mac));
	hop->unjudged = m->side & 1 ? 0 : m->connection->traits & TRAIT_UNJUDGED;
	barrier();
	return READ_ONCE(m->connection->version) == m->version;
}

/* Returns 0, -EEXIST where a connection that is still of use has the flow, or another error. */
__verified_alone int add_flow(__u32 id, __u32 now)
{
	const struct connection *c = array_at(&connections, id >> 1);
	const struct flow *flow;
	struct match other;
	int error;

	if (!c)
		return -EINVAL;
	flow = &c->side[id & 1].flow;
	error = bpf_map_update_elem(&flows, flow, &id, BPF_NOEXIST);
	if (error != -EEXIST)
		return error;
	if (find_connection(flow, now, &other)) {
		if (!other.connection->revoked && is_still_routed(other.connection) &&
		    !supersedes(c, other.connection))
			return -EEXIST;
		remove_connection(other.connection, other.version);
	}
	return bpf_map_update_elem(&flows, flow, &id, BPF_NOEXIST);
}

/* Servers may trust a port below 1024, so none crosses that line. */
static __always_inline __be16 another_port(__be16 port)
{
	__u32 random = bpf_get_prandom_u32();

	return bpf_htons(bpf_ntohs(port) < 1024 ? 512 + random % 512 : 1024 + random % (65536 - 1024));
}

/* Makes a filled, busy slot live, or frees it.
 *
 * Two connections may differ only before translation, as when one socket address dials two Services
 * with one backend. Their replies could not be told apart, so the later gets another source port,
 * if `port_attempts` is more than 1. DROP_NO_CONNECTION means that the client's flow is taken.
 */
__verified_alone int publish_slot(__u32 slot, __u32 now, __u32 port_attempts)
{
	struct connection *c = array_at(&connections, slot);
	int error = -EEXIST;
	struct flow *reply;
	__u32 live;

	if (!c)
		return DROP_INTERNAL;
	reply = &c->side[SERVER].flow;
	for (__u32 attempt = 0; attempt < PORT_ATTEMPTS && attempt < port_attempts; attempt++) {
		error = add_flow(side_id(slot, SERVER), now);
		if (error != -EEXIST)
			break;
		reply->dport = another_port(reply->dport);
	}
	if (error) {
		release_slot(c);
		return error == -EEXIST ? DROP_NO_SOURCE_PORT : DROP_TABLE_FULL;
	}

	/* Live first, so that a CPU which loses the race for the client's flow can follow it. */
	live = in_phase(c->version, SLOT_LIVE);
	swap_version(c, c->version, live);
	error = add_flow(side_id(slot, CLIENT), now);
	if (!error)
		return 0;
	if (seize(c, live)) {
		bpf_map_delete_elem(&flows, reply);
		release_slot(c);
	}
	return error == -EEXIST ? DROP_NO_CONNECTION : DROP_TABLE_FULL;
}
