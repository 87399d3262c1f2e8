package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"k3snet.io/k3snet/internal/document"
	"k3snet.io/k3snet/internal/inet"
)

// BGP configures what the node announces to routers. It is off while ASN is zero.
type BGP struct {
	ASN   uint32
	Peers []BGPPeer
	// PasswordFile holds the TCP MD5 password of all sessions.
	PasswordFile string
	// Communities are written as 64512:100, 64512:1:100, no-export or no-advertise.
	Communities []string
	// ServiceCIDRs are announced by every node, beside its podCIDRs.
	ServiceCIDRs []netip.Prefix
	// HoldTime is how long a silent node keeps its routes, and RestartTime one whose daemon has ended.
	HoldTime, RestartTime time.Duration
}

// BGPPeer is a router.
type BGPPeer struct {
	// Address is unspecified for the node's default gateway: 0.0.0.0 takes IPv4's if there is one, and :: only IPv6's.
	Address netip.Addr
	ASN     uint32
	// Nodes, if valid, confines the peer to the nodes with an address in it.
	Nodes netip.Prefix
}

var gatewayWords = map[string]netip.Addr{"gateway": netip.IPv4Unspecified(), "gateway6": netip.IPv6Unspecified()}

// String returns what --bgp-peer takes.
func (p BGPPeer) String() string {
	text := p.Address.String()
	for word, a := range gatewayWords {
		if a == p.Address {
			text = word
		}
	}
	text += fmt.Sprint("=", p.ASN)
	if p.Nodes.IsValid() {
		text += "@" + p.Nodes.String()
	}
	return text
}

func bgpPeer(text string) (p BGPPeer, err error) {
	address, rest, found := strings.Cut(text, "=")
	if !found {
		return p, fmt.Errorf("%q lacks the router's AS number; write 192.0.2.1=64512 or gateway=64512", document.Shorten(text))
	}
	address = strings.TrimSpace(address)
	if p.Address, found = gatewayWords[strings.ToLower(address)]; !found {
		if p.Address, err = document.Addr(address); err != nil {
			return p, err
		}
		if !p.Address.IsGlobalUnicast() && (p.Address.Is6() || !p.Address.IsLinkLocalUnicast()) {
			return p, fmt.Errorf("%s cannot be a router; for one with a link-local address, write gateway6", p.Address)
		}
	}
	number, nodes, confined := strings.Cut(rest, "@")
	if p.ASN, err = asn(strings.TrimSpace(number)); err == nil && p.ASN == 0 {
		err = fmt.Errorf("%q has the AS number 0", document.Shorten(text))
	}
	if confined && err == nil {
		p.Nodes, err = document.Prefix(strings.TrimSpace(nodes))
	}
	return p, err
}

func asn(text string) (uint32, error) {
	n, err := strconv.ParseUint(strings.TrimPrefix(strings.ToLower(text), "as"), 10, 32)
	if err != nil {
		return 0, fmt.Errorf("%q is not an AS number: a whole number up to 4294967295, with no dot", document.Shorten(text))
	}
	return uint32(n), nil
}

func community(text string) (string, error) {
	text = strings.ToLower(text)
	_, err := inet.ParseCommunity(text)
	return text, err
}

// maxCommunities keeps a route within one BGP message.
const maxCommunities = 64

// given returns the keys that are not at their default.
func (b BGP) given() (keys []string) {
	d := Default().BGP
	defaults := d.options()
	for i, o := range b.options() {
		if !slices.Equal(o.get(), defaults[i].get()) {
			keys = append(keys, o.key)
		}
	}
	return keys
}

func (b *BGP) options() []option {
	return []option{
		{"bgp.asn", "bgp-asn", perNode, single(&b.ASN, kindNumber, "N", asn, func(n uint32) string { return fmt.Sprint(n) }),
			"the nodes' AS number; 0 is off"},
		{"bgp.peers", "bgp-peer", perNode, commas(list(&b.Peers, "ADDRESS=ASN", bgpPeer)),
			"a router, or gateway or gateway6; with @CIDR, only for the nodes in it"},
		{"bgp.passwordFile", "bgp-password-file", perNode, text(&b.PasswordFile, "FILE", optional(path)), "holds the sessions' TCP MD5 password"},
		{"bgp.communities", "bgp-community", clusterWide, commas(list(&b.Communities, "A:B[:C]", community)), "go with each route; also no-export"},
		{"bgp.serviceCIDRs", "bgp-service-cidr", clusterWide, prefixes(&b.ServiceCIDRs, podRange), "every node announces these too"},
		{"bgp.holdTime", "bgp-hold-time", clusterWide, seconds(&b.HoldTime), "until a dead node's routes go"},
		{"bgp.restartTime", "bgp-restart-time", clusterWide, seconds(&b.RestartTime), "until those of a stopped daemon go; 0 is at once"},
	}
}
