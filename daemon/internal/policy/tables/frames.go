package tables

import (
	"net/netip"
	"slices"

	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/pods/fence"
)

// The bridge family's priorities. Bridge netfilter calls the inet table at 0 and -1.
const framePriority, bridgeFilterPriority = -300, -200

// A frame with a VLAN tag, even of 0, skips bridge netfilter and is still taken by the pod. So its own type field counts.
var (
	isIP  = [2]nft.Exprs{nft.FrameType.Is(nft.Port(inet.IPv4.EtherType())...), nft.FrameType.Is(nft.Port(inet.IPv6.EtherType())...)}
	isARP = nft.FrameType.Is(nft.Port(unix.ETH_P_ARP)...)

	linkLocal6 = netip.MustParsePrefix("fe80::/10")
)

func broadcast(cidr netip.Prefix) netip.Addr { return netipx.PrefixLastIP(cidr) }

func isBound(f inet.Family, mac, address nft.Field) nft.Exprs {
	return nft.InSet(fence.Bound[f], nft.InLink, mac, address)
}

func (s Shape) frames() nft.Table {
	sets := []nft.Set{{Name: fence.Guarded, Key: nft.LinkNameType}, {Name: fence.Selected, Key: nft.LinkNameType}}
	for _, f := range inet.Families {
		sets = append(sets, nft.Set{Name: fence.Bound[f], Key: nft.ConcatType(nft.LinkNameType, nft.MACType, nft.AddressType(f))})
	}
	chains := slices.Concat(s.senderChains(), s.scopeChains(), []nft.Chain{s.refusal(Forged), s.refusal(LinkScope)})
	return nft.Table{ID: fence.Frames, Sets: sets, Chains: chains}
}

// quietly ends what every pod's kernel sends by itself, and no pod needs.
func (s Shape) quietly() nft.Exprs {
	if s.Audit {
		return accept
	}
	return drop
}

// senderChains let a pod send only as itself.
func (s Shape) senderChains() []nft.Chain {
	forged := goTo(string(Forged))
	arpMAC, arpAddress, advertised := nft.Network(8, 6), nft.Network(14, 4), nft.Transport(8, 16)
	six, source6 := isIP[inet.IPv6], nft.Source(inet.IPv6)
	// nft 1.0.6 lists the test of the advertised address, but cannot load it again. Without IPv6 pods no advertisement is needed.
	ownAdvert := s.quietly()
	if inet.First(s.PodCIDRs, inet.IPv6).IsValid() {
		ownAdvert = slices.Concat(isBound(inet.IPv6, nft.SourceMAC, advertised), accept)
	}
	linkLocal := nft.Chain{Name: "from-link-local"}
	for _, kind := range listenerReports {
		linkLocal.Rules = append(linkLocal.Rules, rule(six, isICMPv6(kind), accept))
	}
	linkLocal.Rules = append(linkLocal.Rules, rule(goTo(string(LinkScope))))
	return []nft.Chain{
		{Name: "prerouting", Base: nft.Base{Type: nft.Filter, Hook: nft.Prerouting, Priority: framePriority}, Rules: []nft.Rule{
			rule(isIP[inet.IPv4], isBound(inet.IPv4, nft.SourceMAC, nft.Source(inet.IPv4)), accept),
			// The table sees every bridge of the node.
			rule(nft.NotInSet(fence.Guarded, nft.InLink), accept),
			rule(six, isBound(inet.IPv6, nft.SourceMAC, source6), goTo("from-ipv6")),
			rule(isARP, isBound(inet.IPv4, nft.SourceMAC, arpAddress), isBound(inet.IPv4, arpMAC, arpAddress), accept),
			rule(six, source6.In(inet.Single(netip.IPv6Unspecified())), s.quietly()),
			rule(forged),
		}},
		{Name: "from-ipv6", Rules: []nft.Rule{
			rule(six, nft.Protocol.Is(unix.IPPROTO_ICMPV6), nft.Then(nft.Jump("discovery"))),
			// Policies know a pod by its other addresses.
			rule(six, source6.In(linkLocal6), nft.InSet(fence.Selected, nft.InLink), goTo(linkLocal.Name)),
		}},
		{Name: "discovery", Rules: []nft.Rule{
			rule(six, isICMPv6(neighbourSolicit), accept),
			rule(six, isICMPv6(neighbourAdvert), ownAdvert),
			rule(six, isICMPv6(neighbourAdvert), forged),
			rule(six, isICMPv6(routerAdvert), forged),
			rule(six, isICMPv6(redirect), forged),
			rule(six, isICMPv6(routerSolicit), s.quietly()),
		}},
		linkLocal,
	}
}

// scopeChains drop what reaches a pod without being for its address, unless both pods are free. Only here is the port known.
func (s Shape) scopeChains() []nft.Chain {
	forward := nft.Chain{Name: "forward", Base: nft.Base{Type: nft.Filter, Hook: nft.Forward, Priority: bridgeFilterPriority}}
	anyone := []netip.Prefix{netip.MustParsePrefix("224.0.0.0/3"), inet.Multicast[inet.IPv6], linkLocal6, inet.Single(netip.IPv4Unspecified())}
	if cidr := inet.First(s.PodCIDRs, inet.IPv4); cidr.IsValid() {
		anyone = append(anyone, inet.Single(broadcast(cidr)))
	}
	for _, p := range anyone {
		f := inet.FamilyOf(p.Addr())
		forward.Rules = append(forward.Rules, rule(isIP[f], nft.Destination(f).In(p), goTo("shared")))
	}
	six := isIP[inet.IPv6]
	selected := nft.Chain{Name: "shared-with-selected", Rules: []nft.Rule{
		rule(six, isICMPv6(neighbourSolicit), accept),
		rule(six, isICMPv6(neighbourAdvert), accept),
		rule(isIP[inet.IPv4], nft.Protocol.Is(unix.IPPROTO_IGMP), s.quietly()),
	}}
	for _, kind := range listenerReports {
		selected.Rules = append(selected.Rules, rule(six, isICMPv6(kind), s.quietly()))
	}
	selected.Rules = append(selected.Rules, rule(goTo(string(LinkScope))))
	from, to := nft.InSet(fence.Selected, nft.InLink), nft.InSet(fence.Selected, nft.OutLink)
	shared := nft.Chain{Name: "shared", Rules: []nft.Rule{rule(from, goTo(selected.Name)), rule(to, goTo(selected.Name))}}
	chains := []nft.Chain{forward, shared, selected}
	if !s.Multicast {
		return chains
	}
	// Between nodes a group's frames pass the bridge's own port.
	input := nft.Chain{Name: "input", Base: nft.Base{Type: nft.Filter, Hook: nft.Input, Priority: bridgeFilterPriority}}
	output := nft.Chain{Name: "output", Base: nft.Base{Type: nft.Filter, Hook: nft.Output, Priority: bridgeFilterPriority}}
	for _, f := range inet.Families {
		group := slices.Concat(isIP[f], nft.Destination(f).In(inet.Multicast[f]))
		input.Rules, output.Rules = append(input.Rules, rule(group, from, goTo(selected.Name))), append(output.Rules, rule(group, to, goTo(selected.Name)))
	}
	return append(chains, input, output)
}
