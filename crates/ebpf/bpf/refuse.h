/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Tells a Pod that its packet is refused: a reset for TCP, an ICMP error for the rest.
 *
 * ICMP would not do for TCP. It arrives while connect() still holds the socket, and is then ignored.
 */
#pragma once

#include "answer.h"

/* The longest IPv4 header and then some of the transport's. */
#define QUOTED_BYTES 88
#define ICMP4_PORT_UNREACHABLE 3
#define ICMP6_PORT_UNREACHABLE 4

__verified_alone int answer_with_reset(struct __sk_buff *skb, const struct packet *p)
{
	struct answer a = { .protocol = IPPROTO_TCP,
			    .checksum_offset = offsetof(struct tcp_header, checksum) };
	struct tcp_header tcp = { .words = sizeof(tcp) / 4 << 4, .flags = TCP_RST };

	if (!p)
		return drop(DROP_INTERNAL);
	a.src = p->flow.dst;
	tcp.sport = p->flow.dport;
	tcp.dport = p->flow.sport;
	if (p->flags & TCP_ACK) {
		tcp.seq = bpf_htonl(p->ack);
	} else {
		tcp.flags |= TCP_ACK;
		tcp.ack = bpf_htonl(p->seq_end);
	}
	if (store_answer(skb, p, &a, &tcp, sizeof(tcp), sizeof(tcp)))
		return drop(DROP_INTERNAL);
	return send_answer(skb, p, &a);
}

__verified_alone int answer_with_unreachable(struct __sk_buff *skb, const struct packet *p)
{
	struct answer a = { .checksum_offset = offsetof(struct icmp_header, checksum) };
	struct {
		struct icmp_header icmp;
		__u8 quoted[QUOTED_BYTES];
	} __attribute__((aligned(8))) error = {};
	__u64 length = skb->len - ETH_HLEN;
	bool ipv6;

	if (!p)
		return drop(DROP_INTERNAL);
	ipv6 = is_ipv6(&p->flow.src);
	a.src = p->flow.dst;
	a.protocol = ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
	error.icmp.type = ipv6 ? ICMP6_UNREACHABLE : ICMP4_UNREACHABLE;
	error.icmp.code = ipv6 ? ICMP6_PORT_UNREACHABLE : ICMP4_PORT_UNREACHABLE;
	if (length > QUOTED_BYTES)
		length = QUOTED_BYTES;
	barrier_var(length);
	if (length < 1 || length > QUOTED_BYTES || bpf_skb_load_bytes(skb, ETH_HLEN, error.quoted, length) ||
	    store_answer(skb, p, &a, &error, sizeof(error.icmp) + length, sizeof(error)))
		return drop(DROP_INTERNAL);
	return send_answer(skb, p, &a);
}

/* Returns the program's verdict. */
static __always_inline int refuse(struct __sk_buff *skb, const struct packet *p, enum drop_reason reason)
{
	int dropped = drop(reason);

	if (p->flags & TCP_RST)
		return dropped;
	return p->flow.protocol == IPPROTO_TCP ? answer_with_reset(skb, p) : answer_with_unreachable(skb, p);
}
