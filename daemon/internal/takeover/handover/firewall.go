package handover

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/cli/rulewalk"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// A contrast is one packet as it looks under flannel and under k3snet.
type contrast struct {
	theirs, ours rulewalk.Packet
	// why completes a sentence that starts with the rule that drops ours.
	why string
}

// firewallMismatch returns an error if a rule of the host lets flannel's traffic
// pass and is sure to drop ours. Rules that cannot be read are no evidence.
func (h site) firewallMismatch(ctx context.Context, n *plan.Network, flannels []rtnl.Link) error {
	conn := &nft.Conn{}
	defer conn.Close()
	tables, _ := rulewalk.ReadNFTables(conn)
	legacy, _ := xt.ListLegacy(ctx)
	for _, t := range legacy {
		tables = append(tables, rulewalk.ParseIPTables(t.Tool.String(), t.Table, t.Tool.Family == inet.IPv6, t.Rules))
	}
	for _, link := range flannels {
		for _, c := range h.contrasts(n, link) {
			for _, t := range tables {
				for _, drop := range t.Follow(c.ours) {
					lifted := drop.Chain == "FORWARD" && drop.Rule == 0 && h.cfg.Firewall.AcceptForward
					if !lifted && len(t.Follow(c.theirs)) == 0 {
						return fmt.Errorf("%s %s", drop, c.why)
					}
				}
			}
		}
	}
	return nil
}

// contrasts returns those of one peer that flannel reaches by the tunnel.
func (h site) contrasts(n *plan.Network, tunnel rtnl.Link) (all []contrast) {
	for _, peer := range n.Peers {
		ranges := peer.Node.Ranges()
		i := slices.IndexFunc(ranges, func(r netip.Prefix) bool {
			path, err := h.conn.PathTo(r.Addr().Next())
			return err == nil && path.Link == tunnel.Index
		})
		if i < 0 || peer.Node.Offer == nil {
			continue
		}
		f := inet.FamilyOf(ranges[i].Addr())
		all = h.renamed(tunnel, inet.First(n.PodCIDRs, f).Addr(), ranges[i].Addr())
		if tunnel.Kind == "vxlan" && !h.cfg.VXLAN.Conntrack {
			all = append(all, untracked(n.Uplink.Links[f], n.Offer.Local[f], peer.Node.Offer.Public[f], tunnel.VXLAN.Port)...)
		}
		break
	}
	return all
}

// renamed has pod traffic both ways. The tunnel keeps flannel's name only until a reboot.
func (h site) renamed(tunnel rtnl.Link, own, far netip.Addr) []contrast {
	name, _ := names(tunnel)
	why := fmt.Sprintf("pod traffic by %s, which replaces %s at the next reboot: accept it there in the same way", name, tunnel.Name)
	bridge, _ := h.conn.LinkByName(h.cfg.Bridge) // a node with no pods may have none
	pods := &rulewalk.Link{Name: h.cfg.Bridge, Index: bridge.Index}
	theirs, ours := &rulewalk.Link{Name: tunnel.Name, Index: tunnel.Index}, &rulewalk.Link{Name: name, Index: -1}
	packet := func(in, out *rulewalk.Link, src, dst netip.Addr) rulewalk.Packet {
		return rulewalk.Packet{In: in, Out: out, Src: src, Dst: dst, Protocol: unix.IPPROTO_TCP, Port: 50000}
	}
	return []contrast{
		{packet(pods, theirs, own, far), packet(pods, ours, own, far), why},
		{packet(theirs, pods, far, own), packet(ours, pods, far, own), why},
	}
}

// untracked has the tunnel's own packets both ways.
func untracked(uplink plan.Link, local, peer netip.Addr, port int) (all []contrast) {
	const why = "VXLAN that is not tracked, as k3snet's is by default: set vxlan.conntrack: true (--vxlan-conntrack)"
	link := &rulewalk.Link{Name: uplink.Name, Index: uplink.Index}
	for _, theirs := range []rulewalk.Packet{{In: link, Src: peer, Dst: local}, {Out: link, Src: local, Dst: peer}} {
		theirs.Protocol, theirs.Port = unix.IPPROTO_UDP, uint16(port)
		ours := theirs
		ours.Untracked = true
		all = append(all, contrast{theirs, ours, why})
	}
	return all
}
