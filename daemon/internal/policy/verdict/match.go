// Package verdict says what policies mean. It is pure, and the kernel's maps, the cutting of connections and every
// explanation all come from it.
package verdict

import (
	"net/netip"
	"slices"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
)

// Match says whether a rule applies.
type Match uint8

// Maybe is for a pod that is not known yet.
const (
	No Match = iota
	Maybe
	Yes
)

func matchIf(yes bool) Match {
	if yes {
		return Yes
	}
	return No
}

// Port is where a connection goes. Number is zero if the protocol has no ports.
type Port struct {
	Protocol spec.Protocol
	Number   uint16
}

// Range is a node's podCIDR, with its InternalIPs.
type Range struct {
	Prefix netip.Prefix
	Node   []netip.Addr
}

// FirstPod returns the first address that a pod can have. The two before it are the node's tunnel and bridge.
func (r Range) FirstPod() netip.Addr { return r.Prefix.Addr().Next().Next() }

// World is what there is to know of an address, beside which pod has it.
type World struct {
	Namespaces map[string]spec.Labels
	// Ranges are sorted, and do not overlap.
	Ranges []Range
	Nodes  map[netip.Addr]spec.Labels
}

// Endpoint is one end of a connection.
type Endpoint struct {
	Addr netip.Addr
	// Pod is nil unless a pod is known to have the address. Namespace then has its namespace's labels.
	Pod       *spec.Identity
	Namespace spec.Labels
	// Unclaimed is set if some pod may have it, which is not known yet.
	Unclaimed bool
	// Aliases are the node's InternalIPs, if Addr is that of its tunnel or bridge.
	Aliases []netip.Addr
	IsNode  bool
	Node    spec.Labels
}

// Endpoint describes an address. The pod may be nil, and counts as that until its namespace is known.
func (w *World) Endpoint(a netip.Addr, pod *spec.Identity) Endpoint {
	e := Endpoint{Addr: a}
	if pod != nil {
		if labels, known := w.Namespaces[pod.Namespace]; known {
			e.Pod, e.Namespace = pod, labels
			return e
		}
	}
	if r, found := w.RangeOf(a); found && a.Less(r.FirstPod()) {
		e.Aliases = r.Node
	} else {
		e.Unclaimed = found
	}
	e.Node, e.IsNode = w.Nodes[a]
	for _, alias := range e.Aliases {
		if !e.IsNode {
			e.Node, e.IsNode = w.Nodes[alias]
		}
	}
	return e
}

// RangeOf returns the podCIDR that holds an address.
func (w *World) RangeOf(a netip.Addr) (Range, bool) {
	i, found := slices.BinarySearchFunc(w.Ranges, a, func(r Range, a netip.Addr) int {
		if r.Prefix.Contains(a) {
			return 0
		}
		return r.Prefix.Addr().Compare(a)
	})
	if !found {
		return Range{}, false
	}
	return w.Ranges[i], true
}

// Group is some of a rule's peers: those of one selector, or of all its blocks together. It has one of its fields.
type Group struct {
	Pods      *spec.Pods
	Nodes     *spec.Selector
	Addresses *netipx.IPSet
}

// Groups returns a rule's peers.
func Groups(r *spec.Rule) (groups []Group) {
	var all netipx.IPSetBuilder
	for _, p := range r.Peers {
		if p.Block == nil {
			groups = append(groups, Group{Pods: p.Pods, Nodes: p.Nodes})
			continue
		}
		// An exception narrows only its own block.
		var block netipx.IPSetBuilder
		block.AddPrefix(p.Block.Prefix)
		for _, except := range p.Block.Except {
			block.RemovePrefix(except)
		}
		set, _ := block.IPSet() // the prefixes are valid
		all.AddSet(set)
	}
	if set, _ := all.IPSet(); len(set.Ranges()) > 0 {
		groups = append(groups, Group{Addresses: set})
	}
	return groups
}

// IsEveryPod reports whether the group is all pods, which can be told by their address alone.
func (g Group) IsEveryPod() bool {
	return g.Pods != nil && g.Pods.Namespace == "" && len(g.Pods.Namespaces)+len(g.Pods.Pods) == 0
}

// Match says whether the endpoint is in the group.
func (g Group) Match(e Endpoint) Match {
	switch {
	case g.Addresses != nil:
		asNode := func(alias netip.Addr) bool { return alias.Is4() == e.Addr.Is4() && g.Addresses.Contains(alias) }
		return matchIf(g.Addresses.Contains(e.Addr) || slices.ContainsFunc(e.Aliases, asNode))
	case g.Nodes != nil:
		return matchIf(e.IsNode && g.Nodes.Matches(e.Node))
	case g.Pods == nil:
		return No
	case e.Unclaimed && g.IsEveryPod():
		return Yes
	case e.Unclaimed:
		return Maybe
	}
	return matchIf(e.Pod != nil && Selects(g.Pods, e.Pod, e.Namespace))
}

// Selects reports whether a pod is among those described, given its namespace's labels.
func Selects(s *spec.Pods, pod *spec.Identity, namespace spec.Labels) bool {
	return Reaches(s, pod.Namespace, namespace) && s.Pods.Matches(pod.Labels)
}

// Reaches reports whether some pod of a namespace could be among those described.
func Reaches(s *spec.Pods, namespace string, labels spec.Labels) bool {
	return (s.Namespace == "" || s.Namespace == namespace) && s.Namespaces.Matches(labels)
}

// Names are the receiving pod's named ports. They are Unknown while it is.
type Names struct {
	Ports   []spec.NamedPort
	Unknown bool
}

// MatchPort says whether a rule covers a port.
func MatchPort(r *spec.Rule, port Port, names Names) (m Match) {
	if r.AllPorts || !HasPorts(port.Protocol) {
		return matchIf(r.AllPorts)
	}
	for _, p := range r.Ports {
		switch {
		case p.Protocol != port.Protocol && p.Protocol != 0:
		case p.Name == "" && p.First <= port.Number && port.Number <= p.Last:
			return Yes
		case p.Name == "":
		case slices.Contains(names.Ports, spec.NamedPort{Name: p.Name, Protocol: port.Protocol, Number: port.Number}):
			return Yes
		case names.Unknown:
			m = Maybe
		}
	}
	return m
}

// Protocols are those whose ports a rule can name.
var Protocols = [...]spec.Protocol{spec.TCP, spec.UDP, spec.SCTP}

// HasPorts reports whether p is one of Protocols.
func HasPorts(p spec.Protocol) bool { return slices.Contains(Protocols[:], p) }
