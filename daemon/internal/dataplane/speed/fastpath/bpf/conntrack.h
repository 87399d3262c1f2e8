// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reading conntrack's entries.
//
// They are read as plain kernel memory. Conntrack's own functions for BPF are
// mostly in a module, and only SYS_ADMIN may link a program to one of those.
#pragma once

#include "state.h"

// The loader fits these offsets to the running kernel.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct sk_buff {
	unsigned long _nfct;
};
struct nf_conntrack_tuple {};
struct nf_conntrack_tuple_hash {
	struct nf_conntrack_tuple tuple;
};
struct ip_ct_tcp {
	__u16 last_win;
};
struct nf_ct_udp {
	unsigned long stream_ts;
};
union nf_conntrack_proto {
	struct ip_ct_tcp tcp;
	struct nf_ct_udp udp;
};
struct nf_conntrack_zone {
	__u16 id;
};
struct nf_conn {
	struct nf_conntrack_zone zone;
	struct nf_conntrack_tuple_hash tuplehash[2];
	unsigned long status;
	union nf_conntrack_proto proto;
};
#pragma clang attribute pop

// These two are copied whole. See need_known_layout.
struct ct_tuple {
	struct addr src;
	__be16 sport, family;
	struct addr dst;
	__be16 dport;
	__u8 proto, dir;
};

struct ct_tcp {
	struct {
		__u32 end, limit, largest_window, ack;
		__u8 scale, flags;
	} seen[2];
	__u8 state, last_dir, repeats, last_kind;
	__u32 last_seq, last_ack, last_end;
	__u16 last_window;
};

#define CT_INFO_MASK 7
#define CT_INFO_ESTABLISHED 0
#define CT_INFO_ESTABLISHED_REPLY 3

#define CT_SEEN_REPLY (1 << 1)
#define CT_ASSURED (1 << 2)
#define CT_CONFIRMED (1 << 3)
#define CT_SRC_NAT (1 << 4)
#define CT_DST_NAT (1 << 5)
#define CT_SEQ_ADJUST (1 << 6)
#define CT_DYING (1 << 9)
#define CT_HELPER (1 << 13)
#define CT_OFFLOAD (1 << 14)

#define CT_TCP_ESTABLISHED 3
#define CT_TCP_UNACKNOWLEDGED 0x10

// need_known_layout has a kernel with another one refuse the programs, by a call to no helper.
static __always_inline void need_known_layout(void)
{
	const struct ip_ct_tcp *tcp = NULL;

	if (bpf_core_type_size(struct nf_conntrack_tuple) != sizeof(struct ct_tuple) ||
	    __builtin_preserve_field_info(tcp->last_win, BPF_FIELD_BYTE_OFFSET) != offsetof(struct ct_tcp, last_window))
		((void (*)(void))0xbad)();
}

// entry_of returns the entry of a packet that conntrack found established, or zero.
static __always_inline __u64 entry_of(struct __sk_buff *skb, __u32 *dir)
{
	const __u64 word = BPF_CORE_READ((struct sk_buff *)skb, _nfct), info = word & CT_INFO_MASK;

	*dir = info == CT_INFO_ESTABLISHED_REPLY;
	return info == CT_INFO_ESTABLISHED || info == CT_INFO_ESTABLISHED_REPLY ? word - info : 0;
}

// What cannot be read comes as zeros, here and below.
static __always_inline __u32 read_status(__u64 entry)
{
	return BPF_CORE_READ((struct nf_conn *)entry, status);
}

static __always_inline void read_tcp(struct ct_tcp *tcp, __u64 entry)
{
	bpf_core_read(tcp, sizeof(*tcp), &((struct nf_conn *)entry)->proto.tcp);
}

static __always_inline void read_tuple(struct tuple *t, __u64 entry, __u32 dir, bool v6)
{
	const struct nf_conn *ct = (void *)entry;
	struct ct_tuple raw;

	if (dir)
		bpf_core_read(&raw, sizeof(raw), &ct->tuplehash[1].tuple);
	else
		bpf_core_read(&raw, sizeof(raw), &ct->tuplehash[0].tuple);
	*t = (struct tuple){ .src = raw.src, .dst = raw.dst, .sport = raw.sport, .dport = raw.dport, .proto = raw.proto, .v6 = v6 };
}

static __always_inline bool has_zone(__u64 entry)
{
	const struct nf_conn *ct = (void *)entry;

	return bpf_core_field_exists(ct->zone) && BPF_CORE_READ(ct, zone.id);
}

// stream_from is when the next packet of a UDP connection earns it the long timeout.
static __always_inline __u64 stream_from(__u64 entry)
{
	return BPF_CORE_READ((struct nf_conn *)entry, proto.udp.stream_ts) + 1;
}

// is_alive reports whether an entry still stands for the connection that has this
// tuple. A lease holds no reference, so the memory may be another's by now.
static __always_inline bool is_alive(__u64 entry, __u32 dir, const struct tuple *t)
{
	struct tuple have;

	read_tuple(&have, entry, dir, t->v6);
	return same_tuple(&have, t) && (read_status(entry) & (CT_CONFIRMED | CT_DYING)) == CT_CONFIRMED;
}

// is_hurried reports whether conntrack has chosen one of its short timeouts.
static __always_inline bool is_hurried(const struct ct_tcp *tcp)
{
	return (tcp->seen[0].flags | tcp->seen[1].flags) & CT_TCP_UNACKNOWLEDGED || tcp->repeats || !tcp->last_window;
}
