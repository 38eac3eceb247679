/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Opens connections, and keeps them true to the Pods, peers and Services of the moment.
 *
 * A flow includes the link that it arrives on. So a packet that matches a connection has passed the
 * source check, a reply leaves by the link that its request came in on, and a Pod that takes over
 * an address inherits no connection.
 */
#pragma once

#include "affinity.h"
#include "lifetime.h"
#include "route.h"
#include "service.h"

/* Outside `enum drop_reason`, with which these share a return value. */
#define UNTRACKED (-1)
#define TRANSLATED (-2)
#define REFUSE_EMPTY_SERVICE (-3)
#define REFUSE_LOST_CONNECTION (-4)

/* Whether a new connection could be given the same server. */
__verified_alone int is_still_chosen(const struct connection *c)
{
	struct endpoint endpoint = {};

	if (!c || !is_pod_link(c->side[CLIENT].flow.link))
		return true;
	endpoint.addr = c->side[SERVER].flow.src;
	endpoint.port = c->side[SERVER].flow.sport;
	return find_endpoint(&c->side[CLIENT].flow, &endpoint) ==
	       (c->service ? SERVICE_ENDPOINT : SERVICE_NONE);
}

/* TCP and SCTP keep an endpoint that has left its Service. UDP moves with the client's next
 * datagram, and replies that are on their way still arrive until then.
 */
static __always_inline bool still_holds(const struct match *m, const struct packet *p, __u32 epoch)
{
	struct connection *c = m->connection;
	bool opens = opens_connection(p);

	if (m->sender->epoch == epoch && !opens)
		return true;
	if ((opens && c->closed) || !is_still_routed(c))
		return false;
	if (m->sender == &c->side[CLIENT] && (opens || p->flow.protocol == IPPROTO_UDP) &&
	    !is_still_chosen(c))
		return false;
	m->sender->epoch = epoch;
	return true;
}

/* Fills `hop` from the packet's connection, or returns UNTRACKED. Verified with each caller, which
 * spares every packet a copy of its flow.
 */
static __noinline int continue_connection(const struct packet *p, struct hop *hop, __u32 epoch)
{
	__u32 now = now_seconds();
	struct match m;

	if (!find_connection(&p->flow, now, &m))
		return UNTRACKED;
	if (!still_holds(&m, p, epoch)) {
		remove_connection(m.connection, m.version);
		return UNTRACKED;
	}
	if (!follow_connection(&m, hop))
		return UNTRACKED;
	observe(&m, p, now);
	return 0;
}

/* Another Node answers a Pod through the tunnel, even if it was asked at one of its own addresses
 * and so through the gateway. Returns as `continue_connection` does.
 */
static __always_inline int continue_from_gateway(struct packet *p, struct hop *hop, __u32 epoch)
{
	int result;

	if (p->flow.link != LINK_TUNNEL || opens_connection(p))
		return UNTRACKED;
	p->flow.link = LINK_GATEWAY;
	result = continue_connection(p, hop, epoch);
	p->flow.link = LINK_TUNNEL;
	return result;
}

/* Points `hop` at an endpoint and returns TRANSLATED, if a Pod dials a Service. */
__verified_alone int translate(const struct packet *p, struct hop *hop)
{
	struct node_settings *settings = array_at(&node, 0);
	struct choice choice = {};
	int answer;

	if (!p || !hop || !settings)
		return DROP_INTERNAL;
	answer = pick_endpoint(&p->flow, &choice);
	if (answer == SERVICE_NONE)
		return 0;
	/* Nothing says which endpoint it had, so tell the client at once. */
	if (is_mid_stream(p))
		return REFUSE_LOST_CONNECTION;
	if (answer != SERVICE_ENDPOINT)
		return answer == SERVICE_REFUSE ? REFUSE_EMPTY_SERVICE : DROP_NO_ENDPOINT;
	if (choice.affinity_seconds)
		keep_affinity(&p->flow, &choice);

	hop->flow.dst = choice.endpoint.addr;
	hop->flow.dport = choice.endpoint.port;
	/* Hairpin: a Pod would answer its own address without leaving its namespace. */
	if (same_addr(&hop->flow.dst, &p->flow.src))
		hop->flow.src = *of_family(settings->gateway, &hop->flow.dst);
	return TRANSLATED;
}

/* Describes the connection that `p` opens, in a busy slot. */
__verified_alone int fill_slot(struct connection *c, const struct packet *p, const struct hop *hop,
			       __u32 now)
{
	struct match m;

	if (!c || !p || !hop)
		return DROP_INTERNAL;
	__builtin_memset(c->side, 0, sizeof(c->side));
	c->opened = now;
	c->established = c->closed = false;
	c->picked_up = is_mid_stream(p);
	c->node = hop->node;
	c->side[CLIENT].flow = p->flow;
	reverse_flow(&c->side[SERVER].flow, &hop->flow);
	copy_mac(c->side[SERVER].mac, hop->mac);
	m = (struct match){ c, &c->side[CLIENT], &c->side[SERVER] };
	observe(&m, p, now);
	return 0;
}

/* Decides where a packet without a connection goes, and remembers it. For a packet from the tunnel,
 * `hop->node` is the sender. TCP is picked up in mid-stream, unless it is for a Service.
 */
__verified_alone int open_connection(const struct packet *p, struct hop *hop, __u32 epoch)
{
	const struct pod *pod = NULL;
	struct connection *c;
	int result = 0, slot;
	bool service;
	__u32 now;

	if (!p || !hop)
		return DROP_INTERNAL;
	hop->flow = p->flow;
	if (is_pod_link(p->flow.link)) {
		pod = sending_pod(&p->flow);
		if (!pod)
			return DROP_SPOOFED_SOURCE;
		if (has_ports(p->flow.protocol))
			result = translate(p, hop);
	}
	service = result == TRANSLATED;
	if (!result || service)
		result = route(hop, p->flow.link);
	if (result)
		return result;

	now = now_seconds();
	slot = claim_slot(now);
	c = array_at(&connections, slot);
	if (!c)
		return DROP_TABLE_FULL;
	fill_slot(c, p, hop, now);
	c->service = service;
	c->side[CLIENT].epoch = c->side[SERVER].epoch = epoch;
	if (pod)
		copy_mac(c->side[CLIENT].mac, pod->mac);
	else
		copy_mac(c->side[CLIENT].mac, gateway_mac);
	result = publish_slot(slot, now, has_ports(p->flow.protocol) ? PORT_ATTEMPTS : 1);
	hop->flow.sport = c->side[SERVER].flow.dport;
	return result;
}
