package config

import (
	"slices"

	"k3snet.io/k3snet/internal/document"
)

// An option is one setting. Its flag, its variable, its key in the versioned
// file, its help and its line in the reference all come from here.
type option struct {
	key   string
	flag  string
	scope scope
	value
	help string
}

// scope says whether a flag may be given beside the versioned file.
type scope bool

const (
	clusterWide scope = false
	perNode     scope = true
)

type group struct {
	title   string
	options []option
}

// groups returns every option, bound to c.
func (c *Config) groups() []group {
	n, vx, wg := &c.Node, &c.VXLAN, &c.WireGuard
	file := func(p *string) value { return text(p, "FILE", optional(path)) }
	port := func(p *int, low int) value { return number(p, "PORT", low, 65535) }
	return []group{
		{"Pod network", []option{
			{"mode", "mode", clusterWide, choice(&c.Mode, ModeK3snet, ModeCustom, ModeDisabled),
				"custom writes no conflist; disabled changes nothing"},
			{"backend", "backend", clusterWide, backend(&c.Backend), "how pod traffic reaches other nodes"},
			{"clusterCIDRs", "cluster-cidr", clusterWide, prefixes(&c.ClusterCIDRs, podRange), "bounds the pod network; wireguard needs it"},
			{"families.ipv4", "enable-ipv4", clusterWide, boolean(&c.Families.IPv4), "use IPv4 pod ranges"},
			{"families.ipv6", "enable-ipv6", clusterWide, boolean(&c.Families.IPv6), "use IPv6 pod ranges"},
			{"externalIP", "external-ip", clusterWide, boolean(&c.ExternalIP), "peers send to the Node's ExternalIPs"},
			{"bridge", "bridge", clusterWide, text(&c.Bridge, "NAME", bridgeName), "the pods' bridge"},
			{"hairpinMode", "hairpin-mode", clusterWide, choice(&c.HairpinMode, "hairpin-veth", "promiscuous-bridge", "none"),
				"how a pod reaches itself through a Service"},
			{"mtu", "mtu", clusterWide, mtu(&c.MTU), "the pods' MTU, as given; 0 derives it"},
			{"underlayMTU", "underlay-mtu", clusterWide, mtu(&c.UnderlayMTU), "stands in for the uplink's MTU; 0 reads it"},
			{"blackholeRoute", "ip-blackhole-route", clusterWide, boolean(&c.BlackholeRoute),
				"keep a blackhole route behind the node's pod ranges"},
			{"fastPath", "fast-path", clusterWide, boolean(&c.FastPath), "forward established flows in BPF"},
			{"bigTCP", "big-tcp", clusterWide, boolean(&c.BigTCP), "let pods hand over TCP segments above 64 KiB"},
			{"multicast", "multicast", clusterWide, boolean(&c.Multicast), "pods on different nodes hear each other's groups"},
		}},
		{"This node", []option{
			{"node.name", "hostname-override", perNode, text(&n.Name, "NAME", optional(document.NodeName)),
				"the Node's name, if not the host name"},
			{"node.kubeconfig", "kubeconfig", perNode, file(&n.Kubeconfig), "API credentials, if not those of the Pod"},
			{"node.apiURL", "kube-api-url", perNode, text(&n.APIURL, "URL", optional(apiURL)), "replaces only the API server's address"},
			{"node.nodesFile", "nodes-file", perNode, file(&n.NodesFile), "take the nodes from a file, with no Kubernetes"},
			{"node.interfaces", "iface", perNode, commas(list(&n.Interfaces, "NAME|IP", interfaceOrAddress)), "the uplink; the first match wins"},
			{"node.interfaceRegexps", "iface-regex", perNode, patterns(&n.InterfaceRegexps),
				"else the uplink whose address or name matches"},
			{"node.interfaceCanReach", "iface-can-reach", perNode, address(&n.InterfaceCanReach, document.Addr),
				"else the uplink that leads to this address"},
			{"node.publicIP", "public-ip", perNode, address(&n.PublicIP, publicAddress(true, "node.publicIPv6 (--public-ipv6)")),
				"the IPv4 address that peers send to"},
			{"node.publicIPv6", "public-ipv6", perNode, address(&n.PublicIPv6, publicAddress(false, "node.publicIP (--public-ip)")),
				"the IPv6 address that peers send to"},
			{"node.masqueradeAddresses", "masquerade-address", perNode, commas(list(&n.MasqueradeAddresses, "IP", sourceAddress)),
				"what pods leave the cluster with, one per family, if not the host's choice"},
			{"node.podCIDRs", "pod-cidr", perNode, prefixes(&n.PodCIDRs, podRange), "pod ranges, where the cluster allocates none"},
			{"node.takeover", "takeover", perNode, boolean(&n.Takeover), "adopt what a stopped flannel left on the node"},
			{"node.skipRolloutCheck", "skip-rollout-check", perNode, boolean(&n.SkipRolloutCheck),
				"become ready even if new settings cut the node off from its peers"},
		}},
		{"VXLAN", []option{
			// The VNI is part of a device's name, which has room for 7 digits.
			{"vxlan.vni", "vxlan-vni", clusterWide, number(&vx.VNI, "N", 1, 9_999_999), "the network identifier"},
			{"vxlan.port", "vxlan-port", clusterWide, port(&vx.Port, 1), "the UDP port"},
			{"vxlan.gbp", "vxlan-gbp", clusterWide, boolean(&vx.GBP), "use the group policy extension"},
			{"vxlan.directRouting", "vxlan-direct-routing", clusterWide, boolean(&vx.DirectRouting), "use host routes to on-link peers"},
			{"vxlan.peerFilter", "vxlan-peer-filter", clusterWide, boolean(&vx.PeerFilter), "accept VXLAN only from the nodes"},
			{"vxlan.extraPeerCIDRs", "vxlan-extra-peer-cidr", clusterWide, prefixes(&vx.ExtraPeerCIDRs, document.Prefix),
				"further sources that the filter accepts"},
			{"vxlan.conntrack", "vxlan-conntrack", clusterWide, boolean(&vx.Conntrack), "always track the outer packets"},
			{"vxlan.checksumOffload", "vxlan-checksum-offload", clusterWide, boolean(&vx.ChecksumOffload),
				"turn off where the underlay spoils checksums"},
		}},
		{"WireGuard", []option{
			{"wireguard.port", "wireguard-port", clusterWide, port(&wg.Port, 1), "the UDP port"},
			{"wireguard.portV6", "wireguard-port-v6", clusterWide, port(&wg.PortV6, 1), "the port for flannel peers' IPv6, in mode separate"},
			{"wireguard.mode", "wireguard-mode", clusterWide, choice(&wg.Mode, WireGuardSeparate, WireGuardAuto, WireGuardIPv4, WireGuardIPv6),
				"the underlay's family, as flannel's Mode"},
			{"wireguard.encryption", "wireguard-encryption", clusterWide, choice(&wg.Encryption, EncryptionRequired, EncryptionPreferred),
				"preferred reaches peers without WireGuard in clear"},
			{"wireguard.keepalive", "wireguard-keepalive", clusterWide, seconds(&wg.Keepalive), "keeps NAT mappings open; 0 is off"},
			{"wireguard.pskFile", "wireguard-psk-file", clusterWide, file(&wg.PSKFile), "holds a preshared key in base64"},
			{"wireguard.keyFile", "wireguard-key-file", perNode, text(&wg.KeyFile, "FILE", path), "the private key"},
		}},
		{"Firewall", []option{
			{"masquerade.ipv4", "ipv4-masq", clusterWide, boolean(&c.Masquerade.IPv4), "masquerade IPv4 that leaves the pod network"},
			{"masquerade.ipv6", "ipv6-masq", clusterWide, boolean(&c.Masquerade.IPv6), "masquerade IPv6 that leaves the pod network"},
			{"masquerade.nonMasqueradeCIDRs", "non-masquerade-cidr", clusterWide, prefixes(&c.Masquerade.NonMasqueradeCIDRs, document.Prefix),
				"destinations that see the pods' own addresses"},
			{"masquerade.randomPorts", "random-ports", clusterWide,
				choice(&c.Masquerade.RandomPorts, RandomPortsTCP, RandomPortsAll, RandomPortsNone), "which flows get a random source port"},
			{"firewall.mode", "firewall-mode", clusterWide, choice(&c.Firewall.Mode, FirewallAuto, FirewallNFTables, FirewallIPTables),
				"what holds the rules"},
			{"firewall.acceptForward", "iptables-forward-rules", clusterWide, boolean(&c.Firewall.AcceptForward), "accept pod traffic in FORWARD"},
			{"firewall.acceptRouted", "accept-routed", clusterWide, boolean(&c.Firewall.AcceptRouted),
				"also accept what other hosts route to pods"},
			{"hostPortAddresses", "host-port-addresses", clusterWide, hostPortAddresses(&c.HostPorts),
				"where host ports answer: primary, all, CIDRs"},
			{"hostPortLoopback", "host-port-loopback", clusterWide, boolean(&c.HostPorts.Loopback), "host ports also answer on 127.0.0.1"},
		}},
		{"Network policy", []option{
			{"networkPolicy", "network-policy", clusterWide, boolean(&c.NetworkPolicy), "enforce NetworkPolicy and ClusterNetworkPolicy"},
			{"networkPolicyAudit", "network-policy-audit", clusterWide, boolean(&c.NetworkPolicyAudit),
				"report what would be dropped, and drop nothing"},
			{"networkPolicyRouters", "network-policy-routers", clusterWide, commas(list(&c.NetworkPolicyRouters, "NAMESPACE", namespace)),
				"whose pods may send from other addresses than their own"},
		}},
		{"BGP", c.BGP.options()},
		{"Files and Node objects", []option{
			{"cni.binDir", "cni-bin-dir", perNode, text(&c.CNI.BinDir, "DIR", path), "where the plugin goes"},
			{"cni.confDir", "cni-conf-dir", perNode, text(&c.CNI.ConfDir, "DIR", path), "where the conflist goes"},
			{"cni.confFile", "cni-conf-file", perNode, file(&c.CNI.ConfFile), "a conflist to install in place of ours"},
			{"subnetFile", "subnet-file", perNode, file(&c.SubnetFile), "flannel's file; empty writes none"},
			{"annotationPrefix", "kube-annotation-prefix", clusterWide, text(&c.AnnotationPrefix, "TEXT", annotationPrefix),
				"of flannel's annotations"},
			{"setNetworkUnavailable", "set-node-network-unavailable", clusterWide, boolean(&c.SetNetworkUnavailable),
				"keep the Node's NetworkUnavailable condition"},
		}},
		{"Monitoring", []option{
			{"health.port", "health-port", perNode, port(&c.Health.Port, 0), "for /livez, /healthz and /readyz; 0 is off"},
			{"health.bind", "health-bind", perNode, binds(&c.Health.Bind), "addresses, CIDRs, interfaces or all"},
			{"metrics.port", "metrics-port", perNode, port(&c.Metrics.Port, 0), "for /metrics; 0 is off"},
			{"metrics.bind", "metrics-bind", perNode, binds(&c.Metrics.Bind), "addresses, CIDRs, interfaces or all"},
			{"verbosity", "v", perNode, number(&c.Verbosity, "LEVEL", 0, 100), "log more; 5 logs the whole configuration"},
		}},
	}
}

func (c *Config) options() (all []option) {
	for _, g := range c.groups() {
		all = append(all, g.options...)
	}
	return all
}

// find panics on an unknown key: keys come from this package alone.
func find(options []option, key string) option {
	return options[slices.IndexFunc(options, func(o option) bool { return o.key == key })]
}

// dashed writes a flag's name as a user would.
func dashed(name string) string {
	if len(name) == 1 {
		return "-" + name
	}
	return "--" + name
}

// String names the option in both spellings.
func (o option) String() string { return o.key + " (" + dashed(o.flag) + ")" }
