// Package config holds the daemon's configuration and reads it from flags,
// the environment, flannel's net-conf.json and the versioned file.
package config

import (
	"net/netip"
	"time"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/layout"
)

// Config is everything that the daemon can be told. Start from Default.
type Config struct {
	Node Node

	Mode    Mode
	Backend Backend
	// ClusterCIDRs bound the pod network. Empty means no bound.
	ClusterCIDRs []netip.Prefix
	// Families are the pod address families in use. A podCIDR of another
	// family is left alone.
	Families PerFamily
	// ExternalIP makes the Node's ExternalIPs its public addresses.
	ExternalIP bool

	Bridge      string
	HairpinMode string
	// MTU is the pods' MTU, as given. Zero derives it from the underlay.
	MTU int
	// UnderlayMTU stands in for the uplink's MTU; the tunnel's overhead is
	// still subtracted. Zero reads the uplink.
	UnderlayMTU int

	VXLAN      VXLAN
	WireGuard  WireGuard
	Masquerade Masquerade
	Firewall   Firewall
	HostPorts  HostPorts
	CNI        CNI
	BGP        BGP

	// BlackholeRoute keeps a blackhole route behind the node's own podCIDRs.
	BlackholeRoute bool
	FastPath       bool
	BigTCP         bool
	// Multicast carries the pods' groups between nodes.
	Multicast bool

	// NetworkPolicy enforces NetworkPolicies and ClusterNetworkPolicies.
	NetworkPolicy bool
	// NetworkPolicyAudit reports what they would drop, and drops nothing.
	NetworkPolicyAudit bool
	// NetworkPolicyRouters are the namespaces whose pods may send from other
	// addresses than their own.
	NetworkPolicyRouters []string

	// AnnotationPrefix starts the keys of flannel's annotations. It ends in
	// "/" or "-".
	AnnotationPrefix      string
	SetNetworkUnavailable bool
	// SubnetFile is where flannel's subnet.env goes. Empty writes none.
	SubnetFile string

	Health    Listener
	Metrics   Listener
	Verbosity int
}

// Node holds the settings that may differ from node to node.
type Node struct {
	// Name is empty when it has to come from the Pod or the host name.
	Name         string
	PodName      string
	PodNamespace string

	Kubeconfig string
	APIURL     string
	NodesFile  string

	// Interfaces are names or addresses. They, then InterfaceRegexps, then
	// InterfaceCanReach are tried in order.
	Interfaces        []string
	InterfaceRegexps  []string
	InterfaceCanReach netip.Addr
	PublicIP          netip.Addr
	PublicIPv6        netip.Addr
	// MasqueradeAddresses are what pods leave the cluster with; at most one per family.
	MasqueradeAddresses []netip.Addr

	// PodCIDRs serve clusters that allocate none; at most one per family.
	PodCIDRs []netip.Prefix
	// Takeover allows adopting what flannel left on the node.
	Takeover bool
	// SkipRolloutCheck lets the daemon become ready although other settings or another version have cut the node off.
	SkipRolloutCheck bool
}

// Mode says how much of the node k3snet manages.
type Mode string

// The modes.
const (
	ModeK3snet   Mode = "k3snet"   // binaries, routing and the conflist
	ModeCustom   Mode = "custom"   // binaries and routing
	ModeDisabled Mode = "disabled" // nothing
)

// Backend is how this node prefers to reach its peers.
type Backend string

// The backends.
const (
	BackendVXLAN     Backend = "vxlan"
	BackendHostGW    Backend = "host-gw"
	BackendAuto      Backend = "auto"
	BackendWireGuard Backend = "wireguard"
	BackendExternal  Backend = "external"
)

// PerFamily is a switch for each IP family.
type PerFamily struct {
	IPv4, IPv6 bool
}

// For returns the switch for a's family.
func (p PerFamily) For(a netip.Addr) bool {
	if a.Is4() {
		return p.IPv4
	}
	return p.IPv6
}

// VXLAN configures the VXLAN tunnels.
type VXLAN struct {
	VNI  int
	Port int
	GBP  bool
	// DirectRouting uses host routes to on-link peers.
	DirectRouting bool
	// PeerFilter accepts VXLAN only from the Nodes and ExtraPeerCIDRs.
	PeerFilter     bool
	ExtraPeerCIDRs []netip.Prefix
	// Conntrack lets the outer packets be tracked, for host firewalls that
	// open the port to state NEW only.
	Conntrack bool
	// ChecksumOffload can be turned off for underlays that spoil it.
	ChecksumOffload bool
}

// WireGuard configures the encrypted tunnels.
type WireGuard struct {
	Port int
	// PortV6 is where flannel peers in WireGuardSeparate mode send IPv6.
	PortV6     int
	Mode       WireGuardMode
	Encryption Encryption
	Keepalive  time.Duration
	// PSK is a preshared key in base64; PSKFile holds one. At most one is set.
	PSK     string
	PSKFile string
	KeyFile string
}

// WireGuardMode chooses the underlay family, as flannel's Mode does.
type WireGuardMode string

// The WireGuard modes.
const (
	WireGuardSeparate WireGuardMode = "separate"
	WireGuardAuto     WireGuardMode = "auto"
	WireGuardIPv4     WireGuardMode = "ipv4"
	WireGuardIPv6     WireGuardMode = "ipv6"
)

// Encryption says what happens with a peer that has no WireGuard.
type Encryption string

// The encryption levels.
const (
	EncryptionRequired  Encryption = "required"  // the peer is unreachable
	EncryptionPreferred Encryption = "preferred" // the peer is reached in clear
)

// Masquerade configures source NAT of traffic that leaves the pod network.
type Masquerade struct {
	PerFamily
	NonMasqueradeCIDRs []netip.Prefix
	RandomPorts        RandomPorts
}

// RandomPorts says which masqueraded flows get a random source port.
type RandomPorts string

// The choices of source port randomisation.
const (
	RandomPortsTCP  RandomPorts = "tcp"
	RandomPortsAll  RandomPorts = "all"
	RandomPortsNone RandomPorts = "none"
)

// Firewall configures how rules are written.
type Firewall struct {
	Mode          FirewallMode
	AcceptForward bool
	// AcceptRouted widens that to new connections that other hosts route to pods.
	AcceptRouted bool
}

// FirewallMode is the kernel interface that holds the rules.
type FirewallMode string

// The firewall modes.
const (
	FirewallAuto     FirewallMode = "auto"
	FirewallNFTables FirewallMode = "nftables"
	FirewallIPTables FirewallMode = "iptables"
)

// HostPorts says where a host port with no hostIP answers.
type HostPorts struct {
	// Primary stands for the node's primary address of each family.
	Primary bool
	// CIDRs hold further local addresses; 0.0.0.0/0 and ::/0 mean all of them
	// but loopback.
	CIDRs []netip.Prefix
	// Loopback allows host ports on 127.0.0.1.
	Loopback bool
}

// CNI says where the plugin and its configuration go.
type CNI struct {
	BinDir  string
	ConfDir string
	// ConfFile is copied in place of the generated conflist.
	ConfFile string
}

// Listener is an HTTP port and where it is bound.
type Listener struct {
	// Port zero turns the listener off.
	Port int
	// Bind entries are addresses, CIDRs that hold local addresses, or
	// interface names.
	Bind []string
}

// Default returns the defaults of the versioned file.
func Default() Config {
	loopback := func() Listener { return Listener{Port: 9477, Bind: []string{"127.0.0.1", "::1"}} }
	return Config{
		Mode:        ModeK3snet,
		Backend:     BackendVXLAN,
		Families:    PerFamily{IPv4: true, IPv6: true},
		Bridge:      layout.Bridge,
		HairpinMode: "hairpin-veth",
		VXLAN:       VXLAN{VNI: 1, Port: 8472, PeerFilter: true, ChecksumOffload: true},
		WireGuard: WireGuard{
			Port:       51820,
			PortV6:     51821,
			Mode:       WireGuardSeparate,
			Encryption: EncryptionRequired,
			Keepalive:  25 * time.Second,
			KeyFile:    layout.StateDir + "/wireguard.key",
		},
		Masquerade:            Masquerade{PerFamily: PerFamily{IPv4: true}, RandomPorts: RandomPortsTCP},
		Firewall:              Firewall{Mode: FirewallAuto, AcceptForward: true},
		HostPorts:             HostPorts{Primary: true},
		CNI:                   CNI{BinDir: "/opt/cni/bin", ConfDir: "/etc/cni/net.d"},
		BGP:                   BGP{HoldTime: 30 * time.Second, RestartTime: 2 * time.Minute},
		AnnotationPrefix:      flannel.AnnotationPrefix,
		SetNetworkUnavailable: true,
		SubnetFile:            flannel.SubnetFile,
		Health:                loopback(),
		Metrics:               loopback(),
	}
}
