package status

import (
	"context"
	"net/http"
	"net/netip"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/pods"
)

// Status is the daemon's account of the node. Fields are only ever added.
type Status struct {
	Version    string      `json:"version"`
	Ready      bool        `json:"ready"`
	Node       Self        `json:"node"`
	Conditions []Condition `json:"conditions"`
	Peers      []Peer      `json:"peers"`
	Pods       []pods.Pod  `json:"pods"`
	Addresses  []Range     `json:"addresses"`
	// Drops counts the packets that the firewall dropped, by kind, and
	// RefusedSources has some that sent VXLAN in the last five minutes.
	Drops          map[string]uint64 `json:"drops"`
	RefusedSources []netip.Addr      `json:"refusedSources"`
	// Repairs counts what was found changed and put back, by kind.
	Repairs map[string]uint64 `json:"repairs"`
	// FastPath is set while the fast path runs.
	FastPath *FastPathStatus `json:"fastPath,omitempty"`
	// Policy is set if network policy is on.
	Policy *PolicyStatus `json:"policy,omitempty"`
	BGP    []BGPSession  `json:"bgp,omitempty"`
	// Groups are the multicast groups that the node has published.
	Groups []netip.Addr `json:"groups,omitempty"`
}

// BGPSession is the node's session with one router.
type BGPSession struct {
	Peer        netip.Addr `json:"peer"`
	ASN         uint32     `json:"asn"`
	Local       netip.Addr `json:"local,omitzero"`
	Established bool       `json:"established"`
	Since       time.Time  `json:"since,omitzero"`
	// Graceful is set if the router keeps the routes through a restart of the daemon.
	Graceful  bool           `json:"graceful"`
	Announced []netip.Prefix `json:"announced"`
	// Reason says why the last attempt failed.
	Reason string `json:"reason,omitempty"`
}

// FastPathStatus counts from the daemon's start.
type FastPathStatus struct {
	Pods       int `json:"pods"`
	ShapedPods int `json:"shapedPods"`
	// Packets skipped netfilter, by path: local, vxlan or direct.
	Packets map[string]uint64 `json:"packets"`
	// Encapsulated and Decapsulated packets skipped the VXLAN device.
	Encapsulated uint64 `json:"encapsulated"`
	Decapsulated uint64 `json:"decapsulated"`
	Leases       uint64 `json:"leases"`
	// Limits names the devices that are left to the kernel, and why.
	Limits []string `json:"limits,omitempty"`
}

// Self describes this node.
type Self struct {
	Name            string         `json:"name"`
	Mode            string         `json:"mode"`
	Backend         string         `json:"backend"`
	Firewall        string         `json:"firewall"`
	AcceptForward   bool           `json:"acceptForward"`
	Interface       string         `json:"interface"`
	Addresses       []netip.Addr   `json:"addresses"`
	PublicAddresses []netip.Addr   `json:"publicAddresses"`
	PodCIDRs        []netip.Prefix `json:"podCIDRs"`
	MTU             int            `json:"mtu"`
	Bridge          string         `json:"bridge"`
	CNIBinDir       string         `json:"cniBinDir"`
	CNIConfDir      string         `json:"cniConfDir"`
	Tunnels         []Tunnel       `json:"tunnels"`
	// WireGuardKey is the public key.
	WireGuardKey string `json:"wireguardKey,omitempty"`
}

// Tunnel describes a tunnel device.
type Tunnel struct {
	Name string `json:"name"`
	Path string `json:"path"`
	Port int    `json:"port"`
	VNI  int    `json:"vni,omitempty"`
	MTU  int    `json:"mtu"`
	// Userspace is set if the daemon itself carries the packets.
	Userspace bool `json:"userspace,omitempty"`
}

// The states of a peer, besides those of probe.State.
const (
	// PeerWaiting has no podCIDR or no daemon yet.
	PeerWaiting = "waiting"
	// PeerSkipped has no route, or lacks one of two.
	PeerSkipped = "skipped"
)

// PeerStates lists them all.
var PeerStates = []string{"ok", "unknown", PeerWaiting, PeerSkipped, "down", "blocked", "mtu"}

// Peer describes another node.
type Peer struct {
	Name string `json:"name"`
	// State is the worst of its routes'. Reason and Advice explain it.
	State  string `json:"state"`
	Reason string `json:"reason,omitempty"`
	Advice string `json:"advice,omitempty"`
	// Flannel is set if the node runs flannel.
	Flannel bool `json:"flannel,omitempty"`
	// Disagrees is set if it is skipped because the nodes' settings differ.
	Disagrees bool `json:"disagrees,omitempty"`
	// Duplicate names another node with the same address.
	Duplicate string  `json:"duplicate,omitempty"`
	Routes    []Route `json:"routes"`
}

// Route describes how one podCIDR is reached.
type Route struct {
	PodCIDR  netip.Prefix `json:"podCIDR"`
	Path     string       `json:"path"`
	Endpoint netip.Addr   `json:"endpoint,omitzero"`
	State    string       `json:"state"`
	MTU      int          `json:"mtu"`
	// WorkingMTU is the largest packet that passes, in state "mtu".
	WorkingMTU int `json:"workingMTU,omitempty"`
}

// Range tells how full a podCIDR is.
type Range struct {
	PodCIDR netip.Prefix `json:"podCIDR"`
	Used    int          `json:"used"`
	Free    uint64       `json:"free"`
}

// Describer is a part that adds to the status. It is called on any goroutine.
type Describer interface {
	Describe(ctx context.Context, n *plan.Network, s *Status)
}

// Responder is a part that answers questions of its own on the daemon's socket.
type Responder interface {
	Respond(mux *http.ServeMux)
}
