/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The limit on what the programs tell the agent of single packets. */
#pragma once

#include "maps.h"

#define NANOSECONDS 1000000000ULL
#define LOG_BURST_SECONDS 2
#define TOKEN_ATTEMPTS 8

/* A token bucket in one word: the time at which it is full again. */
static __always_inline bool take_token(struct log_budget *budget, __u64 now)
{
	__u64 price, full, later;

	if (!log_rate)
		return false;
	price = NANOSECONDS / log_rate;
	for (int attempt = 0; attempt < TOKEN_ATTEMPTS; attempt++) {
		full = READ_ONCE(budget->full_ns);
		later = (full > now ? full : now) + price;
		if (later - now > LOG_BURST_SECONDS * price * log_rate)
			return false;
		if (__sync_val_compare_and_swap(&budget->full_ns, full, later) == full)
			return true;
	}
	return false;
}
