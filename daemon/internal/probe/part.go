package probe

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/phrase"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/config"
)

// Part probes the planned peers, and reports on them.
type Part struct {
	loop.OwnsNothing
	Prober *Prober
	// Refused returns the kernel's reasons for the podCIDRs that it would not route.
	Refused func() map[netip.Prefix]error
	// Explain returns the cause, if this node is known to misroute a podCIDR.
	Explain func(netip.Prefix) (cause, fix string)

	// unannounced has the topics that change without any notification, and so are
	// raised when a peer begins to fail. Little else is read again: in a large
	// cluster, some peer is always failing.
	unannounced atomic.Uint32
	last        *plan.Network
	// flawed names the peers that the plan has a problem with.
	flawed map[string]bool
	// failing names, in order, those with a fault of any kind.
	failing atomic.Pointer[[]string]
}

// Failing returns the sorted names of the peers that fail or wait, and of those among before that are not known to work.
func (p *Part) Failing(n *plan.Network, before []string) []string {
	names := slices.DeleteFunc(slices.Clone(before), func(name string) bool {
		peer := n.Peer(name)
		return peer == nil || p.reaches(peer)
	})
	for _, peer := range n.Peers {
		if peer.Waiting {
			names = append(names, peer.Node.Name)
		}
	}
	if now := p.failing.Load(); now != nil {
		names = append(names, *now...)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func (p *Part) reaches(peer *plan.Peer) bool {
	return len(peer.Hops) > 0 && !slices.ContainsFunc(peer.Hops, func(h plan.Hop) bool { return !p.Prober.Verdict(h.CIDR).Carries() })
}

// ReachesAny reports whether the pods of some peer are known to be reached.
func (p *Part) ReachesAny(n *plan.Network) bool { return slices.ContainsFunc(n.Peers, p.reaches) }

// Watch runs the prober.
func (p *Part) Watch(ctx context.Context, e loop.Events) error {
	e.Go(func() error {
		p.Prober.Run(ctx, func(c Change) {
			e.Wake()
			if c.Fault {
				e.Raise(loop.Silence | loop.Topic(p.unannounced.Load()))
			}
		})
		return nil
	})
	return nil
}

// Apply looks only at the peers that something is wrong with.
func (p *Part) Apply(_ context.Context, pl *plan.Plan, audit bool) (o loop.Outcome) {
	n, refused := pl.Network, p.Refused()
	if p.last == nil {
		p.flawed = map[string]bool{}
		if n.Offer.Accepts(plan.WireGuard) {
			p.unannounced.Or(uint32(loop.Routes))
		}
		if n.Pods.Firewall == string(config.FirewallIPTables) {
			p.unannounced.Or(uint32(loop.Rules)) // for the ipsets
		}
	}
	for was, is := range plan.Changes(p.last, n) {
		if was.Node != nil {
			delete(p.flawed, was.Node.Name)
		}
		if is.Problem != nil || is.Duplicate != "" {
			p.flawed[is.Node.Name] = true
		}
	}
	p.last = n
	names := slices.AppendSeq(p.Prober.failing(), maps.Keys(p.flawed))
	for i := 0; i < len(n.Peers) && len(refused) > 0; i++ {
		if peer := n.Peers[i]; slices.ContainsFunc(peer.Hops, func(h plan.Hop) bool { return refused[h.CIDR] != nil }) {
			names = append(names, peer.Node.Name)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	p.failing.Store(&names)

	var skipped, silent summary
	for _, name := range names {
		planned := n.Peer(name)
		if planned == nil {
			continue // it has left since the last round of probes
		}
		switch peer := p.describe(n, planned, refused); {
		case peer.State == status.PeerSkipped:
			skipped.add(name, peer.Reason, peer.Advice)
		case peer.Duplicate != "":
			skipped.add(name, "it has the same address as node "+peer.Duplicate,
				"Give each node an address of its own, with --iface or the kubelet's --node-ip")
		case peer.Advice != "":
			silent.add(name, peer.Reason, peer.Advice)
		}
	}
	o.Checks = []loop.Check{skipped.check(status.Peers, len(n.Peers)), silent.check(status.PeerProbes, len(n.Peers))}
	if err := p.Prober.SetNetwork(n); err != nil {
		o.Checks[1] = loop.Check{Name: status.PeerProbes, Err: err, Advice: "Give the daemon the capability NET_RAW"}
	}
	if audit && n.Offer.Accepts(plan.Probed) {
		proven := p.Prober.Proven()
		o.Learn = func(f *plan.Facts) { f.Proven = proven }
	}
	return o
}

// describe does not blame a peer for what this node does.
func (p *Part) describe(n *plan.Network, peer *plan.Peer, refused map[netip.Prefix]error) status.Peer {
	out := p.Prober.Describe(n, peer, refused)
	for _, r := range out.Routes {
		if cause, fix := p.Explain(r.PodCIDR); cause != "" && out.State != string(OK) && out.State != status.PeerSkipped {
			out.Reason, out.Advice = cause, fix
		}
	}
	return out
}

// Stop leaves the prober with no peer.
func (p *Part) Stop() {
	p.last = nil
	_ = p.Prober.SetNetwork(&plan.Network{}) // it needs no socket
}

// summary names the first few peers with a fault.
type summary struct {
	count  int
	first  []string
	advice string
}

func (s *summary) add(name, reason, advice string) {
	s.count++
	if s.count <= phrase.Most {
		s.first, s.advice = append(s.first, "node "+name+": "+reason), cmp.Or(s.advice, advice)
	}
}

func (s *summary) check(name string, peers int) loop.Check {
	if s.count == 0 {
		return loop.Check{Name: name}
	}
	text := phrase.Clauses(s.first, s.count)
	if s.count == peers && peers > 1 {
		text = "all peers fail, so the cause is likely on this node: " + text
	}
	return loop.Check{Name: name, Err: errors.New(text), Advice: s.advice, Quiet: status.FewOfMany(s.count, peers)}
}

// Describe lists all peers.
func (p *Part) Describe(_ context.Context, n *plan.Network, s *status.Status) {
	refused := p.Refused()
	for _, peer := range n.Peers {
		s.Peers = append(s.Peers, p.describe(n, peer, refused))
	}
}

// maxNamed bounds a node's series of peer_unreachable, so that a cluster has none for each pair.
const maxNamed = 10

// Measure counts peers and probes, and names some peers that fail.
func (p *Part) Measure(_ context.Context, n *plan.Network, m status.Metrics) {
	refused, peers := p.Refused(), map[string][]string{}
	for _, peer := range n.Peers {
		state := p.Prober.Describe(n, peer, refused).State
		peers[state] = append(peers[state], peer.Node.Name)
	}
	for _, state := range status.PeerStates {
		m.Gauge("peers", "Other nodes, by state.", float64(len(peers[state])), "state", state)
	}
	// Dead nodes, which others report too, must not crowd out the rest. All nodes pick the same names.
	room := maxNamed
	for _, state := range []string{string(Blocked), string(MTU), string(Down), status.PeerSkipped} {
		for _, name := range peers[state][:min(room, len(peers[state]))] {
			m.Gauge("peer_unreachable", "Some of the other nodes whose pods cannot be reached.", 1, "peer", name, "state", state)
			room--
		}
	}
	probes := p.Prober.Counts()
	probes[Unknown] += probes[Deaf]
	for state, result := range map[State]string{OK: "ok", Unknown: "lost", Down: "down", Blocked: "blocked", MTU: "mtu"} {
		m.Counter("probes_total", "Probes of peers, by result.", probes[state], "result", result)
	}
}
