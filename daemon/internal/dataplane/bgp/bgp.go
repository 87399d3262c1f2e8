// Package bgp announces the node's podCIDRs to routers. It learns nothing and listens on no port, so it takes only the
// messages from gobgp, and not the server with its tables.
package bgp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/pkg/config"
)

// Speaker keeps a session with each planned router. At exit they just close, which routers take for a restart.
type Speaker struct {
	loop.OwnsNothing
	Config config.BGP

	life context.Context
	wake func()

	mu       sync.Mutex
	sessions map[plan.Router]*session
}

// Open refuses a password that cannot be used.
func (s *Speaker) Open(context.Context, *plan.Facts) error {
	if _, err := readPassword(s.Config.PasswordFile); err != nil {
		return fmt.Errorf("%w: %w", plan.ErrMisconfigured, err)
	}
	return nil
}

// Watch keeps what the sessions need.
func (s *Speaker) Watch(ctx context.Context, e loop.Events) error {
	s.life, s.wake, s.sessions = ctx, e.Wake, map[plan.Router]*session{}
	return nil
}

// Apply never waits for a router.
func (s *Speaker) Apply(_ context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	want := p.BGP
	if want == nil {
		want = &plan.BGP{}
	}
	s.mu.Lock()
	for router, running := range s.sessions {
		if !slices.Contains(want.Routers, router) {
			running.end(errDismissed)
			delete(s.sessions, router)
		}
	}
	for _, router := range want.Routers {
		running := s.sessions[router]
		if running == nil {
			ctx, end := context.WithCancelCause(s.life)
			running = &session{cfg: s.Config, router: router, replanned: make(chan struct{}, 1), end: end, changed: s.wake}
			running.plan.Store(want)
			s.sessions[router] = running
			go running.run(ctx)
		}
		if running.plan.Swap(want) != want {
			notify(running.replanned)
		}
	}
	s.mu.Unlock()
	o.Found(status.BGP, s.faults(want), loop.Degraded, "Compare the bgp settings with the router's neighbour for this node")
	return o
}

func (s *Speaker) faults(want *plan.BGP) error {
	errs, allUp := []error{want.Problem}, true
	var announced []netip.Prefix
	for _, session := range s.list() {
		allUp, announced = allUp && session.Established, append(announced, session.Announced...)
		if session.Reason != "" {
			errs = append(errs, fmt.Errorf("peer %s: %s", session.Peer, session.Reason))
		}
	}
	for _, r := range want.Ranges {
		if allUp && len(want.Routers) > 0 && !slices.Contains(announced, r) {
			errs = append(errs, fmt.Errorf("%s is not announced: no router takes its IP family, or the node has no such address towards it", r))
		}
	}
	return errors.Join(errs...)
}

func (s *Speaker) list() (list []status.BGPSession) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, router := range slices.SortedFunc(maps.Keys(s.sessions), func(a, b plan.Router) int { return a.Address.Compare(b.Address) }) {
		state := s.sessions[router].get()
		out := status.BGPSession{
			Peer: router.Address, ASN: router.Peer.ASN, Local: state.local, Established: state.established, Since: state.since,
			Graceful: state.graceful && s.Config.RestartTime > 0, Announced: append([]netip.Prefix{}, state.announced...),
		}
		if state.failure != nil {
			out.Reason = state.failure.Error()
		}
		list = append(list, out)
	}
	return list
}

// Describe adds the sessions.
func (s *Speaker) Describe(_ context.Context, _ *plan.Network, out *status.Status) {
	out.BGP = s.list()
}

// Measure does the same.
func (s *Speaker) Measure(_ context.Context, _ *plan.Network, m status.Metrics) {
	for _, session := range s.list() {
		up, peer := map[bool]float64{true: 1}[session.Established], session.Peer.String()
		m.Gauge("bgp_session_up", "Whether the BGP session is established.", up, "peer", peer)
		m.Gauge("bgp_announced_ranges", "Ranges that the router has been given.", float64(len(session.Announced)), "peer", peer)
	}
}
