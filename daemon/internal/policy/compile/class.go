package compile

import (
	"bytes"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// A class is the peers that are in the same groups, and have the same named ports.
type class struct {
	number    uint32
	groups    []digest // sorted
	ports     []spec.NamedPort
	unclaimed bool
	// users counts the remote addresses that have it. built says that its rows have been worked out.
	users int
	built bool
}

func (c *Compiler) class(groups []digest, ports []spec.NamedPort, unclaimed bool) *class {
	slices.SortFunc(groups, func(a, b digest) int { return bytes.Compare(a[:], b[:]) })
	groups = slices.Compact(groups)
	description := fmt.Appendf(nil, "%t %v;", unclaimed, ports)
	for _, g := range groups {
		description = append(description, g[:]...)
	}
	key := digestOf(description)
	if c.classes[key] == nil {
		c.classes[key] = &class{number: c.numbers.take(key), groups: groups, ports: ports, unclaimed: unclaimed}
	}
	return c.classes[key]
}

// A segment is the addresses from first up to the next segment's, or to the end of their family.
type segment struct {
	first netip.Addr
	// vacant is their class while no pod is known to have them. base has only the groups that a pod keeps there.
	vacant, base *class
}

// segmentsOf cuts all addresses at each place where some group begins or ends.
func (c *Compiler) segmentsOf() (segments []segment) {
	edges := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	var groups []group
	for _, g := range c.interest.groups {
		if g.Pods != nil && !g.IsEveryPod() {
			continue
		}
		groups = append(groups, g)
		if g.Addresses != nil {
			for _, r := range g.Addresses.Ranges() {
				edges = append(edges, r.From(), r.To().Next())
			}
		}
	}
	if len(groups) > 0 || c.interest.wary {
		for _, r := range c.in.World.Ranges {
			edges = append(edges, r.Prefix.Addr(), r.FirstPod(), netipx.PrefixLastIP(r.Prefix).Next())
		}
		for a := range c.in.World.Nodes {
			edges = append(edges, a, a.Next())
		}
	}
	slices.SortFunc(edges, netip.Addr.Compare)
	for _, edge := range slices.Compact(edges) {
		if !edge.IsValid() { // past the last address
			continue
		}
		e := c.in.World.Endpoint(edge, nil)
		var keys, kept []digest
		for _, g := range groups {
			if g.Match(e) == verdict.Yes {
				keys = append(keys, g.key)
			}
			if g.Addresses != nil && g.Addresses.Contains(edge) {
				kept = append(kept, g.key)
			}
		}
		s := segment{edge, c.class(keys, nil, e.Unclaimed && c.interest.wary), c.class(kept, nil, false)}
		last := len(segments) - 1
		if edge.IsUnspecified() || segments[last].vacant != s.vacant || segments[last].base != s.base {
			segments = append(segments, s)
		}
	}
	return segments
}

func (c *Compiler) segmentOf(a netip.Addr) segment {
	i, found := slices.BinarySearchFunc(c.segments, a, func(s segment, a netip.Addr) int { return s.first.Compare(a) })
	if !found {
		i--
	}
	return c.segments[i]
}

func netEntries(segments []segment) (to []Entry) {
	for i, s := range segments {
		last := netipx.PrefixLastIP(netip.PrefixFrom(s.first, 0))
		if next := i + 1; next < len(segments) && !segments[next].first.IsUnspecified() {
			last = segments[next].first.Prev()
		}
		to = append(to, Entry{Map: Nets, Addr: s.first, Last: last, Value: s.vacant.number})
	}
	return to
}

// A profile is what the selectors make of an identity.
type profile struct {
	namespace spec.Labels
	known     bool
	groups    []digest
	// class is the last one that was worked out, on top of base.
	base, class *class
	users       int
}

// match tests some groups, or all if the namespace has changed, and drops those that are no longer of interest.
func (c *Compiler) match(pod *spec.Identity, p *profile, added []group) (changed bool) {
	namespace, known := c.in.World.Namespaces[pod.Namespace]
	if known != p.known || !maps.Equal(namespace, p.namespace) {
		*p, added = profile{namespace: namespace, known: known, users: p.users}, c.selectors
		changed = true
	}
	before := len(p.groups)
	p.groups = slices.DeleteFunc(p.groups, func(key digest) bool { _, kept := c.interest.groups[key]; return !kept })
	kept := len(p.groups)
	for _, g := range added {
		if known && verdict.Selects(g.Pods, pod, namespace) {
			p.groups = append(p.groups, g.key)
		}
	}
	return changed || kept != before || kept != len(p.groups)
}

func (c *Compiler) profileOf(pod *spec.Identity) *profile {
	p := c.profiles[pod]
	if p == nil {
		p = &profile{}
		c.match(pod, p, nil)
		c.profiles[pod] = p
	}
	return p
}

// classOf returns the class of an address, and whether that differs from its segment's.
func (c *Compiler) classOf(a netip.Addr, pod *spec.Identity) (_ *class, own bool) {
	s, p := c.segmentOf(a), c.profileOf(pod)
	if !p.known {
		return s.vacant, false
	}
	if p.class == nil || p.base != s.base {
		ports := slices.DeleteFunc(slices.Clone(pod.Ports), func(n spec.NamedPort) bool { return !c.interest.names[n.Name] })
		p.base, p.class = s.base, c.class(slices.Concat(s.base.groups, p.groups), ports, false)
	}
	return p.class, p.class != s.vacant
}
