// Package status holds what the daemon says about itself: named conditions,
// repairs, its status and its metrics. All of it is output, and decides nothing.
package status

import (
	"log/slog"
	"slices"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// The conditions' names.
const (
	// NodeList: Nodes are being followed, in the API or the file.
	NodeList = "NodeList"
	// Credentials: the API server accepts the daemon and its requests.
	Credentials = "Credentials"
	// PodCIDR: this node is known, and has a usable podCIDR of its own.
	PodCIDR = "PodCIDR"
	// Uplink: the interface and addresses towards other nodes are known.
	Uplink = "Uplink"
	// PodMTU: the underlay has room for the pods' packets.
	PodMTU = "PodMTU"
	// Tunnels: the tunnel devices are up.
	Tunnels = "Tunnels"
	// WireGuardKey: the private key is stored.
	WireGuardKey = "WireGuardKey"
	// Forwarding: the kernel forwards the pods' IP families.
	Forwarding = "Forwarding"
	// Firewall: masquerade and guard rules are written.
	Firewall = "Firewall"
	// ForwardAccept: iptables' FORWARD chains accept pod traffic.
	ForwardAccept = "ForwardAccept"
	// Routes: the peers' routes are written.
	Routes = "Routes"
	// ForeignRoutes: no other route wins over a peer's.
	ForeignRoutes = "ForeignRoutes"
	// PolicyRouting: no routing rule takes packets for pods to another table.
	PolicyRouting = "PolicyRouting"
	// PodNetwork: bridge, ports, leases and host ports are in order.
	PodNetwork = "PodNetwork"
	// BridgeNetfilter: bridged packets pass through netfilter.
	BridgeNetfilter = "BridgeNetfilter"
	// Published: the Node carries this node's annotations.
	Published = "Published"
	// CNIConfig: node.json and the conflist are written.
	CNIConfig = "CNIConfig"
	// ConflistInForce: no other conflist wins over ours.
	ConflistInForce = "ConflistInForce"
	// ConflistFits: a conflist of the user's agrees with the settings.
	ConflistFits = "ConflistFits"
	// Takeover: the node is not flannel's, nor on its way from or to flannel.
	Takeover = "Takeover"
	// Peers: no Node is skipped.
	Peers = "Peers"
	// PeerProbes: the peers answer.
	PeerProbes = "PeerProbes"
	// PodTraffic: the node forwards its pods' packets.
	PodTraffic = "PodTraffic"
	// Rollout: the node's present settings and version reach what its earlier ones did.
	Rollout = "Rollout"
	// Encryption: the pairs that prefer WireGuard have moved to it.
	Encryption = "Encryption"
	// Interference: no other program keeps undoing the daemon's work.
	Interference = "Interference"
	// NetworkPolicy: all policies are understood and enforced, if that is on.
	NetworkPolicy = "NetworkPolicy"
	// BGP: every session is established, and every range announced, if that is on.
	BGP = "BGP"
	// Multicast: the pods' groups are published and carried, if that is on.
	Multicast = "Multicast"
	// FastPath: the kernel runs the fast path, if that is on.
	FastPath = "FastPath"
	// BigTCP: uplinks and tunnels take large segments, if that is on.
	BigTCP = "BigTCP"
)

// UnnamedDropAdvice goes with PodTraffic if only a real packet shows the fault, and the rules' text does not.
const UnnamedDropAdvice = "Find it with kubectl k3snet trace, between two pods"

// Condition is one named aspect of health.
type Condition struct {
	Name string `json:"name"`
	OK   bool   `json:"ok"`
	// Unready is set on a fault that fails /readyz: one of this node's own,
	// which keeps its pods from working.
	Unready bool      `json:"unready,omitempty"`
	Message string    `json:"message,omitempty"`
	Advice  string    `json:"advice,omitempty"`
	Since   time.Time `json:"since"`
	// Quiet keeps a fault out of the Events, when many nodes would report it.
	Quiet bool `json:"-"`
}

// FewOfMany reports whether so many failing peers are not worth an Event from every other node.
func FewOfMany(failing, peers int) bool {
	const quietAbove = 20
	return peers > quietAbove && 2*failing < peers
}

func (c Condition) String() string {
	if c.Advice == "" {
		return c.Name + ": " + c.Message
	}
	return c.Name + ": " + c.Message + ". " + c.Advice
}

// Conditions is safe for concurrent use.
type Conditions struct {
	mu   sync.Mutex
	list []Condition
	// rewordings bounds the log lines of a fault whose details keep changing.
	rewordings map[string]*rate.Limiter
}

// Set records c, and logs it if it is news.
func (cs *Conditions) Set(c Condition) {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	i := slices.IndexFunc(cs.list, func(have Condition) bool { return have.Name == c.Name })
	if i < 0 {
		i = len(cs.list)
		cs.list = append(cs.list, Condition{OK: true, Since: time.Now()})
		if cs.rewordings == nil {
			cs.rewordings = map[string]*rate.Limiter{}
		}
		cs.rewordings[c.Name] = rate.NewLimiter(rate.Every(30*time.Second), 5)
	}
	old := cs.list[i]
	c.Since = old.Since
	if c.OK != old.OK {
		c.Since = time.Now()
	}
	cs.list[i] = c
	switch {
	case !c.OK && (old.OK || old.Message != c.Message && cs.rewordings[c.Name].Allow()):
		slog.Warn(c.Message, "condition", c.Name, "advice", c.Advice)
	case c.OK && !old.OK:
		slog.Info("in order now", "condition", c.Name)
	}
}

// List returns the conditions in the order in which they were first set.
func (cs *Conditions) List() []Condition {
	cs.mu.Lock()
	defer cs.mu.Unlock()
	return slices.Clone(cs.list)
}

// Faults returns those that do not hold.
func (cs *Conditions) Faults() []Condition {
	return slices.DeleteFunc(cs.List(), func(c Condition) bool { return c.OK })
}
