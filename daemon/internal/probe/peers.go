package probe

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
)

// Describe joins what the plan, the kernel and the probes say of a peer. refused
// has the kernel's reasons for podCIDRs that it would not route.
func (p *Prober) Describe(n *plan.Network, peer *plan.Peer, refused map[netip.Prefix]error) status.Peer {
	out := status.Peer{
		Name: peer.Node.Name, State: string(OK), Reason: peer.Remark(), Duplicate: peer.Duplicate, Disagrees: peer.Disagrees(),
		Flannel: peer.Node.Offer != nil && peer.Node.Offer.Flannel, Routes: make([]status.Route, 0, len(peer.Hops)),
	}
	skipped := peer.Problem
	if len(peer.Hops) == 0 {
		out.State = string(Unknown)
	}
	faulty := false
	for _, h := range peer.Hops {
		v := p.Verdict(h.CIDR)
		route := status.Route{PodCIDR: h.CIDR, Path: string(h.Path), Endpoint: h.Endpoint, State: v.Shown(), MTU: h.MTU, WorkingMTU: v.MTU}
		if err := refused[h.CIDR]; err != nil {
			route.State, skipped = status.PeerSkipped, cmp.Or(skipped, err)
		}
		out.Routes = append(out.Routes, route)
		switch {
		case faulty:
		case v.Fault():
			faulty, out.State = true, string(v.State)
			out.Reason, out.Advice = ExplainFault(n, h, v)
		case v.State != OK:
			out.State, out.Reason = string(Unknown), cmp.Or(unmeasured[v.State], out.Reason)
		}
	}
	switch {
	case skipped != nil && n.Isolation != nil:
		out.State, out.Reason, out.Advice = status.PeerSkipped, n.Isolation.Error(), plan.IsolationAdvice
	case out.Disagrees:
		out.State, out.Reason = status.PeerSkipped, skipped.Error()
		out.Advice = "Give both nodes the same settings. During a rollout, that node has not been updated yet, or this one has not"
	case skipped != nil:
		out.State, out.Reason = status.PeerSkipped, skipped.Error()
		out.Advice = "Correct that Node or the settings. If its machine is gone, delete the Node"
	case peer.Waiting:
		out.State = status.PeerWaiting
	}
	return out
}

var unmeasured = map[State]string{
	Deaf:   "it answers over the pods' path, but not to ping, so large packets are not checked",
	Silent: "no node has answered a probe, which may be only a firewall's doing",
}

// ExplainFault puts a verdict on a hop in words.
func ExplainFault(n *plan.Network, h plan.Hop, v Verdict) (reason, advice string) {
	switch {
	case v.State == MTU:
		return fmt.Sprintf("packets over %d bytes are lost on the way to %s, and pods send %d", v.MTU, h.CIDR, h.MTU),
			fmt.Sprintf("Set mtu to %d in the configuration of all nodes, or raise the underlay's MTU to %d",
				v.MTU, h.MTU+plan.Overhead(h.Path, h.Endpoint))
	case v.State == Down:
		return fmt.Sprintf("its address %s does not answer", h.Endpoint), "Check that the node is up and that ICMP echo between nodes is allowed"
	case h.Path == plan.External:
		return fmt.Sprintf("the node answers, but the network has no route for %s via %s", h.CIDR, h.Endpoint),
			"Add the routes that `kubectl k3snet routes` or `k3snet-daemon routes` prints"
	case h.Path == plan.Direct:
		return fmt.Sprintf("the node answers, but packets for %s are dropped on the way", h.CIDR),
			"Let the underlay carry pod addresses (in a cloud, turn the source check off), or use backend vxlan or auto"
	}
	port := cmp.Or(h.Port, n.Tunnel(h.Tunnel).Port)
	return fmt.Sprintf("the node answers, but its %s tunnel does not: UDP port %d seems blocked", h.Path, port),
		fmt.Sprintf("Allow UDP port %d between the nodes, and check that its daemon is running", port)
}

// Unproven says for which family no peer has answered over the pods' path. A
// peer whose own address does not answer either proves nothing.
func (p *Prober) Unproven(n *plan.Network) string {
	for _, f := range inet.Families {
		if why := p.unproven(n, f); why != "" {
			return why
		}
	}
	return ""
}

func (p *Prober) unproven(n *plan.Network, f inet.Family) (why string) {
	for _, peer := range n.Peers {
		i := slices.IndexFunc(peer.Hops, func(h plan.Hop) bool { return inet.FamilyOf(h.CIDR.Addr()) == f && h.Path != plan.External })
		if i < 0 {
			continue
		}
		switch v := p.Verdict(peer.Hops[i].CIDR); v.State {
		case OK, MTU, Deaf:
			return ""
		case Blocked:
			reason, _ := ExplainFault(n, peer.Hops[i], v)
			why = fmt.Sprintf("no peer answers over %s; node %s: %s", f, peer.Node.Name, reason)
		case Unknown:
			why = cmp.Or(why, fmt.Sprintf("waiting for a peer to answer over %s", f))
		}
	}
	return why
}
