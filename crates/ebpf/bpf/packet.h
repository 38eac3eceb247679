/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Reads a packet's headers into `struct packet`. Nothing else looks at what arrived. */
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/in6.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "address.h"

#define IPV4_DONT_FRAGMENT 0x4000
#define IPV4_MORE_FRAGMENTS 0x2000
#define IPV4_FRAGMENT_OFFSET 0x1fff
#define IPV4_OPTION_BYTES 40
#define IPV6_EXTENSION_HEADERS 6

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

#define SCTP_INIT 1
#define SCTP_ABORT 6
#define SCTP_SHUTDOWN_COMPLETE 14

enum icmp_type {
	ICMP4_ECHO_REPLY = 0,
	ICMP4_UNREACHABLE = 3,
	ICMP4_SOURCE_QUENCH = 4,
	ICMP4_REDIRECT = 5,
	ICMP4_ECHO = 8,
	ICMP4_TIME_EXCEEDED = 11,
	ICMP4_PARAMETER_PROBLEM = 12,
	ICMP4_TIMESTAMP = 13,
	ICMP4_TIMESTAMP_REPLY = 14,
	ICMP6_UNREACHABLE = 1,
	ICMP6_TOO_BIG = 2,
	ICMP6_ECHO = 128,
	ICMP6_ECHO_REPLY = 129,
	ICMP6_SOLICITATION = 135,
	ICMP6_ADVERTISEMENT = 136,
	ICMP6_REDIRECT = 137,
};

struct tcp_header {
	__be16 sport;
	__be16 dport;
	__be32 seq;
	__be32 ack;
	__u8 words; /* in the upper four bits */
	__u8 flags;
	__be16 window;
	__u16 checksum;
	__be16 urgent;
};

struct icmp_header {
	__u8 type;
	__u8 code;
	__u16 checksum;
	__be16 id;
	__be16 sequence;
};

enum packet_kind {
	PACKET_PLAIN,
	PACKET_LATER_FRAGMENT, /* it has no transport header */
	PACKET_ICMP_ERROR,
	PACKET_SOLICITATION,
	PACKET_LINK_CONTROL, /* redirects and the rest of neighbour discovery */
};

struct packet {
	struct flow flow;
	__u32 l4;	 /* the offset of what follows the IP headers */
	__u32 l4_length; /* from there to the end of the IP packet */
	__u32 seq;
	__u32 seq_end;
	__u32 ack;
	__u32 fragment_id;
	__u16 fragment_offset;
	__u16 fragment_length;
	__u8 more_fragments;
	__u8 kind;
	/* TCP's flags. SCTP's INIT counts as a SYN, and the chunks that end it as a RST. */
	__u8 flags;
	__u8 may_fragment; /* IPv4 without "don't fragment" */
	__u8 traits;	   /* TRAIT_FROM_NODE, if its mark says so */
	__u8 egress_reply; /* its mark says that it came for an Egress IP of this Node */
	__u16 egress_mark; /* of the Egress IP that it was tunnelled to */
};

/* For a length from 1 to `room`, and in a form that Linux 6.1 can follow: it learns nothing from a
 * comparison with zero.
 */
static __always_inline bool check_length(__u64 *length, const __u32 room)
{
	__u64 last = *length - 1;

	barrier_var(last);
	if (last >= room)
		return false;
	barrier_var(last);
	*length = last + 1;
	return true;
}

/* As `bpf_skb_load_bytes`, for whole words, and without the call where the packet's first buffer has them. */
static __always_inline long load_header(struct __sk_buff *skb, __u64 offset, void *to, const __u32 size)
{
	const void *start = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	const __u32 *from;

	barrier_var(offset);
	if (offset > 0xff)
		return bpf_skb_load_bytes(skb, offset, to, size);
	from = start + offset;
	if ((const void *)from + size > end)
		return bpf_skb_load_bytes(skb, offset, to, size);
	barrier();
#pragma unroll
	for (int i = 0; i < size / sizeof(*from); i++)
		((__u32 *)to)[i] = from[i];
	/* The caller reads them as another type. */
	barrier();
	return 0;
}

static __always_inline bool has_ports(__u8 protocol)
{
	return protocol == IPPROTO_TCP || protocol == IPPROTO_UDP || protocol == IPPROTO_SCTP;
}

static __always_inline bool opens_connection(const struct packet *p)
{
	return (p->flags & (TCP_SYN | TCP_ACK | TCP_RST)) == TCP_SYN;
}

static __always_inline bool is_mid_stream(const struct packet *p)
{
	return p->flow.protocol == IPPROTO_TCP && !opens_connection(p);
}

static __always_inline __u32 ip_length(const struct packet *p)
{
	return p->l4 + p->l4_length - ETH_HLEN;
}

/* As the header has it. Each reply's type is its request's and one, but for IPv4's echo. */
static __always_inline __u8 icmp_type_of(const struct flow *flow)
{
	if (flow->icmp_reply && flow->icmp_type == ICMP4_ECHO)
		return ICMP4_ECHO_REPLY;
	return flow->icmp_type + flow->icmp_reply;
}

static __always_inline __u32 ip_header_length(const struct flow *flow)
{
	return is_ipv6(&flow->src) ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

/* A GSO packet above 64 kB says that its length is zero. */
static __always_inline __u32 ip_end(struct __sk_buff *skb, __u32 from, __be16 length)
{
	return !length && skb->gso_size ? skb->len : from + bpf_ntohs(length);
}

static __always_inline int parse_ipv4(struct __sk_buff *skb, struct packet *p, __u32 l3)
{
	struct iphdr ip;
	__u32 fragment, end;

	if (load_header(skb, l3, &ip, sizeof(ip)) || ip.version != 4 || ip.ihl < 5)
		return DROP_MALFORMED;
	p->flow.src = from_ipv4(ip.saddr);
	p->flow.dst = from_ipv4(ip.daddr);
	p->flow.protocol = ip.protocol;
	p->l4 = l3 + ip.ihl * 4;
	end = ip_end(skb, l3, ip.tot_len);
	if (end < p->l4)
		return DROP_MALFORMED;
	p->l4_length = end - p->l4;

	fragment = bpf_ntohs(ip.frag_off);
	p->fragment_id = ip.protocol << 16 | ip.id;
	p->fragment_offset = (fragment & IPV4_FRAGMENT_OFFSET) * 8;
	p->fragment_length = p->l4_length;
	p->more_fragments = (fragment & IPV4_MORE_FRAGMENTS) >> 13;
	p->may_fragment = (~fragment & IPV4_DONT_FRAGMENT) >> 14;
	return 0;
}

static __always_inline int parse_ipv6(struct __sk_buff *skb, struct packet *p, __u32 l3)
{
	struct ipv6hdr ip;
	struct {
		__u8 next;
		__u8 length;
		__be16 fragment;
		__be32 id;
	} extension;
	bool fragmented = false;
	__u32 end;
	__u8 next;

	if (load_header(skb, l3, &ip, sizeof(ip)) || ip.version != 6)
		return DROP_MALFORMED;
	__builtin_memcpy(&p->flow.src, &ip.saddr, sizeof(struct addr));
	__builtin_memcpy(&p->flow.dst, &ip.daddr, sizeof(struct addr));
	/* A mapped address would pass for IPv4 in every map. */
	if (!is_ipv6(&p->flow.src) || !is_ipv6(&p->flow.dst))
		return DROP_MALFORMED;
	p->l4 = l3 + sizeof(ip);
	end = ip_end(skb, p->l4, ip.payload_len);

	next = ip.nexthdr;
	for (int seen = 0; !p->fragment_offset; seen++) {
		if (next == IPPROTO_ROUTING || seen > IPV6_EXTENSION_HEADERS)
			return DROP_UNSUPPORTED;
		if (next != IPPROTO_HOPOPTS && next != IPPROTO_DSTOPTS && next != IPPROTO_FRAGMENT)
			break;
		if (bpf_skb_load_bytes(skb, p->l4, &extension, sizeof(extension)))
			return DROP_MALFORMED;
		p->l4 += sizeof(extension);
		if (next != IPPROTO_FRAGMENT) {
			p->l4 += extension.length * 8;
		} else if (fragmented) {
			return DROP_MALFORMED;
		} else {
			fragmented = true;
			p->fragment_id = extension.id;
			p->fragment_offset = bpf_ntohs(extension.fragment) & ~7;
			p->fragment_length = end - p->l4;
			p->more_fragments = bpf_ntohs(extension.fragment) & 1;
		}
		next = extension.next;
	}
	if (end < p->l4)
		return DROP_MALFORMED;
	p->flow.protocol = next;
	p->l4_length = end - p->l4;
	return 0;
}

static __always_inline void classify_icmp(struct packet *p, const struct icmp_header *icmp, bool ipv6)
{
	__u8 type = icmp->type;

	p->flow.icmp_type = type;
	p->flow.icmp_code = icmp->code;
	if (ipv6 ? type == ICMP6_ECHO : type == ICMP4_ECHO || type == ICMP4_TIMESTAMP) {
		p->flow.sport = icmp->id;
	} else if (ipv6 ? type == ICMP6_ECHO_REPLY :
			  type == ICMP4_ECHO_REPLY || type == ICMP4_TIMESTAMP_REPLY) {
		p->flow.dport = icmp->id;
		p->flow.icmp_type = type == ICMP4_ECHO_REPLY ? ICMP4_ECHO : type - 1;
		p->flow.icmp_reply = true;
	} else if (ipv6 ? type < ICMP6_ECHO :
			  type == ICMP4_UNREACHABLE || type == ICMP4_TIME_EXCEEDED ||
				   type == ICMP4_PARAMETER_PROBLEM) {
		p->kind = PACKET_ICMP_ERROR;
	} else if (ipv6 && type == ICMP6_SOLICITATION) {
		p->kind = PACKET_SOLICITATION;
	} else if (ipv6 ? type <= ICMP6_REDIRECT : type == ICMP4_REDIRECT) {
		p->kind = PACKET_LINK_CONTROL;
	}
}

/* Fills a zeroed `p` from the IP header at `l3` and the eight bytes after it, which is all that an
 * ICMP error is sure to quote.
 */
__verified_alone int parse_flow(struct __sk_buff *skb, struct packet *p, __u32 l3, __u32 ipv6)
{
	union {
		struct icmp_header icmp;
		__be16 ports[2];
	} __attribute__((aligned(4))) l4;
	int reason;

	if (!p)
		return DROP_INTERNAL;
	reason = ipv6 ? parse_ipv6(skb, p, l3) : parse_ipv4(skb, p, l3);
	if (reason)
		return reason;
	if (p->fragment_offset) {
		p->kind = PACKET_LATER_FRAGMENT;
		return 0;
	}
	if (!has_ports(p->flow.protocol) && p->flow.protocol != (ipv6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP))
		return 0;
	if (p->l4_length < sizeof(l4) || load_header(skb, p->l4, &l4, sizeof(l4)))
		return DROP_MALFORMED;
	if (has_ports(p->flow.protocol)) {
		p->flow.sport = l4.ports[0];
		p->flow.dport = l4.ports[1];
	} else {
		classify_icmp(p, &l4.icmp, ipv6);
	}
	return 0;
}

/* Returns the length of an IPv4 option, 0 at the end of the list, or a drop reason negated. */
__verified_alone int measure_option(struct __sk_buff *skb, __u32 offset)
{
	__u8 kind, length;

	if (bpf_skb_load_bytes(skb, offset, &kind, sizeof(kind)))
		return -DROP_MALFORMED;
	if (kind == IPOPT_END || kind == IPOPT_NOOP)
		return kind == IPOPT_NOOP;
	/* The destination that the switch would judge is not the last. */
	if (kind == IPOPT_LSRR || kind == IPOPT_SSRR)
		return -DROP_UNSUPPORTED;
	if (bpf_skb_load_bytes(skb, offset + 1, &length, sizeof(length)) || length < 2)
		return -DROP_MALFORMED;
	return length;
}

__verified_alone int check_ipv4_options(struct __sk_buff *skb, __u32 offset, __u32 end)
{
	int length;

	for (int seen = 0; seen < IPV4_OPTION_BYTES && offset < end; seen++) {
		length = measure_option(skb, offset);
		if (length <= 0)
			return -length;
		offset += length;
	}
	return offset > end ? DROP_MALFORMED : 0;
}

static __always_inline int parse_tcp(struct __sk_buff *skb, struct packet *p)
{
	struct tcp_header tcp;
	__u32 length;

	if (load_header(skb, p->l4, &tcp, sizeof(tcp)))
		return DROP_MALFORMED;
	length = (tcp.words >> 4) * 4;
	if (length < sizeof(tcp) || length > p->l4_length)
		return DROP_MALFORMED;
	p->flags = tcp.flags;
	p->seq = bpf_ntohl(tcp.seq);
	p->seq_end = p->seq + p->l4_length - length + (tcp.flags & TCP_FIN) +
		     (tcp.flags & TCP_SYN) / TCP_SYN;
	p->ack = bpf_ntohl(tcp.ack);
	return 0;
}

static __always_inline int parse_sctp(struct __sk_buff *skb, struct packet *p)
{
	const __u32 common_header = 12;
	__u8 chunk;

	if (p->l4_length < common_header)
		return DROP_MALFORMED;
	if (bpf_skb_load_bytes(skb, p->l4 + common_header, &chunk, sizeof(chunk)))
		return 0;
	if (chunk == SCTP_INIT)
		p->flags = TCP_SYN;
	else if (chunk == SCTP_ABORT || chunk == SCTP_SHUTDOWN_COMPLETE)
		p->flags = TCP_RST;
	return 0;
}

/* Fills a zeroed `p` from a whole frame. */
__verified_alone int parse_packet(struct __sk_buff *skb, struct packet *p)
{
	__u32 ipv6 = skb->protocol == bpf_htons(ETH_P_IPV6);
	int reason;

	if (!p)
		return DROP_INTERNAL;
	if ((!ipv6 && skb->protocol != bpf_htons(ETH_P_IP)) || skb->vlan_present)
		return DROP_UNSUPPORTED;
	reason = parse_flow(skb, p, ETH_HLEN, ipv6);
	if (reason)
		return reason;
	if (p->l4 + p->l4_length > skb->len)
		return DROP_MALFORMED;
	if (!ipv6 && p->l4 > ETH_HLEN + sizeof(struct iphdr))
		reason = check_ipv4_options(skb, ETH_HLEN + sizeof(struct iphdr), p->l4);
	if (reason || p->kind != PACKET_PLAIN)
		return reason;
	if (p->flow.protocol == IPPROTO_TCP)
		return parse_tcp(skb, p);
	if (p->flow.protocol == IPPROTO_SCTP)
		return parse_sctp(skb, p);
	return 0;
}
