package ruleset

import (
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Subject is the node that rules are built for.
type Subject struct {
	Config    *config.Config
	PodCIDRs  []netip.Prefix
	Addresses []netip.Addr
	// Local is on the links Uplinks, and Public is where peers send to.
	Local, Public inet.Pair
	Uplinks       [2]string
	// Tunnels are the devices' names in the kernel.
	Tunnels []string
	// VXLAN is set for each underlay family that has such a device.
	VXLAN [2]bool
	// WireGuard is set if the node accepts it, and Encrypted if it accepts nothing else.
	WireGuard, Encrypted bool
}

type builder struct {
	Subject
	rs     *Ruleset
	family inet.Family
}

var multicast = []netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// Build returns the node's ruleset.
func Build(s Subject) *Ruleset {
	cfg := s.Config
	rs := &Ruleset{Bridge: cfg.Bridge, clusterCIDRs: merged(cfg.ClusterCIDRs)}
	var pods [2]bool
	for _, f := range inet.Families {
		pods[f] = inet.First(s.PodCIDRs, f).IsValid()
		rs.Accept[f] = pods[f] && cfg.Firewall.AcceptForward
		if pods[f] || s.VXLAN[f] {
			rs.Families = append(rs.Families, f)
		}
	}

	// Stage by stage, so that the usual packets of either family leave a chain early.
	b := &builder{Subject: s, rs: rs}
	stage := func(applies [2]bool, add func()) {
		for _, f := range inet.Families {
			if applies[f] {
				b.family = f
				add()
			}
		}
	}
	stage(s.VXLAN, b.admitVXLAN)
	stage(s.VXLAN, b.guardVXLAN)
	stage(pods, b.guardCleartext)
	stage(pods, b.forwardLocal)
	stage(pods, b.forwardOthers)
	stage(pods, b.masquerade)

	rs.Members = rs.MembersOf(s.PodCIDRs, s.Addresses)
	fill := func(set SetName, prefixes []netip.Prefix) {
		for _, p := range prefixes {
			rs.Members = append(rs.Members, Member{set, p})
		}
	}
	fill(Pods, rs.clusterCIDRs)
	fill(Local, s.PodCIDRs)
	fill(Plain, merged(slices.Concat(multicast, cfg.Masquerade.NonMasqueradeCIDRs)))
	fill(Extra, merged(cfg.VXLAN.ExtraPeerCIDRs))
	return rs
}

// merged removes overlaps, which nftables refuses, and splits a /0, which
// ipset refuses.
func merged(prefixes []netip.Prefix) (out []netip.Prefix) {
	var b netipx.IPSetBuilder
	for _, p := range prefixes {
		b.AddPrefix(p)
	}
	set, _ := b.IPSet() // the prefixes are valid
	for _, p := range set.Prefixes() {
		if p.Bits() > 0 {
			out = append(out, p)
			continue
		}
		out = append(out, netip.PrefixFrom(p.Addr(), 1), netip.PrefixFrom(netipx.PrefixLastIP(p), 1).Masked())
	}
	return out
}

func (b *builder) add(h Hook, r Rule) {
	r.Family = b.family
	b.rs.Chains[h] = append(b.rs.Chains[h], r)
}

func (b *builder) addVXLAN(h Hook, r Rule) {
	r.Protocol, r.Port, r.VNI = unix.IPPROTO_UDP, b.Config.VXLAN.Port, b.Config.VXLAN.VNI
	b.add(h, r)
}

func (b *builder) masquerades() bool {
	return b.Config.Masquerade.For(inet.First(b.PodCIDRs, b.family).Addr())
}

// admitVXLAN has the rules that every outer packet meets. They name addresses
// where they can, since a lookup in a set costs a packet about 1% of its time.
func (b *builder) admitVXLAN() {
	local, public := b.Local[b.family], b.Public[b.family]
	if !b.Config.VXLAN.Conntrack {
		// Outer packets would fill the table, and inherit the mark that makes
		// kube-proxy masquerade them.
		b.addVXLAN(Output, Rule{Why: "do not track VXLAN", Action: Untrack})
		for _, own := range slices.Compact([]netip.Addr{local, public}) {
			b.addVXLAN(Prerouting, Rule{Why: "do not track VXLAN", NotIn: b.Config.Bridge, To: own, Action: Untrack})
		}
	}
	if b.Config.VXLAN.PeerFilter {
		b.addVXLAN(Input, Rule{Why: "VXLAN from nodes, by the uplink", In: b.Uplinks[b.family], To: local, Src: Nodes})
	}
}

func (b *builder) guardVXLAN() {
	if !b.Config.VXLAN.PeerFilter {
		return
	}
	// A pod can forge a node's address, and masquerade would give it one. So
	// its packets are stopped where they are still known to be a pod's, and
	// the receiver listens only on the addresses that senders watch.
	b.addVXLAN(Forward, Rule{Why: "no VXLAN from pods", In: b.Config.Bridge, Dst: Nodes, Action: Drop, Counter: DropFromPod})
	for _, name := range append([]string{b.Config.Bridge}, b.Tunnels...) {
		b.addVXLAN(Input, Rule{Why: "no VXLAN from pods", In: name, Action: Drop, Counter: DropFromPod})
	}
	b.addVXLAN(Input, Rule{Why: "VXLAN from nodes", Src: Nodes, Dst: Nodes})
	b.addVXLAN(Input, Rule{Why: "VXLAN from extra peers", Src: Extra, Dst: Nodes})
	b.addVXLAN(Input, Rule{Why: "remember who was refused", Action: Record})
	b.addVXLAN(Input, Rule{Why: "no VXLAN from strangers", Action: Drop, Counter: DropStranger})
}

// guardCleartext holds whether or not the WireGuard device exists.
func (b *builder) guardCleartext() {
	if !b.Encrypted {
		return
	}
	// In a rollback, flannel's devices take over while these rules still stand.
	for _, name := range slices.Concat(b.Tunnels, []string{b.Config.Bridge, "lo"}, flannel.WireGuardNames[:]) {
		b.add(Prerouting, Rule{Why: "encrypted or local", In: name})
		b.add(Egress, Rule{Why: "encrypted or local", Out: name})
	}
	b.add(Prerouting, Rule{Why: "no pod source in clear", Src: Pods, Action: Drop, Counter: DropCleartext})
	b.add(Egress, Rule{Why: "no pod destination in clear", Dst: Pods, Action: Drop, Counter: DropCleartext})
}

// forwardLocal deals with nearly all packets of this node's pods.
func (b *builder) forwardLocal() {
	if b.masquerades() {
		b.add(Forward, Rule{
			Why: "these would leave with a pod address", Connection: Invalid, NotOut: b.Config.Bridge,
			Src: Local, NotDst: Pods, AlsoNotDst: Plain, Action: Drop, Counter: DropInvalid,
		})
	}
	if !b.Config.Firewall.AcceptForward {
		return
	}
	// What leaves the bridge is accepted by its interface and needs no mark.
	b.add(Forward, Rule{Why: "accepted by interface", In: b.Config.Bridge})
	b.add(Forward, Rule{Why: "replies to local pods", Connection: Established, Out: b.Config.Bridge, Action: Mark})
}

func (b *builder) forwardOthers() {
	if !b.Config.Firewall.AcceptForward {
		return
	}
	// A NodePort's backend may be on another node, and answers through this one.
	b.add(Forward, Rule{Why: "replies from pods", Connection: Established, Src: Pods, Action: Mark})
	if b.Config.Backend == config.BackendExternal {
		b.add(Forward, Rule{Why: "the network routes to pods", Dst: Pods, Action: Mark})
		return
	}
	b.add(Forward, Rule{Why: "replies to pods", Connection: Established, Dst: Pods, Action: Mark})
	b.add(Forward, Rule{Why: "pod to pod", Src: Pods, Dst: Pods, Action: Mark})
	b.add(Forward, Rule{Why: "node to pod", Src: Nodes, Dst: Pods, Action: Mark})
	b.add(Forward, Rule{Why: "Services and host ports", Connection: Translated, Dst: Pods, Action: Mark})
}

func (b *builder) masquerade() {
	on, random := b.masquerades(), Masquerade
	if b.Config.Masquerade.RandomPorts == config.RandomPortsAll {
		random = MasqueradeRandom
	}
	b.add(NAT, Rule{Why: "never towards local pods", Out: b.Config.Bridge})
	for _, name := range b.Tunnels {
		b.add(NAT, Rule{Why: "replies must return through the tunnel", Out: name, NotSrc: Pods, Action: random})
	}
	if on {
		b.add(NAT, Rule{Why: "replies must return through this node", Connection: Translated, NotSrc: Pods, Dst: Pods, Action: random})
	}
	b.add(NAT, Rule{Why: "never between pods", Dst: Pods})
	if b.WireGuard {
		b.add(NAT, Rule{Why: "a node could not answer a pod in clear", Src: Local, Dst: Nodes, Action: random})
	}
	if !on {
		return
	}
	if b.Config.Masquerade.RandomPorts == config.RandomPortsTCP {
		b.add(NAT, Rule{Why: "pods to the outside", Protocol: unix.IPPROTO_TCP, Src: Local, NotDst: Plain, Action: MasqueradeRandom})
	}
	b.add(NAT, Rule{Why: "pods to the outside", Src: Local, NotDst: Plain, Action: random})
}
