package plan

import (
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// census counts the peers by the IP families in which they can be reached.
type census struct {
	self  string
	nodes []*Node

	// peers are those that have published, and with those of them that have a family.
	peers int
	with  [2]int
	// flannelWithBoth have both families and need both.
	flannelWithBoth int
	// borrowing have pods of the other family than their only address.
	borrowing [2]int
}

func (c *census) update(self string, nodes []*Node) {
	if c.self != self {
		*c = census{self: self}
	}
	for was, is := range differences(c.nodes, nodes, nodeName, nil) {
		c.count(was, -1)
		c.count(is, 1)
	}
	c.nodes = nodes
}

func (c *census) count(n *Node, by int) {
	if n == nil || n.Offer == nil || n.Name == c.self {
		return
	}
	has := func(f inet.Family) bool { return n.Offer.Local[f].IsValid() || n.Offer.Public[f].IsValid() }
	c.peers += by
	if n.Offer.Flannel && has(inet.IPv4) && has(inet.IPv6) {
		c.flannelWithBoth += by
	}
	for _, f := range inet.Families {
		if !has(f) {
			continue
		}
		c.with[f] += by
		if !n.Offer.Flannel && !has(f.Other()) && inet.First(n.Ranges(), f.Other()).IsValid() {
			c.borrowing[f] += by
		}
	}
}

// reached returns how many peers an uplink has the families for.
func (c *census) reached(u *Uplink) int {
	for _, f := range inet.Families {
		if !u.Local[f.Other()].IsValid() {
			return c.with[f] - c.flannelWithBoth
		}
	}
	return c.peers
}

// choose takes the first candidate that suits the cluster, else the first that
// reaches anyone. It goes by majorities, so that one odd Node moves no other.
func (c *census) choose(candidates []*Uplink, self *Node, podCIDRs []netip.Prefix) *Uplink {
	most := func(count int) bool { return c.peers == 0 || 2*count > c.peers }
	suits := func(u *Uplink) bool {
		complete, inUse := true, false
		for _, r := range podCIDRs {
			f := inet.FamilyOf(r.Addr())
			complete = complete && (u.Local[f].IsValid() || !most(c.with[f]))
			inUse = inUse || u.Local[f].IsValid() && self.Offer != nil && self.Offer.Local[f] == u.Local[f]
		}
		return (complete || inUse) && most(c.reached(u))
	}
	if i := slices.IndexFunc(candidates, suits); i >= 0 {
		return candidates[i]
	}
	return candidates[max(0, slices.IndexFunc(candidates, func(u *Uplink) bool { return c.reached(u) > 0 }))]
}

// IsolationAdvice goes with Network.Isolation.
const IsolationAdvice = "Give the uplink such an address, or choose another with --iface"

// isolation says so if the uplink lacks a family that every peer needs.
func (c *census) isolation(u *Uplink) error {
	if c.peers == 0 || c.reached(u) > 0 {
		return nil
	}
	lacking := inet.FamilyOf(u.Local.List()[0]).Other()
	return fmt.Errorf("this node's uplink %s has no %s address, which all other nodes need", u.Link().Name, lacking)
}
