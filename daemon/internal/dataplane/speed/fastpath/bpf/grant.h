// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Granting permits, on the evidence of packets that the kernel lets out.
#pragma once

#include "lease.h"
#include "vxlan.h"

// A flow earns a lease with this many packets in a second. For fewer, beginning
// and ending it would cost more than it saves.
#define BUSY_PACKETS 8

// Conntrack is told of one window at a time. Under this scale that is too often.
#define LEAST_SCALE 4

static __always_inline bool is_busy(const struct settings *s, const struct tuple *t, __u64 now)
{
	const __u32 flow = (sum_addrs(t) * 65599 + t->ports + t->proto) * 2654435761;
	const __u32 index = flow / (0x100000000 / MAX_TALLIES);
	struct tally *tally = bpf_map_lookup_elem(&tallies, &index);

	if (!tally)
		return false;
	if (tally->flow != flow || now >= tally->until)
		*tally = (struct tally){ .until = now + s->hz, .flow = flow };
	return ++tally->packets >= BUSY_PACKETS;
}

static __always_inline bool is_direct(const struct addr *a, bool v6)
{
	struct prefix key = { 8 * (sizeof(key) - sizeof(key.bits)), v6, *a };

	return bpf_map_lookup_elem(&direct, &key);
}

// explains reports whether conntrack's entry accounts for all that became of a
// packet, whose answer would have this tuple.
static __always_inline bool explains(__u64 entry, __u32 dir, __u32 status, const struct tuple *answer, bool from_uplink)
{
	struct tuple t;

	// A helper has to see every packet, and notes would not find their zone.
	if ((status & (CT_SEEN_REPLY | CT_HELPER | CT_SEQ_ADJUST | CT_OFFLOAD)) != CT_SEEN_REPLY || has_zone(entry) ||
	    !is_alive(entry, dir ^ 1, answer))
		return false;
	read_tuple(&t, entry, dir, answer->v6);
	if (from_uplink && !is_direct(&t.src, t.v6))
		return false;
	// Something that translates addresses without being NAT, such as IPVS, has to see them too.
	if (!(status & (dir ? CT_DST_NAT : CT_SRC_NAT)) && (!same_addr(&t.src, &answer->dst) || t.sport != answer->dport))
		return false;
	return status & (dir ? CT_SRC_NAT : CT_DST_NAT) || (same_addr(&t.dst, &answer->src) && t.dport == answer->sport);
}

// entrance returns the door by which a packet with this tag came in, or NULL.
static __always_inline const struct door *entrance(struct __sk_buff *skb, const struct settings *s, __u32 tag)
{
	const struct door *in = bpf_map_lookup_elem(&doors, &tag);

	if (!in || in->kind == KIND_NONE)
		return NULL;
	// A pod's packet is received a second time, by the bridge, to be routed.
	if (skb->ingress_ifindex == in->ifindex || (in->kind == KIND_POD && skb->ingress_ifindex == s->bridge))
		return in;
	return NULL;
}

// is_exit reports whether the rest of a packet's flow may leave as it does.
static __always_inline bool is_exit(struct __sk_buff *skb, const struct packet *p, const enum kind kind)
{
	__u64 mac = mac_number(p->macs.dst);
	__u32 ifindex = skb->ifindex, *port;

	if (!bpf_map_lookup_elem(&tags, &ifindex))
		return false;
	if (kind == KIND_UPLINK)
		return is_direct(&p->tuple.dst, p->tuple.v6);
	// The bridge floods a frame for a MAC that it has forgotten.
	return kind != KIND_POD || ((port = bpf_map_lookup_elem(&stations, &mac)) && *port == ifindex);
}

// learn takes over what conntrack knows of one flow. Under the lease's lock.
static __always_inline void learn(struct lease *l, const struct ct_tcp *tcp, const __u32 dir)
{
	struct place known = { tcp->seen[dir].end, tcp->seen[dir].limit, tcp->seen[dir].ack };
	struct flow *f = &l->flows[dir];

	f->scale = tcp->seen[dir].scale;
	f->reach = known.end + (0xffff << tcp->seen[!dir].scale);
	if (l->untold)
		known = (struct place){ later(known.end, f->place.end), later(known.limit, f->place.limit),
					later(known.ack, f->place.ack) };
	f->place = known;
}

// grant gives a permit to the flow of a packet that the kernel is sending out of
// a door of the given kind.
static OWN_FRAME void grant(struct __sk_buff *skb, const struct settings *s, const struct packet *p, __u32 tag,
			    enum kind kind)
{
	const __u32 current = generation(s);
	const __u64 now = bpf_jiffies64();
	__u64 entry, expires = now + s->hz;
	const struct door *in;
	struct ct_tcp tcp = {};
	struct handle h = {};
	__u32 dir, status, far;
	struct permit permit;
	struct flow *f;

	need_known_layout();
	if (p->control || now >= duty_ends)
		return;
	{
		struct tuple answer;

		reverse(&answer, &p->tuple);
		if (!find_lease(&answer, &h) && !is_busy(s, &p->tuple, now))
			return;
		in = entrance(skb, s, tag);
		if (!in || (in->kind != KIND_POD && kind != KIND_POD) || !is_exit(skb, p, kind) || !(entry = entry_of(skb, &dir)))
			return;
		status = read_status(entry);
		if (!explains(entry, dir, status, &answer, in->kind == KIND_UPLINK))
			return;
	}
	if (p->tuple.proto == IPPROTO_TCP) {
		read_tcp(&tcp, entry);
		if (tcp.state != CT_TCP_ESTABLISHED || tcp.seen[0].scale < LEAST_SCALE || tcp.seen[1].scale < LEAST_SCALE)
			return;
	} else if (!(status & CT_ASSURED)) {
		const __u64 stream = stream_from(entry);

		if (stream < expires)
			expires = stream;
	}
	if (!h.lease && !begin_lease(entry, p->tuple.v6, &h))
		return;

	far = kind == KIND_POD ? in->kind : kind;
	permit = (struct permit){
		.expires = expires,
		.generation = current,
		.in = in->ifindex,
		.macs = p->macs,
		.out = { skb->ifindex, kind },
		.size = kind != KIND_TUNNEL || gets_out(s, p, skb->ifindex, now) ? covered(p->size) : SMALL_PACKET,
		.hops = far != KIND_POD || skb->ingress_ifindex == s->bridge,
		.counter = far == KIND_POD ? COUNT_LOCAL : far == KIND_TUNNEL ? COUNT_VXLAN : COUNT_DIRECT,
	};
	f = flow_of(h.lease, dir);
	bpf_spin_lock(&h.lease->lock);
	if (h.lease->entry == entry) {
		learn(h.lease, &tcp, 0);
		learn(h.lease, &tcp, 1);
		h.lease->hurried = is_hurried(&tcp);
		h.lease->due = false;
		// The largest packet of the last second counts.
		if (in_force(&f->permit, current, now) && f->permit.size > permit.size && f->permit.out.ifindex == permit.out.ifindex) {
			permit.size = f->permit.size;
			permit.expires = f->permit.expires;
		}
		f->permit = permit;
		f->paused = false;
	}
	bpf_spin_unlock(&h.lease->lock);
	count(COUNT_PERMITS);
}
