// Package flows has what a node tells of its pods' connections and drops. Fields are only ever added.
package flows

import (
	"net/netip"
	"time"
)

// Command is the hidden one of k3snet-daemon that reads a Query and writes a Batch, as lines of JSON.
// To follow, it writes a further Batch whenever there is news, until its input ends.
const Command = "flows-feed"

// Query says what to tell.
type Query struct {
	// Drops are told in place of flows.
	Drops  bool `json:"drops,omitempty"`
	Follow bool `json:"follow,omitempty"`
	// Addresses, if there are any, narrow the flows of the first Batch to those with such an end.
	Addresses []netip.Addr `json:"addresses,omitempty"`
}

// Batch is all that the node knows, or what is new since the last.
type Batch struct {
	Flows []Flow `json:"flows,omitempty"`
	// Omitted counts the connections for which there was no room, and Lost says that the kernel had more to tell.
	Omitted int  `json:"omitted,omitempty"`
	Lost    bool `json:"lost,omitempty"`

	Drops []Drop `json:"drops,omitempty"`
	// Guards counts what k3snet's firewall has dropped, by kind.
	Guards map[string]uint64 `json:"guards,omitempty"`
}

// Ends are what connections have in common to make one flow.
type Ends struct {
	Protocol uint8      `json:"protocol"`
	Client   netip.Addr `json:"client"`
	// Target is what the client asked for, and Server who got it.
	Target netip.AddrPort `json:"target"`
	Server netip.AddrPort `json:"server"`
}

// Flow counts connections.
type Flow struct {
	Ends
	Connections int `json:"connections"`
	Unanswered  int `json:"unanswered,omitempty"`
}

// Drop counts logged packets that network policy has dropped.
type Drop struct {
	Denial
	Last    time.Time `json:"last"`
	Packets uint64    `json:"packets"`
}

// Denial is what those have in common.
type Denial struct {
	From netip.Addr `json:"from,omitzero"`
	To   netip.Addr `json:"to,omitzero"`
	// FromPod and ToPod are NAMESPACE/NAME of the pods that had the addresses then.
	FromPod string `json:"fromPod,omitempty"`
	ToPod   string `json:"toPod,omitempty"`
	Port    string `json:"port"`
	Cause   string `json:"cause"`
	Reason  string `json:"reason"`
	// Audit is set if the packets were let through.
	Audit bool `json:"audit,omitempty"`
}
