/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Refuses a packet: with a reset for TCP, an abort for SCTP, and an ICMP error for UDP.
 *
 * ICMP would not do for all. SCTP ignores it, and so does TCP while connect() holds the socket.
 * A packet that is only too big gets ICMP, whatever its protocol, and so does SCTP that a rule
 * rejects, as in Antrea.
 */
#pragma once

#include "answer.h"
#include "sctp.h"
#include "watch.h"

/* The longest IPv4 header and then some of the transport's. */
#define QUOTED_BYTES 88
#define ICMP4_PORT_UNREACHABLE 3
#define ICMP4_FRAGMENTATION_NEEDED 4
#define ICMP4_PROHIBITED 10
#define ICMP6_PROHIBITED 1
#define ICMP6_PORT_UNREACHABLE 4

#define SCTP_TAG_OFFSET 4
#define SCTP_INITIATE_TAG_OFFSET 16
#define SCTP_TAG_IS_REFLECTED 1

struct sctp_abort {
	__be16 sport;
	__be16 dport;
	__be32 tag;
	__u32 checksum;
	__u8 chunk;
	__u8 flags;
	__be16 length;
};

__verified_alone int store_reset(struct __sk_buff *skb, const struct packet *p, struct answer *a)
{
	struct tcp_header tcp = { .words = sizeof(tcp) / 4 << 4, .flags = TCP_RST };

	if (!p || !a)
		return -1;
	a->protocol = IPPROTO_TCP;
	a->checksum_offset = offsetof(struct tcp_header, checksum);
	tcp.sport = p->flow.dport;
	tcp.dport = p->flow.sport;
	if (p->flags & TCP_ACK) {
		tcp.seq = bpf_htonl(p->ack);
	} else {
		tcp.flags |= TCP_ACK;
		tcp.ack = bpf_htonl(p->seq_end);
	}
	return store_answer(skb, p, a, &tcp, sizeof(tcp), sizeof(tcp));
}

__verified_alone int store_abort(struct __sk_buff *skb, const struct packet *p, struct answer *a)
{
	union {
		struct sctp_abort abort;
		__u32 words[4];
	} sctp = { { .chunk = SCTP_ABORT, .length = bpf_htons(4) } };
	__u32 tag = SCTP_INITIATE_TAG_OFFSET;

	if (!p || !a)
		return -1;
	a->protocol = IPPROTO_SCTP;
	sctp.abort.sport = p->flow.dport;
	sctp.abort.dport = p->flow.sport;
	if (!opens_connection(p)) {
		tag = SCTP_TAG_OFFSET;
		sctp.abort.flags = SCTP_TAG_IS_REFLECTED;
	}
	if (bpf_skb_load_bytes(skb, p->l4 + tag, &sctp.abort.tag, sizeof(sctp.abort.tag)))
		return -1;
	sctp.abort.checksum = sctp_checksum(sctp.words, 4);
	return store_answer(skb, p, a, &sctp, sizeof(sctp), sizeof(sctp));
}

__verified_alone int store_icmp_error(struct __sk_buff *skb, const struct packet *p,
				      struct answer *a, enum drop_reason reason, __u32 mtu)
{
	struct {
		struct icmp_header icmp;
		__u8 quoted[QUOTED_BYTES];
	} __attribute__((aligned(8))) error = {};
	__u64 length = skb->len - ETH_HLEN;
	bool ipv6;

	if (!p || !a)
		return -1;
	ipv6 = is_ipv6(&p->flow.src);
	a->protocol = ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP;
	a->checksum_offset = offsetof(struct icmp_header, checksum);
	if (reason == DROP_TOO_BIG) {
		error.icmp.type = ipv6 ? ICMP6_TOO_BIG : ICMP4_UNREACHABLE;
		error.icmp.code = ipv6 ? 0 : ICMP4_FRAGMENTATION_NEEDED;
		/* Both families have it in the last two bytes. */
		error.icmp.sequence = bpf_htons(mtu);
	} else if (is_by_rule(reason)) {
		error.icmp.type = ipv6 ? ICMP6_UNREACHABLE : ICMP4_UNREACHABLE;
		error.icmp.code = ipv6 ? ICMP6_PROHIBITED : ICMP4_PROHIBITED;
	} else {
		error.icmp.type = ipv6 ? ICMP6_UNREACHABLE : ICMP4_UNREACHABLE;
		error.icmp.code = ipv6 ? ICMP6_PORT_UNREACHABLE : ICMP4_PORT_UNREACHABLE;
	}
	if (length > QUOTED_BYTES)
		length = QUOTED_BYTES;
	if (!check_length(&length, QUOTED_BYTES) ||
	    bpf_skb_load_bytes(skb, ETH_HLEN, error.quoted, length))
		return -1;
	return store_answer(skb, p, a, &error, sizeof(error.icmp) + length, sizeof(error));
}

/* Nothing that is itself a refusal does, so two ends that both reject start no loop. */
static __always_inline bool deserves_answer(const struct packet *p)
{
	return !(p->flags & TCP_RST) && is_routable(&p->flow.src) &&
	       !(p->flow.protocol == IPPROTO_ICMP && p->flow.icmp_type == ICMP4_SOURCE_QUENCH);
}

/* Answers by the link that the packet came in on. For the tunnel, `hop->node` is its sender.
 * Returns the program's verdict.
 */
__verified_alone int refuse(struct __sk_buff *skb, const struct packet *p, struct hop *hop,
			    enum drop_reason reason)
{
	const struct node_settings *settings = array_at(&node, 0);
	struct answer a = {};
	int error;

	count_drop(reason);
	if (!is_by_rule(reason))
		sight(p, NULL, NULL, reason, true);
	if (!p || !hop || !settings || !deserves_answer(p))
		return TC_ACT_SHOT;
	a.src = p->flow.dst;
	if (reason != DROP_TOO_BIG && p->flow.protocol == IPPROTO_TCP)
		error = store_reset(skb, p, &a);
	else if (reason != DROP_TOO_BIG && p->flow.protocol == IPPROTO_SCTP && !is_by_rule(reason))
		error = store_abort(skb, p, &a);
	else
		error = store_icmp_error(skb, p, &a, reason, settings->mtu);
	if (error || finish_answer(skb, p, &a))
		return drop(DROP_INTERNAL);
	if (is_pod_link(p->flow.link))
		return send_to_pod(skb, p->flow.link);
	hop->flow.link = p->flow.link;
	hop->unjudged = false;
	copy_mac(hop->mac, gateway_mac);
	return send(skb, p, hop, SEND_PACKET);
}
