package config

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// finish settles what depends on several settings, and checks the whole.
func (l *loader) finish() {
	c := &l.Config
	if from := l.origins["clusterCIDRs"]; len(c.ClusterCIDRs) > 0 {
		// As in k3s, the ranges choose the families.
		has := families(c.ClusterCIDRs)
		_ = l.assign(find(l.options, "families.ipv4"), from.implied(), fmt.Sprint(has.IPv4))
		_ = l.assign(find(l.options, "families.ipv6"), from.implied(), fmt.Sprint(has.IPv6))
	}
	if c.WireGuard.PSKFile != "" && l.origins["wireguard.pskFile"].rank > l.origins[pskKey].rank {
		c.WireGuard.PSK = ""
	}
	if m := l.subnetManager; m != nil && m.text == "false" {
		l.failf(m.from, "false selects etcd; %s", noEtcd)
	} else if m != nil && c.Node.NodesFile != "" {
		l.failf(m.from, "contradicts --nodes-file; nodes come from Kubernetes or from the file")
	}
	backendGiven := l.origins["backend"].rank != 0 || l.failed["backend"]
	if l.noBackend != nil && !backendGiven && c.Mode != ModeDisabled {
		l.failf(*l.noBackend, `with no "Backend", flannel uses udp, which is not offered; add "Backend": {"Type": "vxlan"}`)
	}
	l.checkNetworks()

	for _, p := range c.contradictions() {
		// What a faulty file seems to lack may be only mistyped.
		inDoubt := func(key string) bool { return l.failed[key] || l.failed[wholeFile] && l.origins[key].rank == 0 }
		if !slices.ContainsFunc(p.keys, inDoubt) {
			l.errs = append(l.errs, p.err(l.options))
		}
	}
	l.warnOfIdleSettings()
	if l.WriteTo != "" && len(l.errs) == 0 {
		if _, err := c.Marshal(); err != nil {
			l.errs = append(l.errs, fmt.Errorf("--write-config-to: %w", err))
		}
	}
}

// warnOfIdleSettings names what was changed in vain.
func (l *loader) warnOfIdleSettings() {
	c, d := &l.Config, Default()
	defaults := d.options()
	ofOneNode := []string{"node.name", "node.publicIP", "node.publicIPv6", "node.masqueradeAddresses", "node.podCIDRs"}
	unmasqueraded := func(a netip.Addr) bool { return !c.Masquerade.For(a) }
	for i, o := range l.options {
		from, given := l.origins[o.key]
		if !given || slices.Equal(o.get(), defaults[i].get()) {
			continue
		}
		section, _, _ := strings.Cut(o.key, ".")
		switch {
		case section == "wireguard" && c.Backend != BackendWireGuard,
			section == "vxlan" && c.Backend == BackendExternal,
			o.key == "vxlan.directRouting" && c.Backend == BackendHostGW:
			l.warnf("%s has no effect with the %s backend", from.name, c.Backend)
		case o.key == "vxlan.extraPeerCIDRs" && !c.VXLAN.PeerFilter:
			l.warnf("%s has no effect while vxlan.peerFilter is false", from.name)
		case o.key == "firewall.acceptRouted" && !c.Firewall.AcceptForward:
			l.warnf("%s has no effect while firewall.acceptForward is false", from.name)
		case section == "masquerade" && o.kind != kindBool && c.Masquerade.PerFamily == PerFamily{}:
			l.warnf("%s has no effect while masquerade is off", from.name)
		case o.key == "node.masqueradeAddresses" && slices.ContainsFunc(c.Node.MasqueradeAddresses, unmasqueraded):
			l.warnf("%s has no effect while masquerade is off for its family", from.name)
		case o.key == "health.bind" && c.Health.Port == 0, o.key == "metrics.bind" && c.Metrics.Port == 0:
			l.warnf("%s has no effect while %s.port is 0", from.name, section)
		case o.key == "externalIP" && c.Node.NodesFile != "":
			l.warnf("%s has no effect with a nodes file; list publicAddresses there", from.name)
		case o.key == "clusterCIDRs" && slices.ContainsFunc(c.ClusterCIDRs, func(p netip.Prefix) bool { return !c.Families.For(p.Addr()) }):
			l.warnf("%s: a range has no effect, since its family is turned off", from.name)
		case l.WriteTo != "" && slices.Contains(ofOneNode, o.key):
			l.warnf("%s is written as %s, so the file fits this node only", from.name, o.key)
		}
	}
	if c.WireGuard.PSK != "" && c.Backend != BackendWireGuard {
		l.warnf("%s has no effect with the %s backend", l.origins[pskKey].name, c.Backend)
	}
	if n := c.Node; n.Name == "" && n.PodName != "" && n.PodNamespace == "" {
		l.warnf("POD_NAME has no effect without POD_NAMESPACE; the host name is taken for the Node's")
		c.Node.PodName = ""
	}
}
