package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods"
)

const (
	defaultWait = 30 * time.Second
	maxWait     = 10 * time.Minute
	// maxHostPortRanges bounds hostPortAddresses, each of which is a rule.
	maxHostPortRanges = 64
)

var (
	// ownKeys are the plugin's settings.
	ownKeys = []string{
		"bridge", "mtu", "hairpinMode", "podCIDRs", "dataDir", "firewall", "hostPortAddresses", "hostPortLoopback", "bigTCP",
		"daemonWaitSeconds", "dns",
	}
	// protocolKeys come from the specification or the runtime.
	protocolKeys = []string{
		"cniVersion", "cniVersions", "name", "type", "capabilities", "args", "runtimeConfig", "prevResult",
		"disableCheck", "disableGC", "loadOnlyInlinedPlugins",
	}
)

// config is the plugin's entry in a conflist. What it leaves out is zero.
type config struct {
	pods.Network
	// given holds the node's settings that the entry spells out.
	given   []string
	wait    time.Duration
	runtime object
}

// parseConfig returns as much as it could read, even with an error: DEL must work
// with any conflist.
func parseConfig(conf object) (config, error) {
	var (
		cfg                                      config
		name, bridge, hairpin, dataDir, firewall text
		mtu                                      number
		wait                                     = number(defaultWait / time.Second)
		cidrs, portCIDRs                         []prefix
		loopback, bigTCP                         flag
		ipRanges                                 [][]struct {
			Subnet                        prefix
			RangeStart, RangeEnd, Gateway address
		}
	)
	errs := []error{
		refuseUnknown(conf), conf.get("name", &name), conf.get("bridge", &bridge), conf.get("mtu", &mtu),
		conf.get("hairpinMode", &hairpin), conf.get("podCIDRs", &cidrs), conf.get("dataDir", &dataDir),
		conf.get("firewall", &firewall), conf.get("hostPortAddresses", &portCIDRs), conf.get("hostPortLoopback", &loopback),
		conf.get("bigTCP", &bigTCP), conf.get("daemonWaitSeconds", &wait), conf.get("runtimeConfig", &cfg.runtime),
	}
	errs = append(errs, cfg.runtime.get("ipRanges", &ipRanges))
	invalid := func(wrong bool, format string, args ...any) bool {
		if wrong {
			errs = append(errs, failf(types.ErrInvalidNetworkConfig, format, args...))
		}
		return wrong
	}

	cfg.PodSettings = layout.PodSettings{
		Bridge: string(bridge), MTU: int(min(mtu, 1<<30)), PodCIDRs: prefixes(cidrs), BigTCP: bool(bigTCP),
		HairpinMode: strings.ToLower(string(hairpin)), Firewall: strings.ToLower(string(firewall)),
		HostPortCIDRs: prefixes(portCIDRs), HostPortLoopback: bool(loopback),
	}
	if !invalid(!isIdentifier(string(name)), "the network's name %.80q %s", name, identifierRule) {
		cfg.Name = string(name)
	}
	if !invalid(dataDir != "" && !filepath.IsAbs(string(dataDir)), "dataDir %.80q is not an absolute path", dataDir) {
		cfg.DataDir = string(dataDir)
	}
	for _, set := range ipRanges {
		for _, r := range set {
			cfg.Ranges = append(cfg.Ranges, pods.Range{
				Subnet: netip.Prefix(r.Subnet), Gateway: netip.Addr(r.Gateway),
				First: netip.Addr(r.RangeStart), Last: netip.Addr(r.RangeEnd),
			})
		}
	}
	cfg.Standalone = len(cfg.PodCIDRs)+len(cfg.Ranges) > 0
	cfg.wait = time.Duration(min(wait, 1<<20)) * time.Second
	invalid(cfg.wait > maxWait, "daemonWaitSeconds %d is more than the limit of %d", wait, maxWait/time.Second)
	invalid(cidrs != nil && !cfg.Standalone, "podCIDRs is empty: list a range, or leave the key out to use the daemon's")
	invalid(portCIDRs != nil && len(portCIDRs) == 0, "hostPortAddresses is empty: list a range, or leave the key out for all addresses")
	invalid(len(portCIDRs) > maxHostPortRanges, "hostPortAddresses has more than the limit of %d ranges", maxHostPortRanges)
	for key, set := range map[string]bool{"bridge": bridge != "", "mtu": mtu != 0, "hairpinMode": hairpin != "",
		"firewall":          firewall != "",
		"hostPortAddresses": portCIDRs != nil, "hostPortLoopback": conf.has("hostPortLoopback"), "bigTCP": conf.has("bigTCP")} {
		if set {
			cfg.given = append(cfg.given, key)
		}
	}
	slices.Sort(cfg.given)
	if err := cmp.Or(errs...); err != nil {
		return cfg, err
	}
	return cfg, cfg.Validate()
}

func refuseUnknown(conf object) error {
	for _, m := range conf {
		is := func(key string) bool { return strings.EqualFold(m.key, key) }
		switch {
		// A key with a domain, such as cni.dev/valid-attachments, is not a typing error.
		case slices.ContainsFunc(ownKeys, is), slices.ContainsFunc(protocolKeys, is), strings.ContainsAny(m.key, "./"):
		case is("ipam"):
			// Some runtimes add an empty one.
			var ipam object
			if json.Unmarshal(m.value, &ipam) != nil || len(ipam) > 0 {
				return failf(types.ErrUnsupportedField,
					"unsupported key \"ipam\" with value %.80s: k3snet manages addresses itself, so give podCIDRs instead", m.value)
			}
		default:
			return failf(types.ErrUnsupportedField, "unsupported key %.40q with value %.80s: the keys are %s",
				m.key, m.value, strings.Join(ownKeys, ", "))
		}
	}
	return nil
}

// network completes the entry with what the daemon says, for which it waits.
func (cfg config) network(wait time.Duration) (pods.Network, error) {
	if cfg.Standalone {
		return cfg.standalone()
	}
	deadline := time.Now().Add(wait)
	for {
		node, err := pods.ReadSettings()
		if err == nil && node.Ready {
			return cfg.merge(node)
		}
		if time.Now().Before(deadline) {
			time.Sleep(min(20*time.Millisecond, time.Until(deadline)))
			continue
		}
		reason := cmp.Or(node.Reason, "it has not said why")
		if errors.Is(err, fs.ErrNotExist) {
			reason = "it has not run since the node started (there is no " + layout.NodeFile + "); " +
				"look at its log, or give the plugin podCIDRs to do without it"
		} else if err != nil {
			reason = err.Error()
		}
		n := cfg.Network
		n.Bridge = cmp.Or(node.Bridge, n.Bridge)
		return n, failf(types.ErrTryAgainLater, "k3snet-daemon is not ready: %s", reason)
	}
}

func (cfg config) standalone() (pods.Network, error) {
	n := cfg.Network
	node, err := pods.ReadSettings()
	// A bridge has one gateway and one mode, and the daemon would put its own back.
	if err == nil && node.Bridge == cmp.Or(n.Bridge, layout.Bridge) && len(node.PodCIDRs) > 0 {
		if !cfg.hasRanges(node.PodCIDRs) {
			return n, failf(types.ErrInvalidNetworkConfig,
				"k3snet-daemon uses the bridge %s for %v: give this network a \"bridge\" of its own", node.Bridge, node.PodCIDRs)
		}
		n.MTU, n.HairpinMode, n.BigTCP = cmp.Or(n.MTU, node.MTU), node.HairpinMode, node.BigTCP
		n.ClusterCIDRs = node.ClusterCIDRs
	}
	// Likewise the node has one set of host port rules.
	if err != nil || !node.Ready {
		if n.HostPortCIDRs == nil {
			n.HostPortCIDRs = []netip.Prefix{netip.PrefixFrom(netip.IPv4Unspecified(), 0), netip.PrefixFrom(netip.IPv6Unspecified(), 0)}
		}
		return n, nil
	}
	n.Firewall, n.IPTables, n.PrimaryAddresses = node.Firewall, node.IPTables, node.PrimaryAddresses
	n.HostPortCIDRs, n.HostPortLoopback = node.HostPortCIDRs, node.HostPortLoopback
	return n, cfg.agrees(n.PodSettings)
}

// hasRanges reports whether the entry's ranges are these, with the usual gateways.
func (cfg config) hasRanges(want []netip.Prefix) bool {
	have := cfg.PodCIDRs
	if len(cfg.Ranges) > 0 {
		have = nil
	}
	for _, r := range cfg.Ranges {
		have = append(have, r.Subnet)
		if r.Gateway.IsValid() && r.Gateway != r.Subnet.Addr().Next() {
			return false
		}
	}
	return len(have) == len(want) && !slices.ContainsFunc(have, func(p netip.Prefix) bool { return !slices.Contains(want, p) })
}

func (cfg config) merge(node layout.PodSettings) (pods.Network, error) {
	n := cfg.Network
	n.PodSettings = node
	if cfg.MTU != 0 && cfg.MTU <= node.MTU {
		n.MTU = cfg.MTU
	}
	if cfg.DataDir != "" {
		return n, failf(types.ErrInvalidNetworkConfig,
			"dataDir needs podCIDRs: the leases of the daemon's ranges are always in %s/%s", layout.LeaseRoot, layout.Network)
	}
	return n, cfg.agrees(n.PodSettings)
}

// agrees refuses a setting that the daemon would undo.
func (cfg config) agrees(node layout.PodSettings) error {
	settings := func(n layout.PodSettings) map[string]any {
		return map[string]any{"bridge": n.Bridge, "mtu": n.MTU, "hairpinMode": n.HairpinMode, "firewall": n.Firewall,
			"hostPortAddresses": n.HostPortCIDRs, "hostPortLoopback": n.HostPortLoopback, "bigTCP": n.BigTCP}
	}
	ours, theirs := settings(cfg.PodSettings), settings(node)
	for _, key := range cfg.given {
		if fmt.Sprint(ours[key]) != fmt.Sprint(theirs[key]) {
			return failf(types.ErrInvalidNetworkConfig,
				"%s is %v in the conflist but %v in k3snet-daemon: leave it out of the conflist, and set it in the daemon",
				key, ours[key], theirs[key])
		}
	}
	return nil
}

// request reads what the runtime asks for this pod.
func (c *call) request(cfg config) (pods.Request, error) {
	req := pods.Request{Attachment: c.attachment(), NetNS: c.getenv("CNI_NETNS")}
	var (
		args, cniArgs object
		ips, argIPs   []address
		mac, argMAC   text
		bandwidth     struct{ IngressRate, IngressBurst, EgressRate, EgressBurst number }
		mappings      []struct {
			HostPort, ContainerPort number
			Protocol                text
			HostIP                  address
		}
	)
	if err := cmp.Or(c.conf.get("args", &args), args.get("cni", &cniArgs),
		cniArgs.get("ips", &argIPs), cniArgs.get("mac", &argMAC), cfg.runtime.get("ips", &ips),
		cfg.runtime.get("mac", &mac), cfg.runtime.get("bandwidth", &bandwidth), cfg.runtime.get("portMappings", &mappings)); err != nil {
		return req, err
	}
	ips, mac = append(ips, argIPs...), cmp.Or(mac, argMAC)
	for pair := range strings.SplitSeq(c.getenv("CNI_ARGS"), ";") {
		key, value, ok := strings.Cut(pair, "=")
		if !ok && strings.TrimSpace(pair) != "" {
			return req, failf(types.ErrInvalidEnvironmentVariables, "CNI_ARGS: %.60q is not KEY=VALUE", pair)
		}
		value = strings.TrimSpace(value)
		switch strings.TrimSpace(key) {
		case "K8S_POD_NAMESPACE":
			req.Namespace = value
		case "K8S_POD_NAME":
			req.Name = value
		case "K8S_POD_UID":
			req.UID = value
		case "MAC":
			mac = cmp.Or(mac, text(value))
		case "IP":
			for s := range strings.SplitSeq(value, ",") {
				var a address
				if err := a.parse(strings.TrimSpace(s)); err != nil {
					return req, failf(types.ErrInvalidEnvironmentVariables, "CNI_ARGS: IP: %v", err)
				}
				ips = append(ips, a)
			}
		}
	}
	for _, a := range ips {
		if a := netip.Addr(a); a.IsValid() && !slices.Contains(req.Addresses, a) {
			req.Addresses = append(req.Addresses, a)
			if len(req.Addresses) > 2 {
				return req, failf(types.ErrInvalidNetworkConfig, "more than two addresses are requested: a pod gets one of each family")
			}
		}
	}
	if mac != "" {
		var err error
		req.MAC, err = net.ParseMAC(string(mac))
		if err != nil {
			return req, failf(types.ErrInvalidNetworkConfig, "mac: %.40q is not a MAC address", mac)
		}
	}
	req.Bandwidth = pods.Bandwidth{IngressRate: uint64(bandwidth.IngressRate), IngressBurst: uint64(bandwidth.IngressBurst),
		EgressRate: uint64(bandwidth.EgressRate), EgressBurst: uint64(bandwidth.EgressBurst)}
	for _, m := range mappings {
		if min(m.HostPort, m.ContainerPort) == 0 || max(m.HostPort, m.ContainerPort) > 65535 {
			return req, failf(types.ErrInvalidNetworkConfig,
				"portMappings: hostPort %d and containerPort %d must be between 1 and 65535", m.HostPort, m.ContainerPort)
		}
		p := pods.HostPort{Protocol: cmp.Or(strings.ToLower(string(m.Protocol)), "tcp"),
			HostIP: netip.Addr(m.HostIP), HostPort: uint16(m.HostPort), ContainerPort: uint16(m.ContainerPort)}
		// Under portmap such a port does not answer either, and the pod starts.
		if p.HostIP == netip.IPv6Loopback() || p.HostIP.IsMulticast() {
			c.leaveOut(p, "the kernel cannot forward from that address")
			continue
		}
		req.HostPorts = append(req.HostPorts, p)
	}
	return req, nil
}
