/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Forwards an ICMP error along the connection that it quotes, translating the quotation too. */
#pragma once

#include "rewrite.h"
#include "route.h"
#include "table.h"

/* The quoted transport checksum stays as it was: it covers bytes that are not quoted, so no
 * receiver can check it.
 */
static __always_inline long rewrite_quotation(struct __sk_buff *skb, const struct packet *error,
					      const struct packet *quoted, const struct flow *to)
{
	__u32 checksum = error->l4 + offsetof(struct icmp_header, checksum);
	__u32 change = address_change(&quoted->flow, to);
	__be32 ports = ports_of(to);

	return store_addresses(skb, error->l4 + sizeof(struct icmp_header), to, change, 0) ?:
		       (is_ipv6(&to->src) ? bpf_l4_csum_replace(skb, checksum, 0, change, 0) : 0) ?:
		       bpf_skb_store_bytes(skb, quoted->l4, &ports, sizeof(ports), 0) ?:
		       bpf_l4_csum_replace(skb, checksum, ports_of(&quoted->flow), ports, sizeof(ports));
}

/* Fills `hop`. The error travels as a reply to the quoted packet would. */
__verified_alone int relate_icmp_error(struct __sk_buff *skb, const struct packet *p, struct hop *hop)
{
	struct packet quoted = {};
	struct flow flow;
	struct match m;

	if (!p || !hop)
		return DROP_INTERNAL;
	if (is_spoofed(&p->flow))
		return DROP_SPOOFED_SOURCE;
	if (parse_flow(skb, &quoted, p->l4 + sizeof(struct icmp_header), is_ipv6(&p->flow.src)) ||
	    !same_addr(&quoted.flow.src, &p->flow.dst))
		return DROP_MALFORMED;
	quoted.flow.link = p->flow.link;
	reverse_flow(&flow, &quoted.flow);
	if (quoted.kind != PACKET_PLAIN || !find_connection(&flow, now_seconds(), &m) ||
	    !follow_connection(&m, hop))
		return DROP_NO_CONNECTION;

	reverse_flow(&flow, &hop->flow);
	if (has_ports(flow.protocol) && rewrite_quotation(skb, p, &quoted, &flow))
		return DROP_INTERNAL;
	/* A router on the way keeps its address; the far end is known by the one that was dialled. */
	if (!same_addr(&p->flow.src, &quoted.flow.dst))
		hop->flow.src = p->flow.src;
	return 0;
}
