/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The layout of every map. The agent's Rust types are generated from these.
 *
 * Maps are pinned and outlive the agent, which converts another release's by the names of their
 * fields: docs/ebpf.md says what may change. Padding is explicit and named `zero`, and is zero,
 * because keys are compared as bytes.
 */
#pragma once

#include <linux/types.h>

/* An IPv6 address, or an IPv4 address as ::ffff:a.b.c.d. */
struct addr {
	__be32 word[4];
};

/* A link of the switch is a Pod's ifindex or one of these, which hold if the device is remade. */
#define LINK_NONE 0
#define LINK_GATEWAY 0xffffffff
#define LINK_TUNNEL 0xfffffffe
/* The tunnel too, under the network identifier for Egress. See egress.h. */
#define LINK_EGRESS 0xfffffffd

/* The id of an ICMP echo or timestamp is the source port of the request and the destination port of
 * the reply. The reply has the request's type, and `icmp_reply`. No other message has that, so no
 * other opens a way back.
 */
struct flow {
	struct addr src;
	struct addr dst;
	__be16 sport;
	__be16 dport;
	__u32 link;
	__u8 protocol;
	__u8 icmp_type;
	__u8 icmp_code;
	__u8 icmp_reply;
};

/* A packet as it leaves the switch. */
struct hop {
	struct flow flow;
	struct addr node; /* where the tunnel goes */
	__u8 mac[6];
	__u8 unjudged; /* it gets the mark of that name */
	__u8 zero;
};

/* One end of a connection. */
struct side {
	struct flow flow; /* as its packets arrive, with the link that they arrive on */
	__u32 epoch;	  /* when the connection was last checked against the other maps */
	__u32 sent;	  /* TCP: the sequence number after the last that it sent */
	__u32 acked;	  /* TCP: how much of that the other end acknowledged */
	__u32 asked;	  /* TCP: the other end's last acknowledgement, believable or not */
	__u32 fin;	  /* TCP: the sequence number after its FIN */
	__u8 mac[6];
	__u8 seen;
	__u8 finished; /* TCP: it sent a FIN */
};

#define CLIENT 0
#define SERVER 1

/* The low bits of a slot's `version`. The rest counts the connections that have left the slot. */
enum slot_phase {
	SLOT_FREE,
	SLOT_BUSY,
	SLOT_LIVE,
	SLOT_PHASE_MASK,
};

enum connection_trait {
	TRAIT_SERVICE = 1,	 /* the destination was translated */
	TRAIT_PICKED_UP = 2,	 /* TCP whose handshake we did not see */
	TRAIT_FROM_NODE = 4,	 /* the client is this Node */
	TRAIT_UNJUDGED = 8,	 /* egress policy waits for kube-proxy to translate it */
	TRAIT_COUNTED = 16,	 /* it has met a rule */
	TRAIT_REPEATS_PASS = 32, /* its egress Pass counts it before kube-proxy's translation */
	TRAIT_REPEATS_RULE = 64, /* the same for the deciding egress rule */
};

/* The rules that a connection can meet: at each end a Pass, and then the one that decides. */
enum rule_place {
	RULE_EGRESS_PASS,
	RULE_EGRESS,
	RULE_INGRESS_PASS,
	RULE_INGRESS,
	RULES_MET,
};

struct connection {
	__u32 version;
	__u32 opened;  /* seconds of the monotonic clock */
	__u32 expires; /* the same */
	__u8 traits;
	__u8 established;
	__u8 closed;
	__u8 revoked;  /* see review.h */
	__u64 traffic; /* not yet in `rule_counts`; see tally.h */
	struct addr node; /* the far end of the tunnel, if a side is behind it */
	struct side side[2];
	__u64 rules[RULES_MET];
};

/* The one entry of the `node` map. Arrays have IPv4 first. */
struct node_settings {
	/* Raised after each change to any row, so that connections are reviewed. */
	__u32 epoch;
	__u32 gateway_ifindex;
	__u32 tunnel_ifindex;
	__u32 tunnel_checksum;
	__u32 mtu;
	/* Set while programs with two different connection tables are attached. */
	__u32 moving_connections;
	struct addr gateway[2];
	struct addr transport[2];
	struct addr turnaround[2];
	/* The ClusterIPs that are left to kube-proxy. A mask of zero is none. */
	struct addr kube_proxy_range[2];
	struct addr kube_proxy_mask[2];
};

/* The one entry of the `fast_path` map. See fast_path.h. */
struct fast_path {
	__u32 ifindex; /* the transport link's, or zero if all goes through the tunnel device */
	__be32 kind;   /* the first word of the tunnel's header */
	__be16 port;
	__u8 zero[2];
};

struct pod {
	__u32 ifindex;
	__u8 mac[6];
	__u8 zero[2];
};

struct prefix {
	__u32 length;
	struct addr addr;
};

enum egress_mode {
	EGRESS_OFF,
	EGRESS_STRICT,
	EGRESS_FALLS_BACK, /* a Pod whose exit is unusable leaves as other Pods do */
};

/* The one entry of the `egress_node` map. Arrays have IPv4 first. */
struct egress_settings {
	__u32 mode; /* an `enum egress_mode` */
	struct addr pod_range[2];
	struct addr pod_mask[2];
};

enum egress_constant {
	EXIT_KEY_BITS = 64,
	BLOCK_KEY_BITS = 160,
};

/* A key of `exits`. Its value is the Pod's Egress IP, or zero if the exit is closed. */
struct exit_key {
	__u32 length;
	__u8 mac[6]; /* the Pod's */
	__u8 ipv6;
	__u8 zero;
};

/* A prefix that matches its own family only, even if it is ::/0. */
struct block {
	__u32 length;
	__u32 ipv6;
	struct addr addr;
};

/* An Egress IP that another Node holds has no entry. */
struct egress_ip {
	__u32 mark; /* zero if no Node can hold it */
};

struct frontend {
	struct addr addr;
	__be16 port;
	__u8 protocol;
	__u8 zero;
};

enum service_constant {
	ALIAS_KEY_BITS = 160,
};

/* A key of `aliases`. Its value is the frontend that the alias stands for. */
struct alias_key {
	__u32 length;
	struct frontend frontend;
};

enum service_trait {
	SERVICE_DROPS = 1,	 /* it is silent while it has no endpoint */
	SERVICE_LOCAL = 2,	 /* outside clients get the local endpoints, and keep their addresses */
	SERVICE_LOCAL_DROPS = 4, /* it is silent to those while it has no local endpoint */
	SERVICE_RESTRICTED = 8,	 /* a client must be in one of the sources */
};

/* A NodePort's frontend has its family's unspecified address. */
struct service {
	__u32 revision; /* names the lists, which are never edited in place */
	/* The lengths of three lists, which follow each other in the `endpoints` map. */
	__u32 endpoints;
	__u32 local_endpoints;
	__u32 sources;
	__u32 affinity_seconds;
	__u32 traits;
	struct frontend cluster_ip; /* which may be its own frontend */
};

struct endpoint_key {
	struct frontend frontend;
	__u32 revision;
	__u32 index; /* each list is in ascending order of address, then port */
};

/* Or a range of sources, which has port zero. No two of a list overlap. */
struct endpoint {
	struct addr addr;
	__be16 port;
	__u8 host_bits; /* how many of the address's last bits are free */
	__u8 zero;
};

struct affinity_key {
	struct frontend frontend;
	struct addr client;
};

struct affinity {
	__u64 used_ns;
	struct endpoint endpoint;
	__u8 zero[4];
};

struct datagram_key {
	struct addr src;
	struct addr dst;
	__u32 id;
	__u32 link;
};

struct datagram {
	__u32 held; /* the ticket of the last fragment held back, 0 for none, or DATAGRAM_ROUTED */
	__u32 expires;
	__u32 bytes_seen;
	__u32 bytes_total; /* 0 until the last fragment is seen */
	struct hop hop;
};

#define DATAGRAM_ROUTED 0xffffffff
#define HELD_FRAGMENTS 256
#define HELD_FRAGMENT_BYTES 9216

struct held_fragment {
	__u32 ticket; /* 0 while the slot is empty */
	__u32 next;   /* the ticket of the datagram's fragment before this one */
	__u32 length;
	__u8 bytes[HELD_FRAGMENT_BYTES]; /* from the IP header on */
};

/* Where the next entry goes in the two rings. */
struct cursors {
	__u32 connection;
	__u32 fragment;
};

/* A record of `events`: a packet that met a rule with logging on. */
struct event {
	__u64 at_ns; /* of the monotonic clock */
	__u64 rule;
	struct addr src;
	struct addr dst;
	__be16 sport;
	__be16 dport;
	__u32 length;
	__u8 subject[6]; /* the Pod's MAC */
	__u8 protocol;
	__u8 zero;
};

/* A record of `sightings`. See watch.h. */
struct sighting {
	__u64 at_ns; /* of the monotonic clock */
	__u64 egress_rule;
	__u64 ingress_rule;
	struct addr src;
	struct addr dst;
	struct addr server; /* `dst` after Service translation */
	__be16 sport;
	__be16 dport;
	__be16 server_port;
	__u8 protocol;
	__u8 reason; /* an `enum drop_reason`, or zero if it was forwarded */
	__u8 refused;
	__u8 zero[7];
};

/* The one entry of the `log_budget` map, and of `watch_budget`. */
struct log_budget {
	__u64 full_ns;
	__u64 lost;
};

#define HANDOVER_BITS 10

/* The egress rules that a connection met on its way to kube-proxy. */
struct handover {
	__u64 client; /* a hash of its address, port and protocol */
	__u64 pass;
	__u64 rule;
};

/* Indexes of the `drops` map, so new ones go last. Functions return 0 or one of these. */
enum drop_reason {
	DROP_MALFORMED = 1,
	DROP_UNSUPPORTED,
	DROP_NOT_UNICAST,
	DROP_SPOOFED_SOURCE,
	DROP_UNKNOWN_TUNNEL_PEER,
	DROP_NO_ROUTE,
	DROP_NO_ENDPOINT,
	DROP_NO_CONNECTION,
	DROP_TABLE_FULL,
	DROP_NO_SOURCE_PORT,
	DROP_ORPHAN_FRAGMENT,
	DROP_INTERNAL,
	DROP_TOO_BIG,
	DROP_EGRESS_POLICY,
	DROP_INGRESS_POLICY,
	DROP_POLICY_MISSING,
	DROP_NO_EGRESS_OWNER,
	DROP_SOURCE_NOT_ALLOWED,
};

#define DROP_REASON_ROOM 64
