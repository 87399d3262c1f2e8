package firewall

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"net/netip"
	"slices"
	"strings"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// ForwardMark tells iptables' FORWARD chain which packets to accept. kube-proxy,
// portmap, kube-router, Calico, Cilium and Tailscale use other bits.
const ForwardMark = 0x1000

// The kinds of drop that are counted.
const (
	DropStranger  = "vxlan-stranger"
	DropFromPod   = "vxlan-from-pod"
	DropCleartext = "cleartext"
	DropInvalid   = "invalid"
)

// DropKinds lists them.
var DropKinds = []string{DropStranger, DropFromPod, DropCleartext, DropInvalid}

type hook int

const (
	prerouting hook = iota
	output
	input
	forward
	egress
	nat
	hooks
)

type setName string

const (
	podsSet    setName = "pods"    // the pod network
	localSet   setName = "local"   // this node's podCIDRs
	plainSet   setName = "nomasq"  // destinations that are not masqueraded
	nodesSet   setName = "nodes"   // the nodes' addresses
	extraSet   setName = "extra"   // other sources that may send VXLAN
	refusedSet setName = "refused" // sources lately dropped; the kernel fills it
)

var setNames = []setName{podsSet, localSet, plainSet, nodesSet, extraSet, refusedSet}

// Bounds of refusedSet, which anyone on the network can cause to grow.
const (
	refusedSize    = 64
	refusedSeconds = 300
)

type setID struct {
	name   setName
	family inet.Family
}

func (s setID) String() string { return string(s.name) + [2]string{"4", "6"}[s.family] }

type action int

const (
	pass action = iota // leave our chain
	drop
	untrack
	mark // and leave our chain
	record
	masquerade
	masqueradeRandom
)

type connection int

const (
	anyConnection connection = iota
	invalid
	established
	translated // its destination was changed by NAT
)

// rule is written once here and rendered for nftables and for iptables, so
// that both modes behave alike. Fields left zero match everything.
type rule struct {
	why         string
	family      inet.Family
	in, notIn   string
	out, notOut string
	protocol    uint8
	port, vni   int // of VXLAN, if port is set
	to          netip.Addr
	src, notSrc setName
	dst, notDst setName
	alsoNotDst  setName
	connection  connection
	action      action
	counter     string
}

// comment explains the rule and identifies it when it is read back.
func (r rule) comment() string {
	return fmt.Sprintf("%s [%s %08x]", r.why, cmp.Or(r.counter, "k3snet"), crc32.ChecksumIEEE(fmt.Append(nil, r.family, r.arguments())))
}

// countedAs returns the counter that a comment names, if any.
func countedAs(comment string) string {
	for _, kind := range DropKinds {
		if strings.Contains(comment, "["+kind+" ") {
			return kind
		}
	}
	return ""
}

// ruleset is the whole wanted firewall. The number of rules does not depend on
// the size of the cluster.
type ruleset struct {
	families []inet.Family
	chains   [hooks][]rule
	sets     map[setID][]netip.Prefix // sorted, disjoint
}

func (rs *ruleset) sameRules(other *ruleset) bool {
	return slices.Equal(rs.families, other.families) && slices.EqualFunc(rs.chains[:], other.chains[:], slices.Equal)
}

var multicast = []netip.Prefix{netip.MustParsePrefix("224.0.0.0/4"), netip.MustParsePrefix("ff00::/8")}

// build takes the tunnels' names in the kernel by their names in the plan.
func build(cfg *config.Config, p *plan.Plan, names map[string]string) *ruleset {
	rs := &ruleset{sets: map[setID][]netip.Prefix{}}
	b := builder{cfg: cfg, plan: p, rs: rs}
	for _, t := range p.Tunnels {
		b.tunnels = append(b.tunnels, cmp.Or(names[t.Name], t.Name))
	}
	hasPods := func(f inet.Family) bool { return p.Range(f).IsValid() }
	hasVXLAN := func(f inet.Family) bool { return p.Offer.MACs[f] != inet.MAC{} }
	// Stage by stage, so that the usual packets of either family leave a chain early.
	for _, stage := range []struct {
		applies func(inet.Family) bool
		add     func()
	}{
		{hasVXLAN, b.admitVXLAN}, {hasVXLAN, b.guardVXLAN}, {hasPods, b.guardCleartext},
		{hasPods, b.forwardLocal}, {hasPods, b.forwardOthers}, {hasPods, b.masquerade},
	} {
		for _, b.family = range inet.Families {
			if stage.applies(b.family) {
				stage.add()
			}
		}
	}
	for _, f := range inet.Families {
		if hasVXLAN(f) || hasPods(f) {
			rs.families = append(rs.families, f)
		}
	}

	// A cluster CIDR stands for all podCIDRs in it, also those yet to come.
	pods := merged(cfg.ClusterCIDRs)
	bounds := len(pods)
	for _, r := range p.PodRanges {
		if !slices.ContainsFunc(pods[:bounds], r.Overlaps) {
			pods = append(pods, r)
		}
	}
	nodes := make([]netip.Prefix, len(p.NodeAddresses))
	for i, a := range p.NodeAddresses {
		nodes[i] = netip.PrefixFrom(a, a.BitLen())
	}
	for name, prefixes := range map[setName][]netip.Prefix{
		podsSet: pods, localSet: slices.Clone(p.PodCIDRs), nodesSet: nodes,
		plainSet: merged(slices.Concat(multicast, cfg.Masquerade.NonMasqueradeCIDRs)),
		extraSet: merged(cfg.VXLAN.ExtraPeerCIDRs),
	} {
		slices.SortFunc(prefixes, netip.Prefix.Compare)
		prefixes = slices.Compact(prefixes)
		six := slices.IndexFunc(prefixes, func(p netip.Prefix) bool { return p.Addr().Is6() })
		if six < 0 {
			six = len(prefixes)
		}
		rs.sets[setID{name, inet.IPv4}], rs.sets[setID{name, inet.IPv6}] = prefixes[:six], prefixes[six:]
	}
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

type builder struct {
	cfg     *config.Config
	plan    *plan.Plan
	rs      *ruleset
	tunnels []string
	family  inet.Family
}

func (b *builder) add(h hook, r rule) {
	r.family = b.family
	b.rs.chains[h] = append(b.rs.chains[h], r)
}

func (b *builder) addVXLAN(h hook, r rule) {
	r.protocol, r.port, r.vni = unix.IPPROTO_UDP, b.cfg.VXLAN.Port, b.cfg.VXLAN.VNI
	b.add(h, r)
}

func (b *builder) masquerades() bool { return b.cfg.Masquerade.For(b.plan.Range(b.family).Addr()) }

// admitVXLAN has the rules that every outer packet meets. They name addresses
// where they can, since a lookup in a set costs a packet about 1% of its time.
func (b *builder) admitVXLAN() {
	local, public := b.plan.Offer.Local[b.family], b.plan.Offer.Public[b.family]
	if !b.cfg.VXLAN.Conntrack {
		// Outer packets would fill the table, and inherit the mark that makes
		// kube-proxy masquerade them.
		b.addVXLAN(output, rule{why: "do not track VXLAN", action: untrack})
		for _, own := range slices.Compact([]netip.Addr{local, public}) {
			b.addVXLAN(prerouting, rule{why: "do not track VXLAN", notIn: b.cfg.Bridge, to: own, action: untrack})
		}
	}
	if b.cfg.VXLAN.PeerFilter {
		b.addVXLAN(input, rule{why: "VXLAN from nodes, by the uplink", in: b.plan.Uplink.Links[b.family].Name, to: local, src: nodesSet})
	}
}

func (b *builder) guardVXLAN() {
	if !b.cfg.VXLAN.PeerFilter {
		return
	}
	// A pod can forge a node's address, and masquerade would give it one. So
	// its packets are stopped where they are still known to be a pod's, and
	// the receiver listens only on the addresses that senders watch.
	b.addVXLAN(forward, rule{why: "no VXLAN from pods", in: b.cfg.Bridge, dst: nodesSet, action: drop, counter: DropFromPod})
	for _, name := range append([]string{b.cfg.Bridge}, b.tunnels...) {
		b.addVXLAN(input, rule{why: "no VXLAN from pods", in: name, action: drop, counter: DropFromPod})
	}
	b.addVXLAN(input, rule{why: "VXLAN from nodes", src: nodesSet, dst: nodesSet})
	b.addVXLAN(input, rule{why: "VXLAN from extra peers", src: extraSet, dst: nodesSet})
	b.addVXLAN(input, rule{why: "remember who was refused", action: record})
	b.addVXLAN(input, rule{why: "no VXLAN from strangers", action: drop, counter: DropStranger})
}

// guardCleartext holds whether or not the WireGuard device exists.
func (b *builder) guardCleartext() {
	if !b.plan.Encrypted() {
		return
	}
	// In a rollback, flannel's devices take over while these rules still stand.
	for _, name := range slices.Concat(b.tunnels, []string{b.cfg.Bridge, "lo", "flannel-wg", "flannel-wg-v6"}) {
		b.add(prerouting, rule{why: "encrypted or local", in: name})
		b.add(egress, rule{why: "encrypted or local", out: name})
	}
	b.add(prerouting, rule{why: "no pod source in clear", src: podsSet, action: drop, counter: DropCleartext})
	b.add(egress, rule{why: "no pod destination in clear", dst: podsSet, action: drop, counter: DropCleartext})
}

// forwardLocal deals with nearly all packets of this node's pods.
func (b *builder) forwardLocal() {
	if b.masquerades() {
		b.add(forward, rule{
			why: "these would leave with a pod address", connection: invalid, notOut: b.cfg.Bridge,
			src: localSet, notDst: podsSet, alsoNotDst: plainSet, action: drop, counter: DropInvalid,
		})
	}
	if !b.cfg.Firewall.AcceptForward {
		return
	}
	// What leaves the bridge is accepted by its interface and needs no mark.
	b.add(forward, rule{why: "accepted by interface", in: b.cfg.Bridge})
	b.add(forward, rule{why: "replies to local pods", connection: established, out: b.cfg.Bridge, action: mark})
}

func (b *builder) forwardOthers() {
	if !b.cfg.Firewall.AcceptForward {
		return
	}
	// A NodePort's backend may be on another node, and answers through this one.
	b.add(forward, rule{why: "replies from pods", connection: established, src: podsSet, action: mark})
	if b.cfg.Backend == config.BackendExternal {
		b.add(forward, rule{why: "the network routes to pods", dst: podsSet, action: mark})
		return
	}
	b.add(forward, rule{why: "replies to pods", connection: established, dst: podsSet, action: mark})
	b.add(forward, rule{why: "pod to pod", src: podsSet, dst: podsSet, action: mark})
	b.add(forward, rule{why: "node to pod", src: nodesSet, dst: podsSet, action: mark})
	b.add(forward, rule{why: "Services and host ports", connection: translated, dst: podsSet, action: mark})
}

func (b *builder) masquerade() {
	on, random := b.masquerades(), masquerade
	if b.cfg.Masquerade.RandomPorts == config.RandomPortsAll {
		random = masqueradeRandom
	}
	b.add(nat, rule{why: "never towards local pods", out: b.cfg.Bridge})
	for _, name := range b.tunnels {
		b.add(nat, rule{why: "replies must return through the tunnel", out: name, notSrc: podsSet, action: random})
	}
	if on {
		b.add(nat, rule{why: "replies must return through this node", connection: translated, notSrc: podsSet, dst: podsSet, action: random})
	}
	b.add(nat, rule{why: "never between pods", dst: podsSet})
	if b.plan.Offer.Accepts(plan.WireGuard) {
		b.add(nat, rule{why: "a node could not answer a pod in clear", src: localSet, dst: nodesSet, action: random})
	}
	if !on {
		return
	}
	if b.cfg.Masquerade.RandomPorts == config.RandomPortsTCP {
		b.add(nat, rule{why: "pods to the outside", protocol: unix.IPPROTO_TCP, src: localSet, notDst: plainSet, action: masqueradeRandom})
	}
	b.add(nat, rule{why: "pods to the outside", src: localSet, notDst: plainSet, action: random})
}
