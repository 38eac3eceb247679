/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Sends every fragment of a datagram where its first fragment went.
 *
 * Only the first has the ports. One that overtakes it is copied into a ring, and sent on when the
 * first has been forwarded. A datagram's held fragments form a list, linked by tickets: a ticket
 * names a slot of the ring, and is void once the slot has been reused.
 */
#pragma once

#include "rewrite.h"
#include "route.h"

#define DATAGRAM_SECONDS 5
/* A datagram of 64 kB at IPv4's smallest MTU. */
#define FRAGMENTS_PER_DATAGRAM 128

static __always_inline struct datagram_key datagram_key_of(const struct packet *p)
{
	return (struct datagram_key){ p->flow.src, p->flow.dst, p->fragment_id, p->flow.link };
}

static __always_inline struct datagram *datagram_at(const struct datagram_key *key)
{
	struct datagram *d = bpf_map_lookup_elem(&datagrams, key);
	__u32 now = now_seconds();
	struct datagram fresh = { .expires = now + DATAGRAM_SECONDS };

	if (d && d->expires >= now)
		return d;
	bpf_map_update_elem(&datagrams, key, &fresh, d ? BPF_ANY : BPF_NOEXIST);
	return bpf_map_lookup_elem(&datagrams, key);
}

/* Forgets a datagram once all of it has passed, so that its id can be used again at once. */
static __always_inline void count_fragment(const struct datagram_key *key, struct datagram *d,
					   const struct packet *p)
{
	if (!p->more_fragments)
		d->bytes_total = p->fragment_offset + p->fragment_length;
	if (__sync_add_and_fetch(&d->bytes_seen, p->fragment_length) == d->bytes_total &&
	    d->held == DATAGRAM_ROUTED)
		bpf_map_delete_elem(&datagrams, key);
}

static __always_inline struct held_fragment *fragment_at(__u32 ticket)
{
	return array_at(&fragments, ticket % HELD_FRAGMENTS);
}

/* Returns FRAGMENT_HELD, or 0 if the first fragment has passed on another CPU meanwhile. */
static __always_inline int hold_fragment(struct __sk_buff *skb, struct datagram *d)
{
	struct cursors *cursor = array_at(&cursors, 0);
	__u64 length = skb->len - ETH_HLEN;
	struct held_fragment *slot;
	__u32 ticket, last;

	if (!cursor || !check_length(&length, HELD_FRAGMENT_BYTES))
		return DROP_ORPHAN_FRAGMENT;
	ticket = (__sync_fetch_and_add(&cursor->fragment, 1) & 0x7fffffff) + 1;
	slot = fragment_at(ticket);
	if (!slot)
		return DROP_INTERNAL;
	if (__sync_lock_test_and_set(&slot->ticket, ticket))
		count_drop(DROP_ORPHAN_FRAGMENT);
	slot->length = length;
	if (bpf_skb_load_bytes(skb, ETH_HLEN, slot->bytes, length))
		return DROP_INTERNAL;

	for (int attempt = 0; attempt < 8; attempt++) {
		last = READ_ONCE(d->held);
		if (last == DATAGRAM_ROUTED) {
			slot->ticket = 0;
			return 0;
		}
		slot->next = last;
		if (__sync_val_compare_and_swap(&d->held, last, ticket) == last)
			break;
	}
	return FRAGMENT_HELD;
}

/* Fills `hop` for a fragment that is not the first, or holds it. */
__verified_alone int follow_first_fragment(struct __sk_buff *skb, const struct packet *p,
					   struct hop *hop)
{
	struct datagram_key key;
	struct datagram *d;
	int result = 0;

	if (!p || !hop)
		return DROP_INTERNAL;
	if (is_spoofed(&p->flow))
		return DROP_SPOOFED_SOURCE;
	key = datagram_key_of(p);
	d = datagram_at(&key);
	if (!d)
		return DROP_INTERNAL;
	if (READ_ONCE(d->held) != DATAGRAM_ROUTED)
		result = hold_fragment(skb, d);
	barrier();
	*hop = d->hop;
	count_fragment(&key, d, p);
	return !result && hop->flow.link == LINK_NONE ? DROP_ORPHAN_FRAGMENT : result;
}

/* Records where a first fragment goes. Returns the ticket of a held fragment, or 0. */
__verified_alone __u32 route_datagram(const struct packet *p, const struct hop *hop)
{
	struct datagram_key key;
	struct datagram *d;
	__u32 held;

	if (!p || !hop)
		return 0;
	key = datagram_key_of(p);
	d = datagram_at(&key);
	if (!d)
		return 0;
	d->hop = *hop;
	d->expires = now_seconds() + DATAGRAM_SECONDS;
	held = __sync_lock_test_and_set(&d->held, DATAGRAM_ROUTED);
	if (held == DATAGRAM_ROUTED) {
		/* The id's last datagram lost a fragment. */
		d->bytes_seen = d->bytes_total = 0;
		held = 0;
	}
	count_fragment(&key, d, p);
	return held;
}

/* Voids the fragments that came before a denied first one, and has those after it dropped. They
 * would otherwise follow an allowed datagram with the same id.
 */
static __always_inline void deny_datagram(const struct packet *p, struct hop *hop)
{
	hop->flow.link = LINK_NONE;
	route_datagram(p, hop);
}

/* Puts a held fragment into `skb` and sends a copy. Returns the next ticket, or 0. */
__verified_alone __u32 send_held_fragment(struct __sk_buff *skb, const struct packet *p,
					  const struct hop *hop, __u32 ticket)
{
	struct held_fragment *slot = fragment_at(ticket);
	__u64 length;
	__u32 next;

	if (!slot)
		return 0;
	next = slot->next;
	length = READ_ONCE(slot->length);
	if (!check_length(&length, HELD_FRAGMENT_BYTES) ||
	    bpf_skb_change_tail(skb, ETH_HLEN + length, 0) ||
	    bpf_skb_store_bytes(skb, ETH_HLEN, slot->bytes, length, BPF_F_RECOMPUTE_CSUM))
		return 0;
	/* After the copy, because it shows that the slot was not reused during it. */
	if (__sync_val_compare_and_swap(&slot->ticket, ticket, 0) != ticket || !hop)
		return 0;
	if (rewrite(skb, p, &hop->flow))
		count_drop(DROP_INTERNAL);
	else
		send(skb, p, hop, SEND_COPY);
	return next;
}

/* Sends a rewritten first fragment, and those that came before it. Returns the program's verdict. */
__verified_alone int send_first_fragment(struct __sk_buff *skb, struct packet *p,
					 const struct hop *hop)
{
	__u32 ticket = route_datagram(p, hop);

	if (!ticket || !p)
		return send(skb, p, hop, SEND_PACKET);
	send(skb, p, hop, SEND_COPY);
	p->kind = PACKET_LATER_FRAGMENT;
	for (int sent = 0; ticket && sent < FRAGMENTS_PER_DATAGRAM; sent++)
		ticket = send_held_fragment(skb, p, hop, ticket);
	return TC_ACT_STOLEN;
}
