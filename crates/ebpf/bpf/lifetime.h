/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* How long a connection lives, from the packets that it has seen.
 *
 * No packet is dropped here: the two ends judge what is valid. The point is that nothing which they
 * would ignore, such as a RST outside the window, makes the table forget a working connection.
 */
#pragma once

#include "table.h"

#define CLOSED_SECONDS 10
#define OPENING_SECONDS 30
/* Well over the longest pause between retransmissions. An end that gives up sends no RST. */
#define UNACKNOWLEDGED_SECONDS 300
#define HALF_CLOSED_SECONDS 3600
/* Datagrams are a lasting flow if they are answered, and still pass after this. A query is not. */
#define LASTING_FLOW_SECONDS 2

static __always_inline bool seq_after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}

/* A FIN counts once the other end has acknowledged it, which it does for no stray one. */
static __always_inline bool has_ended(const struct side *side)
{
	return side->finished && side->acked == side->fin;
}

/* Whether a segment touches what its sender has outstanding. One after a gap does not, and is made
 * up for by the acknowledgement that covers it.
 */
static __always_inline bool is_in_sequence(const struct side *me, const struct packet *p)
{
	return me->sent - p->seq <= me->sent - me->acked + p->seq_end - p->seq;
}

/* An end resets at the number that it would send next, or at the one that it was asked for. */
static __always_inline bool is_valid_reset(const struct side *me, __u32 seq)
{
	return !me->seen || me->sent - seq <= me->finished || seq == me->acked;
}

static __always_inline void observe_tcp(const struct match *m, const struct packet *p)
{
	struct side *me = m->sender, *peer = m->receiver;
	struct connection *c = m->connection;
	bool acknowledges = p->flags & TCP_ACK;

	if (p->flags & TCP_RST) {
		if (is_valid_reset(me, p->seq))
			c->closed = true;
		return;
	}
	if (!me->seen)
		me->sent = me->acked = me->asked = p->seq;
	if (p->flags & TCP_FIN) {
		me->fin = p->seq_end;
		me->finished = true;
	}
	if (acknowledges)
		peer->asked = p->ack;
	if (!is_in_sequence(me, p)) {
		if (!acknowledges || p->seq != me->asked)
			return;
		/* The ends agree on numbers that we lack: after gaps both ways, or a new handshake. */
		me->sent = me->acked = p->seq;
		peer->sent = peer->acked = p->ack;
	}
	if (seq_after(p->seq_end, me->sent))
		me->sent = p->seq_end;
	if (acknowledges && peer->seen) {
		c->established |= !(p->flags & TCP_SYN);
		if (seq_after(p->ack, peer->acked))
			peer->acked = p->ack;
		if (seq_after(p->ack, peer->sent))
			peer->sent = p->ack;
	}
	/* This also revives a connection whose end answered a RST with a challenge. */
	c->closed = has_ended(me) && has_ended(peer);
}

/* The most that the connection's state allows, whatever the idle timeout. */
static __always_inline __u32 longest_lifetime(const struct connection *c)
{
	const struct side *client = &c->side[CLIENT], *server = &c->side[SERVER];

	if (c->closed)
		return CLOSED_SECONDS;
	if (!c->established)
		return OPENING_SECONDS;
	/* What was picked up may be the last echo of a connection, and can be picked up again. */
	if (c->traits & TRAIT_PICKED_UP || client->sent != client->acked ||
	    server->sent != server->acked)
		return UNACKNOWLEDGED_SECONDS;
	return has_ended(client) || has_ended(server) ? HALF_CLOSED_SECONDS : ~0U;
}

static __always_inline __u32 lifetime(const struct connection *c, __u8 protocol)
{
	__u32 idle = protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP ? tcp_idle_seconds :
									   udp_idle_seconds;
	__u32 limit = longest_lifetime(c);

	return limit < idle ? limit : idle;
}

static __always_inline void observe(const struct match *m, const struct packet *p, __u32 now)
{
	struct connection *c = m->connection;
	bool client_again = m->sender == &c->side[CLIENT] && m->receiver->seen;

	if (p->flow.protocol == IPPROTO_TCP) {
		observe_tcp(m, p);
	} else if (p->flow.protocol == IPPROTO_SCTP) {
		c->closed = p->flags == TCP_RST;
		c->established |= client_again;
	} else if (c->side[SERVER].seen && now - c->opened >= LASTING_FLOW_SECONDS) {
		c->established = true;
	}
	if (!(p->flags & TCP_RST))
		m->sender->seen = true;
	c->expires = now + lifetime(c, p->flow.protocol);
}
