package config

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"k3snet.io/k3snet/internal/inet"
)

// Validate reports every value that is out of range, and every setting that
// is incomplete or contradicts another. It does not look at the host.
func (c Config) Validate() error {
	var errs []error
	var scratch Config
	options, parsers := c.options(), scratch.options()
	for i, o := range options {
		// A value is valid if its own text would be accepted, and kept.
		for _, text := range o.get() {
			if err := parsers[i].set(text); err != nil {
				errs = append(errs, fmt.Errorf("%s: %w", o.key, err))
			} else if kept := parsers[i].get(); o.kind != kindList && kept[0] != text {
				errs = append(errs, fmt.Errorf("%s: write %q as %q", o.key, text, kept[0]))
			}
		}
	}
	if psk := c.WireGuard.PSK; psk != "" {
		if _, err := inet.ParseKey(psk); err != nil {
			errs = append(errs, fmt.Errorf("PSK: %w", err))
		}
	}
	for _, p := range c.contradictions() {
		errs = append(errs, p.err(options))
	}
	return errors.Join(errs...)
}

// A problem lies between settings.
type problem struct {
	// format has a %[n]s for each key, then verbs for args.
	format string
	keys   []string
	args   []any
}

func (p problem) err(options []option) error {
	var args []any
	for _, key := range p.keys {
		args = append(args, find(options, key))
	}
	return fmt.Errorf(p.format, append(args, p.args...)...)
}

// familyKeys are the options that turn each family on.
var familyKeys = [2]string{"families.ipv4", "families.ipv6"}

func families(ranges []netip.Prefix) PerFamily {
	return PerFamily{IPv4: inet.First(ranges, inet.IPv4).IsValid(), IPv6: inet.First(ranges, inet.IPv6).IsValid()}
}

func (c *Config) contradictions() (problems []problem) {
	check := func(bad bool, keys []string, format string, args ...any) {
		if bad {
			problems = append(problems, problem{format, keys, args})
		}
	}
	type keys = []string
	n, wg := c.Node, c.WireGuard
	encrypted := c.Backend == BackendWireGuard && c.Mode != ModeDisabled

	check(c.Families == PerFamily{}, familyKeys[:], "%s and %s are both false; pods need one")
	check(encrypted && len(c.ClusterCIDRs) == 0, keys{"backend", "clusterCIDRs"},
		"%s is wireguard, which needs %s to know what must never leave in clear")
	check(encrypted && wg.Mode == WireGuardSeparate && wg.Port == wg.PortV6, keys{"wireguard.port", "wireguard.portV6"},
		"%s and %s must differ in mode separate")
	check(encrypted && wg.Encryption == EncryptionPreferred && (wg.Port == c.VXLAN.Port || wg.PortV6 == c.VXLAN.Port), keys{"vxlan.port"},
		"%s is also a port of WireGuard, and encryption preferred uses both")
	check(wg.PSK != "" && wg.PSKFile != "", keys{"wireguard.pskFile"}, "%s and an inline PSK are both given; keep one")
	check(n.NodesFile != "" && n.Kubeconfig != "", keys{"node.nodesFile", "node.kubeconfig"},
		"%s and %s are both given; nodes come from one of them")
	check(n.NodesFile != "" && n.APIURL != "", keys{"node.nodesFile", "node.apiURL"},
		"%s and %s are both given; nodes come from one of them")
	check(c.NetworkPolicy && n.NodesFile != "", keys{"networkPolicy", "node.nodesFile"},
		"%s reads the Kubernetes API, which is not used with %s; drop one of them")
	check(c.NetworkPolicyAudit && !c.NetworkPolicy, keys{"networkPolicyAudit", "networkPolicy"}, "%s needs %s")
	check(len(c.NetworkPolicyRouters) > 0 && !c.NetworkPolicy, keys{"networkPolicyRouters", "networkPolicy"}, "%s needs %s")
	check(c.Multicast && n.NodesFile != "", keys{"multicast", "node.nodesFile"},
		"%s tells the nodes of each other's groups through the Kubernetes API, which is not used with %s; drop one of them")
	check(c.Multicast && c.Backend == BackendWireGuard, keys{"multicast", "backend"},
		"%s needs VXLAN, but %s is wireguard, which cannot send one packet to several peers; and nothing may leave in clear")
	check(c.Multicast && (c.Backend == BackendHostGW || c.Backend == BackendExternal), keys{"multicast", "backend"},
		"%s needs VXLAN, but %s is %s, which has no tunnel to keep the groups off the nodes' network; use vxlan or auto", c.Backend)
	b := c.BGP
	check(b.ASN != 0 && len(b.Peers) == 0, keys{"bgp.asn", "bgp.peers"}, "%s needs %s")
	for _, key := range b.given() {
		check(b.ASN == 0, keys{key, "bgp.asn"}, "%s needs %s")
	}
	check(b.HoldTime < 3*time.Second, keys{"bgp.holdTime"}, "%s must be at least 3s")
	check(b.RestartTime > 4095*time.Second, keys{"bgp.restartTime"}, "%s must be at most 4095s")
	check(len(b.Communities) > maxCommunities, keys{"bgp.communities"}, "%s has more than %d entries", maxCommunities)
	check(c.Mode == ModeCustom && c.CNI.ConfFile != "", keys{"mode", "cni.confFile"},
		"%s is custom, which installs no conflist, but %s names one")
	check(c.UnderlayMTU != 0 && c.MTU > c.UnderlayMTU, keys{"mtu", "underlayMTU"}, "%s is larger than %s")
	check(!c.HostPorts.Primary && len(c.HostPorts.CIDRs) == 0, keys{"hostPortAddresses"}, "%s is empty; give primary, all or CIDRs")
	check(c.Health.Port != 0 && len(c.Health.Bind) == 0, keys{"health.bind", "health.port"}, "%s is empty; to listen nowhere, set %s to 0")
	check(c.Metrics.Port != 0 && len(c.Metrics.Bind) == 0, keys{"metrics.bind", "metrics.port"},
		"%s is empty; to listen nowhere, set %s to 0")

	ranges := slices.Concat(c.ClusterCIDRs, n.PodCIDRs)
	check(c.MTU != 0 && c.MTU < 1280 && c.Families.IPv6 && families(ranges).IPv6, keys{"mtu"},
		"%s is %d, and IPv6 needs at least 1280", c.MTU)
	for i, p := range n.PodCIDRs {
		f := inet.FamilyOf(p.Addr())
		bounded := len(c.ClusterCIDRs) == 0 || inet.Covers(c.ClusterCIDRs, p)
		if inet.First(n.PodCIDRs[:i], f).IsValid() {
			check(true, keys{"node.podCIDRs"}, "%s has more than one %s range", f)
			break
		}
		check(!bounded, keys{"node.podCIDRs", "clusterCIDRs"}, "%[1]s has %[3]s, which is outside %[2]s", p)
		check(bounded && !c.Families.For(p.Addr()), keys{"node.podCIDRs", familyKeys[f]}, "%[1]s has %[3]s, but %[2]s is false", p)
	}
	own := func(key string, a netip.Addr) {
		if i := slices.IndexFunc(ranges, func(p netip.Prefix) bool { return p.Contains(a) }); i >= 0 {
			check(true, keys{key}, "%s is %s, inside the pod range %s; pods need a range apart from the nodes' network", a, ranges[i])
		}
	}
	own("node.publicIP", n.PublicIP)
	own("node.publicIPv6", n.PublicIPv6)
	check(len(inet.PairOf(n.MasqueradeAddresses...).List()) < len(n.MasqueradeAddresses), keys{"node.masqueradeAddresses"},
		"%s has more than one address of a family")
	return problems
}
