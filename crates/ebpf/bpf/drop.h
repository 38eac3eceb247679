/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The one way out for a packet that is not forwarded. */
#pragma once

#include <linux/pkt_cls.h>

#include "maps.h"

static __always_inline void count_drop(enum drop_reason reason)
{
	__u64 *count = array_at(&drops, reason);

	if (count)
		*count += 1;
}

static __always_inline int drop(enum drop_reason reason)
{
	count_drop(reason);
	return TC_ACT_SHOT;
}
