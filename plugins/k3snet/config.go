package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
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
	// hostLocal says that a stand-in has that IPAM, which may name a resolvConf.
	hostLocal  bool
	resolvConf string
}

// parseConfig returns as much as it could read, even with an error: DEL must work
// with any conflist.
func (c *call) parseConfig() (config, error) {
	conf := c.conf
	var (
		cfg                                      config
		name, bridge, hairpin, dataDir, firewall text
		mtu                                      number
		wait                                     = number(defaultWait / time.Second)
		cidrs, portCIDRs                         []prefix
		loopback, bigTCP                         flag
		ipRanges                                 []rangeSet
	)
	cfg.StandIn = isStandIn(conf)
	errs := []error{
		refuseUnknown(conf, cfg.StandIn), conf.get("name", &name), conf.get("bridge", &bridge), conf.get("mtu", &mtu),
		conf.get("podCIDRs", &cidrs), conf.get("dataDir", &dataDir),
		conf.get("firewall", &firewall), conf.get("hostPortAddresses", &portCIDRs), conf.get("hostPortLoopback", &loopback),
		conf.get("bigTCP", &bigTCP), conf.get("daemonWaitSeconds", &wait), conf.get("runtimeConfig", &cfg.runtime),
	}
	errs = append(errs, cfg.runtime.get("ipRanges", &ipRanges))
	if !cfg.StandIn {
		errs = append(errs, conf.get("hairpinMode", &hairpin))
	}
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
	if cfg.StandIn {
		errs = append(errs, c.parseStandIn(&cfg, ipRanges))
	} else {
		cfg.Ranges = slices.Concat(pools(ipRanges)...)
	}
	cfg.Standalone = cfg.StandIn || len(cfg.PodCIDRs)+len(cfg.Ranges) > 0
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

func refuseUnknown(conf object, standIn bool) error {
	if standIn {
		return refuseUnsupported(conf, "", standInKeys, slices.Concat(protocolKeys, idleKeys))
	}
	for _, m := range conf {
		switch {
		case m.isAny(ownKeys...), m.isAny(protocolKeys...), m.hasDomain():
		case m.isAny("ipam"):
			// Some runtimes add an empty one.
			if !isEmptyObject(m.value) {
				return failf(types.ErrUnsupportedField,
					"unsupported key \"ipam\" with value %.80s: give podCIDRs or an ipam section, not both", m.value)
			}
		case m.isAny(referenceKeys...):
			return failf(types.ErrUnsupportedField,
				"unsupported key %.40q with value %.80s: the bridge plugin's keys go with an ipam section, not with podCIDRs", m.key, m.value)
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
	if cfg.hostLocal && len(cfg.Pools) == 0 {
		return n, failf(types.ErrInvalidNetworkConfig, "ipam: host-local needs a subnet or ranges")
	}
	node, err := pods.ReadSettings()
	hasDaemon := err == nil && len(node.PodCIDRs) > 0
	inNodesLeases := n.Name == layout.Network && filepath.Clean(cmp.Or(n.DataDir, layout.LeaseRoot)) == layout.LeaseRoot
	// A bridge has one gateway and one mode, and the daemon would put its own back.
	if hasDaemon && node.Bridge == cmp.Or(n.Bridge, layout.Bridge) {
		if !cfg.hasRanges(node.PodCIDRs) {
			return n, failf(types.ErrInvalidNetworkConfig,
				"k3snet-daemon uses the bridge %s for %v: give this network a \"bridge\" of its own", node.Bridge, node.PodCIDRs)
		}
		n.MTU, n.HairpinMode, n.BigTCP = cmp.Or(n.MTU, node.MTU), node.HairpinMode, node.BigTCP
		n.PromiscMode = false
		if !n.StandIn {
			n.ClusterCIDRs = node.ClusterCIDRs
		}
	} else if hasDaemon && cfg.hostLocal && inNodesLeases {
		return n, failf(types.ErrInvalidNetworkConfig, "k3snet-daemon keeps its leases under the name %s: give this network another", n.Name)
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
// A stand-in takes nothing off the bridge, so it may leave a family out.
func (cfg config) hasRanges(want []netip.Prefix) bool {
	have, ranges := cfg.PodCIDRs, slices.Concat(cfg.Ranges, slices.Concat(cfg.Pools...))
	if len(ranges) > 0 {
		have = nil
	}
	for _, r := range ranges {
		have = append(have, r.Subnet)
		if r.Gateway.IsValid() && r.Gateway != r.Subnet.Addr().Next() {
			return false
		}
	}
	enough := len(have) == len(want) || cfg.StandIn && len(have) > 0
	return enough && !slices.ContainsFunc(have, func(p netip.Prefix) bool { return !slices.Contains(want, p) })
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
	err := cfg.agrees(n.PodSettings)
	if err != nil && cfg.Bridge != "" && cfg.Bridge != node.Bridge {
		err = fmt.Errorf(`%w; for a network that gives no addresses, add "isGateway": false`, err)
	}
	return n, err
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
