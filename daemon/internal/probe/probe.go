// Package probe checks with real packets that peers can be reached, and
// whether the underlay carries pod addresses. It works in rounds, each of which
// judges the answers to the last and sends a bounded number of new probes.
package probe

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// Rounds are most of an idle daemon's work, so they are longer while no peer is
// in doubt and no direct path needs proof.
const (
	briskRound = time.Second
	calmRound  = 2 * time.Second
)

// Prober is safe for concurrent use.
type Prober struct {
	mu      sync.Mutex
	network *plan.Network
	sockets [2]*socket
	token   uint64
	// pending holds what to do on the answer to each probe of this round.
	pending map[uint64]func()
	health  healthState
	direct  directState
}

// Change says what a round has found out.
type Change struct {
	// Verdicts is set if a fault began or ended; Fault if one began.
	Verdicts, Fault bool
	// Proven is set if a direct path was proven or lost.
	Proven bool
}

// New returns a Prober that knows of no peer.
func New() *Prober {
	return &Prober{
		token: rand.Uint64(), pending: map[uint64]func(){},
		health: healthState{targets: map[netip.Prefix]*target{}, suspects: map[netip.Prefix]*target{}, counts: map[State]uint64{}},
		direct: directState{paths: map[netip.Addr]*directPath{}},
	}
}

// SetNetwork gives the peers to probe from the next round on.
func (p *Prober) SetNetwork(n *plan.Network) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range inet.Families {
		if !n.Has(f) && !n.Offer.Local[f].IsValid() {
			continue
		}
		if err := p.listen(f); err != nil {
			return err
		}
		// Only a direct path's proof needs the peers' own probes. Otherwise
		// every ping to the node would wake the daemon for nothing.
		types := []byte{echoReply[f]}
		if n.Offer.Accepts(plan.Probed) {
			types = append(types, echoRequest[f])
		}
		if err := p.sockets[f].accept(types...); err != nil {
			return err
		}
	}
	p.network = n
	return nil
}

// listen opens a family's socket, once.
func (p *Prober) listen(f inet.Family) error {
	if p.sockets[f] != nil {
		return nil
	}
	s, err := open(f, echoReply[f])
	if err != nil {
		return err
	}
	p.sockets[f] = s
	go s.receive(p.received)
	return nil
}

// Run probes until ctx ends. changed must not block.
func (p *Prober) Run(ctx context.Context, changed func(Change)) {
	defer p.close()
	// A timer, not a ticker: after a stall, answers still get a whole round.
	timer := time.NewTimer(briskRound)
	defer timer.Stop()
	var seen *plan.Network
	for {
		select {
		case <-ctx.Done():
			return
		case <-timer.C:
		}
		var change Change
		p.mu.Lock()
		if p.network != seen {
			p.forgetTargets(seen, &change)
			p.followPaths(&change)
			seen = p.network
		}
		if seen != nil {
			clear(p.pending)
			p.healthRound(&change)
			p.directRound(&change)
		}
		length := briskRound
		if seen != nil && len(p.health.suspects)+len(p.direct.paths) == 0 {
			length = calmRound
		}
		p.mu.Unlock()
		if change != (Change{}) {
			changed(change)
		}
		timer.Reset(length)
	}
}

func (p *Prober) close() {
	// Closing waits for the reader, which may be waiting for the lock.
	p.mu.Lock()
	sockets := append(p.sockets[:], p.direct.sockets[:]...)
	p.mu.Unlock()
	for _, s := range sockets {
		s.close()
	}
}

func (p *Prober) send(s *socket, to netip.Addr, size int, kind byte, answered func()) {
	s.send(to, size, kind, p.expect(answered))
}

// expect returns the token of a new probe.
func (p *Prober) expect(answered func()) uint64 {
	p.token++
	p.pending[p.token] = answered
	return p.token
}

func (p *Prober) received(e echo) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if answered := p.pending[e.token]; e.reply && answered != nil {
		p.health.heard[inet.FamilyOf(e.from)] = true
		answered()
	}
	if path := p.direct.paths[e.from]; !e.reply && e.kind == kindDirect && path != nil {
		path.unheard = 0
	}
}
