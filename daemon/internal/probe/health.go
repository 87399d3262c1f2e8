package probe

import (
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// Each round visits at most perRound podCIDRs in turn, and as many again that
// have lost a probe.
const (
	perRound = 5
	// restRounds lie between two visits to a podCIDR that answers.
	restRounds = 3
	// lossesToFault are lost in a row before a fault is declared.
	lossesToFault = 4
	// sizesPerRound are tried in the search for the largest packet that passes.
	sizesPerRound = 7
)

// State is what probes say of a podCIDR.
type State string

// The states.
const (
	Unknown State = "unknown"
	OK      State = "ok"
	// Down: not even the node's own address answers.
	Down State = "down"
	// Blocked: the node answers, but not over the path that pods take.
	Blocked State = "blocked"
	// MTU: small packets pass and large ones do not.
	MTU State = "mtu"
	// Deaf: the node answers TCP over the path that pods take, but no ping.
	Deaf State = "deaf"
	// Silent stands for Down while no peer has ever answered in that IP family.
	// A firewall that passes only pod traffic looks the same.
	Silent State = "silent"
)

// Verdict is a State, and for MTU the largest packet that passes.
type Verdict struct {
	State State
	MTU   int
}

// Fault reports whether something is known to be wrong.
func (v Verdict) Fault() bool { return v.State == Down || v.State == Blocked || v.State == MTU }

// Carries reports whether the pods' path is known to carry packets, if only small ones.
func (v Verdict) Carries() bool { return v.State == OK || v.State == MTU || v.State == Deaf }

// Shown returns the state for people, to whom what was not measured is unknown.
func (v Verdict) Shown() string {
	if v.State == Deaf || v.State == Silent {
		return string(Unknown)
	}
	return string(v.State)
}

type healthState struct {
	round   int
	cursor  int
	targets map[netip.Prefix]*target
	// suspects lost their last probe; probed await this round's answers.
	suspects map[netip.Prefix]*target
	probed   []*target
	counts   map[State]uint64
	// heard is set for a family once any peer has answered in it.
	heard [2]bool
}

type target struct {
	peer    string
	hop     plan.Hop
	inner   netip.Addr
	verdict Verdict
	visited int
	losses  int
	// last is what the latest losses looked like.
	last State

	// This round's answers: the node's, and over the pod path a knock's and the largest ping's.
	nodeUp, knocked bool
	largest         int
	// pinged is set if the node's own answer was to a ping.
	pinged bool
	// In the search for the MTU, passes is the largest size that was answered and
	// fails the smallest above it that was not. tried are this round's sizes.
	passes, fails int
	tried         []int
}

// inner returns an address of the peer that is reached as its pods are.
func inner(peer *plan.Node, h plan.Hop) netip.Addr {
	switch {
	case h.Path == plan.VXLAN || h.Path == plan.WireGuard:
		return h.CIDR.Addr()
	case peer.Offer == nil || peer.Offer.Flannel:
		return h.Endpoint // such a node has no bridge until its first pod
	}
	return h.CIDR.Addr().Next()
}

// forgetTargets drops what is known of hops that have gone or changed.
func (p *Prober) forgetTargets(last *plan.Network, change *Change) {
	h := &p.health
	for was, is := range plan.Changes(last, p.network) {
		for _, hop := range was.Hops {
			t := h.targets[hop.CIDR]
			if t == nil || slices.Contains(is.Hops, hop) && t.inner == inner(is.Node, hop) {
				continue
			}
			change.Verdicts = change.Verdicts || t.verdict.Fault()
			delete(h.targets, hop.CIDR)
			delete(h.suspects, hop.CIDR)
		}
	}
}

func (p *Prober) healthRound(change *Change) {
	h := &p.health
	for _, t := range h.probed {
		if h.targets[t.hop.CIDR] != t {
			continue
		}
		before := t.verdict
		h.counts[t.judge()]++
		if t.losses == 0 {
			delete(h.suspects, t.hop.CIDR)
		} else {
			h.suspects[t.hop.CIDR] = t
		}
		if t.verdict != before && (t.verdict.Fault() || before.Fault()) {
			change.Verdicts, change.Fault = true, change.Fault || t.verdict.Fault()
		}
	}
	h.round++
	h.probed = h.probed[:0]

	for _, t := range h.suspects { // in random order, so each gets its turn
		if len(h.probed) == perRound {
			break
		}
		p.visit(t)
	}
	peers, limit := p.network.Peers, len(h.probed)+perRound
	for range min(len(peers), 20*perRound) {
		if len(h.probed) >= limit {
			break
		}
		h.cursor = (h.cursor + 1) % len(peers)
		node := peers[h.cursor].Node
		for _, hop := range peers[h.cursor].Hops {
			t := h.targets[hop.CIDR]
			if t == nil {
				t = &target{peer: node.Name, hop: hop, inner: inner(node, hop), verdict: Verdict{State: Unknown}, visited: -restRounds}
				h.targets[hop.CIDR] = t
			}
			if t.inner.IsValid() && h.round-t.visited >= restRounds {
				p.visit(t)
			}
		}
	}
}

// visit sends one full-size probe, and more only after a loss.
func (p *Prober) visit(t *target) {
	p.health.probed = append(p.health.probed, t)
	t.visited, t.nodeUp, t.pinged, t.knocked, t.largest = p.health.round, false, false, false, 0
	f := inet.FamilyOf(t.inner)
	t.tried = append(t.tried[:0], t.hop.MTU)
	if t.losses > 0 {
		t.tried = append(t.tried, smallest(f))
		if e := t.hop.Endpoint; e.IsValid() {
			p.send(p.sockets[inet.FamilyOf(e)], e, 0, kindHealth, func() { t.nodeUp, t.pinged = true, true })
		}
	}
	if t.losses > 0 && t.last != MTU {
		p.knock(netip.Addr{}, t.inner, func() { t.knocked = true })
		p.knock(netip.Addr{}, t.hop.Endpoint, func() { t.nodeUp = true })
		if own := inet.First(p.network.PodCIDRs, f); own.IsValid() && t.hop.Path.Untunnelled() {
			// A routing rule for the node's own address may lead elsewhere than the pods' route.
			p.knock(own.Addr().Next(), t.inner, func() { t.knocked = true })
		}
	}
	if t.last == MTU {
		t.tried = append(t.tried, t.passes, t.fails)
		for i, step := 1, max(1, (t.fails-t.passes+sizesPerRound)/(sizesPerRound+1)); t.passes+i*step < t.fails; i++ {
			t.tried = append(t.tried, t.passes+i*step)
		}
	}
	for _, size := range t.tried {
		p.send(p.sockets[f], t.inner, size, kindHealth, func() { t.largest = max(t.largest, size) })
	}
}

// judge takes in a round's answers and returns what they looked like.
func (t *target) judge() State {
	now := Down
	switch {
	case t.largest >= t.hop.MTU:
		t.losses, t.last, t.verdict = 0, OK, Verdict{State: OK}
		return OK
	case t.losses == 0:
		t.losses = 1
		return Unknown // only the full size was tried
	case t.largest > 0:
		now = MTU
		t.passes, t.fails = t.largest, t.hop.MTU
		for _, size := range t.tried {
			if size > t.passes {
				t.fails = min(t.fails, size)
			}
		}
	case t.knocked && (!t.pinged || !t.hop.Path.Untunnelled()): // else a router may have refused
		now = Deaf
	case t.nodeUp:
		now = Blocked
	}
	t.losses++
	if now != t.last {
		t.losses = 2
	}
	t.last = now
	switch {
	case t.losses < lossesToFault:
	case now != MTU:
		t.verdict = Verdict{State: now}
	case t.fails == t.passes+1:
		t.verdict = Verdict{MTU, t.passes}
	}
	return now
}

// Verdict returns what is known of a podCIDR.
func (p *Prober) Verdict(cidr netip.Prefix) Verdict {
	p.mu.Lock()
	defer p.mu.Unlock()
	if t := p.health.targets[cidr]; t != nil {
		return p.verdictOn(t)
	}
	return Verdict{State: Unknown}
}

// Absent reports whether a podCIDR's node has stopped answering, or never did.
func (p *Prober) Absent(cidr netip.Prefix) bool {
	state := p.Verdict(cidr).State
	return state == Down || state == Silent
}

func (p *Prober) verdictOn(t *target) Verdict {
	heard := func(a netip.Addr) bool { return a.IsValid() && p.health.heard[inet.FamilyOf(a)] }
	if t.verdict.State == Down && !heard(t.inner) && !heard(t.hop.Endpoint) {
		return Verdict{State: Silent}
	}
	return t.verdict
}

// failing names the peers with a fault, some of them twice.
func (p *Prober) failing() (names []string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range p.health.suspects {
		if t.verdict.Fault() {
			names = append(names, t.peer)
		}
	}
	return names
}

// Counts returns how many visits have looked like each state.
func (p *Prober) Counts() map[State]uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	return maps.Clone(p.health.counts)
}
