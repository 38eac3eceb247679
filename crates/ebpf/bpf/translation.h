/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Gives a connection to a Service its endpoint, and the source under which that sees it. */
#pragma once

#include "affinity.h"

/* Sets `q->endpoint`. Returns 0, or what becomes of a packet that gets none. */
__verified_alone int choose_endpoint(const struct packet *p, struct inquiry *q)
{
	int result;

	if (!p || !q)
		return DROP_INTERNAL;
	if (!admits_client(q, &p->flow))
		return DROP_SOURCE_NOT_ALLOWED;
	/* Nothing says which endpoint it had, so tell the client at once. */
	if (is_mid_stream(p))
		return REFUSE_LOST_CONNECTION;
	result = pick_endpoint(q);
	if (!result && q->service.affinity_seconds)
		prefer_last_endpoint(&p->flow, q);
	return result;
}

/* The source that brings the replies of `q->endpoint`, which is behind `link`, back to this switch. */
static __always_inline const struct addr *source_for(const struct node_settings *settings,
						     const struct flow *client,
						     const struct inquiry *q, __u32 link)
{
	if (client->link == LINK_GATEWAY && link == LINK_GATEWAY)
		return of_family(settings->turnaround, &client->dst);
	/* Hairpin: a Pod would answer its own address without leaving its namespace. */
	if ((client->link == LINK_GATEWAY && !q->local) || same_addr(&q->endpoint.addr, &client->src))
		return of_family(settings->gateway, &client->dst);
	return &client->src;
}

/* Fills `hop` and returns TRANSLATED, if `p` dials a Service. */
__verified_alone int translate(const struct packet *p, struct hop *hop)
{
	const struct node_settings *settings = array_at(&node, 0);
	struct inquiry q = {};
	int result;

	if (!p || !hop || !settings)
		return DROP_INTERNAL;
	for (int attempt = 1;; attempt++) {
		if (!read_service(&p->flow, p->traits, &q))
			return 0;
		result = choose_endpoint(p, &q);
		if (is_current(&q))
			break;
		if (attempt == REVISION_ATTEMPTS)
			return DROP_NO_ENDPOINT;
	}
	if (result)
		return result;
	if (q.service.affinity_seconds)
		remember_endpoint(&p->flow, &q);

	hop->flow.dst = q.endpoint.addr;
	hop->flow.dport = q.endpoint.port;
	result = route(hop, FROM_SERVICE);
	if (result)
		return result;
	hop->flow.src = *source_for(settings, &p->flow, &q, hop->flow.link);
	/* A Node has no gateway address in a family that its Pods lack. */
	return is_unset(&hop->flow.src) ? DROP_NO_ROUTE : TRANSLATED;
}

/* Finds the name by which `toServices` knows what `flow` dials. Returns TRANSLATED if that is a
 * Service's ClusterIP, 0 if it is the flow's own destination, or DROP_INTERNAL.
 */
__verified_alone int name_service(const struct flow *flow, struct frontend *name)
{
	struct inquiry q = {};

	if (!flow || !name)
		return DROP_INTERNAL;
	*name = frontend_of(flow);
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		if (!read_service(flow, 0, &q))
			return 0;
		if (is_current(&q)) {
			*name = q.service.cluster_ip;
			return TRANSLATED;
		}
	}
	return DROP_INTERNAL;
}

enum standing {
	STANDS,	  /* a new connection could be translated the same way */
	OUTDATED, /* it could not */
	SHUT_OUT, /* the Service does not admit the client any more */
};

__verified_alone int standing_with(const struct connection *c, struct inquiry *q)
{
	const struct node_settings *settings = array_at(&node, 0);
	const struct flow *client, *server;

	if (!c || !q || !settings || !(c->traits & TRAIT_SERVICE))
		return OUTDATED;
	client = &c->side[CLIENT].flow;
	server = &c->side[SERVER].flow;
	if (!admits_client(q, client))
		return SHUT_OUT;
	q->endpoint.addr = server->src;
	q->endpoint.port = server->sport;
	if (!offers_endpoint(q))
		return OUTDATED;
	return same_addr(&server->dst, source_for(settings, client, q, server->link)) ? STANDS : OUTDATED;
}

/* Holds a connection against the Services of the moment. Of `traits`, TRAIT_FROM_NODE counts. */
__verified_alone int standing_of(const struct connection *c, __u32 traits)
{
	struct inquiry q = {};
	int standing;

	if (!c)
		return OUTDATED;
	for (int attempt = 0; attempt < REVISION_ATTEMPTS; attempt++) {
		if (!read_service(&c->side[CLIENT].flow, traits, &q))
			return c->traits & TRAIT_SERVICE ? OUTDATED : STANDS;
		standing = standing_with(c, &q);
		if (is_current(&q))
			return standing;
	}
	return OUTDATED;
}
