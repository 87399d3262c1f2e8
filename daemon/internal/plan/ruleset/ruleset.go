// Package ruleset is the firewall's part of the plan: its rules and sets, in a
// form that is rendered for nftables and for iptables, so that both behave alike.
//
// NAT looks at a connection's first packet only. The guards must see every packet:
// outer VXLAN packets and invalid ones have no connection, a flow's later packets may
// carry another VNI, and a route may change under a flow that must not leave in clear.
// So each hook begins with the rule at which the usual packet ends.
package ruleset

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// Ruleset is the whole wanted firewall, but for what the peers add to its sets.
// So the number of rules does not depend on the size of the cluster.
type Ruleset struct {
	Families []inet.Family
	Chains   [Hooks][]Rule
	// Members are those of the sets that do not depend on the peers.
	Members []Member
	// Accepts belong in iptables' own FORWARD chains. They name no set.
	Accepts []Rule
	// MarksNAT has, by family, the NATMarks of those iptables whose POSTROUTING
	// chain must mark what it has not exempted.
	MarksNAT [2]uint32

	clusterCIDRs []netip.Prefix
}

// SameRules reports whether the two differ at most in their sets' members.
func (rs *Ruleset) SameRules(other *Ruleset) bool {
	return slices.Equal(rs.Families, other.Families) && slices.EqualFunc(rs.Chains[:], other.Chains[:], slices.Equal)
}

// Member is an element of a set. The members of one set do not overlap.
type Member struct {
	Set    SetName
	Prefix netip.Prefix
}

// MembersOf returns what a node adds to the sets. Several may add the same.
func (rs *Ruleset) MembersOf(podCIDRs []netip.Prefix, addresses []netip.Addr) (members []Member) {
	for _, r := range podCIDRs {
		// A cluster CIDR stands for all podCIDRs in it, also those yet to come.
		if !slices.ContainsFunc(rs.clusterCIDRs, r.Overlaps) {
			members = append(members, Member{Pods, r})
		}
	}
	for _, a := range addresses {
		members = append(members, Member{Nodes, inet.Single(a)})
	}
	return members
}

// SetName names a set, of which there is one for each family.
type SetName string

// The sets.
const (
	Pods    SetName = "pods"    // the pod network
	Local   SetName = "local"   // this node's podCIDRs
	Plain   SetName = "nomasq"  // destinations that are not masqueraded
	Nodes   SetName = "nodes"   // the nodes' addresses
	Extra   SetName = "extra"   // other sources that may send VXLAN
	Refused SetName = "refused" // sources lately dropped; the kernel fills it
)

// SetNames lists them.
var SetNames = []SetName{Pods, Local, Plain, Nodes, Extra, Refused}

// Hook is a place on a packet's way.
type Hook int

// The hooks.
const (
	Prerouting Hook = iota
	Output
	Input
	Forward
	Egress
	NAT
	Hooks
)

// Rule matches packets and acts on them. Fields left zero match everything.
type Rule struct {
	Why         string
	Family      inet.Family
	In, NotIn   string
	Out, NotOut string
	Protocol    uint8
	Port, VNI   int // of VXLAN, if Port is set
	From, To    netip.Prefix
	Src, NotSrc SetName
	Dst, NotDst SetName
	AlsoNotDst  SetName
	Connection  Connection
	// EitherFamily lets the rule match the other family's packets too, which spares a test.
	EitherFamily bool
	// Lacks matches a packet whose mark does not have all of these bits.
	Lacks  uint32
	Action Action
	// As, if valid, is the source that a masquerade gives. Bits are those to Unmark.
	As   netip.Addr
	Bits uint32
	// Counter is one of DropKinds, if the rule's packets are counted.
	Counter string
}

// Connection is what conntrack knows of a packet.
type Connection int

// The states of a connection.
const (
	AnyConnection Connection = iota
	Invalid
	Answered    // its connection has seen both directions
	Established // answered, or related to a connection
	Translated  // its destination was changed by NAT
	Expected    // established or translated, or kept out of conntrack by the host's own rules
	Marked
)

// Action is what a rule does.
type Action int

// The actions.
const (
	Pass Action = iota // leave our chain
	Accept
	Drop
	Untrack
	Mark   // the connection, and leave our chain
	Unmark // the packet
	Record // the source, in the set Refused
	Masquerade
	MasqueradeRandom
)

// The kinds of drop that are counted.
const (
	DropStranger  = "vxlan-stranger"
	DropFromPod   = "vxlan-from-pod"
	DropCleartext = "cleartext"
	DropInvalid   = "invalid"
)

// DropKinds lists them.
var DropKinds = []string{DropStranger, DropFromPod, DropCleartext, DropInvalid}
