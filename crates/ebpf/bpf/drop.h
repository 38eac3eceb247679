/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* The one way out for a packet that is not forwarded. */
#pragma once

#include <linux/pkt_cls.h>

#include "maps.h"

/* What else can become of a packet. These share a return value with `enum drop_reason`. */
#define UNTRACKED (-1)
#define TRANSLATED (-2)
#define IN_DOUBT (-3)
#define FRAGMENT_HELD (-4)
#define REFUSE_EMPTY_SERVICE (-5)
#define REFUSE_LOST_CONNECTION (-6)
#define REJECT_EGRESS (-7)
#define REJECT_INGRESS (-8)
#define CAPTURED (-9)

static __always_inline bool is_denial(int result)
{
	return result == DROP_EGRESS_POLICY || result == DROP_INGRESS_POLICY ||
	       result == DROP_POLICY_MISSING || result == DROP_NO_EGRESS_OWNER ||
	       result == DROP_SOURCE_NOT_ALLOWED || result == REJECT_EGRESS ||
	       result == REJECT_INGRESS;
}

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
