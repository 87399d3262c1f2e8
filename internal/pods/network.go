package pods

import (
	"cmp"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
)

const (
	// nodeLeases holds the leases of the node's own podCIDRs, whatever the
	// conflist calls the network: two directories would give an address twice.
	nodeLeases = ipam.Dir(layout.LeaseRoot + "/" + layout.Network)

	minMTU, maxMTU = 68, 65535
	maxLinkName    = 15
)

// Network is a CNI network. Its methods are the plugin's verbs. Detach and
// Collect leave child processes behind, so they suit short-lived callers only.
type Network struct {
	layout.PodSettings
	Name string
	// Standalone says that the ranges are the network's own, not the daemon's.
	// Leases then live in DataDir/Name, and Attach turns on forwarding.
	Standalone bool
	DataDir    string
	// Ranges, if there are any, stand in for PodCIDRs.
	Ranges []Range
	// StandIn makes a standalone network do as the reference bridge plugin does, with those settings.
	StandIn bool
	Reference
}

// Range is a subnet, with optional bounds and gateway.
type Range struct {
	Subnet               netip.Prefix
	First, Last, Gateway netip.Addr
}

// Attachment identifies one interface of one container.
type Attachment struct {
	ContainerID, IfName string
}

func (a Attachment) veth() string { return bridge.VethName(a.ContainerID, a.IfName) }

// Request is what the runtime asks for.
type Request struct {
	Attachment
	NetNS string
	// Namespace, Name and UID are the Kubernetes pod's.
	Namespace, Name, UID string
	// Addresses and MAC are optional.
	Addresses []netip.Addr
	MAC       net.HardwareAddr
	HostPorts []HostPort
	Bandwidth Bandwidth
}

// Bandwidth holds a pod's limits, in bits and bits a second. Ingress is towards
// the pod. Zero is unset.
type Bandwidth struct {
	IngressRate, IngressBurst, EgressRate, EgressBurst uint64
}

// Result describes an attachment.
type Result struct {
	Bridge, Host, Pod Interface
	Addresses         []Address
	Routes            []Route
}

// Attached adds to a Result what only the CNI protocol has room for.
type Attached struct {
	Result
	// Listed are the Result's routes, as the network spells them.
	Listed []*types.Route
	DNS    types.DNS
}

// Interface is a link.
type Interface struct {
	Name string
	MAC  net.HardwareAddr
	MTU  int
}

// Address is a pod's address with its subnet's length, and its gateway.
type Address struct {
	Prefix  netip.Prefix
	Gateway netip.Addr
}

// Route is a route inside the pod.
type Route struct {
	To  netip.Prefix
	Via netip.Addr
}

func (n Network) leases() ipam.Dir {
	if !n.Standalone {
		return nodeLeases
	}
	return n.ownLeases()
}

func (n Network) ownLeases() ipam.Dir {
	return ipam.Dir(filepath.Join(cmp.Or(n.DataDir, layout.LeaseRoot), n.Name))
}

// Validate reports what is wrong with the network's settings.
func (n Network) Validate() error {
	_, _, err := n.resolve()
	return err
}

// resolve checks the settings and returns what they ask for. The bridge's name is set in any case.
func (n Network) resolve() (bridge.Config, []ipam.Pool, error) {
	cfg := bridge.Config{Name: cmp.Or(n.Bridge, layout.Bridge), MTU: cmp.Or(n.MTU, 1500), BigTCP: n.BigTCP, Shared: n.StandIn}
	if !isBridgeName(cfg.Name) {
		return cfg, nil, invalidf("bridge %.40q is not a link name: use at most 15 letters, digits, '-', '_' and '.'", cfg.Name)
	}
	if cfg.MTU < minMTU || cfg.MTU > maxMTU {
		return cfg, nil, invalidf("mtu %d is not between %d and %d", cfg.MTU, minMTU, maxMTU)
	}
	switch n.HairpinMode {
	case "", "hairpin-veth":
		cfg.Hairpin = true
	case "promiscuous-bridge":
		// Today's kernels do not hairpin on promiscuity alone.
		cfg.Hairpin, cfg.Promiscuous = true, true
	case "none":
	default:
		return cfg, nil, invalidf("hairpinMode %.40q is not hairpin-veth, promiscuous-bridge or none", n.HairpinMode)
	}
	if !slices.Contains([]string{"", "nftables", "iptables"}, n.Firewall) {
		return cfg, nil, invalidf("firewall %.40q is not nftables or iptables", n.Firewall)
	}
	cfg.Promiscuous = cfg.Promiscuous || n.PromiscMode
	complete := n.completeRanges
	if n.StandIn {
		complete = n.completePools
	}
	pools, err := complete()
	var gateways []netip.Prefix
	for _, r := range slices.Concat(pools...) {
		if r.Gateway.Is6() && cfg.MTU < bridge.MinMTU6 {
			return cfg, nil, invalidf("mtu %d is too small for the IPv6 range %s, which needs %d", cfg.MTU, r.Subnet, bridge.MinMTU6)
		}
		gateways = append(gateways, netip.PrefixFrom(r.Gateway, r.Subnet.Bits()))
	}
	cfg.Gateways = gateways
	return cfg, pools, err
}

func isBridgeName(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
	reserved := name == "all" || name == "default" || name[0] == '.' || name[0] == '-'
	return len(name) <= maxLinkName && !reserved && strings.Trim(name, allowed) == ""
}

// completeRanges makes each range a pool.
func (n Network) completeRanges() ([]ipam.Pool, error) {
	wanted := n.Ranges
	if len(wanted) == 0 {
		for _, p := range n.PodCIDRs {
			wanted = append(wanted, Range{Subnet: p})
		}
	}
	var pools []ipam.Pool
	for _, w := range wanted {
		r, err := ipam.Range(w).Complete()
		if err != nil {
			return nil, invalidf("pod range: %w", err)
		}
		if slices.ContainsFunc(pools, func(o ipam.Pool) bool { return o[0].Gateway.Is4() == r.Gateway.Is4() }) {
			return nil, invalidf("pod range %s is the second of its family: give at most one IPv4 and one IPv6 range", r.Subnet)
		}
		pools = append(pools, ipam.Pool{r})
	}
	// IPv4 first, as flannel has it: the cursor files are numbered in this order.
	slices.SortFunc(pools, func(a, b ipam.Pool) int { return a[0].Gateway.Compare(b[0].Gateway) })
	return pools, nil
}
