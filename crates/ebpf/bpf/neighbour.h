/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Answers a Pod's ARP requests and neighbour solicitations.
 *
 * Every neighbour that exists has the gateway's hardware address, and no such packet is ever
 * forwarded. So one Pod cannot poison another's cache, and no cache goes stale when an address
 * moves to a new Pod.
 */
#pragma once

#include "answer.h"

#define ARP_ETHERNET 1
#define ARP_REQUEST 1
#define ARP_REPLY 2

#define ADVERTISE_ROUTER 0x80
#define ADVERTISE_SOLICITED 0x40
#define ADVERTISE_OVERRIDE 0x20
#define OPTION_TARGET_MAC 2

struct arp {
	__be16 hardware;
	__be16 protocol;
	__u8 hardware_length;
	__u8 protocol_length;
	__be16 operation;
	__u8 sender_mac[ETH_ALEN];
	__be32 sender;
	__u8 target_mac[ETH_ALEN];
	__be32 target;
} __attribute__((packed));

struct advertisement {
	__u8 type;
	__u8 code;
	__u16 checksum;
	__u8 flags;
	__u8 zero[3];
	struct addr target;
	__u8 option;
	__u8 option_length; /* in units of eight bytes */
	__u8 mac[ETH_ALEN];
};

/* An answer for a Pod's own address would look to it like a conflict. */
static __always_inline int check_target(const struct addr *target, __u32 link)
{
	const struct pod *pod = pod_at(*target);

	if (pod)
		return pod->ifindex == link ? DROP_NOT_UNICAST : 0;
	return is_gateway(target) ? 0 : DROP_NO_ROUTE;
}

/* Returns the program's verdict. */
__verified_alone int answer_arp(struct __sk_buff *skb)
{
	struct flow flow = { .link = skb->ifindex };
	struct arp arp __attribute__((aligned(8)));
	int reason;

	if (bpf_skb_load_bytes(skb, ETH_HLEN, &arp, sizeof(arp)) ||
	    arp.hardware != bpf_htons(ARP_ETHERNET) || arp.protocol != bpf_htons(ETH_P_IP) ||
	    arp.hardware_length != ETH_ALEN || arp.protocol_length != sizeof(arp.sender))
		return drop(DROP_MALFORMED);
	flow.src = from_ipv4(arp.sender);
	flow.dst = from_ipv4(arp.target);
	if (arp.sender && is_spoofed(&flow))
		return drop(DROP_SPOOFED_SOURCE);
	reason = arp.operation == bpf_htons(ARP_REQUEST) ? check_target(&flow.dst, flow.link) :
							   DROP_NOT_UNICAST;
	if (reason)
		return drop(reason);

	arp.operation = bpf_htons(ARP_REPLY);
	copy_mac(arp.target_mac, arp.sender_mac);
	copy_mac(arp.sender_mac, gateway_mac);
	arp.target = flow.src.word[3];
	arp.sender = flow.dst.word[3];
	if (turn_frame_around(skb) || bpf_skb_store_bytes(skb, ETH_HLEN, &arp, sizeof(arp), 0))
		return drop(DROP_INTERNAL);
	return send_to_pod(skb, flow.link);
}

/* Returns the program's verdict. */
__verified_alone int answer_solicitation(struct __sk_buff *skb, const struct packet *p)
{
	struct advertisement advertisement = {
		.type = ICMP6_ADVERTISEMENT,
		.flags = ADVERTISE_SOLICITED | ADVERTISE_OVERRIDE,
		.option = OPTION_TARGET_MAC,
		.option_length = 1,
	};
	struct answer a = { .protocol = IPPROTO_ICMPV6,
			    .checksum_offset = offsetof(struct advertisement, checksum) };
	const struct addr unspecified = {};
	int reason;

	if (!p || bpf_skb_load_bytes(skb, p->l4 + offsetof(struct advertisement, target), &a.src,
				     sizeof(a.src)))
		return drop(DROP_MALFORMED);
	/* Duplicate address detection wants silence. */
	if (same_addr(&p->flow.src, &unspecified))
		return drop(DROP_NOT_UNICAST);
	/* The kernel confirms a neighbour from its link-local address. */
	if (is_routable(&p->flow.src) && is_spoofed(&p->flow))
		return drop(DROP_SPOOFED_SOURCE);
	reason = is_ipv6(&a.src) ? check_target(&a.src, p->flow.link) : DROP_MALFORMED;
	if (reason)
		return drop(reason);

	advertisement.target = a.src;
	if (is_gateway(&a.src))
		advertisement.flags |= ADVERTISE_ROUTER;
	copy_mac(advertisement.mac, gateway_mac);
	if (store_answer(skb, p, &a, &advertisement, sizeof(advertisement), sizeof(advertisement)) ||
	    finish_answer(skb, p, &a))
		return drop(DROP_INTERNAL);
	return send_to_pod(skb, p->flow.link);
}
