package plan

import (
	"net/netip"

	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/pkg/config"
)

// Facts are all that a plan depends on. What they point to is never changed: a
// new fact is a new value.
type Facts struct {
	Config *config.Config
	// Firewall is the mode in use, which is never auto.
	Firewall config.FirewallMode
	// PortsIn names the flavour of iptables that host ports belong in, if any.
	PortsIn string
	HostNAT ruleset.HostNAT
	// TrackVXLAN is set if the host's firewall drops outer packets that are not tracked.
	TrackVXLAN bool

	// Name is this node's. Nodes are sorted by name.
	Name  string
	Nodes []*Node
	// Synced is set once a complete list of Nodes has arrived, and ListFailed
	// while the last attempt to follow them has failed.
	Synced, ListFailed bool
	// APIServer, if set, is an address that no podCIDR may cover.
	APIServer netip.Addr

	// Host is nil until the kernel has been read.
	Host *Host
	// Devices are the tunnels that exist, by their name in the plan.
	Devices map[string]Device
	// Files is nil until they have been read.
	Files        *Files
	WireGuardKey WireGuardKey
	// Proven holds the podCIDRs whose direct path the probes vouch for.
	Proven map[netip.Prefix]bool
	// Shaken holds the WireGuard keys with which a handshake has succeeded.
	Shaken map[string]bool
	// OnTrial is set until the daemon's settings and version are known not to cut the node off.
	OnTrial bool

	Ownership Ownership
	Progress  Progress
	// Last is the plan before, or nil. What it settled stands while the other
	// facts cannot settle it anew.
	Last *Plan
}

// Device is a tunnel as the kernel has it.
type Device struct {
	Index int
	// Name differs from the plan's if the device was adopted.
	Name string
}

// Files is what the node's disk says.
type Files struct {
	// InForce is the CNI configuration that the runtime uses, if there is one.
	InForce string
	CallsUs bool
	// Alone is set if it chains no other plugin to ours.
	Alone bool
	// Settings is the content of node.json, or zero.
	Settings layout.PodSettings
}

// WireGuardKey is this node's pair of keys, or zero.
type WireGuardKey struct {
	Public  string
	Private [32]byte
}

// Owner says whose the node is.
type Owner int

// The owners. The kernel is written to only while the node is Ours.
const (
	Undecided Owner = iota
	Ours
	// Flannels is a node that k3snet has not been asked to take.
	Flannels
	// Contested is a node that k3snet has been asked to take, and has not yet.
	Contested
	// HandedBack is a node that is being handed back to flannel, or has been.
	HandedBack
)

// Ownership is what the takeover has found.
type Ownership struct {
	Owner Owner
	// Unreleased is set once the Node is known to ask for no rollback, which needs
	// no configuration that fits.
	Unreleased bool
	// Adopted is set if one of our VXLAN devices was flannel's.
	Adopted bool
	// Answer, unless nil, is what the Node must say of the takeover.
	Answer *Answer
}

// Answer is the takeover's part of the Node's annotations.
type Answer struct {
	// Text is empty if there must be no such annotation.
	Text string
	// Withdrawn tells k3snet's peers to treat the node as flannel's.
	Withdrawn bool
}

// Step is one of the steps by which a node opens for pods.
type Step int

// The steps, in their order.
const (
	// NoStep is for work that pods do not wait for.
	NoStep Step = iota
	// Prepare sets up tunnels, rules, routes and the bridge.
	Prepare
	// Publish tells the peers.
	Publish
	// Open tells the runtime and the plugin.
	Open
	steps
)

// Progress is how far the parts have come with the plans before.
type Progress struct {
	// Term is that of the network which Done is about.
	Term int
	// Done is set for a step whose parts have all been applied in that term.
	Done [steps]bool
	// Obstacles describe each step's faults that keep pods from working.
	Obstacles [steps][]string
	// Gaps describe faults that let pods start, but that flannel's rules may
	// be making up for.
	Gaps []string
	// Idle is set while no part acts on a network.
	Idle bool
}
