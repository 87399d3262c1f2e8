// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Ending the leases of connections that have gone quiet.
//
// Only a program that has a packet can send notes, so the daemon sends one out of
// any door: an order. That needs no access to the maps, so a daemon can also wind
// up the programs of an earlier one. ../sweep.go is the other end, and the two
// must stay understood across releases.
#pragma once

#include "notes.h"

#define ETH_P_ORDER 0x88b5 // set aside for local use
#define ORDER_MAGIC 0x6b33736e

enum order {
	ORDER_BEGIN = 1, // stay on duty, and end each lease that has no permit in force
	ORDER_STOP,	 // end every lease, and then retire
	ORDER_GO_ON,
};

#define DUTY_SECONDS 10

// The notes of this many leases fit a CPU's backlog with room to spare.
#define LEASES_PER_ORDER 64

struct sweep {
	struct __sk_buff *skb;
	__u32 order, told;
};

static long sweep_lease(void *map __attribute__((unused)), void *key __attribute__((unused)), const __u32 *number,
			struct sweep *w)
{
	const struct settings *s = get_settings();
	__u32 slot = *number >> 1;
	struct lease *l = bpf_map_lookup_elem(&leases, &slot);
	struct gap g = {};
	__u64 entry;

	if (!s || !l || *number & 1)
		return 0;
	if (w->order != ORDER_GO_ON) {
		const __u64 now = bpf_jiffies64();

		l->due = !in_force(&l->flows[0].permit, generation(s), now) && !in_force(&l->flows[1].permit, generation(s), now);
	}
	if (!l->due || w->told >= LEASES_PER_ORDER)
		return 0;
	entry = l->entry;
	if (find_gap(l, entry, &g)) {
		w->told++;
		tell(w->skb, s, l, &g);
	} else {
		end_lease(l, slot, entry);
	}
	return 0;
}

// obey returns NEXT if skb is no order. Otherwise the sender gets ENOBUFS as long
// as there are notes that conntrack is not known to have heard.
static __always_inline int obey(struct __sk_buff *skb, const struct settings *s)
{
	struct sweep w = { .skb = skb };
	__be32 words[2];

	// What a pod or a peer has sent has come in somewhere.
	if (skb->protocol != bpf_htons(ETH_P_ORDER) || skb->ingress_ifindex ||
	    bpf_skb_load_bytes(skb, ETH_HLEN, words, sizeof(words)) || words[0] != bpf_htonl(ORDER_MAGIC))
		return NEXT;
	w.order = bpf_ntohl(words[1]);
	if (w.order == ORDER_BEGIN) {
		duty_ends = bpf_jiffies64() + DUTY_SECONDS * s->hz;
	} else if (w.order == ORDER_STOP) {
		duty_ends = 0;
		alarms++;
	}
	bpf_for_each_map_elem(&flows, sweep_lease, &w, 0);
	if (w.told)
		return TC_ACT_SHOT;
	retired = !duty_ends;
	// A redirect to nowhere ends the packet with no error. Under tcx, no verdict does.
	return bpf_redirect(0, 0);
}
