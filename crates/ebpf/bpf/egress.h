/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Egress: a Pod's Node captures a connection, and the Node that holds its Egress IP relays it.
 *
 *   Pod ── captured ── LINK_EGRESS ── relayed ── gateway
 *
 * Those are two connections also where one Node is both. The captured one is tunnelled to the Egress
 * IP, whoever has that. The relayed one keeps no mark: each packet gets that of the address it was
 * sent to, so none can carry an old one.
 */
#pragma once

#include "route.h"

static __always_inline bool is_captured(const struct connection *c)
{
	return c->side[SERVER].flow.link == LINK_EGRESS;
}

static __always_inline bool is_relayed(const struct connection *c)
{
	return c->side[CLIENT].flow.link == LINK_EGRESS;
}

static __always_inline bool is_in_own_pod_cidr(const struct addr *a)
{
	const struct egress_settings *settings = array_at(&egress_node, 0);

	return settings && is_in_range(a, settings->pod_range, settings->pod_mask);
}

/* Whether no Egress captures a destination behind the gateway. */
__verified_alone int is_exempt(const struct addr *dst)
{
	const struct node_settings *settings = array_at(&node, 0);

	if (!dst || !settings)
		return false;
	return is_in_own_pod_cidr(dst) || is_transport(settings, dst) || is_ipv4_link_local(dst) ||
	       is_in_range(dst, settings->kube_proxy_range, settings->kube_proxy_mask) ||
	       is_peer(*dst) || block_at(&exemptions, dst);
}

/* For a Pod's connection that would leave by the gateway. Returns 0 if it does, CAPTURED if it goes
 * to the Egress IP that is then in `to`, or a drop reason.
 */
__verified_alone int find_exit(const struct addr *src, const struct addr *dst, struct addr *to)
{
	const struct node_settings *settings = array_at(&node, 0);
	struct exit_key key = { .length = EXIT_KEY_BITS };
	enum egress_mode mode = egress_mode();
	const struct egress_ip *row;
	const struct addr *exit;
	const struct pod *pod;

	if (!src || !dst || !to || !settings)
		return DROP_INTERNAL;
	if (mode == EGRESS_OFF)
		return 0;
	pod = pod_at(*src);
	if (!pod)
		return DROP_POLICY_MISSING;
	copy_mac(key.mac, pod->mac);
	key.ipv6 = is_ipv6(dst);
	exit = bpf_map_lookup_elem(&exits, &key);
	if (!exit || is_exempt(dst))
		return 0;
	row = block_at(&egress_ips, exit);
	if (is_unset(exit) || (row && !row->mark) || is_unset(of_family(settings->transport, dst)))
		return mode == EGRESS_FALLS_BACK ? 0 : DROP_NO_EGRESS_OWNER;
	*to = *exit;
	return CAPTURED;
}

/* Turns the `hop` of a new connection to its Pod's Egress IP, if it has one. Returns 0 or a drop
 * reason.
 */
static __always_inline int capture(const struct packet *p, struct hop *hop)
{
	int result;

	if (!is_pod_link(p->flow.link) || hop->flow.link != LINK_GATEWAY)
		return 0;
	result = find_exit(&p->flow.src, &hop->flow.dst, &hop->node);
	if (result != CAPTURED)
		return result;
	hop->flow.link = LINK_EGRESS;
	return 0;
}

/* Takes an open connection to its Pod's present Egress IP. Returns 0, a drop reason, or UNTRACKED if
 * it would have to change links.
 */
static __always_inline int follow_exit(struct connection *c)
{
	const struct flow *client = &c->side[CLIENT].flow, *server = &c->side[SERVER].flow;
	int result;

	if (!is_pod_link(client->link) || (server->link != LINK_GATEWAY && !is_captured(c)))
		return 0;
	result = find_exit(&client->src, &server->src, &c->node);
	if (result > 0)
		return result;
	return (result == CAPTURED) == is_captured(c) ? 0 : UNTRACKED;
}

/* Checks every packet from LINK_EGRESS: a reply for one of this Node's Pods, or one to be relayed,
 * which gets its `egress_mark`. Returns 0 or a drop reason.
 */
__verified_alone int check_egress_packet(struct __sk_buff *skb, struct packet *p)
{
	const struct node_settings *settings = array_at(&node, 0);
	const struct egress_ip *row;
	struct addr sender = {}, local = {};
	const struct addr *home;

	if (!p || !settings || !read_tunnel(skb, &sender, &local))
		return DROP_INTERNAL;
	if (is_in_own_pod_cidr(&p->flow.dst))
		return is_transport(settings, &local) ? 0 : DROP_NO_ROUTE;
	row = block_at(&egress_ips, &local);
	if (!row || !row->mark)
		return DROP_NO_EGRESS_OWNER;
	p->egress_mark = row->mark;
	home = home_of(&p->flow.src);
	return home && same_addr(home, &sender) ? 0 : DROP_SPOOFED_SOURCE;
}

/* Whether a packet from the gateway could be the reply to a connection that is captured now. */
__verified_alone int may_answer_captured(const struct packet *p)
{
	return p && egress_mode() != EGRESS_OFF && is_in_own_pod_cidr(&p->flow.dst);
}

/* Fills `hop` for a reply whose connection the host remembers and the switch does not. If it opened
 * one, the Pod's packets would pass as replies to that, and miss their exit. Returns 0 or a drop
 * reason.
 */
__verified_alone int relay_reply(const struct packet *p, struct hop *hop)
{
	const struct addr *home;

	if (!p || !hop)
		return DROP_INTERNAL;
	home = home_of(&p->flow.dst);
	if (!home)
		return DROP_NO_ROUTE;
	hop->node = *home;
	hop->flow = p->flow;
	hop->flow.link = LINK_EGRESS;
	copy_mac(hop->mac, gateway_mac);
	return 0;
}

/* Whether a new connection that has a flow of `other` shows it to be obsolete: the Pod no longer
 * leaves by an Egress IP that this Node holds.
 */
static __always_inline bool supersedes(const struct connection *c, const struct connection *other)
{
	return is_relayed(other) && is_pod_link(c->side[CLIENT].flow.link);
}
