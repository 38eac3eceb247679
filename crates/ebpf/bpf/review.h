/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Keeps connections true to the Pods, peers, Services, policies and exits of the moment.
 *
 * One that policy now denies, or whose client is gone, is revoked: it carries nothing, but stays
 * until both ends have fallen silent. Otherwise its server's next packet would open a connection
 * the other way, and a denied client's packets would pass as replies.
 */
#pragma once

#include "lifetime.h"
#include "record.h"
#include "translation.h"

/* A connection that has to be reviewed before it carries a packet. */
struct doubt {
	__u32 epoch; /* the Node's, when the packet arrived */
	__u32 side;  /* the sender, as `flows` has it */
	__u32 version;
};

static __always_inline int raise_doubt(struct doubt *d, const struct match *m)
{
	d->side = m->side;
	d->version = m->version;
	return IN_DOUBT;
}

static __always_inline bool is_stale(const struct match *m, const struct doubt *d)
{
	return m->sender->epoch != d->epoch || m->connection->revoked;
}

__verified_alone int is_abandoned(const struct connection *c)
{
	return c && !c->closed && is_spoofed(&c->side[CLIENT].flow);
}

__verified_alone int discard(const struct doubt *d)
{
	struct connection *c = d ? array_at(&connections, d->side >> 1) : NULL;

	if (c)
		remove_connection(c, d->version);
	return 0;
}

/* Also puts off the end of one that is revoked already. */
__verified_alone int revoke(struct connection *c, __u32 version)
{
	if (!c || READ_ONCE(c->version) != version)
		return 0;
	c->revoked = true;
	c->established = false;
	c->expires = now_seconds() + lifetime(c, c->side[CLIENT].flow.protocol);
	return 0;
}

/* Neither the server's packet, nor an error that a router may have sent. */
static __always_inline bool is_clients_own(const struct packet *p, const struct doubt *d)
{
	return (d->side & 1) == CLIENT && p->kind == PACKET_PLAIN;
}

static __always_inline __u8 client_traits(const struct connection *c, const struct packet *p,
					  const struct doubt *d)
{
	return is_clients_own(p, d) ? p->traits : c->traits;
}

/* No change of policy ends such a connection. */
static __always_inline bool is_settled(const struct connection *c)
{
	__u8 protocol = c->side[CLIENT].flow.protocol;

	return (protocol == IPPROTO_TCP || protocol == IPPROTO_SCTP) && !c->revoked &&
	       (c->side[SERVER].seen || c->established);
}

/* Whether a client's SYN or INIT is the one that opened the connection, sent again. */
static __always_inline bool is_resent(const struct connection *c, const struct packet *p)
{
	const struct side *client = &c->side[CLIENT];

	return p->flow.protocol == IPPROTO_SCTP || p->seq == client->acked ||
	       p->seq_end == client->sent;
}

/* Counts a packet against the rule that stops it, though it opens nothing. */
__verified_alone int stop(const struct packet *p, const struct judgement *j, int reason)
{
	if (!p || !j)
		return reason;
	count_rule(reason == DROP_EGRESS_POLICY ? j->rules[RULE_EGRESS] : j->rules[RULE_INGRESS], true,
		   traffic_of(p));
	sight_denial(p, NULL, j, reason, false);
	return reason;
}

/* Makes `hop->flow` the flow that `reply` answers, and only then names the Service of `dialled`. */
__verified_alone int prepare_judgement(const struct flow *dialled, const struct flow *reply,
				       struct hop *hop, struct judgement *j)
{
	if (!reply || !hop || !j)
		return DROP_INTERNAL;
	reverse_flow(&hop->flow, reply);
	return name_service(dialled, &j->service) == DROP_INTERNAL ? DROP_INTERNAL : 0;
}

/* Judges a connection as its client's, whichever end has sent `p`. */
__verified_alone int judge_again(struct connection *c, const struct packet *p, struct hop *hop,
				 const struct doubt *d)
{
	struct judgement j;
	int reason;

	if (!c || !p || !hop || !d)
		return DROP_INTERNAL;
	__builtin_memset(&j, 0, sizeof(j));
	j.client_link = c->side[CLIENT].flow.link;
	j.traits = client_traits(c, p, d);
	reason = prepare_judgement(&c->side[CLIENT].flow, &c->side[SERVER].flow, hop, &j) ?:
			 judge(&c->side[CLIENT].flow, &hop->flow, &j);
	if (reason == DROP_INTERNAL)
		return reason;
	if (READ_ONCE(c->version) != d->version)
		return UNTRACKED;
	if (reason) {
		revoke(c, d->version);
		return is_clients_own(p, d) ? UNTRACKED : stop(p, &j, reason);
	}
	j.traits |= c->traits & (TRAIT_REPEATS_PASS | TRAIT_REPEATS_RULE);
	leave_out_repeats(&j);
	fold_traffic(c);
	keep_judgement(c, &j);
	c->revoked = false;
	return 0;
}

/* Judges a SYN or INIT on an established connection as its sender's new one. A denial leaves the
 * old one alone, as its ends may ignore the packet.
 */
__verified_alone int judge_restart(struct connection *c, const struct packet *p, struct hop *hop,
				   const struct doubt *d)
{
	const struct flow *reply;
	struct judgement j;
	int reason;

	if (!c || !p || !hop || !d)
		return DROP_INTERNAL;
	__builtin_memset(&j, 0, sizeof(j));
	j.client_link = p->flow.link;
	j.traits = p->traits;
	reply = d->side & 1 ? &c->side[CLIENT].flow : &c->side[SERVER].flow;
	reason = prepare_judgement(&p->flow, reply, hop, &j) ?: judge(&p->flow, &hop->flow, &j);
	if (reason)
		return deny(p, &hop->flow, &j, reason);
	/* Only a client's packets are marked, so this one needs a connection of its own. */
	if (j.traits & TRAIT_UNJUDGED && (d->side & 1) == SERVER)
		discard(d);
	if (READ_ONCE(c->version) != d->version)
		return UNTRACKED;
	spot_repeats(&p->flow, &hop->flow, &j);
	record(p, &hop->flow, &j, 0);
	fold_traffic(c);
	keep_judgement(c, &j);
	return 0;
}

/* A server's packet for a client that is gone may open a connection to the Pod that has the address
 * now, if that Pod could as well have opened it.
 */
__verified_alone int judge_heir(struct connection *c, const struct packet *p, struct hop *hop,
				const struct doubt *d)
{
	const struct pod *heir;
	struct judgement j;
	int reason;

	if (!c || !p || !hop || !d)
		return DROP_INTERNAL;
	__builtin_memset(&j, 0, sizeof(j));
	heir = pod_at(c->side[CLIENT].flow.src);
	if (!heir)
		return DROP_NO_ROUTE;
	j.client_link = heir->ifindex;
	reason = prepare_judgement(&hop->flow, &c->side[SERVER].flow, hop, &j) ?:
			 judge(&hop->flow, &hop->flow, &j);
	if (reason)
		return stop(p, &j, reason);
	discard(d);
	return UNTRACKED;
}

enum finding {
	FOUND_GOOD,
	FOUND_USELESS,
	FOUND_UNJUDGED,
	FOUND_RESTARTED,
	FOUND_ABANDONED,
	FOUND_STRANDED, /* it waits for its Egress IP to have an owner again */
	FOUND_SHUT_OUT, /* it is kept, or its server would reach the client by a new one */
};

/* Services have a say in all of UDP, and otherwise only in a client's SYN or INIT. */
static __always_inline int consult_services(const struct connection *c, const struct packet *p,
					    const struct doubt *d)
{
	bool udp = c->side[CLIENT].flow.protocol == IPPROTO_UDP;
	bool asks = (d->side & 1) == CLIENT ? udp || opens_connection(p) :
					      udp && c->traits & TRAIT_SERVICE;

	return asks ? standing_of(c, client_traits(c, p, d)) : STANDS;
}

/* All of a review but policy. TCP and SCTP keep an endpoint that has left its Service. UDP moves
 * with the client's next datagram, and replies that are on their way still arrive until then.
 * A settled connection that was opened with no exit keeps its way, and any other follows its Pod's.
 */
__verified_alone int inspect(struct connection *c, const struct packet *p, const struct doubt *d)
{
	bool from_client, opens, routed, lasts;
	int exit, standing;

	if (!c || !p || !d)
		return FOUND_USELESS;
	from_client = (d->side & 1) == CLIENT;
	opens = opens_connection(p);
	routed = is_still_routed(c);
	if ((opens && c->closed) || (!routed && !is_abandoned(c)))
		goto remove;
	standing = consult_services(c, p, d);
	if (routed && standing == SHUT_OUT) {
		if (READ_ONCE(c->version) == d->version)
			c->expires = now_seconds() + lifetime(c, c->side[CLIENT].flow.protocol);
		return FOUND_SHUT_OUT;
	}
	if (!routed || c->revoked ||
	    (opens && !c->established && !(from_client && is_resent(c, p)))) {
		revoke(c, d->version);
		if (from_client || opens)
			return FOUND_USELESS;
		return routed ? FOUND_UNJUDGED : FOUND_ABANDONED;
	}
	if (from_client && standing == OUTDATED)
		goto remove;
	lasts = is_settled(c) && !opens;
	exit = from_client && (!lasts || is_captured(c)) ? follow_exit(c) : 0;
	if (exit == DROP_NO_EGRESS_OWNER && lasts)
		return FOUND_STRANDED;
	if (exit) {
		/* Not removed, as the packet may be denied a new one. */
		revoke(c, d->version);
		return FOUND_USELESS;
	}
	if (opens)
		return c->established ? FOUND_RESTARTED : FOUND_UNJUDGED;
	return lasts ? FOUND_GOOD : FOUND_UNJUDGED;
remove:
	discard(d);
	return FOUND_USELESS;
}

/* Returns 0 if the connection may carry `p`, UNTRACKED if `p` has to open its own, or what else
 * becomes of `p`. It uses `hop->flow` for room.
 */
static __always_inline int review(const struct packet *p, struct hop *hop, const struct doubt *d)
{
	struct connection *c = array_at(&connections, d->side >> 1);
	int result;

	if (!c)
		return DROP_INTERNAL;
	switch (inspect(c, p, d)) {
	case FOUND_GOOD:
		break;
	case FOUND_UNJUDGED:
		result = judge_again(c, p, hop, d);
		if (result)
			return result;
		break;
	case FOUND_RESTARTED:
		return judge_restart(c, p, hop, d);
	case FOUND_ABANDONED:
		return judge_heir(c, p, hop, d);
	case FOUND_STRANDED:
		return DROP_NO_EGRESS_OWNER;
	case FOUND_SHUT_OUT:
		return DROP_SOURCE_NOT_ALLOWED;
	default:
		return UNTRACKED;
	}
	c->side[d->side & 1].epoch = d->epoch;
	return 0;
}
