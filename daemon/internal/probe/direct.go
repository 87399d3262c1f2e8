package probe

import (
	"net/netip"

	"k3snet.io/k3snet/internal/inet"
)

// Both ends of a pair send an echo each round, from their gateway address to
// the other's and out of the uplink. An answer proves the way there, by
// whichever path it returns; hearing the peer's echo proves the way back.
const (
	// roundsToProve must go well in a row. The number doubles with each loss
	// of the path, up to maxRoundsToProve, so that a poor link does not flap.
	roundsToProve    = 3
	maxRoundsToProve = 400
	// fullEvery is how often a proven path gets a full-sized echo while all is well.
	// A path in any doubt gets no other, since it may lose only those.
	fullEvery = 4
	// roundsToLose in a row without an answer, or without the peer's echo, end
	// the direct path.
	roundsToLose = 3
)

type directState struct {
	// paths are by the peer's gateway address.
	paths   map[netip.Addr]*directPath
	sockets [2]*socket
	pinned  [2]pin
}

type pin struct {
	source netip.Addr
	link   int
}

type directPath struct {
	cidr    netip.Prefix
	gateway netip.Addr
	link    int
	mtu     int
	proven  bool
	// unanswered and unheard count rounds since each last happened.
	unanswered, unheard int
	good, needed        int
}

func (p *Prober) followPaths(change *Change) {
	old := p.direct.paths
	p.direct.paths = map[netip.Addr]*directPath{}
	for _, peer := range p.network.Probed {
		for _, h := range peer.Hops {
			if !h.Probe {
				continue
			}
			to := h.CIDR.Addr().Next()
			path := old[to]
			if path != nil && path.cidr == h.CIDR && path.gateway == h.Gateway && path.link == h.Link {
				delete(old, to)
			} else {
				path = &directPath{cidr: h.CIDR, gateway: h.Gateway, link: h.Link, unanswered: roundsToLose, unheard: roundsToLose, needed: roundsToProve}
			}
			path.mtu, p.direct.paths[to] = h.MTU, path
		}
	}
	for _, gone := range old {
		change.Proven = change.Proven || gone.proven
	}
}

func (p *Prober) directRound(change *Change) {
	for to, path := range p.direct.paths {
		change.Proven = path.judge() || change.Proven
		f := inet.FamilyOf(to)
		from := p.directSocket(f, pin{inet.First(p.network.PodCIDRs, f).Addr().Next(), path.link})
		size := path.mtu
		if path.proven && path.unanswered <= 1 && p.health.round%fullEvery != 0 {
			size = 0
		}
		p.send(from, to, size, kindDirect, func() { path.unanswered = 0 })
	}
}

// directSocket returns nil while the gateway address is missing.
func (p *Prober) directSocket(f inet.Family, want pin) *socket {
	d := &p.direct
	if d.pinned[f] == want {
		return d.sockets[f]
	}
	d.sockets[f].close()
	d.sockets[f], d.pinned[f] = nil, pin{}
	s, err := open(f)
	if err != nil || s.pin(want.source, want.link) != nil {
		s.close()
		return nil
	}
	d.sockets[f], d.pinned[f] = s, want
	return s
}

// judge ends a round, and reports whether the path was proven or lost.
func (d *directPath) judge() bool {
	was := d.proven
	// The peer's rounds drift against ours, so one may pass without its echo.
	d.good++
	if d.unanswered > 0 || d.unheard > 1 {
		d.good = 0
	}
	switch {
	case d.proven && max(d.unanswered, d.unheard) >= roundsToLose:
		d.proven, d.needed = false, min(2*d.needed, maxRoundsToProve)
	case d.good >= 2*maxRoundsToProve:
		d.needed = roundsToProve
	case d.good >= d.needed:
		d.proven = true
	}
	d.unanswered++
	d.unheard++
	return d.proven != was
}

// Proven returns the podCIDRs whose direct path works both ways.
func (p *Prober) Proven() map[netip.Prefix]bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	proven := map[netip.Prefix]bool{}
	for _, path := range p.direct.paths {
		if path.proven {
			proven[path.cidr] = true
		}
	}
	return proven
}
