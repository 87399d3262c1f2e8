package bgp

import (
	"io"
	"math"
	"net/netip"
	"time"

	"github.com/osrg/gobgp/v4/pkg/packet/bgp"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

var families = [2]bgp.Family{bgp.RF_IPv4_UC, bgp.RF_IPv6_UC}

// read returns the next message. What a router announces is passed over unread, so that a full table costs no memory.
func read(r io.Reader) (*bgp.BGPMessage, error) {
	head := make([]byte, bgp.BGP_HEADER_LENGTH)
	if _, err := io.ReadFull(r, head); err != nil {
		return nil, err
	}
	var header bgp.BGPHeader
	if err := header.DecodeFromBytes(head); err != nil {
		return nil, err
	}
	size := int64(header.Len) - bgp.BGP_HEADER_LENGTH
	if header.Type == bgp.BGP_MSG_UPDATE {
		_, err := io.CopyN(io.Discard, r, size)
		return &bgp.BGPMessage{Header: header}, err
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return nil, err
	}
	return bgp.ParseBGPBody(&header, body)
}

func shortASN(asn uint32) uint16 {
	if asn > math.MaxUint16 {
		return bgp.AS_TRANS
	}
	return uint16(asn)
}

// open offers the families that the node has a next hop of. The kernel forwards whether the daemon runs or not, and says so.
func open(cfg config.BGP, id netip.Addr, nextHops inet.Pair, restarted bool) (*bgp.BGPMessage, error) {
	capabilities := []bgp.ParameterCapabilityInterface{bgp.NewCapRouteRefresh(), bgp.NewCapFourOctetASNumber(cfg.ASN)}
	var forwarding []*bgp.CapGracefulRestartTuple
	for _, hop := range nextHops.List() {
		family := families[inet.FamilyOf(hop)]
		capabilities, forwarding = append(capabilities, bgp.NewCapMultiProtocol(family)), append(forwarding, bgp.NewCapGracefulRestartTuple(family, true))
	}
	if cfg.RestartTime > 0 {
		capabilities = append(capabilities, bgp.NewCapGracefulRestart(restarted, false, uint16(cfg.RestartTime/time.Second), forwarding))
	}
	parameters := []bgp.OptionParameterInterface{bgp.NewOptionParameterCapability(capabilities)}
	return bgp.NewBGPOpenMessage(shortASN(cfg.ASN), uint16(cfg.HoldTime/time.Second), id, parameters)
}

// terms are what a router's OPEN says that it can do.
type terms struct {
	families          [2]bool
	longASN, graceful bool
	holdTime          time.Duration
}

func termsOf(m *bgp.BGPOpen) terms {
	t, multiProtocol := terms{holdTime: time.Duration(m.HoldTime) * time.Second}, false
	for _, parameter := range m.OptParams {
		list, ok := parameter.(*bgp.OptionParameterCapability)
		if !ok {
			continue
		}
		for _, capability := range list.Capability {
			switch c := capability.(type) {
			case *bgp.CapMultiProtocol:
				multiProtocol = true
				for f, family := range families {
					t.families[f] = t.families[f] || c.CapValue == family
				}
			case *bgp.CapFourOctetASNumber:
				t.longASN = true
			case *bgp.CapGracefulRestart:
				t.graceful = true
			}
		}
	}
	t.families[inet.IPv4] = t.families[inet.IPv4] || !multiProtocol
	return t
}

// defaultPreference is what routers assume, and iBGP has to spell out.
const defaultPreference = 100

// announcement returns the UPDATE for one range. The library refuses only addresses that are not valid.
func announcement(cfg config.BGP, internal bool, t terms, r netip.Prefix, nextHops ...netip.Addr) *bgp.BGPMessage {
	var path []bgp.AsPathParamInterface
	longPath := bgp.NewAs4PathParam(bgp.BGP_ASPATH_ATTR_TYPE_SEQ, []uint32{cfg.ASN})
	switch {
	case internal:
	case t.longASN:
		path = append(path, longPath)
	default:
		path = append(path, bgp.NewAsPathParam(bgp.BGP_ASPATH_ATTR_TYPE_SEQ, []uint16{shortASN(cfg.ASN)}))
	}
	attributes := []bgp.PathAttributeInterface{bgp.NewPathAttributeOrigin(bgp.BGP_ORIGIN_ATTR_TYPE_IGP), bgp.NewPathAttributeAsPath(path)}
	ranges := reachability(r)
	if r.Addr().Is4() {
		hop, _ := bgp.NewPathAttributeNextHop(nextHops[0])
		attributes = append(attributes, hop)
	}
	if internal {
		attributes = append(attributes, bgp.NewPathAttributeLocalPref(defaultPreference))
	}
	standard, large := communities(cfg.Communities)
	if len(standard) > 0 {
		attributes = append(attributes, bgp.NewPathAttributeCommunities(standard))
	}
	if r.Addr().Is6() {
		reach, _ := bgp.NewPathAttributeMpReachNLRI(bgp.RF_IPv6_UC, ranges, nextHops...)
		attributes, ranges = append(attributes, reach), nil
	}
	if !internal && !t.longASN && cfg.ASN > math.MaxUint16 {
		attributes = append(attributes, bgp.NewPathAttributeAs4Path([]*bgp.As4PathParam{longPath}))
	}
	if len(large) > 0 {
		attributes = append(attributes, bgp.NewPathAttributeLargeCommunities(large))
	}
	return bgp.NewBGPUpdateMessage(nil, attributes, ranges)
}

func withdrawal(r netip.Prefix) *bgp.BGPMessage {
	if r.Addr().Is4() {
		return bgp.NewBGPUpdateMessage(reachability(r), nil, nil)
	}
	unreach, _ := bgp.NewPathAttributeMpUnreachNLRI(bgp.RF_IPv6_UC, reachability(r))
	return bgp.NewBGPUpdateMessage(nil, []bgp.PathAttributeInterface{unreach}, nil)
}

func reachability(r netip.Prefix) []bgp.PathNLRI {
	prefix, _ := bgp.NewIPAddrPrefix(r)
	return []bgp.PathNLRI{{NLRI: prefix}}
}

func communities(texts []string) (standard []uint32, large []*bgp.LargeCommunity) {
	for _, text := range texts {
		if n, _ := inet.ParseCommunity(text); len(n) == 3 {
			large = append(large, bgp.NewLargeCommunity(n[0], n[1], n[2]))
		} else {
			standard = append(standard, n...)
		}
	}
	return standard, large
}
