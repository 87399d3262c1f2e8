// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Telling conntrack what it has missed of a TCP connection.
//
// Conntrack follows sequence numbers, and BPF cannot write them to an entry. So
// it is sent four notes: bare ACKs, from each end in turn. The first two open its
// windows as far as the connection has come, and the last three take it there.
// From then on it judges packets and chooses timeouts as if it had seen them all.
//
// Notes are received by the bridge, as broadcasts. Those pass PREROUTING, and the
// kernel neither forwards them, nor answers them, nor gives them to a socket.
#pragma once

#include "lease.h"

// A note is written over the start of a packet, and IP cuts off the rest.
#define MAX_NOTE (ETH_HLEN + sizeof(struct ipv6hdr) + sizeof(struct tcp_header))

// The kernel will not cut off a checksum that is yet to be made. So a note over a
// packet with longer headers keeps as much more, as data that is sent again.
#define MAX_FILLER 40

static __always_inline __u32 note_len(bool v6)
{
	return ip_header_len(v6) + sizeof(struct tcp_header);
}

// overwrite keeps right any sum that the NIC made from the IP header on.
static __always_inline long overwrite(struct __sk_buff *skb, __u32 off, const void *from, __u32 len)
{
	return bpf_skb_store_bytes(skb, ETH_HLEN + off, from, len, BPF_F_RECOMPUTE_CSUM);
}

static OWN_FRAME long put_ip(struct __sk_buff *skb, const struct tuple *t, __u32 filler)
{
	struct ethhdr eth = { .h_dest = { 0xff, 0xff, 0xff, 0xff, 0xff, 0xff }, .h_proto = ethertype(t->v6) };
	long err = bpf_skb_store_bytes(skb, 0, &eth, ETH_HLEN, 0);

	if (t->v6) {
		struct ipv6hdr ip = {
			.version = 6,
			.payload_len = bpf_htons(sizeof(struct tcp_header) + filler),
			.nexthdr = IPPROTO_TCP,
			.hop_limit = 1,
		};

		return err ?: overwrite(skb, 0, &ip, offsetof(struct ipv6hdr, saddr)) ?:
			      overwrite(skb, offsetof(struct ipv6hdr, saddr), t, 2 * sizeof(struct addr));
	} else {
		struct iphdr ip = {
			.version = 4,
			.ihl = 5,
			.tot_len = bpf_htons(note_len(false) + filler),
			.ttl = 1,
			.protocol = IPPROTO_TCP,
			.saddr = t->src.w[0],
			.daddr = t->dst.w[0],
		};

		ip.check = ~fold(sum_words(&ip, sizeof(ip) / 4));
		return err ?: overwrite(skb, 0, &ip, sizeof(ip));
	}
}

// A gap is what lies between conntrack and a connection, as seen from the flow of the next note.
struct gap {
	struct side {
		__u32 known; // the end that conntrack knows, or is to know from this note
		struct place place;
	} own, other;
	__u8 dir, filler;
};

static __always_inline void turn(struct gap *g)
{
	const struct side own = g->own;

	g->own = g->other;
	g->other = own;
	g->dir ^= 1;
}

static __always_inline bool is_behind(const struct ct_tcp *tcp, const __u32 dir, const struct place *p)
{
	return after(p->end, tcp->seen[dir].end) || after(p->limit, tcp->seen[dir].limit) || after(p->ack, tcp->seen[dir].ack);
}

// find_gap reports whether conntrack has something to be told. If not, the lease knows so afterwards.
static OWN_FRAME bool find_gap(struct lease *l, __u64 entry, struct gap *g)
{
	struct ct_tcp tcp;
	bool alive, behind;
	__u32 untold = l->untold;

	if (!untold)
		return false;
	alive = is_alive(entry, 0, &l->flows[0].tuple);
	read_tcp(&tcp, entry);
	// An entry that was made anew for the same tuple has seen no SYN, or nothing else.
	alive = alive && tcp.state >= CT_TCP_ESTABLISHED && tcp.seen[0].scale == l->flows[0].scale;

	bpf_spin_lock(&l->lock);
	behind = alive && (is_behind(&tcp, 0, &l->flows[0].place) || is_behind(&tcp, 1, &l->flows[1].place));
	if (l->entry != entry)
		behind = false;
	else if (!behind)
		l->untold = 0;
	g->own = (struct side){ tcp.seen[0].end, l->flows[0].place };
	g->other = (struct side){ tcp.seen[1].end, l->flows[1].place };
	g->dir = 0;
	// The flow that spoke last has the last note, by which conntrack judges its RST.
	if (l->last == 0)
		turn(g);
	bpf_spin_unlock(&l->lock);
	return behind;
}

static OWN_FRAME long put_tcp(struct __sk_buff *skb, const struct flow *f, const struct gap *g)
{
	// Conntrack takes no ACK of what it has not heard of.
	const __u32 ack = after(g->own.place.ack, g->other.known) ? g->other.known : g->own.place.ack;
	const __u32 window = ((later(g->other.place.limit, ack + 1) - ack - 1) >> f->scale) + 1;
	__u64 filler = g->filler;
	struct {
		struct tcp_header tcp;
		__u8 data[MAX_FILLER];
	} n = { .tcp = {
			.ports = f->tuple.ports,
			.seq = bpf_htonl(g->own.known - filler),
			.ack = bpf_htonl(ack),
			.words = sizeof(n.tcp) / 4 << 4,
			.flags = TCP_ACK,
			.window = bpf_htons(window > 0xffff ? 0xffff : window),
		} };

	if (filler > MAX_FILLER)
		return -EFAULT;
	// Or the compiler would merge two comparisons into one that the verifier cannot follow.
	asm volatile("" : "+r"(filler));
	if (filler >= 4 && bpf_skb_load_bytes(skb, ETH_HLEN + note_len(f->tuple.v6), n.data, filler))
		return -EFAULT;
	n.tcp.check = ~fold(sum_addrs(&f->tuple) + bpf_htons(IPPROTO_TCP + sizeof(n.tcp) + filler) + sum_words(&n, sizeof(n) / 4));
	return overwrite(skb, ip_header_len(f->tuple.v6), &n.tcp, sizeof(n.tcp));
}

// tell sends the notes that close a gap, and leaves the last one written over skb.
static __always_inline bool tell(struct __sk_buff *skb, const struct settings *s, struct lease *l, struct gap *g)
{
#pragma nounroll
	for (int i = 0; i < 4; i++) {
		const struct flow *f = flow_of(l, g->dir);

		if (put_tcp(skb, f, g) || put_ip(skb, &f->tuple, g->filler) || bpf_clone_redirect(skb, s->bridge, BPF_F_INGRESS))
			return false;
		turn(g);
		g->own.known = g->own.place.end;
	}
	return true;
}

// hand_back readies conntrack for a packet that is left to the kernel. If that
// takes notes, the packet queues behind them, and arrives a second time.
static OWN_FRAME int hand_back(struct __sk_buff *skb, const struct settings *s, const struct handle *h,
			       const struct packet *p, bool told)
{
	const __u64 entry = h->lease->entry;
	const bool v6 = p->tuple.v6;
	__u8 saved[MAX_NOTE];
	struct gap g = { .filler = p->extra > MAX_FILLER ? 0 : p->extra };

	if (!find_gap(h->lease, entry, &g)) {
		if (p->control || !is_alive(entry, h->dir, &p->tuple))
			end_lease(h->lease, h->slot, entry);
		return NEXT;
	}
	if (told)
		return NEXT;
	if (bpf_skb_load_bytes(skb, 0, saved, ETH_HLEN + note_len(v6)) || !tell(skb, s, h->lease, &g) ||
	    bpf_skb_store_bytes(skb, 0, saved, ETH_HLEN, 0) || overwrite(skb, 0, saved + ETH_HLEN, note_len(v6)))
		return TC_ACT_SHOT;
	skb->tc_index = TAG_TOLD;
	return bpf_redirect(skb->ifindex, BPF_F_INGRESS);
}
