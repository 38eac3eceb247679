/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Opens connections, and carries packets along them.
 *
 * A flow includes the link that it arrives on. So a packet that matches a connection has passed the
 * source check, a reply leaves by the link that its request came in on, and a Pod that takes over
 * an address inherits no connection.
 */
#pragma once

#include "review.h"

static __always_inline int carry(const struct match *m, const struct packet *p, struct hop *hop,
				 __u32 now)
{
	if (!follow_connection(m, hop))
		return UNTRACKED;
	observe(m, p, now);
	count_packet(m->connection, p);
	return 0;
}

/* Traffic that the Node forwards may come to use the address and port that the Node itself did. */
static __always_inline bool poses_as_node(const struct match *m, const struct packet *p)
{
	return m->connection->traits & ~p->traits & TRAIT_FROM_NODE && (m->side & 1) == CLIENT;
}

/* A UDP client may come by two links from one port, as a Node does that dials a Pod and its hostPort.
 * Nothing else marks its second flow as new. Any other client has only moved, with the tunnel.
 */
static __always_inline bool may_change_links(const struct match *m, const struct packet *p)
{
	return (m->side & 1) == SERVER || p->flow.protocol != IPPROTO_UDP;
}

static __always_inline int carry_unless_in_doubt(const struct packet *p, struct hop *hop,
						 struct doubt *d, const bool strayed)
{
	__u32 now = now_seconds();
	struct match m;

	if (!find_connection(&p->flow, now, &m) || (strayed && !may_change_links(&m, p)))
		return UNTRACKED;
	if (is_stale(&m, d) || opens_connection(p) || poses_as_node(&m, p))
		return raise_doubt(d, &m);
	return carry(&m, p, hop, now);
}

/* These two are verified with each caller, which spares every packet a copy of its flow. */
static __noinline int carry_on_own_link(const struct packet *p, struct hop *hop, struct doubt *d)
{
	return carry_unless_in_doubt(p, hop, d, false);
}

static __noinline int carry_on_other_link(const struct packet *p, struct hop *hop, struct doubt *d)
{
	return carry_unless_in_doubt(p, hop, d, true);
}

__verified_alone int carry_reviewed(const struct packet *p, struct hop *hop, const struct doubt *d)
{
	struct match m;

	if (!p || !hop || !d || !match_side(d->side, &m) || m.version != d->version)
		return UNTRACKED;
	return carry(&m, p, hop, now_seconds());
}

/* Takes what `carry_unless_in_doubt` returned. Returns as `review` does. */
static __always_inline int settle_doubt(int result, const struct packet *p, struct hop *hop,
					const struct doubt *d)
{
	return result != IN_DOUBT ? result : review(p, hop, d) ?: carry_reviewed(p, hop, d);
}

/* Fills `hop` from the packet's connection. Returns as `review` does. */
static __always_inline int continue_connection(const struct packet *p, struct hop *hop,
					       struct doubt *d)
{
	return settle_doubt(carry_on_own_link(p, hop, d), p, hop, d);
}

/* The other link on which a packet's connection may expect it, or LINK_NONE.
 *
 * Another Node answers a Pod through the tunnel, even if it was asked at one of its own addresses
 * and so through the gateway. And what a Pod sent before it had an exit is answered by the gateway.
 */
static __always_inline __u32 other_link(const struct packet *p, __u32 link)
{
	if (opens_connection(p))
		return LINK_NONE;
	if (link == LINK_GATEWAY)
		return may_answer_captured(p) ? LINK_EGRESS : LINK_NONE;
	return link == LINK_TUNNEL ? LINK_GATEWAY : LINK_NONE;
}

/* For a packet that has no connection on its own link. Returns as `continue_connection` does. */
static __always_inline int continue_on_other_link(struct packet *p, struct hop *hop, struct doubt *d,
						  __u32 link)
{
	__u32 other = other_link(p, link);
	int result;

	if (other == LINK_NONE)
		return UNTRACKED;
	p->flow.link = other;
	result = settle_doubt(carry_on_other_link(p, hop, d), p, hop, d);
	p->flow.link = link;
	return result;
}

/* Describes the connection that `p` opens, in a busy slot. */
__verified_alone int fill_slot(struct connection *c, const struct packet *p, const struct hop *hop,
			       const struct judgement *j, __u32 now)
{
	struct match m;

	if (!c || !p || !hop || !j)
		return DROP_INTERNAL;
	__builtin_memset(c->side, 0, sizeof(c->side));
	c->opened = now;
	c->established = c->closed = c->revoked = false;
	c->traits = is_mid_stream(p) ? TRAIT_PICKED_UP : 0;
	keep_judgement(c, j);
	c->traffic = c->traits & TRAIT_COUNTED ? traffic_of(p) : 0;
	c->node = hop->node;
	c->side[CLIENT].flow = p->flow;
	reverse_flow(&c->side[SERVER].flow, &hop->flow);
	copy_mac(c->side[SERVER].mac, hop->mac);
	m = (struct match){ c, &c->side[CLIENT], &c->side[SERVER] };
	observe(&m, p, now);
	return 0;
}

/* Checks the source of a packet without a connection, and fills `hop` for it. For a packet from the
 * tunnel, `hop->node` is the sender. Returns TRANSLATED in place of 0 if it is for a Service.
 */
static __always_inline int find_way(const struct packet *p, struct hop *hop)
{
	hop->flow = p->flow;
	if (is_pod_link(p->flow.link)) {
		const struct pod *pod = bpf_map_lookup_elem(&pods, &p->flow.src);

		if (!pod || pod->ifindex != p->flow.link)
			return DROP_SPOOFED_SOURCE;
	} else if (p->flow.link == LINK_EGRESS && !p->egress_mark) {
		/* If a reply opened a connection, the Pod's packets would pass its exit as replies. */
		return DROP_NO_CONNECTION;
	}
	return translate(p, hop) ?: route(hop, p->flow.link);
}

/* Gives a connection that is allowed a slot. */
__verified_alone int add_connection(const struct packet *p, struct hop *hop,
				    const struct judgement *j, __u32 epoch)
{
	__u32 now = now_seconds();
	const struct pod *pod;
	struct connection *c;
	int result, slot;

	if (!p || !hop)
		return DROP_INTERNAL;
	slot = claim_slot(now);
	c = array_at(&connections, slot);
	if (!c)
		return DROP_TABLE_FULL;
	fill_slot(c, p, hop, j, now);
	c->side[CLIENT].epoch = c->side[SERVER].epoch = epoch;
	pod = bpf_map_lookup_elem(&pods, &c->side[CLIENT].flow.src);
	if (pod && is_pod_link(p->flow.link))
		copy_mac(c->side[CLIENT].mac, pod->mac);
	else
		copy_mac(c->side[CLIENT].mac, gateway_mac);
	result = publish_slot(slot, now, has_ports(p->flow.protocol) ? PORT_ATTEMPTS : 1);
	hop->flow.sport = c->side[SERVER].flow.dport;
	return result;
}

/* Judges a packet that has found its way, and remembers its connection if it is allowed. */
__verified_alone int admit(const struct packet *p, struct hop *hop, __u32 epoch, __u32 service)
{
	struct judgement j;
	int reason;

	if (!p || !hop)
		return DROP_INTERNAL;
	__builtin_memset(&j, 0, sizeof(j));
	j.client_link = p->flow.link;
	j.traits = p->traits;
	j.service = frontend_of(&p->flow);
	/* The Service has gone just now, and a rule that names it would be missed. */
	if (service && name_service(&p->flow, &j.service) != TRANSLATED)
		return DROP_NO_ENDPOINT;
	reason = judge(&p->flow, &hop->flow, &j);
	if (reason && service)
		forget_endpoint(&p->flow, &j.service);
	spot_repeats(&p->flow, &hop->flow, &j);
	if (reason)
		return deny(p, &hop->flow, &j, reason);
	reason = capture(p, hop);
	if (reason)
		return reason;

	hop->unjudged = j.traits & TRAIT_UNJUDGED;
	/* A reply that nobody asked for gets no connection, which would let requests through. */
	if (p->flow.icmp_reply)
		return record(p, &hop->flow, &j, traffic_of(p));
	if (service)
		j.traits |= TRAIT_SERVICE;
	reason = add_connection(p, hop, &j, epoch);
	if (reason)
		return reason;
	sight(p, &hop->flow, &j, 0, false);
	return record(p, &hop->flow, &j, 0);
}

/* Decides where a packet without a connection goes, and remembers it. TCP is picked up in
 * mid-stream, unless it is for a Service.
 */
static __always_inline int open_connection(const struct packet *p, struct hop *hop, __u32 epoch)
{
	int result = find_way(p, hop);

	if (result && result != TRANSLATED)
		return result;
	return admit(p, hop, epoch, result == TRANSLATED);
}
