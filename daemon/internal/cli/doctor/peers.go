package doctor

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/probe"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
)

func checkDuplicates(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, p := range f.status.Peers {
		// Two peers name each other, and one finding is enough.
		if p.Duplicate == f.status.Node.Name || p.Duplicate > p.Name || p.Duplicate != "" && f.peer(p.Duplicate).Duplicate != p.Name {
			findings = append(findings, Finding{
				fmt.Sprintf("nodes %s and %s have the same address, so one gets the other's traffic", p.Name, p.Duplicate),
				"delete the Node that no longer exists; if both do, have each use an interface with an address of its own (--iface)",
			})
		}
	}
	return findings, f.unplanned()
}

func checkAgreement(_ context.Context, f *facts) (findings []Finding, _ error) {
	const fix = "give every node the same backend, VNI and port, and restart its daemon; during a rollout, let it finish"
	self := f.nodes.Node(f.status.Node.Name)
	for _, p := range f.status.Peers {
		n := f.nodes.Node(p.Name)
		switch {
		case p.State == status.PeerSkipped && p.Disagrees:
			findings = append(findings, f.about(p.Name, Finding{"node " + p.Name + ": " + p.Reason, fix}))
		case n != nil && self != nil && n.Offer != nil && self.Offer != nil && n.Offer.BackendType != self.Offer.BackendType && len(p.Routes) > 0:
			findings = append(findings, f.about(p.Name, Finding{
				fmt.Sprintf("node %s: its backend %s disagrees with this node's %s; for now the two use the path %s",
					p.Name, backendName(n.Offer), backendName(self.Offer), p.Routes[0].Path), fix,
			}))
		}
	}
	if f.cfg.Node.NodesFile != "" {
		return findings, errNotApplicable // nodes publish nothing
	}
	return findings, f.unplanned()
}

func backendName(o *plan.Offer) string {
	if o.BackendType == "" {
		return "external"
	}
	return o.BackendType
}

func checkSkipped(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, p := range f.status.Peers {
		cause := "the pods of node " + p.Name + " have no route: " + p.Reason
		switch {
		case p.State == status.PeerWaiting:
			findings = append(findings, f.about(p.Name, Finding{cause, "start k3snet on that node, or wait for it to start"}))
		case p.Advice == plan.IsolationAdvice: // the condition Uplink says it
		case p.State == status.PeerSkipped && p.Duplicate != f.status.Node.Name && !p.Disagrees:
			findings = append(findings, f.about(p.Name, Finding{
				cause, "correct that node's podCIDRs, addresses or annotations; if its machine is gone, delete the Node",
			}))
		}
	}
	return findings, f.unplanned()
}

func checkPeerFilter(_ context.Context, f *facts) (findings []Finding, _ error) {
	if !f.cfg.VXLAN.PeerFilter {
		return nil, errNotApplicable
	}
	for _, source := range f.status.RefusedSources {
		// The kernel remembers for minutes, and a new node may send before it is known.
		if slices.ContainsFunc(f.cfg.VXLAN.ExtraPeerCIDRs, func(p netip.Prefix) bool { return p.Contains(source) }) || f.answers(source) {
			continue
		}
		findings = append(findings, Finding{
			fmt.Sprintf("the peer filter dropped VXLAN from %s in the last five minutes; it is no node's address, or sent to an address that is not this node's", source),
			fmt.Sprintf("if it is a node's NAT or second interface, publish it as that node's public address, or add %s to vxlan.extraPeerCIDRs",
				netip.PrefixFrom(source, source.BitLen())),
		})
	}
	if f.daemonErr != nil && !f.privileged {
		return nil, errNoRights
	}
	return findings, nil
}

// answers reports whether addr is that of a peer with no known fault.
func (f *facts) answers(addr netip.Addr) bool {
	return slices.ContainsFunc(f.status.Peers, func(p status.Peer) bool {
		n := f.nodes.Node(p.Name)
		return slices.ContainsFunc(p.Routes, func(r status.Route) bool {
			return (r.Endpoint == addr || n != nil && slices.Contains(n.Addresses(), addr)) && r.State != string(probe.Blocked)
		})
	})
}

// routesIn describes each route that is in a state.
func (f *facts) routesIn(state probe.State, describe func(status.Peer, status.Route) (Finding, bool)) (findings []Finding, _ error) {
	for _, p := range f.status.Peers {
		for _, r := range p.Routes {
			if r.State != string(state) {
				continue
			}
			if finding, ok := describe(p, r); ok && !slices.Contains(findings, f.about(p.Name, finding)) {
				findings = append(findings, finding)
			}
		}
	}
	return findings, f.probeErr
}

// allIn reports whether there are several peers with routes, and all have one in a state.
func (f *facts) allIn(state probe.State) bool {
	count := 0
	for _, p := range f.status.Peers {
		if slices.ContainsFunc(p.Routes, func(r status.Route) bool { return r.State == string(state) }) {
			count++
		} else if len(p.Routes) > 0 {
			return false
		}
	}
	return count > 1
}

// unmeasured says so if a peer is not known to be faulty, but gave no answer to a ping.
func (f *facts) unmeasured() error {
	for _, p := range f.status.Peers {
		if slices.ContainsFunc(p.Routes, func(r status.Route) bool { return r.State == string(probe.Unknown) && f.unanswered[r.PodCIDR] }) {
			return errors.New("no node answers a probe, which may be only a firewall's doing; smoke-test tries real pods")
		}
	}
	return f.probeErr
}

func checkPeersUp(_ context.Context, f *facts) ([]Finding, error) {
	all := f.allIn(probe.Down)
	findings, _ := f.routesIn(probe.Down, func(p status.Peer, r status.Route) (Finding, bool) {
		if all {
			return Finding{
				fmt.Sprintf("this node is cut off: no other node answers it in %s", inet.FamilyOf(r.Endpoint)),
				"check this node's uplink " + f.status.Node.Interface + ", and the firewalls and security groups in front of it",
			}, true
		}
		return Finding{
			fmt.Sprintf("node %s is down or cut off: neither its address %s nor its pod range answers a ping", p.Name, r.Endpoint),
			"start the node, or delete its Node if it is gone; if it is up, the network blocks both ICMP and pod traffic to it",
		}, true
	})
	return findings, f.unmeasured()
}

func tunnelled(r status.Route) bool {
	return r.Path == string(plan.VXLAN) || r.Path == string(plan.WireGuard)
}

func checkTunnelPort(_ context.Context, f *facts) ([]Finding, error) {
	all := f.allIn(probe.Blocked)
	return f.routesIn(probe.Blocked, func(p status.Peer, r status.Route) (Finding, bool) {
		port, others := f.cfg.VXLAN.Port, "a daemon there with another VNI or port, or a peer filter that does not know this node's address"
		if r.Path == string(plan.WireGuard) {
			port, others = f.cfg.WireGuard.Port, "a stopped daemon there, or another key or preshared key"
		}
		if all {
			return Finding{
				fmt.Sprintf("all other nodes answer, but none through the %s tunnel: UDP port %d is blocked at this node, or everywhere",
					r.Path, port),
				fmt.Sprintf("open UDP %d both ways in this node's security group and firewall; it looks the same if its address, "+
					"VNI, port or key is not what the others expect", port),
			}, tunnelled(r)
		}
		return Finding{
			fmt.Sprintf("node %s answers at %s but not through the %s tunnel: UDP port %d is blocked", p.Name, r.Endpoint, r.Path, port),
			fmt.Sprintf("open UDP %d both ways in security groups and host firewalls, and run doctor on %s; it looks the same with %s", port, p.Name, others),
		}, tunnelled(r)
	})
}

func checkPodRoutes(_ context.Context, f *facts) ([]Finding, error) {
	return f.routesIn(probe.Blocked, func(p status.Peer, r status.Route) (Finding, bool) {
		if r.Path == string(plan.External) {
			return Finding{
				fmt.Sprintf("node %s answers at %s but its pod range does not: the network's route to %s is missing", p.Name, r.Endpoint, r.PodCIDR),
				fmt.Sprintf("route %s via %s in the network (kubectl k3snet routes prints the whole table); if it is there, "+
					"check the route back to this node, and turn off source and destination checks", r.PodCIDR, r.Endpoint),
			}, true
		}
		return Finding{
			fmt.Sprintf("node %s answers at %s but its pod range %s does not: the network drops packets with pod addresses", p.Name, r.Endpoint, r.PodCIDR),
			"turn off the network's source and destination checks, or use backend auto or vxlan",
		}, !tunnelled(r)
	})
}

func checkPathMTU(_ context.Context, f *facts) ([]Finding, error) {
	return f.routesIn(probe.MTU, func(p status.Peer, r status.Route) (Finding, bool) {
		underlay := r.WorkingMTU + plan.Overhead(plan.Path(r.Path), r.Endpoint)
		return Finding{
			fmt.Sprintf("packets of %d bytes to %s on node %s are lost; the path's MTU for pods is %d", r.MTU, r.PodCIDR, p.Name, r.WorkingMTU),
			fmt.Sprintf("set underlayMTU to %d (or mtu to %d), or raise the MTU of the network between the nodes", underlay, r.WorkingMTU),
		}, true
	})
}

func (f *facts) peer(name string) status.Peer {
	if i, ok := slices.BinarySearchFunc(f.status.Peers, name, func(p status.Peer, name string) int { return strings.Compare(p.Name, name) }); ok {
		return f.status.Peers[i]
	}
	return status.Peer{}
}
