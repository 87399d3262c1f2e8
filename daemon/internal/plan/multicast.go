package plan

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// MaxGroups is how many multicast groups a node may publish. So many fit in one annotation.
const MaxGroups = 96

// Copy is a tunnel's entry that sends a multicast MAC's frames to a peer.
type Copy struct {
	Tunnel   string
	MAC      inet.MAC
	Endpoint netip.Addr
}

// Copies returns one for each group that a peer has members of. They always take VXLAN: a direct path would put them on the LAN.
func (n *Network) Copies(p *Peer) (copies []Copy) {
	for _, h := range p.Hops {
		carries := func(t Tunnel) bool {
			return t.Path == VXLAN && (t.Name == h.Tunnel || h.Tunnel == "" && t.Local.Is4() == h.Endpoint.Is4())
		}
		i := slices.IndexFunc(n.Tunnels, carries)
		if i < 0 || !p.Node.Offer.Accepts(VXLAN) {
			continue
		}
		for _, group := range p.Node.Groups {
			c := Copy{n.Tunnels[i].Name, inet.GroupMAC(group), h.Endpoint}
			if group.Is4() == h.CIDR.Addr().Is4() && !slices.Contains(copies, c) {
				copies = append(copies, c)
			}
		}
	}
	return copies
}
