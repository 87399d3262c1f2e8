// Package multicast carries groups between nodes, with no multicast routing. Members publishes which groups the node's pods are in.
// Copies gives the tunnels an entry for each group of each peer. Rules hands frames from the bridge to the tunnels, and back.
package multicast

import (
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
)

var (
	relayTable = nft.TableID{Family: nft.Netdev, Name: layout.MulticastTable}
	wholeTable = nft.TableID{Family: nft.Bridge, Name: layout.MulticastTable}
)

// Rules keeps the two tables, and what they need of the bridge.
type Rules struct {
	Bridge string

	conn    nft.Conn
	tunnels []plan.Device
	bridge  int
}

// crossing matches the frames of a family that go between nodes. Membership reports and neighbour discovery do not.
func crossing(f inet.Family) nft.Exprs {
	match := slices.Concat(nft.FrameType.Is(nft.Port(f.EtherType())...), nft.Destination(f).In(inet.Multicast[f]))
	for _, p := range inet.NodeGroups {
		if inet.FamilyOf(p.Addr()) == f {
			match = append(match, nft.Destination(f).NotIn(p)...)
		}
	}
	return append(match, nft.Protocol.IsNot([2]byte{unix.IPPROTO_IGMP, unix.IPPROTO_ICMPV6}[f])...)
}

func tables(n *plan.Network, bridge rtnl.Link, tunnels []plan.Device) []nft.Table {
	onLink := func(name string) nft.Base { return nft.Base{Type: nft.Filter, Hook: nft.Ingress, Device: name} }
	out := nft.Chain{Name: "from-pods", Base: onLink(bridge.Name)}
	// Bridge netfilter would join a datagram's fragments, and the tunnel has no way to split them again.
	whole := nft.Chain{Name: "prerouting", Base: nft.Base{Type: nft.Filter, Hook: nft.Prerouting, Priority: -100}}
	var back []nft.Rule
	for _, cidr := range n.PodCIDRs {
		f := inet.FamilyOf(cidr.Addr())
		copies := crossing(f)
		for _, t := range tunnels {
			copies = append(copies, nft.CopyTo(t.Index)...)
		}
		out.Rules, back = append(out.Rules, nft.NewRule("", copies)), append(back, nft.NewRule("", crossing(f), nft.CopyTo(bridge.Index), nft.Then(nft.Drop)))
		// The table sees every bridge of the node.
		whole.Rules = append(whole.Rules, nft.NewRule("", crossing(f), nft.Source(f).In(cidr), nft.NoTrack()))
	}
	chains := []nft.Chain{out}
	for _, t := range tunnels {
		chains = append(chains, nft.Chain{Name: "from-" + t.Name, Base: onLink(t.Name), Rules: back})
	}
	return []nft.Table{{ID: relayTable, Chains: chains}, {ID: wholeTable, Chains: []nft.Chain{whole}}}
}

// Apply follows the links, since the rules name them by index.
func (r *Rules) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	var tunnels []plan.Device
	for _, t := range p.Network.Tunnels {
		if t.Path == plan.VXLAN && t.Device.Index != 0 {
			tunnels = append(tunnels, t.Device)
		}
	}
	if !audit && slices.Equal(tunnels, r.tunnels) {
		return o
	}
	bridge, err := withLinks(func(links *rtnl.Conn) (rtnl.Link, error) { return r.passGroupsUp(links, true) })
	if rtnl.IsGone(err) {
		return loop.Outcome{Retry: true} // its own part makes it, or says why not
	}
	unplanned := bridge.Index == r.bridge && slices.Equal(tunnels, r.tunnels)
	for _, t := range tables(p.Network, bridge, tunnels) {
		if err == nil {
			var changes nft.Changes
			changes, err = r.conn.Ensure(t)
			o.RepairedIf(changes.Any() && unplanned, repairKind)
		}
	}
	if err == nil {
		r.bridge, r.tunnels = bridge.Index, tunnels
	}
	o.Tried(status.Multicast, err, loop.Degraded, "Groups stay on their node. The kernel needs NF_TABLES_NETDEV, NF_TABLES_BRIDGE and NFT_DUP_NETDEV")
	return o
}

// passGroupsUp has the bridge hand every group to the node, also once it has heard some pod's queries.
func (r *Rules) passGroupsUp(links *rtnl.Conn, always bool) (rtnl.Link, error) {
	bridge, err := links.LinkByName(r.Bridge)
	if err != nil || bridge.TakesGroups == always {
		return bridge, err
	}
	return bridge, links.SetLink(bridge, rtnl.TakeGroups(always))
}

const repairKind = "multicast"

func withLinks[T any](use func(*rtnl.Conn) (T, error)) (result T, _ error) {
	links, err := rtnl.Dial()
	if err != nil {
		return result, err
	}
	defer links.Close()
	return use(links)
}

// Stop forgets what was written.
func (r *Rules) Stop() {
	r.conn.Close()
	r.bridge, r.tunnels = 0, nil
}

// Owned lists the tables. They are the mark of all else, so a node that has never had multicast is spared reading its tunnels.
func (r *Rules) Owned(context.Context) ([]kernel.Item, error) {
	var conn nft.Conn
	defer conn.Close()
	relay, relayErr := conn.Owned(relayTable)
	whole, wholeErr := conn.Owned(wholeTable)
	items := append(relay, whole...)
	rest := kernel.Item{Remove: func() error {
		_, err := withLinks(func(links *rtnl.Conn) (rtnl.Link, error) {
			bridge, err := r.passGroupsUp(links, false)
			if rtnl.IsGone(err) {
				err = nil
			}
			return bridge, errors.Join(err, removeCopies(links))
		})
		return err
	}}
	if len(items) > 0 {
		items = slices.Insert(items, 0, rest)
	}
	return items, errors.Join(relayErr, wholeErr)
}
