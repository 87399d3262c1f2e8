// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The fast path: a cache of what the kernel does with established flows.
//
// Each pod port, tunnel and uplink has two programs. The one on its way in
// forwards a packet whose flow holds a permit, and tags the others. The one on
// its way out sees a tagged packet after netfilter, routing and the bridge have
// dealt with it, and grants its flow a permit for one second. Packets forwarded
// here carry no tag, so a permit never renews itself.
//
// Before conntrack sees another packet of a TCP connection, it is told of those
// that it has missed. So the programs outlive the daemon, and are taken off only
// after a sweep.

#include "grant.h"
#include "sweep.h"
#include "vxlan.h"

// The kernel lets only programs with a GPL-compatible licence read its memory.
char licence[] SEC("license") = "Dual BSD/GPL";

// The hash of the sources, by which a test knows a stale object.
const char source_hash[] SEC("sources") = SOURCE_HASH;

// prepare translates a packet that arrived at permit->in, if its flow holds a permit,
// and fills in the rest of that. It returns NEXT if it has left the packet as it was.
static OWN_FRAME int prepare(struct __sk_buff *skb, const struct settings *s, const struct handle *h, struct packet *p,
			     struct permit *permit)
{
	struct tuple to;

	if (!use_permit(skb, s, h, p, permit->in, bpf_jiffies64(), permit, &to) || !fits(skb, permit->out.ifindex, p->size))
		return NEXT;
	return translate(skb, p, permit, &to) ? TC_ACT_OK : TC_ACT_SHOT;
}

// forward sends on a packet that arrived at ifindex, if its flow holds a permit.
// It returns NEXT if it has left the packet as it was.
static __always_inline int forward(struct __sk_buff *skb, const struct settings *s, const struct handle *h,
				   struct packet *p, __u32 ifindex, const bool from_pod)
{
	struct permit l = { .in = ifindex };
	int verdict = prepare(skb, s, h, p, &l);

	if (verdict != TC_ACT_OK)
		return verdict;
	count(l.counter);
	if (from_pod && l.out.kind == KIND_TUNNEL && (verdict = encapsulate(skb, s, p, l.out.ifindex)) != NEXT)
		return verdict;
	if (store_ethernet(skb, p))
		return TC_ACT_SHOT;
	if (l.out.kind != KIND_POD)
		return bpf_redirect(l.out.ifindex, 0);
	// Crossing a veth would have done both.
	skb->mark = 0;
	if (from_pod)
		bpf_skb_change_type(skb, PACKET_HOST);
	return bpf_redirect_peer(l.out.ifindex, 0);
}

// admit forwards a packet, or tags it and leaves it to the kernel.
static __always_inline int admit(struct __sk_buff *skb, const struct settings *s, struct packet *p, bool told,
				 const bool from_pod)
{
	__u32 ifindex = skb->ifindex, *tag;
	struct handle h;

	if (find_lease(&p->tuple, &h)) {
		int verdict = forward(skb, s, &h, p, ifindex, from_pod);

		if (verdict == NEXT)
			verdict = hand_back(skb, s, &h, p, told);
		if (verdict != NEXT)
			return verdict;
	}
	if (eligible(skb, p) && (tag = bpf_map_lookup_elem(&tags, &ifindex)))
		skb->tc_index = *tag;
	return NEXT;
}

// heed_icmp ends all permits if p, which parse has refused, says that a packet was
// too large. What got through a moment ago no longer does.
static __always_inline void heed_icmp(struct __sk_buff *skb, const struct packet *p)
{
	const __u8 too_big6 = 2, unreachable4 = 3, too_big4 = 4;
	const bool v6 = p->tuple.v6;
	__u8 icmp[2]; // type and code

	if (p->tuple.proto != (v6 ? IPPROTO_ICMPV6 : IPPROTO_ICMP) ||
	    bpf_skb_load_bytes(skb, ETH_HLEN + ip_header_len(v6), icmp, sizeof(icmp)))
		return;
	if (v6 ? icmp[0] == too_big6 : icmp[0] == unreachable4 && icmp[1] == too_big4)
		alarms++;
}

static __always_inline __u32 take_tag(struct __sk_buff *skb)
{
	__u32 tag = skb->tc_index;

	skb->tc_index = TAG_NONE;
	return tag;
}

SEC("tc")
int k3snet_pod_in(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	__u32 ifindex = skb->ifindex, *port;
	struct packet p;
	int verdict;
	__u64 mac;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (!parse_frame(skb, &p))
		return NEXT;
	verdict = admit(skb, s, &p, tag == TAG_TOLD, true);
	if (verdict != NEXT)
		return verdict;
	// Learn what the bridge is about to.
	mac = mac_number(p.macs.src);
	port = bpf_map_lookup_elem(&stations, &mac);
	if (!port || *port != ifindex)
		bpf_map_update_elem(&stations, &mac, &ifindex, BPF_ANY);
	return NEXT;
}

SEC("tc")
int k3snet_pod_out(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	struct packet p;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (tag < TAG_FIRST_DOOR)
		return obey(skb, s);
	if (parse_frame(skb, &p) && eligible(skb, &p))
		grant(skb, s, &p, tag, KIND_POD);
	return NEXT;
}

SEC("tc")
int k3snet_tun_in(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	struct packet p;
	struct vtep *v;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (skb->pkt_type != PACKET_HOST || !parse_frame(skb, &p))
		return NEXT;
	if (tag == TAG_VXLAN_IN && (v = find_vtep(p.macs.src, skb->ifindex == s->tunnels[1].ifindex)))
		v->in_expires = bpf_jiffies64() + s->hz;
	return admit(skb, s, &p, tag == TAG_TOLD, false);
}

SEC("tc")
int k3snet_tun_out(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	struct packet p;
	int verdict;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (!parse_frame(skb, &p) || !eligible(skb, &p))
		return obey(skb, s);
	if (tag >= TAG_FIRST_DOOR)
		grant(skb, s, &p, tag, KIND_TUNNEL);
	verdict = encapsulate(skb, s, &p, skb->ifindex);
	if (verdict == NEXT)
		skb->tc_index = TAG_VXLAN_OUT;
	return verdict;
}

// open_tunnel is decapsulate, with the inner packet taking the place of p.
static OWN_FRAME __u32 open_tunnel(struct __sk_buff *skb, const struct settings *s, struct packet *p)
{
	const __u64 now = bpf_jiffies64();
	struct packet inner;
	const __u32 tunnel = p->tuple.v6 ? decapsulate(skb, s, p, &inner, now, true) : decapsulate(skb, s, p, &inner, now, false);

	if (tunnel)
		*p = inner;
	return tunnel;
}

SEC("tc")
int k3snet_link_in(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	struct handle h;
	struct packet p;
	__u32 tunnel;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (skb->pkt_type != PACKET_HOST)
		return NEXT;
	if (!parse_frame(skb, &p)) {
		heed_icmp(skb, &p);
		return NEXT;
	}
	if (!(tunnel = open_tunnel(skb, s, &p)))
		return skb->tc_index == TAG_NONE && s->any_direct ? admit(skb, s, &p, tag == TAG_TOLD, false) : NEXT;

	if (find_lease(&p.tuple, &h)) {
		const int verdict = forward(skb, s, &h, &p, tunnel, false);

		if (verdict != NEXT)
			return verdict;
	}
	// Netfilter must see the inner packet, and as coming from the tunnel.
	return store_ethernet(skb, &p) ? TC_ACT_SHOT : bpf_redirect(tunnel, BPF_F_INGRESS);
}

SEC("tc")
int k3snet_link_out(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag;
	struct packet p;

	if (!s || retired)
		return NEXT;
	tag = take_tag(skb);
	if (tag == TAG_NONE)
		return obey(skb, s);
	if (!parse_frame(skb, &p))
		return NEXT;
	if (tag == TAG_VXLAN_OUT)
		remember_outer(skb, s, &p);
	else if (eligible(skb, &p))
		grant(skb, s, &p, tag, KIND_UPLINK);
	return NEXT;
}

// This holds the place of a program that is taken off.
SEC("tc")
int k3snet_idle(void)
{
	return NEXT;
}
