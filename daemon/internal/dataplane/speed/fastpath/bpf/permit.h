// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Granting, finding and ending the permits of flows.
#pragma once

#include "packet.h"

// The parts of conntrack that are read here. The loader fits the offsets to
// the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
union nf_inet_addr {
	__u32 all[4];
};
union nf_conntrack_man_proto {
	__be16 all;
};
struct nf_conntrack_man {
	union nf_inet_addr u3;
	union nf_conntrack_man_proto u;
};
struct nf_conntrack_tuple {
	struct nf_conntrack_man src;
	struct {
		union nf_inet_addr u3;
		union {
			__be16 all;
		} u;
	} dst;
};
struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};
struct ip_ct_tcp {
	__u8 state;
};
union nf_conntrack_proto {
	struct ip_ct_tcp tcp;
};
struct nf_conn {
	struct nf_conntrack_tuple_hash tuplehash[2];
	unsigned long status;
	union nf_conntrack_proto proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
	__s32 netns_id;
	__s32 error;
	__u8 l4proto;
	__u8 dir;
	__u8 reserved[2];
};

extern struct nf_conn *bpf_skb_ct_lookup(struct __sk_buff *, struct bpf_sock_tuple *, __u32, struct bpf_ct_opts *,
					 __u32) __ksym;
extern int bpf_ct_change_timeout(struct nf_conn *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

#define CT_SEEN_REPLY (1 << 1)
#define CT_SRC_NAT (1 << 4)
#define CT_DST_NAT (1 << 5)
#define CT_SEQ_ADJUST (1 << 6)
#define CT_DYING (1 << 9)
#define CT_HELPER (1 << 13)
#define CT_TCP_ESTABLISHED 3
#define CT_DIR_REPLY 1

static __always_inline __u32 owner_of(const struct flow *f)
{
	return f->ifindex + fold(sum_words(&f->tuple, 8)) * 65537 + f->tuple.ports * 31;
}

// find_permit copies out the flow's permit, if it has one in force.
static __always_inline bool find_permit(const struct settings *s, const struct flow *f, __u64 now, struct permit *copy)
{
	struct permit *l = bpf_map_lookup_elem(&permits, f);

	if (!l)
		return false;
	*copy = *l;
	// An LRU map reuses an entry at once, even while another CPU reads it.
	// The owner is written first, so a copy that was overtaken shows here.
	asm volatile("" ::: "memory");
	return *(volatile __u32 *)&l->owner == owner_of(f) && copy->generation == s->generation && now < copy->expires;
}

// end_permit looks first: a deletion takes a lock even when it finds nothing.
static __always_inline void end_permit(const struct flow *f)
{
	if (bpf_map_lookup_elem(&permits, f))
		bpf_map_delete_elem(&permits, f);
}

static __always_inline void reverse(struct tuple *r, const struct tuple *t)
{
	*r = *t;
	r->src = t->dst;
	r->dst = t->src;
	r->sport = t->dport;
	r->dport = t->sport;
}

static __always_inline bool is_direct(const struct addr *a, bool v6)
{
	struct prefix key = { 8 * (sizeof(key) - sizeof(key.bits)), v6, *a };

	return bpf_map_lookup_elem(&direct, &key);
}

// find_connection looks up the connection that expects a packet with tuple t.
static __always_inline struct nf_conn *find_connection(struct __sk_buff *skb, const struct tuple *t, bool *is_reply)
{
	struct bpf_ct_opts opts = { .netns_id = BPF_F_CURRENT_NETNS, .l4proto = t->proto };
	struct bpf_sock_tuple key;
	struct nf_conn *ct;

	__builtin_memcpy(&key, t, sizeof(key.ipv6));
	if (t->v6) {
		ct = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv6), &opts, sizeof(opts));
	} else {
		key.ipv4.daddr = t->dst.w[0];
		key.ipv4.sport = t->sport;
		key.ipv4.dport = t->dport;
		ct = bpf_skb_ct_lookup(skb, &key, sizeof(key.ipv4), &opts, sizeof(opts));
	}
	*is_reply = opts.dir == CT_DIR_REPLY;
	return ct;
}

static __always_inline void read_tuple(struct tuple *t, const struct nf_conntrack_tuple *ct)
{
	t->src = (struct addr){ { ct->src.u3.all[0], ct->src.u3.all[1], ct->src.u3.all[2], ct->src.u3.all[3] } };
	t->dst = (struct addr){ { ct->dst.u3.all[0], ct->dst.u3.all[1], ct->dst.u3.all[2], ct->dst.u3.all[3] } };
	t->sport = ct->src.u.all;
	t->dport = ct->dst.u.all;
}

// approved asks conntrack about a packet that has got through netfilter. On
// entry t is the tuple of its answer; on success, its own before NAT.
static __always_inline bool approved(struct __sk_buff *skb, const struct settings *s, const struct packet *p,
				     bool from_uplink, struct tuple *t)
{
	bool original, ok = true;
	struct nf_conn *ct = find_connection(skb, t, &original);
	__u32 status;

	if (!ct)
		return false;
	status = ct->status;
	if (original)
		read_tuple(t, &ct->tuplehash[0].tuple);
	else
		read_tuple(t, &ct->tuplehash[1].tuple);
	if (from_uplink && !is_direct(&t->src, t->v6)) {
		ok = false;
	} else if (t->proto == IPPROTO_TCP) {
		ok = ct->proto.tcp.state == CT_TCP_ESTABLISHED;
		// Conntrack sees data without its ACK, and would forget an idle
		// connection and its NAT after five minutes. Nor can it tell that a
		// RST is in the window, and would keep the connection.
		if (ok)
			bpf_ct_change_timeout(ct, p->control & TCP_RST ? s->close_ms : s->established_ms);
	}
	bpf_ct_release(ct);

	// A helper has to see every packet.
	if (!ok || (status & (CT_SEEN_REPLY | CT_DYING | CT_HELPER | CT_SEQ_ADJUST)) != CT_SEEN_REPLY)
		return false;
	// So has whatever translates addresses without being NAT, such as IPVS.
	if (!(status & (original ? CT_SRC_NAT : CT_DST_NAT)) &&
	    (!same_addr(&t->src, &p->tuple.src) || t->sport != p->tuple.sport))
		return false;
	return status & (original ? CT_DST_NAT : CT_SRC_NAT) ||
	       (same_addr(&t->dst, &p->tuple.dst) && t->dport == p->tuple.dport);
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

// grant gives a permit to the flow of a packet that the kernel is sending out of
// a door of the given kind.
static __always_inline void grant(struct __sk_buff *skb, const struct settings *s, const struct packet *p, __u32 tag,
				  const enum kind kind)
{
	const struct door *in = entrance(skb, s, tag);
	__u32 ifindex = skb->ifindex;
	struct permit l;
	struct flow f;
	__u32 far;

	if (!in || (in->kind != KIND_POD && kind != KIND_POD) || !bpf_map_lookup_elem(&tags, &ifindex))
		return;
	if (kind == KIND_UPLINK && !is_direct(&p->tuple.dst, p->tuple.v6))
		return;

	reverse(&f.tuple, &p->tuple);
	if (p->control) {
		// Conntrack must see the answer too.
		f.ifindex = ifindex;
		end_permit(&f);
		if (!(p->control & TCP_RST))
			return;
	}
	if (!approved(skb, s, p, in->kind == KIND_UPLINK, &f.tuple) || p->control)
		return;
	if (kind == KIND_POD) {
		// The bridge floods a frame for a MAC that it has forgotten.
		__u64 mac = mac_number(p->macs.dst);
		__u32 *port = bpf_map_lookup_elem(&stations, &mac);

		if (!port || *port != ifindex)
			return;
	}

	f.ifindex = in->ifindex;
	far = kind == KIND_POD ? in->kind : kind;
	l = (struct permit){
		.owner = owner_of(&f),
		.generation = s->generation,
		.expires = bpf_ktime_get_coarse_ns() + PERMIT_NS,
		.to = p->tuple,
		.macs = p->macs,
		.out = { ifindex, kind },
		.size = covered(p->size),
		.hops = far != KIND_POD || skb->ingress_ifindex == s->bridge,
		.counter = far == KIND_POD ? COUNT_LOCAL : far == KIND_TUNNEL ? COUNT_VXLAN : COUNT_DIRECT,
	};
	if (!bpf_map_update_elem(&permits, &f, &l, BPF_ANY))
		count(COUNT_PERMITS);
}
