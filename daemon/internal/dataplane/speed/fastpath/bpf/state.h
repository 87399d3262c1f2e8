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

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

// NEXT leaves a packet to the next program, and in the end to the kernel. It
// has the same value under tcx and clsact.
#define NEXT TC_ACT_UNSPEC

// A permit lasts this long after a packet got through netfilter.
#define PERMIT_NS 1000000000ULL

// No path has an MTU below this, so a permit always covers packets of this size.
#define SMALL_PACKET 512

#define MAX_DOORS 4096
#define MAX_PERMITS 32768
#define MAX_PEERS 131072

// A packet that is left to the kernel carries a tag in skb->tc_index, which
// netfilter can neither read nor write. The hook at which it comes out learns
// from the tag that the kernel let it through, and where it came in.
enum tag {
	TAG_NONE,
	TAG_VXLAN_IN,  // VXLAN from a peer, on its way from uplink to tunnel
	TAG_VXLAN_OUT, // on its way from tunnel to uplink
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

// A flow is one direction of a connection, as it arrives at one device.
struct flow {
	struct tuple tuple;
	__u32 ifindex;
};

struct macs {
	__u8 dst[ETH_ALEN], src[ETH_ALEN];
} __attribute__((aligned(2)));

// A permit says what the kernel did with a packet of a flow.
struct permit {
	__u32 owner; // see find_permit
	__u32 generation;
	__u64 expires;
	struct tuple to; // after NAT
	struct macs macs;
	struct door out;
	__u16 size; // of the largest packet that got through
	__u8 hops;  // 1 if it was routed, 0 if it was bridged
	__u8 counter;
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
	__u32 established_ms, close_ms; // conntrack's timeouts
	__u32 port_min, port_range;     // of VXLAN's source ports
	struct tunnel tunnels[2];       // by underlay family: IPv4, IPv6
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
MAP(permits, BPF_MAP_TYPE_LRU_HASH, struct flow, struct permit, MAX_PERMITS, 0);
MAP(stations, BPF_MAP_TYPE_LRU_HASH, __u64, __u32, MAX_DOORS, 0); // ifindex by MAC
MAP(counters, BPF_MAP_TYPE_PERCPU_ARRAY, __u32, __u64, COUNTERS, 0);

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

// mac_number needs mac aligned to two bytes.
static __always_inline __u64 mac_number(const __u8 *mac)
{
	const __u16 *w = (const __u16 *)mac;

	return w[0] | (__u64)w[1] << 16 | (__u64)w[2] << 32;
}
