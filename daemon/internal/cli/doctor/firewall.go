package doctor

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// A flow is traffic that the pod network needs.
type flow struct {
	what   string
	packet rulewalk.Packet
}

// A blockage is a place that drops flows.
type blockage struct {
	rulewalk.Drop
	flows []string
	// port is the tunnel's, if its own packets are dropped.
	port uint16
}

// flows returns one of each kind, for each family and path. A range's network
// address stands for its pods: no policy engine has rules about it.
func (f *facts) flows() (flows []flow) {
	n := f.status.Node
	bridge := f.linkNamed(n.Bridge)
	forwarded := func(what string, in, out *rulewalk.Link, src, dst netip.Addr) {
		p := rulewalk.Packet{In: in, Out: out, Src: src, Dst: dst, Protocol: unix.IPPROTO_TCP, Port: 50000}
		if in != nil && out != nil {
			flows = append(flows, flow{what, p})
		}
	}
	seen := map[string]bool{}
	for _, own := range n.PodCIDRs {
		family := inet.FamilyOf(own.Addr())
		outside := netip.MustParseAddr([2]string{"203.0.113.1", "2001:db8::1"}[family])
		if f.cfg.Masquerade.For(outside) {
			forwarded("traffic from pods to the outside", bridge, rulewalk.Towards(f.conn, outside), own.Addr(), outside)
		}
		for _, p := range f.status.Peers {
			for _, r := range p.Routes {
				kind := fmt.Sprint(family, r.Path, r.Endpoint.Is4())
				if inet.FamilyOf(r.PodCIDR.Addr()) != family || seen[kind] {
					continue
				}
				seen[kind] = true
				far := rulewalk.Towards(f.conn, r.PodCIDR.Addr().Next())
				forwarded("traffic to other nodes' pods", bridge, far, own.Addr(), r.PodCIDR.Addr())
				forwarded("traffic from other nodes' pods", far, bridge, r.PodCIDR.Addr(), own.Addr())
				if tunnelled(r) {
					flows = append(flows, f.tunnelFlows(r)...)
				}
			}
		}
	}
	return flows
}

func (f *facts) tunnelFlows(r status.Route) []flow {
	local := inet.PairOf(f.status.Node.Addresses...)[inet.FamilyOf(r.Endpoint)]
	uplink := rulewalk.Towards(f.conn, r.Endpoint)
	if !local.IsValid() || uplink == nil {
		return nil
	}
	in := rulewalk.Packet{In: uplink, Src: r.Endpoint, Dst: local, Protocol: unix.IPPROTO_UDP, Port: uint16(f.cfg.WireGuard.Port)}
	if r.Path == string(plan.VXLAN) {
		in.Port, in.Untracked = uint16(f.cfg.VXLAN.Port), !f.cfg.VXLAN.Conntrack
	}
	out := in
	out.In, out.Out, out.Src, out.Dst = nil, uplink, local, r.Endpoint
	return []flow{
		{fmt.Sprintf("incoming %s (UDP port %d)", r.Path, in.Port), in},
		{fmt.Sprintf("outgoing %s (UDP port %d)", r.Path, in.Port), out},
	}
}

func (f *facts) linkNamed(name string) *rulewalk.Link {
	if link, err := f.conn.LinkByName(name); err == nil {
		return &rulewalk.Link{Name: name, Index: link.Index}
	}
	return &rulewalk.Link{Name: name, Index: -1}
}

// findBlockages follows the flows through every table but ours.
func (f *facts) findBlockages(ctx context.Context) (blockages []blockage, _ error) {
	if !f.privileged {
		return nil, errNoRights
	}
	conn := &nft.Conn{}
	defer conn.Close()
	host := rulewalk.ReadHost(ctx, conn)
	f.legacy = host.Legacy
	for _, fl := range f.flows() {
		tracked := fl.packet
		tracked.Untracked = false
		for _, t := range host.Tables {
			if len(t.Contrast(fl.packet, tracked)) > 0 {
				continue // the daemon finds this too, and lets VXLAN be tracked
			}
			for _, d := range t.Follow(fl.packet) {
				i := slices.IndexFunc(blockages, func(b blockage) bool { return b.Drop == d })
				if i < 0 {
					i, blockages = len(blockages), append(blockages, blockage{Drop: d})
				}
				if b := &blockages[i]; !slices.Contains(b.flows, fl.what) {
					b.flows = append(b.flows, fl.what)
				}
				if fl.packet.Protocol == unix.IPPROTO_UDP {
					blockages[i].port = fl.packet.Port
				}
			}
		}
	}
	if len(f.status.Node.PodCIDRs) == 0 {
		return blockages, f.unplanned()
	}
	return blockages, host.Err()
}

func (b blockage) cause() string { return b.String() + " " + strings.Join(b.flows, ", and ") }

// needsAccept reports whether FORWARD accept, which is off, would lift b.
func (f *facts) needsAccept(b blockage) bool {
	return !f.cfg.Firewall.AcceptForward && b.InForward()
}

func checkForwardAccept(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, b := range f.blockages {
		if f.needsAccept(b) {
			findings = append(findings, Finding{
				"FORWARD accept is off, and " + b.cause(),
				"set firewall.acceptForward to true (--iptables-forward-rules), or accept the pod ranges in that chain yourself",
			})
		}
	}
	return findings, f.blockagesErr
}

func checkForeignFirewall(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, b := range f.blockages {
		if !f.needsAccept(b) && !strings.HasPrefix(b.Chain, "K3SNET-") {
			findings = append(findings, Finding{b.cause(), f.firewallFix(b)})
		}
	}
	return findings, f.blockagesErr
}

func (f *facts) firewallFix(b blockage) string {
	pods := "POD-CIDR"
	if len(f.cfg.ClusterCIDRs) > 0 {
		pods = f.cfg.ClusterCIDRs[0].String()
	}
	show := fmt.Sprintf("nft list chain %s %s", b.Table, b.Chain)
	if b.Tool != rulewalk.NFT {
		show = fmt.Sprintf("%s -t %s -S %s", b.Tool, b.Table, b.Chain)
	}
	firewalld := strings.HasSuffix(b.Table, "firewalld")
	switch {
	case b.port != 0 && firewalld:
		return fmt.Sprintf("firewall-cmd --permanent --add-port=%d/udp, then firewall-cmd --reload", b.port)
	case b.port != 0:
		return fmt.Sprintf("accept UDP port %d between the nodes there (see: %s)", b.port, show)
	case firewalld:
		return fmt.Sprintf("firewall-cmd --permanent --zone=trusted --add-source=%s, for each pod range, then firewall-cmd --reload", pods)
	}
	return fmt.Sprintf("accept traffic from and to the pod ranges there (see: %s); an accept in another table cannot undo a drop", show)
}
