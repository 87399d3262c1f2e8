// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The fast path: a cache of what the kernel does with established flows.
//
// Each pod port, tunnel and uplink has two programs. The one on its way in
// forwards a packet whose flow holds a permit, and tags the others. The one on
// its way out sees a tagged packet after netfilter, routing and the bridge have
// dealt with it, and grants its flow a permit for one second. Packets forwarded
// here carry no tag, so a permit never renews itself.
//
// Any subset of the programs is safe to run, so they can come and go one by one.

#include "permit.h"
#include "vxlan.h"

// The kernel offers conntrack only to programs with a GPL-compatible licence.
char licence[] SEC("license") = "Dual BSD/GPL";

// The hash of the sources, by which a test knows a stale object.
const char source_hash[] SEC("sources") = SOURCE_HASH;

// forward sends on a packet that arrived at ifindex, if its flow holds a permit.
// It returns NEXT if it has left the packet as it was.
static __always_inline int forward(struct __sk_buff *skb, const struct settings *s, struct packet *p, __u32 ifindex,
				   __u64 now, const bool from_pod)
{
	struct flow f = { p->tuple, ifindex };
	struct permit l;

	if (p->control) {
		end_permit(&f);
		return NEXT;
	}
	if (!find_permit(s, &f, now, &l) || p->size > l.size || p->ttl <= l.hops || !fits(skb, l.out.ifindex, p->size))
		return NEXT;
	if (!translate(skb, p, &l))
		return TC_ACT_SHOT;
	count(l.counter);

	if (from_pod && l.out.kind == KIND_TUNNEL) {
		int verdict = encapsulate(skb, s, p, l.out.ifindex, now);

		if (verdict != NEXT)
			return verdict;
	}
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
static __always_inline int admit(struct __sk_buff *skb, const struct settings *s, struct packet *p, __u64 now,
				 const bool from_pod)
{
	__u32 ifindex = skb->ifindex, *tag;
	int verdict;

	if (!eligible(skb, p))
		return NEXT;
	verdict = forward(skb, s, p, ifindex, now, from_pod);
	if (verdict == NEXT && (tag = bpf_map_lookup_elem(&tags, &ifindex)))
		skb->tc_index = *tag;
	return verdict;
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
	__u32 ifindex = skb->ifindex, *port;
	struct packet p;
	int verdict;
	__u64 mac;

	take_tag(skb);
	if (!s || !parse(skb, 0, &p))
		return NEXT;
	verdict = admit(skb, s, &p, bpf_ktime_get_coarse_ns(), true);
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
	__u32 tag = take_tag(skb);
	struct packet p;

	if (s && tag >= TAG_FIRST_DOOR && parse(skb, 0, &p) && eligible(skb, &p))
		grant(skb, s, &p, tag, KIND_POD);
	return NEXT;
}

SEC("tc")
int k3snet_tun_in(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag = take_tag(skb);
	struct packet p;
	struct vtep *v;
	__u64 now;

	if (!s || skb->pkt_type != PACKET_HOST || !parse(skb, 0, &p))
		return NEXT;
	now = bpf_ktime_get_coarse_ns();
	if (tag == TAG_VXLAN_IN && (v = find_vtep(p.macs.src, skb->ifindex == s->tunnels[1].ifindex)))
		v->in_expires = now + PERMIT_NS;
	return admit(skb, s, &p, now, false);
}

SEC("tc")
int k3snet_tun_out(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag = take_tag(skb);
	struct packet p;
	int verdict;

	if (!s || !parse(skb, 0, &p) || !eligible(skb, &p))
		return NEXT;
	if (tag >= TAG_FIRST_DOOR)
		grant(skb, s, &p, tag, KIND_TUNNEL);
	verdict = encapsulate(skb, s, &p, skb->ifindex, bpf_ktime_get_coarse_ns());
	if (verdict == NEXT)
		skb->tc_index = TAG_VXLAN_OUT;
	return verdict;
}

SEC("tc")
int k3snet_link_in(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	struct packet outer, p;
	__u32 tunnel;
	int verdict;
	__u64 now;

	take_tag(skb);
	if (!s || skb->pkt_type != PACKET_HOST || !parse(skb, 0, &outer))
		return NEXT;
	now = bpf_ktime_get_coarse_ns();
	tunnel = outer.tuple.v6 ? decapsulate(skb, s, &outer, &p, now, true) :
				  decapsulate(skb, s, &outer, &p, now, false);
	if (!tunnel)
		return s->any_direct && skb->tc_index == TAG_NONE ? admit(skb, s, &outer, now, false) : NEXT;

	verdict = forward(skb, s, &p, tunnel, now, false);
	if (verdict != NEXT)
		return verdict;
	// Netfilter must see the inner packet, and as coming from the tunnel.
	return store_ethernet(skb, &p) ? TC_ACT_SHOT : bpf_redirect(tunnel, BPF_F_INGRESS);
}

SEC("tc")
int k3snet_link_out(struct __sk_buff *skb)
{
	const struct settings *s = get_settings();
	__u32 tag = take_tag(skb);
	struct packet p;

	if (!s || tag == TAG_NONE || !parse(skb, 0, &p))
		return NEXT;
	if (tag != TAG_VXLAN_OUT) {
		if (eligible(skb, &p))
			grant(skb, s, &p, tag, KIND_UPLINK);
	} else if (p.tuple.v6) {
		remember_outer(skb, s, &p, true);
	} else {
		remember_outer(skb, s, &p, false);
	}
	return NEXT;
}

// Under clsact, this holds the place of a program that is taken off.
SEC("tc")
int k3snet_idle(void)
{
	return NEXT;
}
