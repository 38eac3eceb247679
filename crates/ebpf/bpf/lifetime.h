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
/* Longer than the longest pause between retransmissions. */
#define CLOSING_SECONDS 130
/* Datagrams are a lasting flow if they are answered, and still pass after this. A query is not. */
#define LASTING_FLOW_SECONDS 2

static __always_inline bool seq_after(__u32 a, __u32 b)
{
	return (__s32)(a - b) > 0;
}

/* A FIN counts once the other end has acknowledged it, which it does for no stray one. */
static __always_inline bool has_ended(const struct side *side)
{
	return side->finished && side->acked == side->sent;
}

static __always_inline bool is_closing(const struct connection *c)
{
	const struct side *client = &c->side[CLIENT], *server = &c->side[SERVER];

	return client->finished && server->finished && (has_ended(client) || has_ended(server));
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
	bool accepts = (p->flags & (TCP_SYN | TCP_ACK)) == (TCP_SYN | TCP_ACK);

	if (p->flags & TCP_RST) {
		if (is_valid_reset(me, p->seq))
			c->closed = true;
		return;
	}
	/* A SYN on a working connection counts only once the other end accepts it. */
	if (me->seen && opens_connection(p))
		return;
	if (!me->seen || accepts)
		me->sent = me->acked = p->seq;
	/* Nothing follows a FIN, so a real one corrects what stray segments have claimed. */
	if (p->flags & TCP_FIN || accepts || seq_after(p->seq_end, me->sent)) {
		me->sent = p->seq_end;
		me->finished = p->flags & TCP_FIN;
	}
	if (accepts) {
		peer->sent = peer->acked = p->ack;
		peer->finished = false;
	} else if (p->flags & TCP_ACK && peer->seen) {
		c->established = true;
		if (p->ack - peer->acked <= peer->sent - peer->acked)
			peer->acked = p->ack;
	}
	/* This also revives a connection whose end answered a RST with a challenge. */
	c->closed = has_ended(me) && has_ended(peer);
}

static __always_inline __u32 lifetime(const struct connection *c, __u8 protocol)
{
	__u32 idle = protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP ? tcp_idle_seconds :
									   udp_idle_seconds;
	__u32 limit = c->closed	      ? CLOSED_SECONDS :
		      !c->established ? OPENING_SECONDS :
		      is_closing(c)   ? CLOSING_SECONDS :
					idle;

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
