// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Adding and removing VXLAN headers in place of the tunnel device.
//
// The outer headers are copied from a packet that the kernel sent to the same
// peer in the last second, and a peer's packets are opened only if the kernel
// accepted one in the last second. Whatever is declined here goes through the
// device.
#pragma once

#include "packet.h"

// Newer than the oldest headers that this builds with. A kernel that does not
// know one of them answers EINVAL and leaves the packet alone.
#define DECAP_L3_IPV4 (1ULL << 7)
#define DECAP_L3_IPV6 (1ULL << 8)
#define DECAP_L4_UDP (1ULL << 9)

#define KEEP_OFFLOADS (BPF_F_ADJ_ROOM_FIXED_GSO | BPF_F_ADJ_ROOM_NO_CSUM_RESET)
#define VXLAN_HAS_VNI bpf_htonl(1 << 27)

// The self-check's packets go from the first port to the second.
#define TRIAL_PORT bpf_htons(10)
#define DISCARD_PORT bpf_htons(9)

struct vxlan_header {
	__be32 flags, vni;
};

// What lies between the outer and the inner IP header.
struct envelope {
	struct udphdr udp;
	struct vxlan_header vxlan;
	struct macs macs;
	__be16 proto;
	__u16 zero; // not sent: it completes the last word, for the checksum
};

static __always_inline __u32 overhead(bool v6)
{
	return ip_header_len(v6) + offsetof(struct envelope, zero);
}

static __always_inline struct vtep *find_vtep(const __u8 *mac, bool v6)
{
	__u64 key = mac_number(mac) | (__u64)v6 << 48; // a struct vtep_key

	return bpf_map_lookup_elem(&vteps, &key);
}

// gets_out reports whether the tunnel with this ifindex is known to carry a packet
// as large as p. If it does not, only the kernel's path tells the sender.
static __always_inline bool gets_out(const struct settings *s, const struct packet *p, __u32 ifindex, __u64 now)
{
	const struct vtep *v = find_vtep(p->macs.dst, ifindex == s->tunnels[1].ifindex);

	// Past an uplink that is no door, nothing can be known.
	if (!v || !bpf_map_lookup_elem(&tags, &v->uplink))
		return true;
	return now < v->out_expires && v->generation == generation(s) && p->size <= v->size;
}

// parse_inner reads what outer carries, if it is a packet of tunnel t.
static __always_inline bool parse_inner(struct __sk_buff *skb, const struct tunnel *t, const struct packet *outer,
					struct packet *inner, const bool v6)
{
	struct vxlan_header *h;

	if (!t->ifindex || outer->tuple.proto != IPPROTO_UDP || outer->tuple.dport != t->port)
		return false;
	h = header(skb, ETH_HLEN + ip_header_len(v6) + sizeof(struct udphdr), sizeof(*h));
	return h && h->flags == VXLAN_HAS_VNI && h->vni == t->vni && parse(skb, overhead(v6), inner) &&
	       eligible(skb, inner);
}

// remember_outer renews the outgoing permit of a peer from a packet that the
// kernel has encapsulated, filtered and routed.
static OWN_FRAME void remember_outer(struct __sk_buff *skb, const struct settings *s, const struct packet *outer)
{
	const bool v6 = outer->tuple.v6;
	const __u32 current = generation(s);
	struct packet inner;
	struct vtep *v;
	__u64 now;

	if (!(v6 ? parse_inner(skb, &s->tunnels[1], outer, &inner, true) : parse_inner(skb, &s->tunnels[0], outer, &inner, false)))
		return;
	v = find_vtep(inner.macs.dst, v6);
	if (!v || !same_addr(&v->remote, &outer->tuple.dst))
		return;
	now = bpf_jiffies64();
	if (now >= duty_ends || (now < v->out_expires && v->generation == current && inner.size <= v->size))
		return;
	v->uplink = skb->ifindex;
	v->local = outer->tuple.src;
	v->macs = outer->macs;
	v->ttl = outer->ttl;
	v->dscp = outer->tos & ~ECN_MASK;
	v->frag_off = outer->frag_off;
	v->size = covered(inner.size);
	asm volatile("" ::: "memory");
	v->generation = current;
	v->out_expires = now + s->hz;
}

// outer_checksum is UDP's checksum over IPv6. It reads no payload: the inner
// checksum makes the segment add up to the complement of its pseudo-header.
static __always_inline __u16 outer_checksum(struct __sk_buff *skb, const struct packet *p, const struct ipv6hdr *ip,
					    const struct envelope *e)
{
	const __u16 segment_len = p->len - ip_header_len(p->tuple.v6);
	__u64 sum = sum_words(&ip->saddr, 8) + e->udp.len + bpf_htons(IPPROTO_UDP) + sum_words(e, sizeof(*e) / 4);
	void *inner;

	if (p->tuple.v6) {
		if (!(inner = header(skb, ETH_HLEN, sizeof(struct ipv6hdr))))
			return 0;
		sum += sum_words(inner, sizeof(struct ipv6hdr) / 4);
	} // A valid IPv4 header adds up to nothing.
	sum += (__u16)~fold(sum_addrs(&p->tuple) + bpf_htons(segment_len) + bpf_htons(p->tuple.proto));
	return (__u16)~fold(sum) ?: 0xffff;
}

static __always_inline int encapsulate_in(struct __sk_buff *skb, const struct settings *s, const struct packet *p,
					  __u64 now, const bool v6)
{
	const struct tunnel *t = &s->tunnels[v6];
	const struct vtep *v = find_vtep(p->macs.dst, v6);
	const __u32 total = p->len + overhead(v6), udp_len = total - ip_header_len(v6);
	struct {
		__u16 align;
		struct macs macs;
		__be16 proto;
		__u32 rest[(sizeof(struct ipv6hdr) + sizeof(struct envelope)) / 4];
	} h;
	struct envelope *e = (void *)h.rest + ip_header_len(v6);
	__u32 hash;
	__u8 tos;

	if (!v || now >= v->out_expires || v->generation != generation(s) || p->size > v->size || total > t->max_len)
		return NEXT;
	// IPv6 needs an outer checksum, and BPF cannot ask GSO for one.
	if (v6 && (skb->gso_size || p->no_checksum))
		return NEXT;
	if (!fits(skb, v->uplink, p->size + overhead(v6)))
		return NEXT;

	// The device's choice of port, so that a flow keeps to one path.
	hash = bpf_get_hash_recalc(skb);
	hash ^= hash << 16;
	*e = (struct envelope){
		.udp.source = bpf_htons(s->port_min + ((__u64)hash * s->port_range >> 32)),
		.udp.dest = t->port,
		.udp.len = bpf_htons(udp_len > 0xffff ? 0 : udp_len),
		.vxlan = { VXLAN_HAS_VNI, t->vni },
		.macs = p->macs,
		.proto = ethertype(p->tuple.v6),
	};
	h.macs = v->macs;
	h.proto = ethertype(v6);
	tos = v->dscp | ((p->tos & ECN_MASK) == ECN_CE ? ECN_ECT0 : p->tos & ECN_MASK);
	if (v6) {
		struct ipv6hdr *ip = (void *)h.rest;

		h.rest[0] = bpf_htonl(6 << 28 | tos << 20);
		ip->payload_len = e->udp.len;
		ip->nexthdr = IPPROTO_UDP;
		ip->hop_limit = v->ttl;
		*(struct addr *)&ip->saddr = v->local;
		*(struct addr *)&ip->daddr = v->remote;
		if (!(e->udp.check = outer_checksum(skb, p, ip, e)))
			return NEXT;
	} else {
		struct iphdr *ip = (void *)h.rest;

		*ip = (struct iphdr){
			.version = 4,
			.ihl = 5,
			.tos = tos,
			.tot_len = bpf_htons(total > 0xffff ? 0 : total),
			.id = bpf_get_prandom_u32(), // a router may fragment it
			.frag_off = v->frag_off,
			.ttl = v->ttl,
			.protocol = IPPROTO_UDP,
			.saddr = v->local.w[0],
			.daddr = v->remote.w[0],
		};
		ip->check = ~fold(sum_words(ip, sizeof(*ip) / 4));
	}

	if (bpf_skb_adjust_room(skb, overhead(v6), BPF_ADJ_ROOM_MAC,
				KEEP_OFFLOADS | (v6 ? BPF_F_ADJ_ROOM_ENCAP_L3_IPV6 : BPF_F_ADJ_ROOM_ENCAP_L3_IPV4) |
					BPF_F_ADJ_ROOM_ENCAP_L4_UDP | BPF_F_ADJ_ROOM_ENCAP_L2_ETH |
					BPF_F_ADJ_ROOM_ENCAP_L2(ETH_HLEN)))
		return NEXT;
	if (store(skb, 0, &h.macs, ETH_HLEN + overhead(v6)))
		return TC_ACT_SHOT;
	count(COUNT_ENCAPSULATED);
	return bpf_redirect(v->uplink, 0);
}

// encapsulate sends a packet as the tunnel with this ifindex would, with p's
// MACs inside. It returns NEXT if it has left the packet as it was.
static OWN_FRAME int encapsulate(struct __sk_buff *skb, const struct settings *s, const struct packet *p, __u32 ifindex)
{
	const __u64 now = bpf_jiffies64();

	// The answer to a peer's self-check must not depend on this node's programs.
	if (s->on_trial ? p->tuple.sport != TRIAL_PORT : p->tuple.sport == DISCARD_PORT)
		return NEXT;
	if (ifindex == s->tunnels[0].ifindex)
		return encapsulate_in(skb, s, p, now, false);
	if (ifindex == s->tunnels[1].ifindex)
		return encapsulate_in(skb, s, p, now, true);
	return NEXT;
}

// decapsulate removes the outer headers, all but Ethernet's, of a packet from a
// peer whose incoming permit is in force. It returns the tunnel's ifindex, or
// zero if it has left the packet as it was.
static __always_inline __u32 decapsulate(struct __sk_buff *skb, const struct settings *s, const struct packet *outer,
					 struct packet *inner, __u64 now, const bool v6)
{
	const struct tunnel *t = &s->tunnels[v6];
	__u64 flags = KEEP_OFFLOADS;
	const struct vtep *v;
	long err;

	if (!same_addr(&outer->tuple.dst, &t->local) || !parse_inner(skb, t, outer, inner, v6) ||
	    mac_number(inner->macs.dst) != mac_number(t->mac))
		return 0;
	v = find_vtep(inner->macs.src, v6);
	if (!v || !same_addr(&v->remote, &outer->tuple.src))
		return 0;
	// The device also knows how to pass a congestion mark on.
	if (now >= v->in_expires || now >= duty_ends || (outer->tos & ECN_MASK) == ECN_CE) {
		skb->tc_index = TAG_VXLAN_IN;
		return 0;
	}
	if (s->on_trial && inner->tuple.dport != TRIAL_PORT)
		return 0;

	if (inner->tuple.v6 != v6)
		flags |= v6 ? DECAP_L3_IPV4 : DECAP_L3_IPV6;
	err = bpf_skb_adjust_room(skb, -overhead(v6), BPF_ADJ_ROOM_MAC, flags | DECAP_L4_UDP);
	// Without that flag a GSO packet would still claim to be a tunnel's, and
	// be lost if its receiver forwarded it.
	if (err == -EINVAL && !skb->gso_size)
		err = bpf_skb_adjust_room(skb, -overhead(v6), BPF_ADJ_ROOM_MAC, flags);
	if (err)
		return 0;
	bpf_csum_level(skb, BPF_CSUM_LEVEL_DEC);
	count(COUNT_DECAPSULATED);
	return t->ifindex;
}
