// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reading and rewriting packets.
#pragma once

#include "state.h"

#define IP_MORE_FRAGMENTS 0x2000
#define IP_OFFSET 0x1fff
#define ECN_MASK 3
#define ECN_ECT0 2
#define ECN_CE 3

#define TCP_FIN 0x01
#define TCP_SYN 0x02
#define TCP_RST 0x04
#define TCP_ACK 0x10

struct tcp_header {
	__u32 ports, seq, ack;
	__u8 words, flags; // the length is in the upper half of words
	__u16 window, check, urgent;
};

struct packet {
	struct tuple tuple;
	struct macs macs;
	__u32 len;  // from the IP header on
	__u32 size; // the same on the wire, once GSO has cut it up
	__u32 end, ack; // TCP's, in host order
	__u16 window;
	__u16 ip_check, frag_off;
	__u8 ttl, tos;
	bool control; // TCP with SYN, FIN or RST, or with no ACK
	bool odd;     // only the tuple, control and extra are known
	__u8 extra;   // the length of IP options or an extension header
	bool no_checksum;
};

static __always_inline __u32 ip_header_len(bool v6)
{
	return v6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
}

static __always_inline __be16 ethertype(bool v6)
{
	return v6 ? bpf_htons(ETH_P_IPV6) : bpf_htons(ETH_P_IP);
}

// linear returns len bytes at off if they can be read in place. The loads are in
// assembly because the verifier refuses what the compiler makes of several.
static __always_inline void *linear(struct __sk_buff *skb, const __u32 off, const __u32 len)
{
	void *data, *end;

	asm volatile("%0 = *(u32 *)(%2 + %3); %1 = *(u32 *)(%2 + %4)"
		     : "=&r"(data), "=&r"(end)
		     : "r"(skb), "i"(offsetof(struct __sk_buff, data)), "i"(offsetof(struct __sk_buff, data_end)));
	return data + off + len <= end ? data + off : NULL;
}

// header returns len bytes at off, or NULL. It spoils earlier results.
static __always_inline void *header(struct __sk_buff *skb, const __u32 off, const __u32 len)
{
	void *start = linear(skb, off, len);

	return start || bpf_skb_pull_data(skb, off + len) ? start : linear(skb, off, len);
}

// store overwrites headers that have been read, from a source that is aligned to
// two bytes. The kernel has made them writable before the program starts, and a
// helper would check that again at the cost of three calls.
static __always_inline long store(struct __sk_buff *skb, const __u32 off, const void *from, const __u32 len)
{
	void *to = linear(skb, off, len);

	if (!to)
		return -EFAULT;
	__builtin_memcpy(__builtin_assume_aligned(to, 2), __builtin_assume_aligned(from, 2), len);
	return 0;
}

static __always_inline bool is_control(__u8 flags)
{
	return (flags & (TCP_SYN | TCP_FIN | TCP_RST | TCP_ACK)) != TCP_ACK;
}

// parse_odd reads the TCP header of a packet with options, an extension header,
// more fragments or padding. It goes through conntrack, which must be ready for it.
static __always_inline bool parse_odd(struct __sk_buff *skb, __u32 off, __u32 extra, struct packet *p)
{
	struct tcp_header tcp;

	if (p->tuple.proto != IPPROTO_TCP || bpf_skb_load_bytes(skb, off + extra, &tcp, sizeof(tcp)))
		return false;
	p->tuple.ports = tcp.ports;
	p->control = is_control(tcp.flags);
	p->odd = true;
	p->extra = extra;
	return true;
}

static __always_inline bool parse_transport(struct __sk_buff *skb, const __u32 off, __u32 ip_len, struct packet *p)
{
	if (p->tuple.proto == IPPROTO_TCP) {
		struct tcp_header *tcp = header(skb, off, sizeof(*tcp));
		__u32 headers;

		if (!tcp)
			return false;
		headers = ip_len + (tcp->words >> 4) * 4;
		p->tuple.ports = tcp->ports;
		p->control = is_control(tcp->flags);
		p->odd = headers < ip_len + sizeof(*tcp) || headers > p->len;
		p->end = bpf_ntohl(tcp->seq) + p->len - headers;
		p->ack = bpf_ntohl(tcp->ack);
		p->window = bpf_ntohs(tcp->window);
		if (skb->gso_size)
			p->size = headers + skb->gso_size;
		return true;
	}
	if (p->tuple.proto == IPPROTO_UDP) {
		struct udphdr *udp = header(skb, off, sizeof(*udp));

		if (!udp)
			return false;
		p->tuple.sport = udp->source;
		p->tuple.dport = udp->dest;
		p->no_checksum = !udp->check;
		return true;
	}
	return false;
}

// length_agrees checks an IP header's length field, which BIG TCP leaves zero.
static __always_inline bool length_agrees(__be16 field, __u32 len)
{
	return bpf_ntohs(field) == (len > 0xffff ? 0 : len);
}

static __always_inline bool is_extension(__u8 next)
{
	return next == IPPROTO_HOPOPTS || next == IPPROTO_ROUTING || next == IPPROTO_FRAGMENT || next == IPPROTO_DSTOPTS;
}

// parse reads the Ethernet frame at off. It accepts TCP and plain UDP, with no VLAN.
static __always_inline bool parse(struct __sk_buff *skb, const __u32 off, struct packet *p)
{
	const __u32 l3 = off + ETH_HLEN;
	struct ethhdr *eth = header(skb, off, ETH_HLEN);

	__builtin_memset(p, 0, sizeof(*p));
	if (!eth || skb->vlan_present)
		return false;
	p->macs = *(struct macs *)eth;
	p->size = p->len = skb->len - l3;

	if (eth->h_proto == ethertype(false)) {
		struct iphdr *ip = header(skb, l3, sizeof(*ip));

		if (!ip || ip->version != 4 || ip->ihl < 5 || ip->frag_off & bpf_htons(IP_OFFSET))
			return false;
		p->tuple.src.w[0] = ip->saddr;
		p->tuple.dst.w[0] = ip->daddr;
		p->tuple.proto = ip->protocol;
		p->ip_check = ip->check;
		p->frag_off = ip->frag_off;
		p->ttl = ip->ttl;
		p->tos = ip->tos;
		if (ip->ihl != 5 || ip->frag_off & bpf_htons(IP_MORE_FRAGMENTS) || !length_agrees(ip->tot_len, p->len))
			return parse_odd(skb, l3 + sizeof(*ip), ip->ihl * 4 - sizeof(*ip), p);
		return parse_transport(skb, l3 + sizeof(*ip), sizeof(*ip), p);
	}
	if (eth->h_proto == ethertype(true)) {
		struct ipv6hdr *ip = header(skb, l3, sizeof(*ip));

		if (!ip || ip->version != 6)
			return false;
		p->tuple.src = *(struct addr *)&ip->saddr;
		p->tuple.dst = *(struct addr *)&ip->daddr;
		p->tuple.proto = ip->nexthdr;
		p->tuple.v6 = 1;
		p->ttl = ip->hop_limit;
		p->tos = ip->priority << 4 | ip->flow_lbl[0] >> 4;
		if (is_extension(ip->nexthdr)) {
			struct ipv6_opt_hdr *more = header(skb, l3 + sizeof(*ip), sizeof(*more));

			if (!more)
				return false;
			p->tuple.proto = more->nexthdr;
			return parse_odd(skb, l3 + sizeof(*ip), (more->hdrlen + 1) * 8, p);
		}
		if (!length_agrees(ip->payload_len, p->len - sizeof(*ip)))
			return parse_odd(skb, l3 + sizeof(*ip), 0, p);
		return parse_transport(skb, l3 + sizeof(*ip), sizeof(*ip), p);
	}
	return false;
}

// parse_frame is not static, so that the verifier checks it once, and does not
// follow the rest of a program for each kind of packet.
OWN_FRAME int parse_frame(struct __sk_buff *skb, struct packet *p)
{
	return p && parse(skb, 0, p);
}

// eligible refuses odd packets, and UDP under GSO. That is a batch of datagrams or
// a tunnel, and its size on the wire cannot be told from here.
static __always_inline bool eligible(struct __sk_buff *skb, const struct packet *p)
{
	return !p->odd && (p->tuple.proto == IPPROTO_TCP || !skb->gso_size);
}

static __always_inline bool fits(struct __sk_buff *skb, __u32 ifindex, __u32 size)
{
	return size <= SMALL_PACKET || bpf_check_mtu(skb, ifindex, &size, 0, 0) == BPF_MTU_CHK_RET_SUCCESS;
}

// covered is the size that a permit allows once a packet of this size has got
// through. Larger ones must get through first, which leaves every route MTU
// and path MTU to the kernel.
static __always_inline __u16 covered(__u32 size)
{
	return size < SMALL_PACKET ? SMALL_PACKET : size > 0xffff ? 0xffff : size;
}

static __always_inline __u16 fold(__u64 sum)
{
	sum = (sum & 0xffffffff) + (sum >> 32);
	sum = (sum & 0xffff) + (sum >> 16);
	sum = (sum & 0xffff) + (sum >> 16);
	return sum + (sum >> 16);
}

static __always_inline __u64 sum_words(const void *start, const int words)
{
	const __u32 *w = start;
	__u64 sum = 0;

#pragma unroll
	for (int i = 0; i < words; i++)
		sum += w[i];
	return sum;
}

static __always_inline __u16 sum_addrs(const struct tuple *t)
{
	return fold(sum_words(t, 2 * sizeof(struct addr) / 4));
}

static __always_inline long store_ethernet(struct __sk_buff *skb, const struct packet *p)
{
	struct {
		struct macs macs;
		__be16 proto;
	} eth = { p->macs, ethertype(p->tuple.v6) };

	return store(skb, 0, &eth, ETH_HLEN);
}

// translate applies NAT and a permit's hop count, to the packet and to p. After a
// failure the packet is half rewritten.
static __always_inline bool translate(struct __sk_buff *skb, struct packet *p, const struct permit *l, const struct tuple *to)
{
	const struct tuple *from = &p->tuple;
	const bool tcp = from->proto == IPPROTO_TCP;
	const __u32 l4 = ETH_HLEN + ip_header_len(from->v6);
	const __u32 check = l4 + (tcp ? offsetof(struct tcp_header, check) : offsetof(struct udphdr, check));
	const __u64 keep_zero = tcp ? 0 : BPF_F_MARK_MANGLED_0;
	const bool moved = !same_addr(&from->src, &to->src) || !same_addr(&from->dst, &to->dst);
	__u32 diff = 0;
	long err = 0;

	if (moved) {
		diff = (__u16)~sum_addrs(from) + sum_addrs(to);
		err |= bpf_l4_csum_replace(skb, check, 0, diff, BPF_F_PSEUDO_HDR | keep_zero);
	}
	if (from->ports != to->ports) {
		err |= bpf_l4_csum_replace(skb, check, from->ports, to->ports, sizeof(to->ports) | keep_zero);
		err |= bpf_skb_store_bytes(skb, l4, &to->ports, sizeof(to->ports), 0);
	}
	p->ttl -= l->hops;
	if (from->v6) {
		// No header checksum cancels these changes, so a sum that the NIC
		// made over the whole packet has to follow them.
		if (moved)
			err |= bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, saddr), to,
						   2 * sizeof(struct addr), BPF_F_RECOMPUTE_CSUM);
		if (l->hops)
			err |= bpf_skb_store_bytes(skb, ETH_HLEN + offsetof(struct ipv6hdr, hop_limit), &p->ttl, 1,
						   BPF_F_RECOMPUTE_CSUM);
	} else if (moved || l->hops) {
		struct {
			__u8 ttl, proto;
			__u16 check;
			__u32 src, dst;
		} tail = { p->ttl, to->proto, 0, to->src.w[0], to->dst.w[0] };

		if (l->hops)
			diff += (__u16)~bpf_htons(1 << 8);
		tail.check = ~fold((__u16)~p->ip_check + diff);
		err |= store(skb, ETH_HLEN + offsetof(struct iphdr, ttl), &tail, sizeof(tail));
	}
	p->tuple = *to;
	p->macs = l->macs;
	return !err;
}
