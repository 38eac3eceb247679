/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Programs that the agent runs by hand and never attaches, so that only this code changes the
 * connection table, by the same rules as packets do.
 */
#pragma once

#include "connection.h"

struct sweep_job {
	__u32 first;
	__u32 count;
	__u32 live; /* the result: how many of those slots still hold a connection */
	__u32 now;
	__u32 epoch;
} sweep_job;

struct connection import_job;

static long sweep_slot(__u32 offset, void *unused)
{
	struct connection *c = array_at(&connections, sweep_job.first + offset);
	__u32 version;

	if (!c)
		return 1;
	version = READ_ONCE(c->version);
	if ((version & SLOT_PHASE_MASK) != SLOT_LIVE)
		return 0;
	fold_traffic(c);
	if (is_expired(c, sweep_job.now))
		remove_connection(c, version);
	else if (c->revoked)
		return 0;
	else if (c->side[CLIENT].epoch == sweep_job.epoch || is_still_routed(c))
		sweep_job.live++;
	else if (is_abandoned(c))
		revoke(c, version);
	else
		remove_connection(c, version);
	return 0;
}

/* Ends the connections that have expired, or whose Pod or Node is gone, and counts their traffic. */
SEC("tc")
int sweep(struct __sk_buff *skb)
{
	const struct node_settings *settings = array_at(&node, 0);

	if (!settings)
		return DROP_INTERNAL;
	sweep_job.live = 0;
	sweep_job.now = now_seconds();
	sweep_job.epoch = settings->epoch;
	bpf_loop(sweep_job.count, sweep_slot, NULL, 0);
	return 0;
}

/* Whether this table has the connection, or a later one of its flow. The copy of an earlier pass
 * learns what has happened in the old table since.
 */
static __always_inline bool is_imported(const struct connection *old, __u32 now)
{
	struct connection *c;
	struct match m;

	if (!find_connection(&old->side[CLIENT].flow, now, &m))
		return false;
	c = m.connection;
	if (c->opened == old->opened && same_flow(&m.receiver->flow, &old->side[SERVER].flow)) {
		c->established |= old->established;
		c->closed |= old->closed;
		if (old->closed || c->expires < old->expires)
			c->expires = old->expires;
		return true;
	}
	if (old->closed || (c->opened >= old->opened && !c->closed))
		return true;
	remove_connection(c, m.version);
	return false;
}

/* Adds a connection of an earlier table. Returns 0 or a drop reason. */
SEC("tc")
int import(struct __sk_buff *skb)
{
	__u32 now = now_seconds();
	struct connection *c;
	int slot;

	if (is_expired(&import_job, now) || is_imported(&import_job, now))
		return 0;
	slot = claim_slot(now);
	c = array_at(&connections, slot);
	if (!c)
		return DROP_TABLE_FULL;
	import_job.version = c->version;
	*c = import_job;
	return publish_slot(slot, now, 1);
}
