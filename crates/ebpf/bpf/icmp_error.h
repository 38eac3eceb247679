/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Forwards an ICMP error along the connection that it quotes, translating the quotation too. */
#pragma once

#include "review.h"
#include "rewrite.h"

/* The quoted transport checksum stays as it was: it covers bytes that need not be quoted, so no
 * receiver checks it.
 */
__verified_alone int rewrite_quotation(struct __sk_buff *skb, const struct packet *error,
				       const struct packet *quoted, const struct flow *reply)
{
	__u32 checksum, change;
	struct flow to;
	__be32 ports;

	if (!error || !quoted || !reply)
		return DROP_INTERNAL;
	reverse_flow(&to, reply);
	checksum = error->l4 + offsetof(struct icmp_header, checksum);
	change = address_change(&quoted->flow, &to);
	ports = ports_of(&to);
	if (store_addresses(skb, error->l4 + sizeof(struct icmp_header), &to, change, 0) ||
	    (is_ipv6(&to.src) && bpf_l4_csum_replace(skb, checksum, 0, change, 0)) ||
	    bpf_skb_store_bytes(skb, quoted->l4, &ports, sizeof(ports), 0) ||
	    bpf_l4_csum_replace(skb, checksum, ports_of(&quoted->flow), ports, sizeof(ports)))
		return DROP_INTERNAL;
	return 0;
}

/* Fills `hop` as for a reply to the quoted packet. */
__verified_alone int follow_quotation(const struct flow *quoted, struct hop *hop, struct doubt *d)
{
	struct flow reply;
	struct match m;

	if (!quoted || !hop || !d)
		return DROP_INTERNAL;
	reverse_flow(&reply, quoted);
	if (!find_connection(&reply, now_seconds(), &m))
		return DROP_NO_CONNECTION;
	if (is_stale(&m, d))
		return raise_doubt(d, &m);
	return follow_connection(&m, hop) ? 0 : DROP_NO_CONNECTION;
}

/* Whether the transport's first eight bytes, if it has that many, are inside the error. */
static __always_inline bool is_quoted_enough(const struct packet *error, const struct packet *quoted)
{
	__u32 needed = quoted->l4_length < 8 ? quoted->l4_length : 8;

	return quoted->l4 + needed <= error->l4 + error->l4_length;
}

__verified_alone int relate_unless_in_doubt(struct __sk_buff *skb, const struct packet *p,
					    struct hop *hop, struct doubt *d)
{
	struct packet quoted = {};
	int reason;

	if (!p || !hop)
		return DROP_INTERNAL;
	if (is_spoofed(&p->flow))
		return DROP_SPOOFED_SOURCE;
	if (parse_flow(skb, &quoted, p->l4 + sizeof(struct icmp_header), is_ipv6(&p->flow.src)) ||
	    !is_quoted_enough(p, &quoted) || !same_addr(&quoted.flow.src, &p->flow.dst))
		return DROP_MALFORMED;
	if (quoted.kind != PACKET_PLAIN)
		return DROP_NO_CONNECTION;
	quoted.flow.link = p->flow.link;
	reason = follow_quotation(&quoted.flow, hop, d);

	/* A remote Pod's packet to a Node's own address passes only the Pod's switch, by its gateway.
	 * The error returns through the tunnel, for that switch to judge.
	 */
	if (reason == DROP_NO_CONNECTION && p->flow.link == LINK_GATEWAY) {
		hop->flow = p->flow;
		return !route(hop, LINK_GATEWAY) && hop->flow.link == LINK_TUNNEL ? 0 : reason;
	}
	if (reason == DROP_NO_CONNECTION && p->flow.link == LINK_TUNNEL) {
		quoted.flow.link = LINK_GATEWAY;
		reason = follow_quotation(&quoted.flow, hop, d);
	}
	if (reason)
		return reason;

	if (has_ports(quoted.flow.protocol))
		reason = rewrite_quotation(skb, p, &quoted, &hop->flow);
	/* The far end is known by the address that was dialled. A router on the way keeps its own,
	 * unless the error turns round: the router may be the Node, which takes nothing from itself.
	 */
	if (!same_addr(&p->flow.src, &quoted.flow.dst) &&
	    (p->flow.link != LINK_GATEWAY || hop->flow.link != LINK_GATEWAY))
		hop->flow.src = p->flow.src;
	return reason;
}

/* Fills `hop`. */
static __always_inline int relate_icmp_error(struct __sk_buff *skb, const struct packet *p,
					     struct hop *hop, struct doubt *d)
{
	int result = relate_unless_in_doubt(skb, p, hop, d);

	if (result == IN_DOUBT)
		result = review(p, hop, d) ?: relate_unless_in_doubt(skb, p, hop, d);
	return result < 0 ? DROP_NO_CONNECTION : result;
}
