package ruleset

import (
	"net/netip"
	"slices"
	"syscall"

	"go4.org/netipx"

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
	// Direct is set if the node itself asks for paths with no tunnel.
	Direct bool
	// ByUplink is set if any pods are reached with no tunnel, or may be at any time.
	ByUplink bool
	// Confined is set for each uplink that outer packets must leave by.
	Confined [2]bool
	Exits    [2][]Exit
	HostNAT  HostNAT
}

// Exit is a link to the outside, whose route prefers a source that is not the link's own.
type Exit struct {
	Link   string
	Source netip.Addr
	// OnLink are the link's own networks, which have routes of their own.
	OnLink []netip.Prefix
}

// HostNAT is what the host's iptables do in their nat tables, by family. Each
// flavour stands for itself by its bit of layout.NATMarks.
type HostNAT struct {
	// Exempts has those whose POSTROUTING chain can end early with no NAT, and
	// Marks those in which it marks the other packets for us.
	Exempts, Marks [2]uint32
}

type builder struct {
	Subject
	rs     *Ruleset
	family inet.Family
}

// Build returns the node's ruleset.
func Build(s Subject) *Ruleset {
	cfg := s.Config
	rs := &Ruleset{clusterCIDRs: merged(cfg.ClusterCIDRs)}
	var pods [2]bool
	for _, f := range inet.Families {
		pods[f] = inet.First(s.PodCIDRs, f).IsValid()
		if pods[f] {
			rs.MarksNAT[f] = s.HostNAT.Exempts[f]
		}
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
	stage(s.VXLAN, b.confineVXLAN)
	stage(pods, b.guardCleartext)
	stage(pods, b.passAnswered)
	stage(pods, b.dropUnserved)
	stage(pods, b.forwardLocal)
	stage(pods, b.forwardOthers)
	stage(pods, b.accept)
	stage(pods, b.yieldToHost)
	stage(pods, b.masquerade)

	rs.Members = rs.MembersOf(s.PodCIDRs, s.Addresses)
	fill := func(set SetName, prefixes []netip.Prefix) {
		for _, p := range prefixes {
			rs.Members = append(rs.Members, Member{set, p})
		}
	}
	fill(Pods, rs.clusterCIDRs)
	fill(Local, s.PodCIDRs)
	fill(Plain, merged(slices.Concat(inet.Multicast[:], cfg.Masquerade.NonMasqueradeCIDRs)))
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
	r.Protocol, r.Port, r.VNI = syscall.IPPROTO_UDP, b.Config.VXLAN.Port, b.Config.VXLAN.VNI
	b.add(h, r)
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
			r := Rule{Why: "do not track VXLAN", To: inet.Single(own), Action: Untrack}
			// The test of a link's name is spared where a pod's packet is dropped anyway.
			if own != local || !b.Config.VXLAN.PeerFilter {
				r.NotIn = b.Config.Bridge
			}
			b.addVXLAN(Prerouting, r)
		}
	}
	if b.Config.VXLAN.PeerFilter {
		b.addVXLAN(Input, Rule{Why: "VXLAN from nodes, by the uplink", In: b.Uplinks[b.family], To: inet.Single(local), Src: Nodes})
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

// confineVXLAN keeps pod traffic off other links when the uplink, often a VPN,
// loses its route to a peer. The host's own rules may reroute a packet until this hook.
func (b *builder) confineVXLAN() {
	if !b.Confined[b.family] {
		return
	}
	for _, own := range slices.Compact([]netip.Addr{b.Local[b.family], b.Public[b.family]}) {
		b.addVXLAN(Egress, Rule{
			Why: "VXLAN by the named uplink only", NotOut: b.Uplinks[b.family], From: inet.Single(own), Action: Drop, Counter: DropCleartext,
		})
	}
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
