package witness

import (
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/trace"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/packet"
)

// A lookout is a chain before or after all others of a hook. It knows the probe and its replies,
// has them traced, and goes to an empty chain whose name says which it has seen.
// So the lookouts tell how far a packet came, also where no rule of nftables ends it.
type lookout struct {
	family nft.Family
	hook   nft.Hook
	place  trace.Place
}

// lookouts has them by the name of their chain.
var lookouts = func() map[string]lookout {
	all := map[string]lookout{
		string(trace.Start):   {nft.Netdev, nft.Ingress, trace.Place{Hook: trace.Start}},
		string(trace.FromPod): {nft.Bridge, nft.Prerouting, trace.Place{Hook: trace.FromPod}},
		string(trace.ToPod):   {nft.Bridge, nft.Postrouting, trace.Place{Hook: trace.ToPod, End: true}},
	}
	for hook, name := range []trace.Hook{trace.Prerouting, trace.Input, trace.Forward, trace.Output, trace.Postrouting} {
		all[string(name)] = lookout{nft.Inet, nft.Hook(hook), trace.Place{Hook: name}}
		all[string(name)+"-end"] = lookout{nft.Inet, nft.Hook(hook), trace.Place{Hook: name, End: true}}
	}
	return all
}()

func (l lookout) base() nft.Base {
	// The very first and last places are the kernel's.
	priority := map[bool]int32{false: math.MinInt32 + 1, true: math.MaxInt32 - 1}[l.place.End]
	return nft.Base{Type: nft.Filter, Hook: l.hook, Priority: priority}
}

// The chains that a lookout goes to.
const (
	sawProbe, sawReply   = "probe", "reply"
	inVXLAN              = "-in-vxlan"
	sawPing, sawFragment = "ping", "fragment"
)

// replies is the set of the addresses and ports that a reply may have. The probe adds its own, before and after each NAT.
const replies = "replies"

func (p probe) lookouts() (tables []nft.Table) {
	address := nft.AddressType(p.family)
	set := nft.Set{Name: replies, Key: nft.ConcatType(address, address, nft.PortType, nft.PortType), Dynamic: true, Timeout: time.Minute}
	for _, family := range []nft.Family{nft.Inet, nft.Bridge} {
		t := nft.Table{ID: nft.TableID{Family: family, Name: p.table()}, Sets: []nft.Set{set}}
		t.Chains = []nft.Chain{{Name: sawProbe}, {Name: sawReply}, {Name: sawProbe + inVXLAN}, {Name: sawReply + inVXLAN}}
		rules := p.rules(p.plainView(nft.EtherType.Is(nft.Port(p.family.EtherType())...)))
		if family == nft.Inet {
			rules = slices.Concat(p.rules(p.plainView(nft.IsFamily(p.family))), p.rules(p.vxlanView()))
		}
		for name, l := range lookouts {
			if l.family == family {
				t.Chains = append(t.Chains, nft.Chain{Name: name, Base: l.base(), Rules: rules})
			}
		}
		tables = append(tables, t)
	}
	return tables
}

// A view reads a packet, as it is or inside another.
type view struct {
	is                            nft.Exprs
	suffix                        string
	protocol, source, destination nft.Field
	// transport is where that header starts, from that of the outermost packet.
	transport uint32
}

func (p probe) plainView(isFamily nft.Exprs) view {
	return view{is: isFamily, protocol: nft.Protocol, source: nft.Source(p.family), destination: nft.Destination(p.family)}
}

// vxlanView asks for no port or VNI, since wrong ones are among the faults to find.
func (p probe) vxlanView() view {
	const udpSize, vxlanSize = 8, 8
	const ip = udpSize + vxlanSize + packet.EthernetSize
	source, size := ip+[2]uint32{12, 8}[p.family], [2]uint32{4, 16}[p.family]
	return view{
		is:       slices.Concat(nft.Protocol.Is(unix.IPPROTO_UDP), nft.Transport(ip-2, 2).Is(nft.Port(p.family.EtherType())...)),
		suffix:   inVXLAN,
		protocol: nft.Transport(ip+[2]uint32{9, 6}[p.family], 1),
		source:   nft.Transport(source, size), destination: nft.Transport(source+size, size),
		transport: ip + uint32(packet.HeaderSize[p.family]),
	}
}

func (p probe) rules(v view) []nft.Rule {
	at := func(offset, size uint32) nft.Field { return nft.Transport(v.transport+offset, size) }
	rule := func(saw string, protocol uint8, tests ...nft.Exprs) nft.Rule {
		return nft.NewRule("", v.is, v.protocol.Is(protocol), slices.Concat(tests...), sees(saw+v.suffix))
	}
	hasToken := func(offset uint32) nft.Exprs { return at(offset+p.tokenAt, 4).Is(word(p.Token)...) }
	// An ICMP error quotes the packet that caused it.
	quoted := rule(sawReply, packet.ICMP[p.family], hasToken(icmpSize+uint32(packet.HeaderSize[p.family])), isError(p.family, at(0, 1)))
	if p.Protocol == trace.ICMP {
		return []nft.Rule{
			rule(sawProbe, p.number, hasToken(0), at(0, 1).Is(packet.EchoRequest[p.family])),
			rule(sawReply, p.number, hasToken(0), at(0, 1).Is(packet.EchoReply[p.family])),
			quoted,
		}
	}
	return []nft.Rule{
		// The reply comes first, since a server may echo the token.
		rule(sawReply, p.number, nft.InSet(replies, v.source, v.destination, at(0, 2), at(2, 2))),
		rule(sawProbe, p.number, hasToken(0), nft.Record(replies, v.destination, v.source, at(2, 2), at(0, 2))),
		quoted,
	}
}

// isError leaves out a redirect, which quotes a packet that has passed.
func isError(f inet.Family, kind nft.Field) nft.Exprs { return kind.IsNot([2]byte{5, 137}[f]) }

func sees(chain string) nft.Exprs { return append(nft.Trace(), nft.Then(nft.Goto(chain))...) }
