package pods

import (
	"cmp"
	"net"
	"net/netip"
	"path/filepath"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/layout"
	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/nft"
)

const (
	defaultBridge  = "cni0"
	defaultDataDir = "/var/lib/cni/networks"
	// nodeLeases holds the leases of the node's own podCIDRs, whatever the
	// conflist calls the network: two directories would give an address twice.
	nodeLeases = ipam.Dir(defaultDataDir + "/" + flannel.Network)

	minMTU, maxMTU = 576, 65535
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

func (a Attachment) veth() string { return link.VethName(a.ContainerID, a.IfName) }

// Request is what the runtime asks for.
type Request struct {
	Attachment
	NetNS string
	// Namespace and Name are the Kubernetes pod's, and only for display.
	Namespace, Name string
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
	return ipam.Dir(filepath.Join(cmp.Or(n.DataDir, defaultDataDir), n.Name))
}

// Validate reports what is wrong with the network's settings.
func (n Network) Validate() error {
	_, _, err := n.resolve()
	return err
}

// resolve checks the settings and returns what they ask for.
func (n Network) resolve() (link.Bridge, []ipam.Range, error) {
	b := link.Bridge{Name: cmp.Or(n.Bridge, defaultBridge), MTU: cmp.Or(n.MTU, 1500), BigTCP: n.BigTCP}
	if len(b.Name) > 15 || strings.ContainsAny(b.Name[:1], ".-") || b.Name == "all" || b.Name == "default" || strings.ContainsFunc(b.Name, func(r rune) bool {
		return r != '-' && r != '_' && r != '.' && (r < '0' || r > '9') && (r < 'a' || r > 'z') && (r < 'A' || r > 'Z')
	}) {
		return b, nil, invalidf("bridge %.40q is not a link name: use at most 15 letters, digits, '-', '_' and '.'", b.Name)
	}
	if b.MTU < minMTU || b.MTU > maxMTU {
		return b, nil, invalidf("mtu %d is not between %d and %d", b.MTU, minMTU, maxMTU)
	}
	switch n.HairpinMode {
	case "", "hairpin-veth":
		b.Hairpin = true
	case "promiscuous-bridge":
		// Today's kernels do not hairpin on promiscuity alone.
		b.Hairpin, b.Promiscuous = true, true
	case "none":
	default:
		return b, nil, invalidf("hairpinMode %.40q is not hairpin-veth, promiscuous-bridge or none", n.HairpinMode)
	}
	if !slices.Contains([]string{"", "nftables", "iptables"}, n.Firewall) {
		return b, nil, invalidf("firewall %.40q is not nftables or iptables", n.Firewall)
	}

	wanted := n.Ranges
	if len(wanted) == 0 {
		for _, p := range n.PodCIDRs {
			wanted = append(wanted, Range{Subnet: p})
		}
	}
	var ranges []ipam.Range
	for _, w := range wanted {
		r, err := ipam.Range(w).Complete()
		if err != nil {
			return b, nil, invalidf("pod range: %w", err)
		}
		if slices.ContainsFunc(ranges, func(o ipam.Range) bool { return o.Gateway.Is4() == r.Gateway.Is4() }) {
			return b, nil, invalidf("pod range %s is the second of its family: give at most one IPv4 and one IPv6 range", r.Subnet)
		}
		if r.Gateway.Is6() && b.MTU < link.MinMTU6 {
			return b, nil, invalidf("mtu %d is too small for the IPv6 range %s, which needs %d", b.MTU, r.Subnet, link.MinMTU6)
		}
		ranges = append(ranges, r)
	}
	// IPv4 first, as flannel has it: the cursor files are numbered in this order.
	slices.SortFunc(ranges, func(a, b ipam.Range) int { return a.Gateway.Compare(b.Gateway) })
	for _, r := range ranges {
		b.Gateways = append(b.Gateways, netip.PrefixFrom(r.Gateway, r.Subnet.Bits()))
	}
	return b, ranges, nil
}

// host is one operation's hold on the kernel.
type host struct {
	Network
	bridge link.Bridge
	ranges []ipam.Range
	links  *link.Conn
	nft    *nft.Conn
	ports  hostport.Table
	// children lets go of the processes that are finishing deletions.
	children []func()
}

// open is for operations that need sound settings, with a range.
func (n Network) open() (*host, error) {
	if _, ranges, err := n.resolve(); err != nil {
		return nil, err
	} else if len(ranges) == 0 {
		return nil, invalidf("the node has no pod range")
	}
	return n.openAnyway()
}

// openAnyway is for operations that must work whatever the settings.
func (n Network) openAnyway() (*host, error) {
	links, err := link.Dial()
	if err != nil {
		return nil, err
	}
	h := &host{Network: n, links: links, nft: &nft.Conn{}}
	h.bridge, h.ranges, _ = n.resolve()
	if n.Standalone {
		h.bridge.OtherNetwork = func(veth string) bool {
			rec, ok := readRecord(veth)
			return ok && rec.Network != n.Name
		}
	}
	h.ports = hostport.Table{Links: links, NFT: h.nft, Bridge: h.bridge.Name, SharesLocalnet: func() bool { return len(flannel.Pods()) > 0 }}
	return h, nil
}

func (h *host) close() {
	h.links.Close()
	// In this order, the last close of the netfilter socket is a child's.
	h.nft.Close()
	for _, done := range h.children {
		done()
	}
}

// ensureBridge makes the bridge ready for pods.
func (h *host) ensureBridge() (link.Link, bool, error) {
	bridge, changed, err := h.links.EnsureBridge(h.bridge)
	if bridge.Index == 0 {
		return bridge, changed, err
	}
	var ruled bool
	var ruleErr error
	switch {
	case h.bridge.Promiscuous && link.HasBridgeNetfilter():
		ruled, ruleErr = h.nft.EnsureDedupe(bridge.Name, bridge.MAC, h.bridge.Gateways)
	case bridge.Promiscuous(): // as it was found
		// Without bridge netfilter the routed copy is the only one.
		ruled, ruleErr = h.nft.Delete(nft.DedupeTable(bridge.Name), false)
	}
	return bridge, changed || ruled, cmp.Or(err, ruleErr)
}

func (h *host) mark(a Attachment) link.Mark {
	return link.Mark{Bridge: h.bridge.Name, IfName: a.IfName, ContainerID: a.ContainerID}
}

func (h *host) portSettings() hostport.Settings {
	return hostport.Settings{IPTables: h.Firewall == "iptables", CIDRs: h.HostPortCIDRs, Loopback: h.HostPortLoopback, Primary: h.PrimaryAddresses}
}
