// Package nft describes an nftables table as a value, and writes what the kernel
// lacks of it.
//
// Writing goes through google/nftables. Reading uses our own parsers, because
// the library's leave out expressions that they do not know, lose the kernel's
// error number, and panic on some comments.
package nft

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// Family says which packets a table sees.
type Family uint8

// The families. Inet sees both IP families.
const (
	AnyFamily Family = unix.NFPROTO_UNSPEC
	Inet      Family = unix.NFPROTO_INET
	IP        Family = unix.NFPROTO_IPV4
	IP6       Family = unix.NFPROTO_IPV6
	Bridge    Family = unix.NFPROTO_BRIDGE
	Netdev    Family = unix.NFPROTO_NETDEV
)

// FamilyOf returns the family that sees only f.
func FamilyOf(f inet.Family) Family { return [2]Family{IP, IP6}[f] }

func (f Family) String() string {
	return map[Family]string{Inet: "inet", IP: "ip", IP6: "ip6", Bridge: "bridge", Netdev: "netdev"}[f]
}

// TableID names a table.
type TableID struct {
	Family Family
	Name   string
}

func (id TableID) String() string { return fmt.Sprintf("%s %s", id.Family, id.Name) }

// Table is all that a table holds. The order of its sets and chains is free.
type Table struct {
	ID     TableID
	Sets   []Set
	Chains []Chain
}

// Chain is a chain with its rules.
type Chain struct {
	Name string
	// Base is zero for a chain that is only jumped to.
	Base  Base
	Rules []Rule
}

// Base attaches a chain to a hook.
type Base struct {
	Type     ChainType
	Hook     Hook
	Priority int32
	// Device is the link, in the family Netdev.
	Device string
	// Drops makes the policy drop.
	Drops bool
}

// ChainType says what a base chain may do.
type ChainType string

// The types of chain.
const (
	Filter ChainType = "filter"
	NAT    ChainType = "nat"
)

// Hook is a place in a packet's path.
type Hook uint32

// The hooks, numbered as the kernel does.
const (
	Prerouting Hook = iota
	Input
	Forward
	Output
	Postrouting

	// Ingress is for the family Netdev.
	Ingress Hook = unix.NF_NETDEV_INGRESS
)

// The priorities of iptables' tables. The lower runs first.
const (
	PriorityRaw    = -300
	PriorityMangle = -150
	PriorityDNAT   = -100
	PriorityFilter = 0
	PrioritySNAT   = 100
)

// Rule is known by its expressions. Its comment is only for people.
type Rule struct {
	Comment string
	Exprs   Exprs
}

// NewRule joins the parts of a rule.
func NewRule(comment string, parts ...Exprs) Rule { return Rule{comment, slices.Concat(parts...)} }

// Type is the type of a set's keys or of a map's values.
type Type = nftables.SetDatatype

// The usual types. The library has the others.
var (
	ProtocolType = nftables.TypeInetProto
	PortType     = nftables.TypeInetService
	VerdictType  = nftables.TypeVerdict
	MACType      = nftables.TypeEtherAddr
	LinkNameType = nftables.TypeIFName
	PriorityType = nftables.TypeClassID
)

// AddressType returns the type of a family's addresses.
func AddressType(f inet.Family) Type { return [2]Type{nftables.TypeIPAddr, nftables.TypeIP6Addr}[f] }

// ConcatType joins up to five types.
func ConcatType(types ...Type) Type { return nftables.MustConcatSetType(types...) }

// Set is a set, or with a Value a map.
type Set struct {
	Name       string
	Key, Value Type
	// Interval makes the elements ranges, which must not overlap. The key must not be a concatenation.
	Interval bool
	// Dynamic means that rules fill the set. Its elements are then left alone.
	Dynamic bool
	// Seeded means that Elements only fill a set that has to be made. One that exists is left to Update.
	Seeded bool
	// Timeout, in whole seconds, is how long an element of a dynamic set lasts.
	Timeout time.Duration
	// Size limits the number of elements, if it is not zero.
	Size     uint32
	Elements []Element
}

// declaration is what the kernel says of a set, besides its elements.
type declaration struct {
	flags, keyType, keySize, valueType, valueSize, size uint32
	timeout                                             time.Duration
}

func (s Set) isMap() bool { return s.Value != Type{} }

func (s Set) declaration() declaration {
	d := declaration{
		keyType: s.Key.GetNFTMagic(), keySize: s.Key.Bytes, valueType: s.Value.GetNFTMagic(), valueSize: s.Value.Bytes,
		size: s.Size, timeout: s.Timeout,
	}
	if s.Value == VerdictType {
		d.valueType = unix.NFT_DATA_VERDICT
	}
	if s.isMap() {
		d.flags |= unix.NFT_SET_MAP
	}
	if s.Interval {
		d.flags |= unix.NFT_SET_INTERVAL
	}
	if s.Dynamic {
		d.flags |= unix.NFT_SET_EVAL
	}
	if s.Timeout != 0 {
		d.flags |= unix.NFT_SET_TIMEOUT
	}
	return d.plain()
}

// plain leaves out what the kernel fills in by itself.
func (d declaration) plain() declaration {
	const defaultDynamicSize = 0xffff
	if d.valueType == unix.NFT_DATA_VERDICT {
		d.valueSize = 0
	}
	if d.flags&unix.NFT_SET_EVAL != 0 && d.size == defaultDynamicSize {
		d.size = 0
	}
	return d
}
