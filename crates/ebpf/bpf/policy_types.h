/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The layout of the policy maps. What types.h says of changes holds here too.
 *
 * A Pod's link has a profile for each direction. A peer has a class, which stands for the set of
 * groups that hold it, in each of a few spaces. A profile and a class lead to a table, in which
 * protocol and port lead to the best of the rules that match. So the number of lookups is fixed.
 *
 * Profiles, classes and tables are named by digests of what they stand for. Zero is none.
 */
#pragma once

#include "types.h"

enum policy_direction {
	POLICY_INGRESS,
	POLICY_EGRESS,
};

/* What a key of `policy_index` holds, and what it leads to. Unused fields are zero. */
enum policy_space {
	/* variant: direction. bytes: the Pod's MAC. To a profile. None isolates the Pod. */
	POLICY_SUBJECT = 1,
	/* bytes: the peer's address. To a class. */
	POLICY_HOST,
	/* variant: 4 or 6. bytes: a prefix, the only key that is shorter than POLICY_KEY_BITS. To the
	 * class of all blocks that hold the prefix.
	 */
	POLICY_BLOCK,
	/* variant: protocol. port, bytes: the destination after Service translation. To a class. */
	POLICY_ENDPOINT,
	/* The same, as dialled. */
	POLICY_SERVICE,
	/* bytes: a profile and then a class, in host order. To a table. Class zero is every peer. */
	POLICY_PAIR,
};

enum policy_constant {
	POLICY_KEY_BITS = 160,
	PORT_KEY_BITS = 88,
	/* The profile of a Pod that has no rule in that direction. */
	PROFILE_OPEN = 1,
};

struct policy_key {
	__u32 length;
	__u8 space;
	__u8 variant;
	__be16 port;
	__u8 bytes[16]; /* an address is laid out as `struct addr` */
};

/* `after` holds if `revision` is at most the one in `policy_state`, and `before` until then. So
 * one write commits any number of entries. A program that sees the revision change while it judges
 * starts again, because what the old one used is deleted at once.
 */
struct policy_entry {
	__u64 before;
	__u64 after;
	__u64 revision;
};

/* The one entry of the `policy_state` map. */
struct policy_state {
	__u64 revision;
};

/* A prefix of protocol and port. A table is complete before anything leads to it, and never edited.
 * For ICMP the port is the type, and in a table of source ports the code. For a protocol that has
 * neither, it is zero.
 */
struct port_key {
	__u32 length;
	__u8 table[8]; /* in host order */
	__u8 protocol; /* zero in a table of source ports */
	__u8 port[2];  /* high byte first */
	__u8 zero;
};

/* In the order that breaks a tie. */
enum rule_action {
	RULE_DROP,
	RULE_REJECT,
	RULE_PASS,
	RULE_ALLOW,
};

/* Of two, the lesser by `rank`, `index`, `action` and then `rule` comes first. */
struct verdict {
	__u64 rank;
	__u64 rule; /* zero for no verdict */
	__u32 index;
	__u8 action;
	__u8 log;
	__u8 zero[2];
};

struct port_entry {
	struct verdict tiered;
	struct verdict later; /* of Kubernetes policies and the baseline Tier */
	/* If not zero, a table of source ports. An entry there takes the place of this one. */
	__u64 by_source;
};

/* A value of `rule_counts`, whose key is the rule. The agent adds and removes entries. */
struct rule_counts {
	__u64 connections;
	__u64 packets;
	__u64 bytes;
};
