package hostport

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// Settings are the node's part of the rules.
type Settings struct {
	IPTables bool `json:"iptables"`
	// Flavour is the iptables that the ports belong in, if the daemon knows of one.
	// Without IPTables, nftables serves where that cannot be run.
	Flavour string `json:"flavour,omitempty"`
	// CIDRs hold the local addresses where a port with no address answers.
	CIDRs    []netip.Prefix `json:"cidrs"`
	Loopback bool           `json:"loopback"`
	Primary  []netip.Addr   `json:"primary"`
}

// applied is written before the kernel is, and deleted once the kernel is clean.
type applied struct {
	Version int `json:"version"`
	Settings
	// Bridges are where the pods are. They need the guard for 127.0.0.0/8.
	Bridges []string `json:"bridges"`
	// Backends may hold rules. The first is the one in use.
	Backends []string `json:"backends"`
}

func readApplied() (a applied, ok bool) {
	if !files.ReadJSON(appliedFile, &a) {
		return applied{}, false
	}
	a.Backends = slices.DeleteFunc(a.Backends, func(name string) bool {
		return name != backendNFTables && name != string(xt.Legacy) && name != string(xt.NFT)
	})
	return a, a.Version == version && len(a.Backends) > 0
}

// next returns what follows a. It still names the earlier bridges and backends.
func (a applied) next(s Settings, bridge, backend string) applied {
	earlier := slices.DeleteFunc(slices.Clone(a.Backends), func(name string) bool { return name == backend })
	next := applied{Version: version, Settings: s, Bridges: a.Bridges, Backends: append([]string{backend}, earlier...)}
	if !slices.Contains(a.Bridges, bridge) {
		next.Bridges = append(slices.Clone(a.Bridges), bridge)
	}
	return next
}

// onlyNFTables reports whether single elements can be written without a look at other rules.
func (a applied) onlyNFTables() bool { return slices.Equal(a.Backends, []string{backendNFTables}) }

func (s Settings) equal(o Settings) bool {
	sameBackend := s.IPTables == o.IPTables && s.Flavour == o.Flavour
	return sameBackend && s.Loopback == o.Loopback && slices.Equal(s.CIDRs, o.CIDRs) && slices.Equal(s.Primary, o.Primary)
}

func (a applied) equal(o applied) bool {
	return a.Settings.equal(o.Settings) && slices.Equal(a.Bridges, o.Bridges) && slices.Equal(a.Backends, o.Backends)
}

// The counters, which see the first packet of each connection.
const (
	countLoopback = "loopback"
	countOther    = "non-primary"
)

// loopbacks are 127.0.0.0/8 and ::1.
var loopbacks = [2]netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{127}), 8), inet.Single(netip.IPv6Loopback())}

// A scope is a range of local addresses where ports with no address answer.
type scope struct {
	prefix  netip.Prefix
	counter string
}

// scopes returns one family's scopes, in the order to try them.
func (s Settings) scopes(f inet.Family) []scope {
	var scopes []scope
	if s.answersOnLoopback(f) {
		scopes = append(scopes, scope{loopbacks[f], countLoopback})
	}
	for _, a := range s.Primary {
		if inet.Contains(s.CIDRs, a) {
			scopes = append(scopes, scope{prefix: inet.Single(a)})
		}
	}
	for _, p := range s.CIDRs {
		scopes = append(scopes, scope{p.Masked(), countOther})
	}
	return slices.DeleteFunc(scopes, func(s scope) bool { return inet.FamilyOf(s.prefix.Addr()) != f })
}

// answersOnLoopback is false for IPv6, since the kernel cannot route ::1 to a pod.
func (s Settings) answersOnLoopback(f inet.Family) bool { return s.Loopback && f == inet.IPv4 }
