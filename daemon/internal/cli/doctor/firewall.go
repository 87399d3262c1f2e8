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

const dnsPort = 53

// outside stands for the world beyond the cluster, by family.
var outside = [2]netip.Addr{netip.MustParseAddr("203.0.113.1"), netip.MustParseAddr("2001:db8::1")}

// A flow is traffic that the pod network needs.
type flow struct {
	what   string
	packet rulewalk.Packet
	// toNode is set for a pod's traffic to a program of its node.
	toNode bool
}

// A blockage is a place that drops flows.
type blockage struct {
	rulewalk.Drop
	flows []string
	// packet is the first flow's.
	packet rulewalk.Packet
	toNode bool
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
			flows = append(flows, flow{what: what, packet: p})
		}
	}
	seen := map[string]bool{}
	for _, own := range n.PodCIDRs {
		family := inet.FamilyOf(own.Addr())
		if to := outside[family]; f.cfg.Masquerade.For(to) {
			forwarded("traffic from pods to the outside", bridge, rulewalk.Towards(f.conn, to), own.Addr(), to)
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
		{what: fmt.Sprintf("incoming %s (UDP port %d)", r.Path, in.Port), packet: in},
		{what: fmt.Sprintf("outgoing %s (UDP port %d)", r.Path, in.Port), packet: out},
	}
}

// nodeFlows returns those from pods to the kubelet and, if this node has one, to the API server.
func (f *facts) nodeFlows(ctx context.Context) (flows []flow) {
	const kubeletPort, apiPort = 10250, 6443
	n := f.status.Node
	for _, own := range n.PodCIDRs {
		local := inet.PairOf(n.Addresses...)[inet.FamilyOf(own.Addr())]
		if !local.IsValid() || f.cfg.Node.NodesFile != "" {
			continue
		}
		add := func(what string, port uint16) {
			p := rulewalk.Packet{In: f.linkNamed(n.Bridge), Src: own.Addr(), Dst: local, Protocol: unix.IPPROTO_TCP, Port: port}
			flows = append(flows, flow{fmt.Sprintf("traffic from pods to this node's %s (TCP port %d)", what, port), p, true})
		}
		add("kubelet", kubeletPort)
		if dial(ctx, netip.AddrPortFrom(local, apiPort)) == nil {
			add("API server", apiPort)
		}
	}
	return flows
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
	note := func(fl flow, drops []rulewalk.Drop) {
		for _, d := range drops {
			i := slices.IndexFunc(blockages, func(b blockage) bool { return b.Drop == d && b.toNode == fl.toNode })
			if i < 0 {
				i, blockages = len(blockages), append(blockages, blockage{Drop: d, packet: fl.packet, toNode: fl.toNode})
			}
			if b := &blockages[i]; !slices.Contains(b.flows, fl.what) {
				b.flows = append(b.flows, fl.what)
			}
			if fl.packet.Protocol == unix.IPPROTO_UDP && fl.packet.Port != dnsPort {
				blockages[i].port = fl.packet.Port
			}
		}
	}
	for _, fl := range append(f.flows(), f.nodeFlows(ctx)...) {
		tracked, anyPort, question := fl.packet, fl.packet, fl.packet
		tracked.Untracked, anyPort.Port = false, 50000
		question.Protocol, question.Port = unix.IPPROTO_UDP, dnsPort
		betweenPods := fl.packet.In != nil && fl.packet.Out != nil && !slices.Contains(outside[:], fl.packet.Dst)
		for _, t := range host.Tables {
			switch {
			case len(t.Contrast(fl.packet, tracked)) > 0: // the daemon finds this too, and lets VXLAN be tracked
			case fl.toNode && len(t.Contrast(fl.packet, anyPort)) > 0: // that one port is closed on purpose
			default:
				note(fl, t.Follow(fl.packet))
			}
			if betweenPods {
				note(flow{what: "the pods' DNS (UDP port 53)", packet: question}, t.Contrast(question, fl.packet))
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
				"set firewall.acceptForward to true, or accept the pod ranges in that chain yourself",
			})
		}
	}
	return findings, f.blockagesErr
}

func checkForeignFirewall(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, b := range f.blockages {
		if !f.needsAccept(b) && !b.toNode && !strings.HasPrefix(b.Chain, "K3SNET-") {
			findings = append(findings, Finding{b.cause(), f.firewallFix(b)})
		}
	}
	return findings, f.blockagesErr
}

func checkPodToNode(_ context.Context, f *facts) (findings []Finding, _ error) {
	if f.cfg.Node.NodesFile != "" {
		return nil, errNotApplicable
	}
	for _, b := range f.blockages {
		if b.toNode {
			findings = append(findings, Finding{b.cause(), f.firewallFix(b)})
		}
	}
	return findings, f.blockagesErr
}
