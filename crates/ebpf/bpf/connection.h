/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Opens connections, and keeps them true to the Pods, peers and Services of the moment.
 *
 * A flow includes the link that it arrives on. So a packet that matches a connection has passed the
 * source check, a reply leaves by the link that its request came in on, and a Pod that takes over
 * an address inherits no connection.
 */
#pragma once

#include "lifetime.h"
#include "route.h"
#include "service.h"

/* Outside `enum drop_reason`, with which these share a return value. */
#define UNTRACKED (-1)
#define REFUSE_EMPTY_SERVICE (-2)
#define REFUSE_LOST_CONNECTION (-3)

/* Whether both ends are still behind the links that the connection has for them. */
__verified_alone int is_still_routed(struct connection *c)
{
	const struct flow *client;
	const struct addr *peer;
	struct hop hop = {};

	if (!c)
		return false;
	client = &c->side[CLIENT].flow;
	hop.flow.dst = c->side[SERVER].flow.src;
	if (is_spoofed(client) || route(&hop, client->link) || hop.flow.link != c->side[SERVER].flow.link)
		return false;
	/* The other Node may have a new address. */
	if (hop.flow.link == LINK_TUNNEL) {
		c->node = hop.node;
	} else if (client->link == LINK_TUNNEL) {
		peer = node_of(&client->src);
		if (peer)
			c->node = *peer;
		else if (!bpf_map_lookup_elem(&peer_nodes, &c->node))
			return false;
	}
	return true;
}

/* Whether a new connection could be given the same server. */
static __always_inline bool is_still_chosen(const struct connection *c)
{
	const struct flow *server = &c->side[SERVER].flow;
	struct endpoint endpoint = { .addr = server->src, .port = server->sport };

	return !is_pod_link(c->side[CLIENT].flow.link) ||
	       find_endpoint(&c->side[CLIENT].flow, &endpoint) ==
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
	if ((opens && (c->closed || both_finished(c))) || !is_still_routed(c))
		return false;
	if (m->sender == &c->side[CLIENT] && (opens || p->flow.protocol == IPPROTO_UDP) &&
	    !is_still_chosen(c))
		return false;
	m->sender->epoch = epoch;
	return true;
}

/* Fills `hop` from the packet's connection, or returns UNTRACKED. */
__verified_alone int continue_connection(const struct packet *p, struct hop *hop, __u32 epoch)
{
	__u32 now = now_seconds();
	struct match m;

	if (!p || !hop || !find_connection(&p->flow, now, &m))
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

/* Points `hop` at an endpoint, if a Pod dials a Service. */
static __always_inline int translate(const struct packet *p, struct hop *hop, bool *translated)
{
	struct node_settings *settings = array_at(&node, 0);
	struct endpoint endpoint = {};
	__u32 affinity = 0;
	int answer;

	if (!settings || !is_pod_link(p->flow.link) || !has_ports(p->flow.protocol))
		return 0;
	answer = pick_endpoint(&p->flow, &endpoint, &affinity);
	if (answer == SERVICE_NONE)
		return 0;
	/* Nothing says which endpoint it had, so tell the client at once. */
	if (p->flow.protocol == IPPROTO_TCP && !opens_connection(p))
		return REFUSE_LOST_CONNECTION;
	if (answer != SERVICE_ENDPOINT)
		return answer == SERVICE_REFUSE ? REFUSE_EMPTY_SERVICE : DROP_NO_ENDPOINT;
	if (affinity)
		keep_affinity(&p->flow, &endpoint, affinity);

	*translated = true;
	hop->flow.dst = endpoint.addr;
	hop->flow.dport = endpoint.port;
	/* Hairpin: a Pod would answer its own address without leaving its namespace. */
	if (same_addr(&endpoint.addr, &p->flow.src))
		hop->flow.src = *of_family(settings->gateway, &endpoint.addr);
	return 0;
}

static __always_inline int store_connection(const struct packet *p, struct hop *hop,
					    const volatile __u8 *client_mac, bool service, __u32 epoch)
{
	__u32 now = now_seconds();
	int slot = claim_slot(now), reason;
	struct connection *c = array_at(&connections, slot);
	struct match m;

	if (!c)
		return DROP_TABLE_FULL;
	__builtin_memset(c->side, 0, sizeof(c->side));
	c->opened = now;
	c->service = service;
	c->established = c->closed = false;
	c->node = hop->node;
	c->side[CLIENT].flow = p->flow;
	reverse_flow(&c->side[SERVER].flow, &hop->flow);
	copy_mac(c->side[CLIENT].mac, client_mac);
	copy_mac(c->side[SERVER].mac, hop->mac);
	c->side[CLIENT].epoch = c->side[SERVER].epoch = epoch;
	m = (struct match){ c, &c->side[CLIENT], &c->side[SERVER] };
	observe(&m, p, now);

	reason = publish_slot(slot, now, has_ports(p->flow.protocol) ? PORT_ATTEMPTS : 1);
	hop->flow.sport = c->side[SERVER].flow.dport;
	return reason;
}

/* Decides where a packet without a connection goes, and remembers it. For a packet from the tunnel,
 * `hop->node` is the sender. TCP is picked up in mid-stream, unless it is for a Service.
 */
__verified_alone int open_connection(const struct packet *p, struct hop *hop, __u32 epoch)
{
	bool translated = false;
	struct pod *pod = NULL;
	__u8 mac[ETH_ALEN];
	int reason;

	if (!p || !hop)
		return DROP_INTERNAL;
	if (is_pod_link(p->flow.link)) {
		pod = sending_pod(&p->flow);
		if (!pod)
			return DROP_SPOOFED_SOURCE;
		copy_mac(mac, pod->mac);
	} else {
		copy_mac(mac, gateway_mac);
	}
	hop->flow = p->flow;
	reason = translate(p, hop, &translated) ?: route(hop, p->flow.link);
	return reason ?: store_connection(p, hop, mac, translated, epoch);
}
