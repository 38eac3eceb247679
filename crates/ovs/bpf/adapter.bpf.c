/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Moves marks and tunnel addresses in and out of hardware addresses, for the userspace datapath.
 * `src/edge/mod.rs` has the layout. Nothing here decides where a packet goes.
 */
#include <linux/bpf.h>
#include <linux/if_ether.h>
#include <linux/pkt_cls.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define TUNNEL_TTL 64
#define NAME_BITS 40
#define NAME_MASK ((1ULL << NAME_BITS) - 1)
/* The upper byte of an IPv4 address's name. */
#define NAME_IPV4 4ULL
#define LARGEST_NETWORK 0xff
#define MOST_ADDRESSES 65536

struct address {
	__u32 words[4];
};

/* Constants, so that one attachment changes a link's program and all that it goes by. */
const volatile __u32 gateway;
const volatile __u32 gateway_duct;
const volatile __u32 tunnel;
const volatile __u32 tunnel_duct;
const volatile __u32 tunnel_checksum;
const volatile __u64 gateway_mac;
const volatile __u64 port_mac;

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__type(key, struct address);
	__type(value, __u64);
	__uint(max_entries, MOST_ADDRESSES);
	__uint(map_flags, BPF_F_NO_PREALLOC);
} seine_names SEC(".maps");

struct {
	__uint(type, BPF_MAP_TYPE_HASH);
	__type(key, __u64);
	__type(value, struct address);
	__uint(max_entries, MOST_ADDRESSES);
	__uint(map_flags, BPF_F_NO_PREALLOC);
} seine_addresses SEC(".maps");

static __always_inline long load_mac(struct __sk_buff *skb, __u32 offset, __u64 *mac)
{
	__be64 bytes = 0;
	long error = bpf_skb_load_bytes(skb, offset, (__u8 *)&bytes + 2, ETH_ALEN);

	*mac = bpf_be64_to_cpu(bytes);
	return error;
}

static __always_inline long store_macs(struct __sk_buff *skb, __u64 source, __u64 destination)
{
	__be64 bytes[2] = { bpf_cpu_to_be64(destination << 16 | source >> 32),
			    bpf_cpu_to_be64(source << 32) };

	return bpf_skb_store_bytes(skb, 0, bytes, 2 * ETH_ALEN, 0);
}

static __always_inline __u64 name_of(const __u32 *ipv6)
{
	const __u64 *name = bpf_map_lookup_elem(&seine_names, ipv6);

	return name ? *name : 0;
}

SEC("tc")
int from_gateway(struct __sk_buff *skb)
{
	if (store_macs(skb, gateway_mac, skb->mark))
		return TC_ACT_SHOT;
	return bpf_redirect(gateway_duct, 0);
}

SEC("tc")
int to_gateway(struct __sk_buff *skb)
{
	__u64 mark;

	if (load_mac(skb, 0, &mark) || store_macs(skb, port_mac, gateway_mac))
		return TC_ACT_SHOT;
	skb->mark = mark;
	return bpf_redirect(gateway, BPF_F_INGRESS);
}

SEC("tc")
int from_tunnel(struct __sk_buff *skb)
{
	__u64 source = 0, destination = 0;
	struct bpf_tunnel_key key;

	if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), 0)) {
		source = NAME_IPV4 << 32 | key.remote_ipv4;
		destination = NAME_IPV4 << 32 | key.local_ipv4;
	} else if (!bpf_skb_get_tunnel_key(skb, &key, sizeof(key), BPF_F_TUNINFO_IPV6)) {
		source = name_of(key.remote_ipv6);
		destination = name_of(key.local_ipv6);
	} else {
		key.tunnel_id = 0;
	}
	if (key.tunnel_id <= LARGEST_NETWORK)
		destination |= (__u64)key.tunnel_id << NAME_BITS;
	if (store_macs(skb, source, destination))
		return TC_ACT_SHOT;
	return bpf_redirect(tunnel_duct, 0);
}

SEC("tc")
int to_tunnel(struct __sk_buff *skb)
{
	__u64 source, destination, flags;
	struct bpf_tunnel_key key;

	if (!tunnel || load_mac(skb, 0, &destination) || load_mac(skb, ETH_ALEN, &source))
		return TC_ACT_SHOT;
	__builtin_memset(&key, 0, sizeof(key));
	key.tunnel_id = destination >> NAME_BITS;
	key.tunnel_ttl = TUNNEL_TTL;
	source &= NAME_MASK;
	destination &= NAME_MASK;

	if (destination >> 32 == NAME_IPV4 && source >> 32 == NAME_IPV4) {
		key.local_ipv4 = source;
		key.remote_ipv4 = destination;
		flags = tunnel_checksum ? 0 : BPF_F_ZERO_CSUM_TX;
	} else {
		const struct address *local = bpf_map_lookup_elem(&seine_addresses, &source);
		const struct address *remote = bpf_map_lookup_elem(&seine_addresses, &destination);

		if (!local || !remote)
			return TC_ACT_SHOT;
		__builtin_memcpy(key.local_ipv6, local, sizeof(*local));
		__builtin_memcpy(key.remote_ipv6, remote, sizeof(*remote));
		flags = BPF_F_TUNINFO_IPV6;
	}
	/* A tunnel device drops a frame from its own address, which is `port_mac` on every Node. */
	if (store_macs(skb, gateway_mac, gateway_mac) ||
	    bpf_skb_set_tunnel_key(skb, &key, sizeof(key), flags))
		return TC_ACT_SHOT;
	/* It would be misread on the outer packet. */
	skb->mark = 0;
	return bpf_redirect(tunnel, 0);
}

/* For the switch's ports. Its socket has had its copy by now, and the Node's stack gets none. */
SEC("tc")
int discard(struct __sk_buff *skb)
{
	return TC_ACT_STOLEN;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
