// Package spec has NetworkPolicy and ClusterNetworkPolicy, and the objects that they select, as plain values in one form.
// Nothing here is changed once it has been handed on, so an equal pointer means an equal object.
package spec

import "net/netip"

// Tier orders policies: the lower decides first.
type Tier uint8

// The tiers. Every NetworkPolicy is in Namespaced.
const (
	Admin Tier = iota
	Namespaced
	Baseline
)

func (t Tier) String() string { return [...]string{"Admin", "NetworkPolicy", "Baseline"}[t] }

// Direction is seen from the pod that a policy selects.
type Direction uint8

// The directions.
const (
	Ingress Direction = iota
	Egress
)

func (d Direction) String() string { return [...]string{"ingress", "egress"}[d] }

// Action is what a rule does with what it matches.
type Action uint8

// The actions. Pass leaves the tier.
const (
	Accept Action = iota
	Deny
	Pass
)

func (a Action) String() string { return [...]string{"Accept", "Deny", "Pass"}[a] }

// Policy is a policy of either kind. What was not understood in it has been replaced by something that opens nothing.
type Policy struct {
	Tier      Tier
	Namespace string // empty for a ClusterNetworkPolicy
	Name      string
	UID       string
	Priority  int32
	Subject   Pods
	// Isolates and Rules are indexed by Direction. Only a NetworkPolicy isolates, and it has rules only where it does.
	Isolates [2]bool
	Rules    [2][]Rule
	// Problems says what was not understood, and what stands in for it.
	Problems []string
}

// Rule matches a connection if one of its peers and one of its ports do.
type Rule struct {
	Name   string // optional
	Action Action
	// An empty list matches nothing. "All" is said apart, so that leaving out an entry can never widen a rule.
	AllPeers, AllPorts bool
	Peers              []Peer
	Ports              []Port
}

// Peer has exactly one of its fields.
type Peer struct {
	Pods  *Pods
	Block *Block
	Nodes *Selector
}

// Pods selects pods that do not use the host's network.
type Pods struct {
	Namespace  string // if not empty, only this one
	Namespaces Selector
	Pods       Selector
}

// Block is a range less some others. All are masked.
type Block struct {
	Prefix netip.Prefix
	Except []netip.Prefix
}

// Protocol is an IP protocol number.
type Protocol uint8

// The protocols that have ports.
const (
	TCP  Protocol = 6
	UDP  Protocol = 17
	SCTP Protocol = 132
)

// Port is an inclusive range, or a name that is looked up on the receiving pod. Only with a name may Protocol be 0, for any.
type Port struct {
	Protocol    Protocol
	First, Last uint16
	Name        string
}
