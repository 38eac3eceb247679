/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The switch: one program on the ingress of each kind of link, and the path that they share. */
#include "connection.h"
#include "fast_path.h"
#include "fragment.h"
#include "icmp_error.h"
#include "neighbour.h"
#include "refuse.h"
#include "succession.h"
#include "upkeep.h"

static __always_inline int track(struct __sk_buff *skb, struct packet *p, struct hop *hop, __u32 link)
{
	const struct node_settings *settings = array_at(&node, 0);
	struct doubt d = {};
	int result;

	if (!settings)
		return DROP_INTERNAL;
	/* Read before any other map, so that a change made after it is noticed by the next packet. */
	d.epoch = READ_ONCE(settings->epoch);
	if (p->kind == PACKET_ICMP_ERROR) {
		result = relate_icmp_error(skb, p, hop, &d);
		if (result == DROP_NO_CONNECTION && is_taking_over())
			defer(skb, link);
		return result;
	}
	if (is_taking_over() && is_left_behind(p, other_link(p, link)))
		defer(skb, link);
	result = continue_connection(p, hop, &d);
	if (result == UNTRACKED && link == LINK_GATEWAY && p->egress_reply)
		return relay_reply(p, hop);
	if (result == UNTRACKED)
		result = continue_on_other_link(p, hop, &d, link);
	if (result != UNTRACKED)
		return result;
	/* Its connection may be in the other table. TCP sends it again, once both are one. */
	if (settings->moving_connections && is_mid_stream(p))
		return DROP_NO_CONNECTION;
	result = open_connection(p, hop, d.epoch);
	/* Another CPU may have opened it first, as with two DNS queries from one socket. */
	if ((result == DROP_NO_CONNECTION || result == DROP_NO_SOURCE_PORT) &&
	    !continue_connection(p, hop, &d))
		return 0;
	return result;
}

/* Reads what the host says of a packet from the gateway. Returns 0 or a drop reason. */
static __always_inline int read_mark(const struct __sk_buff *skb, struct packet *p)
{
	if (skb->mark & from_node_mark)
		p->traits = TRAIT_FROM_NODE;
	if (skb->mark & egress_reply_mark)
		p->egress_reply = true;
	/* The Node has translated the source too, so nothing says whose rules are to judge it. */
	if (skb->mark & unjudged_mark && !bpf_map_lookup_elem(&pods, &p->flow.src))
		return DROP_EGRESS_POLICY;
	return 0;
}

/* A Pod keeps its MTU when the Node's falls. The tunnel would report the excess to the Node. */
static __always_inline bool exceeds_tunnel(struct __sk_buff *skb, const struct packet *p,
					   const struct hop *hop)
{
	const struct node_settings *settings;
	__u32 mtu = 0;

	if (!is_tunnel_link(hop->flow.link) || p->kind != PACKET_PLAIN || p->may_fragment)
		return false;
	settings = array_at(&node, 0);
	return settings && skb->len - ETH_HLEN > settings->mtu &&
	       bpf_check_mtu(skb, settings->tunnel_ifindex, &mtu, 0, BPF_MTU_CHK_SEGS) > 0;
}

static __always_inline int forward(struct __sk_buff *skb, __u32 link, struct hop *hop)
{
	struct packet p = { .flow.link = link };
	int result = parse_packet(skb, &p);

	if (!result && link == LINK_GATEWAY)
		result = read_mark(skb, &p);
	if (result)
		return drop_packet(&p, result);
	if (p.kind == PACKET_SOLICITATION && is_pod_link(link))
		return answer_solicitation(skb, &p);
	if (!is_routable(&p.flow.dst))
		return drop_packet(&p, DROP_NOT_UNICAST);
	if (link == LINK_EGRESS && (result = check_egress_packet(skb, &p)))
		return drop_packet(&p, result);

	if (p.kind == PACKET_PLAIN || p.kind == PACKET_ICMP_ERROR)
		result = track(skb, &p, hop, link);
	else if (p.kind == PACKET_LATER_FRAGMENT)
		result = follow_first_fragment(skb, &p, hop);
	else
		result = DROP_NOT_UNICAST;

	if (!result && is_pod_link(link) && exceeds_tunnel(skb, &p, hop))
		return refuse(skb, &p, hop, DROP_TOO_BIG);
	if (p.more_fragments && is_denial(result))
		deny_datagram(&p, hop);

	switch (result = result ?: rewrite(skb, &p, &hop->flow)) {
	case 0:
		break;
	case FRAGMENT_HELD:
		return TC_ACT_STOLEN;
	case REFUSE_EMPTY_SERVICE:
		return refuse(skb, &p, hop, DROP_NO_ENDPOINT);
	case REFUSE_LOST_CONNECTION:
		return refuse(skb, &p, hop, DROP_NO_CONNECTION);
	case REJECT_EGRESS:
		return refuse(skb, &p, hop, DROP_EGRESS_POLICY);
	case REJECT_INGRESS:
		return refuse(skb, &p, hop, DROP_INGRESS_POLICY);
	default:
		return is_by_rule(result) ? drop(result) : drop_packet(&p, result);
	}
	if (p.more_fragments && p.kind != PACKET_LATER_FRAGMENT)
		return send_first_fragment(skb, &p, hop);
	if (hop->flow.link == LINK_TUNNEL && (result = send_in_envelope(skb, &p, hop)) != TC_ACT_UNSPEC)
		return result;
	return send(skb, &p, hop, SEND_PACKET);
}

SEC("tc")
int from_pod(struct __sk_buff *skb)
{
	struct hop hop = {};

	defer_while_waiting(skb, ROLE_POD);
	if (skb->protocol == bpf_htons(ETH_P_ARP))
		return answer_arp(skb);
	/* An index is positive. Told so, the compiler leaves out what is for the other links. */
	return forward(skb, skb->ifindex & 0x7fffffff, &hop);
}

SEC("tc")
int from_gateway(struct __sk_buff *skb)
{
	struct hop hop = {};

	defer_while_waiting(skb, ROLE_GATEWAY);
	return forward(skb, LINK_GATEWAY, &hop);
}

SEC("tc")
int from_tunnel(struct __sk_buff *skb)
{
	struct hop hop = {};
	int result;

	defer_while_waiting(skb, ROLE_TUNNEL);
	result = tunnel_sender(skb, &hop.node);
	if (result > 0)
		return drop_unread(skb, result);
	return forward(skb, result == CAPTURED ? LINK_EGRESS : LINK_TUNNEL, &hop);
}

/* It sees all that the Node receives, and leaves nearly all to the next filter or the Node. */
SEC("tc")
int from_transport(struct __sk_buff *skb)
{
	if (!may_be_envelope(skb))
		return TC_ACT_UNSPEC;
	defer_while_waiting(skb, ROLE_TRANSPORT);

	struct packet p = { .flow.link = LINK_TUNNEL };
	struct hop hop = {};
	__u32 ethertype = read_envelope(skb, &hop.node);

	if (!parse_contents(skb, &p, ethertype) || !carry_from_node(&p, &hop))
		return TC_ACT_UNSPEC;
	if (strip_envelope(skb, ethertype == ETH_P_IPV6) || rewrite(skb, &p, &hop.flow))
		return drop(DROP_INTERNAL);
	return send(skb, &p, &hop, SEND_PACKET);
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
