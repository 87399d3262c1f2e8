// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finding, using and ending the leases of connections.
#pragma once

#include "conntrack.h"
#include "packet.h"

// What a lease has in place of an entry.
#define NO_ENTRY 0
#define ENDING 1

// A handle names one flow of a lease.
struct handle {
	struct lease *lease;
	__u32 slot, dir;
};

static __always_inline bool find_lease(const struct tuple *t, struct handle *h)
{
	const __u32 *found = bpf_map_lookup_elem(&flows, t);
	__u32 number, slot;

	if (!found)
		return false;
	number = *found;
	slot = number >> 1;
	*h = (struct handle){ bpf_map_lookup_elem(&leases, &slot), number >> 1, number & 1 };
	return h->lease;
}

static __always_inline struct flow *flow_of(struct lease *l, __u32 dir)
{
	// The compiler would drop the mask, which the verifier needs.
	asm volatile("" : "+r"(dir));
	return &l->flows[dir & 1];
}

static __always_inline bool in_force(const struct permit *permit, __u32 current, __u64 now)
{
	return permit->generation == current && now < permit->expires;
}

// span is the largest window that a flow can announce.
static __always_inline __u32 span(const struct flow *f)
{
	return 0xffff << f->scale;
}

// advance follows a TCP packet as conntrack would. It refuses one that conntrack
// has to see for itself.
static __always_inline bool advance(struct lease *l, struct flow *f, struct flow *back, const struct packet *p)
{
	const __u32 end = later(p->end, f->place.end);
	const bool in_window = f->place.limit - p->end <= span(back) && back->place.end - p->ack <= span(f);
	// The connection may now go idle, and must not be left on a short timeout.
	const bool ends_hurry = l->hurried && p->ack == back->place.end && back->place.ack == end;
	// Packets that came by no door would reach conntrack with no notes before them.
	const bool both_ways = back->met && back->permit.in;

	if (!in_window || after(end, f->reach) || !p->window || ends_hurry || !both_ways)
		return false;
	f->place.end = end;
	f->place.ack = later(p->ack, f->place.ack);
	back->place.limit = later(p->ack + ((__u32)p->window << f->scale), back->place.limit);
	l->untold++;
	return true;
}

// use_permit copies out the permit that covers a packet, and its tuple after NAT.
// A packet that is refused pauses its flow, so that none overtakes it.
static __always_inline bool use_permit(struct __sk_buff *skb, const struct settings *s, const struct handle *h,
				       const struct packet *p, __u32 ifindex, __u64 now, struct permit *copy,
				       struct tuple *to)
{
	struct lease *l = h->lease;
	const __u64 entry = l->entry;
	const __u32 current = generation(s);
	bool ok = !p->control && eligible(skb, p) && is_alive(entry, h->dir, &p->tuple);
	struct flow *f = flow_of(l, h->dir), *back = flow_of(l, h->dir ^ 1);

	bpf_spin_lock(&l->lock);
	ok = ok && l->entry == entry && !f->paused && f->permit.in == ifindex && in_force(&f->permit, current, now) &&
	     p->size <= f->permit.size && p->ttl > f->permit.hops && (p->tuple.proto != IPPROTO_TCP || advance(l, f, back, p));
	f->met = true;
	if (ok) {
		l->last = h->dir;
		*copy = f->permit;
		reverse(to, &back->tuple);
	} else {
		l->hurried = true;
		f->paused = true;
		back->paused |= p->control;
	}
	bpf_spin_unlock(&l->lock);
	return ok;
}

static __always_inline void forget_flow(const struct flow *f, __u32 slot)
{
	const __u32 *found = bpf_map_lookup_elem(&flows, &f->tuple);

	if (found && *found >> 1 == slot)
		bpf_map_delete_elem(&flows, &f->tuple);
}

// end_lease frees the lease of this entry, unless conntrack has missed packets of it.
static __always_inline void end_lease(struct lease *l, __u32 slot, __u64 entry)
{
	bool ours;

	bpf_spin_lock(&l->lock);
	ours = entry > ENDING && l->entry == entry && !l->untold;
	if (ours)
		l->entry = ENDING;
	bpf_spin_unlock(&l->lock);
	if (!ours)
		return;
	forget_flow(&l->flows[0], slot);
	forget_flow(&l->flows[1], slot);
	l->entry = NO_ENTRY;
}

// begin_lease tries one slot. If that is taken, the next packet tries another.
static __always_inline bool begin_lease(__u64 entry, bool v6, struct handle *h)
{
	__u32 slot = bpf_get_prandom_u32() % MAX_LEASES, number = slot << 1;
	struct lease *l = bpf_map_lookup_elem(&leases, &slot);
	bool ours;

	if (!l)
		return false;
	bpf_spin_lock(&l->lock);
	ours = l->entry == NO_ENTRY;
	if (ours)
		l->entry = ENDING;
	bpf_spin_unlock(&l->lock);
	if (!ours)
		return false;
	__builtin_memset(l->flows, 0, sizeof(l->flows));
	read_tuple(&l->flows[0].tuple, entry, 0, v6);
	read_tuple(&l->flows[1].tuple, entry, 1, v6);
	bpf_spin_lock(&l->lock);
	l->due = false;
	l->entry = entry;
	bpf_spin_unlock(&l->lock);

	ours = !bpf_map_update_elem(&flows, &l->flows[0].tuple, &number, BPF_NOEXIST);
	number++;
	if (!ours || bpf_map_update_elem(&flows, &l->flows[1].tuple, &number, BPF_NOEXIST)) {
		end_lease(l, slot, entry);
		return false;
	}
	h->lease = l;
	h->slot = slot;
	return true;
}
