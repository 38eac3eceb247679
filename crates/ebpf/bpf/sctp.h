/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* SCTP's CRC32c. It is corrected for new ports without reading the rest of the packet.
 *
 * A CRC is linear: the change to it is the CRC of the change, which here is four bytes followed by
 * zeros. That is those bytes, as a polynomial, times x^(8 * length).
 */
#pragma once

#include "packet.h"

#define SCTP_CHECKSUM_OFFSET 8
/* Polynomials are reflected: the top bit is x^0. */
#define CRC32C_POLYNOMIAL 0x82f63b78
#define CRC32C_X8 (1 << 23)
#define CRC32C_X32 CRC32C_POLYNOMIAL

__verified_alone __u32 crc32c_multiply(__u32 a, __u32 b)
{
	__u32 product = 0;

	for (int i = 0; i < 32; i++) {
		product ^= b & (__u32)((__s32)a >> 31);
		a <<= 1;
		b = b >> 1 ^ (CRC32C_POLYNOMIAL & (__u32)((__s32)(b << 31) >> 31));
	}
	return product;
}

static __always_inline __u32 little_endian(__u32 value)
{
	return __builtin_bswap32(bpf_htonl(value));
}

/* Of a whole packet of a few words, as its header holds it. */
static __always_inline __u32 sctp_checksum(const __u32 *words, const int count)
{
	__u32 crc = ~0;

#pragma unroll
	for (int i = 0; i < count; i++)
		crc = crc32c_multiply(crc ^ little_endian(words[i]), CRC32C_X32);
	return little_endian(~crc);
}

__verified_alone int correct_sctp_checksum(struct __sk_buff *skb, const struct packet *p, __be32 ports)
{
	__u32 change, checksum, power = CRC32C_X8;

	if (!p || bpf_skb_load_bytes(skb, p->l4 + SCTP_CHECKSUM_OFFSET, &checksum, sizeof(checksum)))
		return DROP_INTERNAL;
	/* Zero is a checksum left to the device, which computes it after us. */
	if (!checksum)
		return 0;
	/* The length of the whole is not known yet. SCTP splits its own messages, so this is rare. */
	if (p->more_fragments)
		return DROP_UNSUPPORTED;

	change = little_endian(ports ^ ports_of(&p->flow));
	for (int bit = 0; bit < 16; bit++) {
		if (READ_ONCE(p->l4_length) >> bit & 1)
			change = crc32c_multiply(change, power);
		power = crc32c_multiply(power, power);
	}
	checksum ^= little_endian(change);
	return bpf_skb_store_bytes(skb, p->l4 + SCTP_CHECKSUM_OFFSET, &checksum, sizeof(checksum),
				   BPF_F_RECOMPUTE_CSUM) ?
		       DROP_INTERNAL :
		       0;
}
