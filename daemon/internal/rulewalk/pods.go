package rulewalk

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/host"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// PodPackets returns some of the pod network's for each family: to the outside, and from and to the pods of one peer.
func PodPackets(conn *rtnl.Conn, bridgeName string, n *plan.Network) (packets []Packet) {
	bridge, _ := conn.LinkByName(bridgeName) // a node with no pods may have none
	pods := &Link{Name: bridgeName, Index: bridge.Index}
	add := func(in, out *Link, src, dst netip.Addr) {
		packets = append(packets, Packet{In: in, Out: out, Src: src, Dst: dst, Protocol: unix.IPPROTO_TCP, Port: 50000})
	}
	for _, cidr := range n.PodCIDRs {
		own, f := cidr.Addr(), inet.FamilyOf(cidr.Addr())
		if link := Towards(conn, host.Outside[f]); link != nil {
			add(pods, link, own, host.Outside[f])
		}
		i := slices.IndexFunc(n.Peers, func(p *plan.Peer) bool { return len(p.Hops) > 0 && inet.First(p.Ranges, f).IsValid() })
		if i < 0 {
			continue
		}
		far := inet.First(n.Peers[i].Ranges, f).Addr()
		if link := Towards(conn, far.Next()); link != nil {
			add(pods, link, own, far)
			add(link, pods, far, own)
			add(nil, link, own, far)
			add(link, nil, far, own)
		}
	}
	return packets
}
