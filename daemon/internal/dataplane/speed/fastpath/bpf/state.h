// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// What the programs remember, and what the daemon tells them. ../maps.go
// mirrors the types that the daemon writes.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include <linux/bpf.h>
#include <linux/errno.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/pkt_cls.h>
#include <linux/udp.h>

#include <bpf/bpf_helpers.h>

#include <bpf/bpf_core_read.h>
#include <bpf/bpf_endian.h>

// NEXT leaves a packet to the next filter, and in the end to the kernel.
#define NEXT TC_ACT_UNSPEC

// A program and the functions that it is in share 512 bytes of stack. Those that
// need much of it are not inlined, so that they take turns.
#define OWN_FRAME __attribute__((noinline))

// No path has an MTU below this, so a permit always covers packets of this size.
#define SMALL_PACKET 512

#define MAX_DOORS 4096
#define MAX_LEASES 16384
#define MAX_TALLIES 4096
#define MAX_PEERS 131072

// A packet that is left to the kernel carries a tag in skb->tc_index, which
// netfilter can neither read nor write. The hook at which it comes out learns
// from the tag that the kernel let it through, and where it came in.
enum tag {
	TAG_NONE,
	TAG_VXLAN_IN,  // VXLAN from a peer, on its way from uplink to tunnel
	TAG_VXLAN_OUT, // on its way from tunnel to uplink
	TAG_TOLD,      // queued again, behind its notes to conntrack
	TAG_FIRST_DOOR // from here on, an index into doors
};

enum kind { KIND_NONE, KIND_POD, KIND_TUNNEL, KIND_UPLINK };

// A door is a device by which packets enter and leave the fast path.
struct door {
	__u32 ifindex;
	__u32 kind;
};

// An IPv4 address takes the first word, as in conntrack; the rest is zero.
struct addr {
	__u32 w[4];
};

struct tuple {
	struct addr src, dst;
	union {
		struct {
			__be16 sport, dport;
		};
		__u32 ports;
	};
	__u8 proto;
	__u8 v6;
	__u16 zero;
};

struct macs {
	__u8 dst[ETH_ALEN], src[ETH_ALEN];
} __attribute__((aligned(2)));

// A permit says what the kernel did with a packet. It lasts a second.
struct permit {
	__u64 expires; // in jiffies, as all times are
	__u32 generation;
	__u32 in; // the ifindex at which it arrived
	struct door out;
	struct macs macs;
	__u16 size; // of the largest packet that got through
	__u8 hops;  // 1 if it was routed, 0 if it was bridged
	__u8 counter;
};

// A place is how far one direction of a TCP connection has come.
struct place {
	__u32 end;   // of what it has sent
	__u32 limit; // of what it may send
	__u32 ack;   // of what it has received
};

// A flow is one direction of a connection.
struct flow {
	struct tuple tuple; // before NAT
	struct permit permit;
	struct place place;
	__u32 reach; // the furthest end that conntrack can be told of
	__u8 scale;  // of the windows that it announces
	bool met;    // a program has seen it come in
	bool paused; // while a packet of it is on the kernel's path
};

// A lease is a busy connection that the programs have on loan from conntrack.
struct lease {
	struct bpf_spin_lock lock;
	__u32 untold; // TCP packets that conntrack has missed
	__u64 entry;  // conntrack's, or NO_ENTRY or ENDING
	struct flow flows[2]; // original, reply
	__u8 last;	      // the flow of the last packet that was missed
	bool hurried;	      // conntrack may have the entry on a short timeout
	bool due;	      // a sweep is to end it
};

// A tally counts the packets of a flow that has no lease.
struct tally {
	__u64 until;
	__u32 flow, packets;
};

struct tunnel {
	struct addr local;
	__u32 ifindex; // zero leaves all encapsulation to the device
	__be32 vni;    // as in the header
	__u32 max_len; // of a GSO packet
	__be16 port;
	__u8 mac[ETH_ALEN];
};

struct settings {
	__u32 generation; // raising it ends every permit
	__u32 bridge;
	__u32 any_direct;
	__u32 on_trial;		    // only the self-check may skip the tunnel devices
	__u32 hz;		    // jiffies in a second
	__u32 port_min, port_range; // of VXLAN's source ports
	struct tunnel tunnels[2];   // by underlay family: IPv4, IPv6
};

struct vtep_key {
	__u8 mac[ETH_ALEN];
	__u16 v6;
};

// A vtep is a peer's end of a tunnel. Its outer packets have permits of their
// own, so that the node's firewall and routing stay in charge of them too.
struct vtep {
	struct addr remote; // from the daemon; the rest is learned
	__u64 in_expires, out_expires;
	__u32 generation;
	__u32 uplink;
	struct addr local;
	struct macs macs;
	__u16 size;
	__u8 ttl, dscp;
	__be16 frag_off;
	__u16 zero[3];
};

struct prefix {
	__u32 bits; // counts v6 as well
	__u32 v6;
	struct addr addr;
};

enum counter {
	COUNT_LOCAL,
	COUNT_VXLAN,
	COUNT_DIRECT,
	COUNT_ENCAPSULATED,
	COUNT_DECAPSULATED,
	COUNT_PERMITS,
	COUNTERS
};

#define MAP(name, map_type, key_type, value_type, entries, flags) \
	struct {                                                  \
		__uint(type, map_type);                           \
		__type(key, key_type);                            \
		__type(value, value_type);                        \
		__uint(max_entries, entries);                     \
		__uint(map_flags, flags);                         \
	} name SEC(".maps")

// Written by the daemon.
MAP(settings, BPF_MAP_TYPE_ARRAY, __u32, struct settings, 1, 0);
MAP(doors, BPF_MAP_TYPE_ARRAY, __u32, struct door, MAX_DOORS, 0);
MAP(tags, BPF_MAP_TYPE_HASH, __u32, __u32, MAX_DOORS, BPF_F_NO_PREALLOC); // by ifindex
MAP(vteps, BPF_MAP_TYPE_HASH, struct vtep_key, struct vtep, MAX_PEERS, BPF_F_NO_PREALLOC);
MAP(direct, BPF_MAP_TYPE_LPM_TRIE, struct prefix, __u8, MAX_PEERS, BPF_F_NO_PREALLOC);

// Written by the programs.
MAP(leases, BPF_MAP_TYPE_ARRAY, __u32, struct lease, MAX_LEASES, 0);
MAP(flows, BPF_MAP_TYPE_HASH, struct tuple, __u32, 2 * MAX_LEASES, 0); // twice the lease's slot, plus the direction
MAP(tallies, BPF_MAP_TYPE_ARRAY, __u32, struct tally, MAX_TALLIES, 0);
MAP(stations, BPF_MAP_TYPE_LRU_HASH, __u64, __u32, MAX_DOORS, 0); // ifindex by MAC
MAP(counters, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, __u64, COUNTERS, 0);

// Raising this ends every permit too.
static volatile __u32 alarms;

// No permit is granted from this time on. Each sweep of the daemon's puts it off.
static volatile __u64 duty_ends;

// Once all is handed back for good, the programs touch no packet, whoever's come to run beside them.
static volatile bool retired;

static __always_inline __u32 generation(const struct settings *s)
{
	return s->generation + alarms;
}

static __always_inline struct settings *get_settings(void)
{
	__u32 zero = 0;

	return bpf_map_lookup_elem(&settings, &zero);
}

static __always_inline void count(__u32 counter)
{
	__u64 *n = bpf_map_lookup_elem(&counters, &counter);

	if (n)
		++*n;
}

static __always_inline bool same_addr(const struct addr *a, const struct addr *b)
{
	return !((a->w[0] ^ b->w[0]) | (a->w[1] ^ b->w[1]) | (a->w[2] ^ b->w[2]) | (a->w[3] ^ b->w[3]));
}

static __always_inline bool same_tuple(const struct tuple *a, const struct tuple *b)
{
	return same_addr(&a->src, &b->src) && same_addr(&a->dst, &b->dst) && a->ports == b->ports && a->proto == b->proto;
}

static __always_inline void reverse(struct tuple *r, const struct tuple *t)
{
	*r = *t;
	r->src = t->dst;
	r->dst = t->src;
	r->sport = t->dport;
	r->dport = t->sport;
}

// after compares TCP's sequence numbers, which wrap.
static __always_inline bool after(__u32 a, __u32 b)
{
	return (__s32)(b - a) < 0;
}

static __always_inline __u32 later(__u32 a, __u32 b)
{
	return after(a, b) ? a : b;
}

// mac_number needs mac aligned to two bytes.
static __always_inline __u64 mac_number(const __u8 *mac)
{
	const __u16 *w = (const __u16 *)mac;

	return w[0] | (__u64)w[1] << 16 | (__u64)w[2] << 32;
}
