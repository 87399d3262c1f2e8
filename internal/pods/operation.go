package pods

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/masquerade"
)

// An operation is one call of this package: a network's settings, with sockets to the kernel.
type operation struct {
	Network
	// ctx ends the waits for locks and programs.
	ctx        context.Context
	bridge     bridge.Config
	pools      []ipam.Pool
	links      *rtnl.Conn
	nft        *nft.Conn
	ports      hostport.Table
	masquerade masquerade.Rules
	// children lets go of the processes that are finishing deletions.
	children []func()
}

// nodeNetwork is the network that the daemon describes.
func nodeNetwork(s layout.PodSettings) Network { return Network{PodSettings: s, Name: layout.Network} }

// open is for operations that need sound settings, with a range unless it is a stand-in's.
func (n Network) open(ctx context.Context) (*operation, error) {
	if _, pools, err := n.resolve(); err != nil {
		return nil, err
	} else if len(pools) == 0 && !n.StandIn {
		return nil, invalidf("the node has no pod range")
	}
	return n.openAnyway(ctx)
}

// openAnyway is for operations that must work whatever the settings.
func (n Network) openAnyway(ctx context.Context) (*operation, error) {
	links, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	op := &operation{Network: n, ctx: ctx, links: links, nft: &nft.Conn{}}
	op.bridge, op.pools, _ = n.resolve()
	op.bridge.OtherNetwork = func(veth string) bool {
		rec, ok := readRecord(veth)
		return ok && (rec.StandIn || n.Standalone && rec.Network != n.Name)
	}
	op.masquerade = masquerade.Rules{NFT: op.nft}
	hasFlannelPods := func() bool { return len(leftovers.Pods()) > 0 }
	op.ports = hostport.Table{Links: links, NFT: op.nft, Bridge: op.bridge.Name, SharesLocalnet: hasFlannelPods}
	return op, nil
}

func (op *operation) close() {
	op.links.Close()
	// In this order, the last close of the netfilter socket is a child's.
	op.nft.Close()
	for _, done := range op.children {
		done()
	}
}

// ensureBridge makes the bridge ready for pods.
func (op *operation) ensureBridge() (rtnl.Link, bool, error) {
	if op.StandIn {
		br, err := bridge.EnsureShared(op.links, op.bridge)
		return br, false, err
	}
	br, changed, err := bridge.Ensure(op.links, op.bridge)
	if br.Index == 0 {
		return br, changed, err
	}
	var ruled bool
	var ruleErr error
	switch {
	case op.bridge.Promiscuous && bridge.HasNetfilter():
		ruled, ruleErr = op.ensureDedupe(br)
	case br.Promiscuous: // as it was found
		// Without bridge netfilter the routed copy is the only one.
		ruled, ruleErr = op.removeDedupe(br)
	}
	return br, changed || ruled, cmp.Or(err, ruleErr)
}

// listLinks returns all links. If complete is false, a link's absence proves nothing.
func (op *operation) listLinks() (links []rtnl.Link, complete bool, err error) {
	links, err = op.links.AllLinks()
	if errors.Is(err, kernel.ErrInterrupted) {
		return links, false, nil
	}
	return links, err == nil, err
}

func (op *operation) inRange(a netip.Addr) bool {
	return slices.ContainsFunc(op.pools, func(p ipam.Pool) bool { return p.Contains(a) })
}

func (op *operation) tag(a Attachment) bridge.Tag {
	return bridge.Tag{Bridge: op.bridge.Name, IfName: a.IfName, ContainerID: a.ContainerID}
}

func (op *operation) portSettings() hostport.Settings {
	return hostport.Settings{
		IPTables: op.Firewall == "iptables", Flavour: op.IPTables,
		CIDRs: op.HostPortCIDRs, Loopback: op.HostPortLoopback, Primary: op.PrimaryAddresses,
	}
}
