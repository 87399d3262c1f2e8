package daemon

import (
	"cmp"
	"fmt"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
)

// describePeer joins what the plan, the kernel and the probes say of a peer.
func (d *daemon) describePeer(s *snapshot, peer *plan.Peer) status.Peer {
	out := status.Peer{
		Name: peer.Node.Name, State: string(probe.OK), Reason: peer.Note, Duplicate: peer.Duplicate,
		Flannel: peer.Node.Offer != nil && peer.Node.Offer.Flannel, Routes: make([]status.Route, 0, len(peer.Hops)),
	}
	skipped := peer.Problem
	if len(peer.Hops) == 0 {
		out.State = string(probe.Unknown)
	}
	faulty := false
	for _, h := range peer.Hops {
		v := d.prober.Verdict(h.CIDR)
		route := status.Route{PodCIDR: h.CIDR, Path: string(h.Path), Endpoint: h.Endpoint, State: string(v.State), MTU: h.MTU, WorkingMTU: v.MTU}
		if err := s.routed.Refused[h.CIDR]; err != nil {
			route.State, skipped = status.PeerSkipped, cmp.Or(skipped, err.Error())
		}
		out.Routes = append(out.Routes, route)
		switch {
		case faulty:
		case v.Fault():
			faulty, out.State = true, string(v.State)
			out.Reason, out.Advice = explainFault(s.plan, h, v)
		case v.State == probe.Unknown:
			out.State = string(probe.Unknown)
		}
	}
	switch {
	case skipped != "":
		out.State, out.Reason, out.Advice = status.PeerSkipped, skipped, "Correct or delete that Node, or make both nodes' settings agree"
	case peer.Waiting:
		out.State = status.PeerWaiting
	}
	return out
}

func explainFault(p *plan.Plan, h plan.Hop, v probe.Verdict) (reason, advice string) {
	switch {
	case v.State == probe.MTU:
		return fmt.Sprintf("packets over %d bytes are lost on the way to %s, and pods send %d", v.MTU, h.CIDR, h.MTU),
			fmt.Sprintf("Set --mtu=%d on all nodes, or raise the underlay's MTU to %d", v.MTU, h.MTU+plan.Overhead(h.Path, h.Endpoint))
	case v.State == probe.Down:
		return fmt.Sprintf("its address %s does not answer", h.Endpoint), "Check that the node is up and that ICMP echo between nodes is allowed"
	case h.Path == plan.External:
		return fmt.Sprintf("the node answers, but the network has no route for %s via %s", h.CIDR, h.Endpoint), "Add the routes that `k3snet-daemon routes` prints"
	case h.Path == plan.Direct:
		return fmt.Sprintf("the node answers, but packets for %s are dropped on the way", h.CIDR),
			"Let the underlay carry pod addresses (in a cloud, turn the source check off), or use backend vxlan or auto"
	}
	port := cmp.Or(h.Port, p.Tunnel(h.Tunnel).Port)
	return fmt.Sprintf("the node answers, but its %s tunnel does not: UDP port %d seems blocked", h.Path, port),
		fmt.Sprintf("Allow UDP port %d between the nodes, and check that its daemon is running", port)
}

// summary names the first few peers with a fault.
type summary struct {
	count  int
	first  []string
	advice string
}

func (s *summary) add(name, reason, advice string) {
	if s.count++; s.count <= 3 {
		s.first, s.advice = append(s.first, "node "+name+": "+reason), cmp.Or(s.advice, advice)
	}
}

// quietAbove is the size of cluster from which a few bad peers are not worth an
// Event from every other node.
const quietAbove = 20

func (s *summary) condition(name string, peers int) status.Condition {
	if s.count > len(s.first) {
		s.first = append(s.first, fmt.Sprintf("and %d more", s.count-len(s.first)))
	}
	return status.Condition{Name: name, OK: s.count == 0, Message: strings.Join(s.first, "; "), Advice: s.advice, Quiet: peers > quietAbove && 2*s.count < peers}
}

func (d *daemon) reportPeers() {
	s := d.shown.Load()
	var skipped, silent summary
	for i := range s.plan.Peers {
		switch peer := d.describePeer(s, &s.plan.Peers[i]); {
		case peer.State == status.PeerSkipped:
			skipped.add(peer.Name, peer.Reason, peer.Advice)
		case peer.Duplicate != "":
			skipped.add(peer.Name, "it has the same address as node "+peer.Duplicate, "Give each node an address of its own, with --iface or the kubelet's --node-ip")
		case peer.Advice != "":
			silent.add(peer.Name, peer.Reason, peer.Advice)
		}
	}
	d.conditions.Set(skipped.condition(status.Peers, len(s.plan.Peers)))
	if err := d.prober.SetPlan(s.plan); err != nil {
		d.report(status.PeerProbes, err, degraded, "Give the daemon the capability NET_RAW")
		return
	}
	d.conditions.Set(silent.condition(status.PeerProbes, len(s.plan.Peers)))
}
