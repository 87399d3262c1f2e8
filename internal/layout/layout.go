// Package layout says where k3snet keeps things on a node, and how it marks them.
// Releases must agree on all of it.
package layout

// The fixed places.
const (
	// RunDir does not survive a reboot.
	RunDir     = "/run/k3snet"
	NodeFile   = RunDir + "/node.json"
	Socket     = RunDir + "/daemon.sock"
	DaemonLock = RunDir + "/daemon.lock"
	// PolicyFile and PolicySocket exist only while network policies are enforced.
	PolicyFile   = RunDir + "/policy.json"
	PolicySocket = RunDir + "/policy.sock"
	// WarnedFile names the conditions whose end has yet to become an Event.
	WarnedFile = RunDir + "/warned.json"
	StateDir   = "/var/lib/k3snet"
	// ProvenFile says with which settings the node last reached its peers.
	ProvenFile = StateDir + "/proven.json"
	// HandshakesFile lists the public keys of the peers that WireGuard has reached.
	HandshakesFile = StateDir + "/handshakes.json"
	// LeaseRoot has a directory of leases for each CNI network.
	LeaseRoot = "/var/lib/cni/networks"
)

// Network is the CNI network's name. It is flannel's, so that its leases stay in force.
const Network = "cbr0"

// Bridge is the default name of the pods' bridge. It too is flannel's.
const Bridge = "cni0"

// RouteProtocol marks the routes that k3snet owns.
const RouteProtocol = 107

// ForwardMark tells iptables' FORWARD chain which connections to accept. kube-proxy,
// portmap, kube-router, Calico, Cilium and Tailscale use other bits.
const ForwardMark = 0x1000

// NATMarks are for iptables-nft and iptables-legacy. A packet has one only from the
// end of that flavour's nat POSTROUTING chain to the start of ours.
var NATMarks = [2]uint32{0x1000, 0x400}

// PolicyLogGroup is the NFLOG group of the packets that network policy drops.
const PolicyLogGroup = 107

// The daemon's probes of forwarding are sent from ProbeLink and ProbePort. No pod can give a packet ProbeMark.
const (
	ProbeLink = "k3snet-probe"
	ProbePort = 61107
	ProbeMark = 107
	// ProbeCounter counts the probes that network policy has refused, since a rule of the host had changed their mark.
	ProbeCounter = "probe without its mark"
)

// The nftables tables.
const (
	ProbeTable    = "k3snet-probe"
	DaemonTable   = "k3snet"
	HostPortTable = "k3snet-hostports"
	// MasqueradeTable serves the networks that set ipMasq.
	MasqueradeTable = "k3snet-ipmasq"
	// PolicyTable exists in the families inet and bridge.
	PolicyTable = "k3snet-policy"
	// MulticastTable exists in the families netdev and bridge.
	MulticastTable = "k3snet-multicast"
	// TraceTable is followed by a trace's token. It exists in the families inet, bridge and netdev while that runs.
	TraceTable = "k3snet-trace-"
	// DedupeTable is followed by the bridge's name.
	DedupeTable = "k3snet-dedupe-"
)
