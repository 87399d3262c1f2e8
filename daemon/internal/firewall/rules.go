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

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/plan"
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
	family cluster.Family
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
	family      cluster.Family
	in, notIn   string
	out, notOut string
	protocol    uint8
	port, vni   int // of VXLAN, if port is set
	src, notSrc setName
	dst, notDst setName
	alsoNotDst  setName
	connection  connection
	action      action
	counter     string
}

// comment explains the rule and identifies it when it is read back.
func (r rule) comment() string {
	return fmt.Sprintf("%s [%s %08x]", r.why, cmp.Or(r.counter, "k3snet"), crc32.ChecksumIEEE(fmt.Append(nil, r)))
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
	families []cluster.Family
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
	for _, f := range cluster.Families {
		b.family = f
		pods, tunnel := p.Range(f), p.Offer.MACs[f] != cluster.MAC{}
		if tunnel {
			b.guardVXLAN()
		}
		if pods.IsValid() {
			if p.Encrypted() {
				b.guardCleartext()
			}
			b.forwarding(cfg.Masquerade.For(pods.Addr()))
			b.masquerade(cfg.Masquerade.For(pods.Addr()))
		}
		if tunnel || pods.IsValid() {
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
		rs.sets[setID{name, cluster.IPv4}], rs.sets[setID{name, cluster.IPv6}] = prefixes[:six], prefixes[six:]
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
	family  cluster.Family
}

func (b *builder) add(h hook, r rule) {
	r.family = b.family
	b.rs.chains[h] = append(b.rs.chains[h], r)
}

func (b *builder) guardVXLAN() {
	cfg := b.cfg.VXLAN
	add := func(h hook, r rule) {
		r.protocol, r.port, r.vni = unix.IPPROTO_UDP, cfg.Port, cfg.VNI
		b.add(h, r)
	}
	if !cfg.Conntrack {
		// Outer packets would fill the table, and inherit the mark that makes
		// kube-proxy masquerade them.
		add(prerouting, rule{why: "do not track VXLAN", notIn: b.cfg.Bridge, dst: nodesSet, action: untrack})
		add(output, rule{why: "do not track VXLAN", dst: nodesSet, action: untrack})
	}
	if !cfg.PeerFilter {
		return
	}
	// A pod can forge a node's address, and masquerade would give it one. So
	// its packets are stopped where they are still known to be a pod's, and
	// the receiver listens only on the addresses that senders watch.
	add(forward, rule{why: "no VXLAN from pods", in: b.cfg.Bridge, dst: nodesSet, action: drop, counter: DropFromPod})
	for _, name := range append([]string{b.cfg.Bridge}, b.tunnels...) {
		add(input, rule{why: "no VXLAN from pods", in: name, action: drop, counter: DropFromPod})
	}
	add(input, rule{why: "VXLAN from nodes", src: nodesSet, dst: nodesSet})
	add(input, rule{why: "VXLAN from extra peers", src: extraSet, dst: nodesSet})
	add(input, rule{why: "remember who was refused", action: record})
	add(input, rule{why: "no VXLAN from strangers", action: drop, counter: DropStranger})
}

// guardCleartext holds whether or not the WireGuard device exists.
func (b *builder) guardCleartext() {
	// In a rollback, flannel's devices take over while these rules still stand.
	for _, name := range slices.Concat(b.tunnels, []string{b.cfg.Bridge, "lo", "flannel-wg", "flannel-wg-v6"}) {
		b.add(prerouting, rule{why: "encrypted or local", in: name})
		b.add(egress, rule{why: "encrypted or local", out: name})
	}
	b.add(prerouting, rule{why: "no pod source in clear", src: podsSet, action: drop, counter: DropCleartext})
	b.add(egress, rule{why: "no pod destination in clear", dst: podsSet, action: drop, counter: DropCleartext})
}

func (b *builder) forwarding(masqueraded bool) {
	if masqueraded {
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

func (b *builder) masquerade(on bool) {
	random := masquerade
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
	if b.plan.Offer.Accepts(cluster.WireGuard) {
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
