// Package podnet manages the pods of one node: the bridge, each pod's veth pair,
// its addresses, host ports and bandwidth limits.
//
// The CNI plugin works through a [Network]. The daemon describes the node with
// [WriteNode] and keeps it that way with [Repair]. Any number of processes may
// do either at once. Whether a pod lives is decided by the kernel alone: it does
// while its veth exists.
package podnet

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"

	"k3snet.io/k3snet/pkg/podnet/internal/state"
)

const (
	nodeFile = state.Dir + "/node.json"
	// formatVersion changes only when older readers must not use a file. Fields
	// are added without that.
	formatVersion = 1
)

// Node is what the daemon tells the plugin, through /run/k3snet/node.json.
type Node struct {
	// While Ready is false, ADD waits, and then fails with Reason.
	Ready  bool   `json:"ready"`
	Reason string `json:"reason,omitempty"`

	Bridge string `json:"bridge,omitempty"`
	MTU    int    `json:"mtu,omitempty"`
	// HairpinMode is hairpin-veth, promiscuous-bridge or none.
	HairpinMode string `json:"hairpinMode,omitempty"`
	// PodCIDRs holds at most one range of each family.
	PodCIDRs []netip.Prefix `json:"podCIDRs,omitempty"`

	// Firewall is nftables or iptables.
	Firewall string `json:"firewall,omitempty"`
	// HostPortCIDRs hold the local addresses where a host port with no hostIP
	// answers. 0.0.0.0/0 and ::/0 mean all but loopback.
	HostPortCIDRs []netip.Prefix `json:"hostPortCIDRs,omitempty"`
	// HostPortLoopback lets host ports answer on 127.0.0.0/8.
	HostPortLoopback bool `json:"hostPortLoopback,omitempty"`
	// PrimaryAddresses are the addresses that HostPortPackets does not count.
	PrimaryAddresses []netip.Addr `json:"primaryAddresses,omitempty"`

	BigTCP bool `json:"bigTCP,omitempty"`
	// Reclaim lets Repair free dead leases and take on another plugin's ports.
	// It must be false while that plugin's conflist is in force.
	Reclaim bool `json:"reclaim,omitempty"`
}

type storedNode struct {
	Version int `json:"version"`
	Node
}

// WriteNode replaces node.json atomically, unless it says n already.
func WriteNode(n Node) (changed bool, err error) {
	data, err := json.Marshal(storedNode{formatVersion, n})
	if err != nil {
		return false, err
	}
	data = append(data, '\n')
	if old, err := state.Read(nodeFile); err == nil && bytes.Equal(old, data) {
		return false, nil
	}
	err = state.Write(nodeFile, data)
	return err == nil, err
}

// ReadNode reads node.json. The error wraps fs.ErrNotExist if there is none.
func ReadNode() (Node, error) {
	data, err := state.Read(nodeFile)
	if err != nil {
		return Node{}, err
	}
	var stored storedNode
	if err := json.Unmarshal(data, &stored); err != nil {
		return Node{}, fmt.Errorf("%s is damaged: %w", nodeFile, err)
	}
	if stored.Version != formatVersion {
		return Node{}, fmt.Errorf("%s has version %d, not %d: plugin and daemon must come from compatible releases", nodeFile, stored.Version, formatVersion)
	}
	return stored.Node, nil
}

// The kinds of error, for errors.Is.
var (
	// ErrInvalid means that the configuration or the request cannot be met.
	ErrInvalid = errors.New("invalid configuration")
	// ErrNetNS means that the request's network namespace cannot be used.
	ErrNetNS = errors.New("invalid network namespace")
	// ErrUnavailable means that an address, a host port or a lock is taken, so
	// that the same request may succeed later.
	ErrUnavailable = errors.New("unavailable")
	// ErrNoBridgeNetfilter means that Services will fail between pods of this node.
	ErrNoBridgeNetfilter = errors.New("the br_netfilter kernel module is not loaded")
)

// kindError gives an error a kind without changing its text.
type kindError struct {
	error
	kind error
}

func (e kindError) Unwrap() []error { return []error{e.error, e.kind} }

func invalidf(format string, args ...any) error {
	return kindError{fmt.Errorf(format, args...), ErrInvalid}
}
