// Package trace says what became of one real packet. The nodes on its way each run a
// witness, and this package makes steps and a cause of what they saw. It is pure.
package trace

import (
	"fmt"
	"net/netip"
	"time"
)

// Command is the hidden one of k3snet-daemon that runs a witness. It answers each Request with a Response, as lines of JSON.
const Command = "trace-witness"

// Request is an order to a witness. In all that crosses the wire, fields are only ever added.
type Request struct {
	Do    Order `json:"do"`
	Probe Probe `json:"probe,omitzero"`
}

// Order is what a Request asks for.
type Order string

// The orders, in their sequence. Only Watch has a Probe, and only its sender gets Send.
const (
	Watch  Order = "watch"
	Send   Order = "send"
	Report Order = "report"
)

// Response has Sent after Send, and Visits after Report.
type Response struct {
	Sent   Sent    `json:"sent,omitzero"`
	Visits []Visit `json:"visits,omitempty"`
}

// Protocol is one that can be traced.
type Protocol string

// The protocols.
const (
	TCP  Protocol = "tcp"
	UDP  Protocol = "udp"
	ICMP Protocol = "icmp"
)

// Probe is a packet to send.
type Probe struct {
	// Token is in the packet where NAT leaves it alone.
	Token    uint32   `json:"token"`
	Protocol Protocol `json:"protocol"`
	// From is a pod's address, or none for the node itself.
	From     netip.Addr     `json:"from,omitzero"`
	FromPort uint16         `json:"fromPort"`
	To       netip.AddrPort `json:"to"`
	// Full makes it as large as the sender's MTU.
	Full bool `json:"full,omitempty"`
	// Wait is how long an answer may take.
	Wait time.Duration `json:"wait"`
}

// Sent has the packet's size, and a cause if it could not be sent.
type Sent struct {
	Size  int    `json:"size"`
	Cause *Cause `json:"cause,omitempty"`
	// Smaller is set if the sender knows that the path has no room for that size.
	Smaller bool `json:"smaller,omitempty"`
}

// Hook is a place in a node that a packet may pass.
type Hook string

// The hooks: netfilter's, and the pods' ports.
const (
	Start       Hook = "start"
	FromPod     Hook = "from-pod"
	Prerouting  Hook = "prerouting"
	Input       Hook = "input"
	Forward     Hook = "forward"
	Output      Hook = "output"
	Postrouting Hook = "postrouting"
	ToPod       Hook = "to-pod"
)

// Place is before all rules of a hook or, with End, after them.
type Place struct {
	Hook Hook `json:"hook"`
	End  bool `json:"end,omitempty"`
	// Wrapped is set while the packet is inside VXLAN.
	Wrapped bool `json:"wrapped,omitempty"`
}

// Sighting is a packet at a place, and what the rules did to it before the next.
type Sighting struct {
	Place
	Reply bool   `json:"reply,omitempty"`
	In    string `json:"in,omitempty"`
	Out   string `json:"out,omitempty"`
	// Packet is the outer one, if it is wrapped.
	Packet Packet     `json:"packet"`
	NAT    *Rule      `json:"nat,omitempty"`
	Policy []Decision `json:"policy,omitempty"`
	// Stops has the rule that dropped it. Counters alone may point to several.
	Stops []Rule `json:"stops,omitempty"`
}

// Packet is what the headers say. ICMP has no ports.
type Packet struct {
	From netip.AddrPort `json:"from"`
	To   netip.AddrPort `json:"to"`
	TTL  uint8          `json:"ttl"`
	Kind Kind           `json:"kind"`
	// MTU is set in one that is TooBig.
	MTU int `json:"mtu,omitempty"`
}

// Kind is the sort of packet.
type Kind string

// The kinds.
const (
	SYN         Kind = "TCP SYN"
	SYNACK      Kind = "TCP SYN-ACK"
	Reset       Kind = "TCP reset"
	Segment     Kind = "TCP segment"
	Datagram    Kind = "UDP datagram"
	Echo        Kind = "ICMP echo request"
	EchoReply   Kind = "ICMP echo reply"
	ClosedPort  Kind = "ICMP port unreachable"
	TooBig      Kind = "ICMP packet too big"
	Expired     Kind = "ICMP time exceeded"
	Prohibited  Kind = "ICMP prohibited"
	Unreachable Kind = "ICMP unreachable"
)

// Rule is one of a firewall's.
type Rule struct {
	// Tool is the command that shows it: nft, iptables-nft, ip6tables-legacy, ...
	Tool string `json:"tool"`
	// Table includes the family, for nft.
	Table string `json:"table"`
	Chain string `json:"chain"`
	// Number counts from 1. A chain's policy has neither that nor a Handle.
	Number int    `json:"number,omitempty"`
	Handle uint64 `json:"handle,omitempty"`
	// Does is drops, rejects or queues, for a rule that stops the packet.
	Does string `json:"does,omitempty"`
	// Text is the rule as iptables prints it, or its comment in nftables.
	Text    string  `json:"text,omitempty"`
	Manager Manager `json:"manager,omitempty"`
}

// Decision is network policy's at one end.
type Decision struct {
	Direction string `json:"direction"`
	Allowed   bool   `json:"allowed"`
	Reason    string `json:"reason"`
	// Policy and Rule are set if one rule has decided. Nearest is the one that almost allows it.
	Policy  string `json:"policy,omitempty"`
	Rule    string `json:"rule,omitempty"`
	Nearest string `json:"nearest,omitempty"`
}

// Visit is one passage through a node, by the packet or by its reply.
type Visit struct {
	// Node is filled in by whoever has asked.
	Node      string     `json:"node,omitempty"`
	Sightings []Sighting `json:"sightings"`
	// Route and Tunnel are set if the packet has left the node by them.
	Route  *Route  `json:"route,omitempty"`
	Tunnel *Tunnel `json:"tunnel,omitempty"`
	// Obstacle is the kernel's reason for a loss that no rule has caused.
	Obstacle *Cause `json:"obstacle,omitempty"`
	// Pods is the range for a firewall to let through, if a rule has stopped the packet.
	Pods       netip.Prefix `json:"pods,omitzero"`
	PodsCaveat string       `json:"podsCaveat,omitempty"`
}

// Route is the one that a packet took.
type Route struct {
	Text string `json:"text"`
	Ours bool   `json:"ours,omitempty"`
}

// Tunnel is the way to a peer.
type Tunnel struct {
	Encrypted bool           `json:"encrypted,omitempty"`
	Endpoint  netip.AddrPort `json:"endpoint"`
}

func (t Tunnel) String() string {
	return fmt.Sprintf("%s to %s", map[bool]string{false: "VXLAN", true: "WireGuard"}[t.Encrypted], t.Endpoint)
}
