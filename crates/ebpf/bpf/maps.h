/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The maps, and the constants that the agent sets before it loads the programs. */
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "policy_types.h"
#include "types.h"

/* A global function is verified once and alone, which keeps loops around it cheap to verify. In
 * return it must treat each pointer argument as possibly null, and on Linux 6.1 must copy what one
 * points to before using it as a map's key.
 *
 * The frames of a chain of calls share 512 bytes, and Linux 6.1 rounds each up to 32. So steps that
 * need room are functions that are called one after the other, and not one from the other.
 */
#define __verified_alone __noinline

#define READ_ONCE(field) (*(volatile typeof(field) *)&(field))

const volatile __u32 connection_capacity = 1;
const volatile __u32 tcp_idle_seconds;
const volatile __u32 udp_idle_seconds;
const volatile __u32 tunnel_vni;
const volatile __u32 egress_vni;
const volatile __u32 from_node_mark;
const volatile __u32 unjudged_mark;
const volatile __u32 egress_reply_mark;
const volatile __u32 log_rate;
const volatile __u8 gateway_mac[6];
const volatile __u8 port_mac[6];

#define MAP(name, kind, key_type, value_type, entries, flags) \
	struct {                                              \
		__uint(type, BPF_MAP_TYPE_##kind);            \
		__type(key, key_type);                        \
		__type(value, value_type);                    \
		__uint(max_entries, entries);                 \
		__uint(map_flags, flags);                     \
	} name SEC(".maps")

#define SET_BY_AGENT 1

/* Written by the agent. */
MAP(node, ARRAY, __u32, struct node_settings, 1, 0);
MAP(egress_node, ARRAY, __u32, struct egress_settings, 1, 0);
MAP(watched, ARRAY, __u32, __u32, 1, 0);
MAP(fast_path, ARRAY, __u32, struct fast_path, 1, 0);
MAP(pods, HASH, struct addr, struct pod, 8192, BPF_F_NO_PREALLOC);
MAP(peers, LPM_TRIE, struct prefix, struct addr, 65536, BPF_F_NO_PREALLOC);
MAP(peer_nodes, HASH, struct addr, __u8, 32768, BPF_F_NO_PREALLOC);
MAP(services, HASH, struct frontend, struct service, SET_BY_AGENT, BPF_F_NO_PREALLOC);
MAP(endpoints, HASH, struct endpoint_key, struct endpoint, SET_BY_AGENT, BPF_F_NO_PREALLOC);
/* Tries take no memory while they are empty, and these have room for every alias and address. */
MAP(aliases, LPM_TRIE, struct alias_key, struct frontend, 1 << 22, BPF_F_NO_PREALLOC);
MAP(node_addresses, LPM_TRIE, struct block, __u8, 1 << 20, BPF_F_NO_PREALLOC);
/* The agent holds these to `ebpf.maxPolicyEntries`, and an entry costs nothing until it is made.
 * They are tries because a program can miss a hash map's entry while it is being replaced.
 */
#define POLICY_ROOM (1 << 26)
MAP(policy_index, LPM_TRIE, struct policy_key, struct policy_entry, POLICY_ROOM, BPF_F_NO_PREALLOC);
MAP(policy_ports, LPM_TRIE, struct port_key, struct port_entry, POLICY_ROOM, BPF_F_NO_PREALLOC);
MAP(policy_state, ARRAY, __u32, struct policy_state, 1, 0);
/* Tries for the same reasons: a missed exit would let a packet leave under the Node's address. */
MAP(exits, LPM_TRIE, struct exit_key, struct addr, 65536, BPF_F_NO_PREALLOC);
MAP(egress_ips, LPM_TRIE, struct block, struct egress_ip, 1 << 20, BPF_F_NO_PREALLOC);
MAP(exemptions, LPM_TRIE, struct block, __u8, 1 << 20, BPF_F_NO_PREALLOC);

/* Written by the programs. */
MAP(rule_counts, HASH, __u64, struct rule_counts, 131072, BPF_F_NO_PREALLOC);
MAP(connections, ARRAY, __u32, struct connection, SET_BY_AGENT, 0);
MAP(flows, HASH, struct flow, __u32, SET_BY_AGENT, BPF_F_NO_PREALLOC);
MAP(affinities, LRU_HASH, struct affinity_key, struct affinity, 65536, 0);
MAP(datagrams, LRU_HASH, struct datagram_key, struct datagram, SET_BY_AGENT, 0);
MAP(fragments, ARRAY, __u32, struct held_fragment, HELD_FRAGMENTS, 0);
MAP(cursors, ARRAY, __u32, struct cursors, 1, 0);
MAP(drops, PERCPU_ARRAY, __u32, __u64, DROP_REASON_ROOM, 0);
MAP(handovers, ARRAY, __u32, struct handover, 1 << HANDOVER_BITS, 0);
MAP(log_budget, ARRAY, __u32, struct log_budget, 1, 0);
MAP(watch_budget, ARRAY, __u32, struct log_budget, 1, 0);

/* Room for 7,281 events. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 512 << 10);
} events SEC(".maps");

/* Apart from the log's events, which these must not crowd out. Room for 2,730. */
struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 256 << 10);
} sightings SEC(".maps");

/* No map has these types, so nothing else puts them into the object for the agent. */
const enum drop_reason *const shared_drop_reason;
const enum slot_phase *const shared_slot_phase;
const enum connection_trait *const shared_connection_trait;
const enum rule_place *const shared_rule_place;
const enum egress_mode *const shared_egress_mode;
const enum egress_constant *const shared_egress_constant;
const enum service_trait *const shared_service_trait;
const enum service_constant *const shared_service_constant;
const struct event *const shared_event;
const struct sighting *const shared_sighting;
const enum policy_direction *const shared_policy_direction;
const enum policy_space *const shared_policy_space;
const enum policy_constant *const shared_policy_constant;
const enum rule_action *const shared_rule_action;

static __always_inline void *array_at(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

static __always_inline __u32 now_seconds(void)
{
	return bpf_ktime_get_coarse_ns() / 1000000000;
}
