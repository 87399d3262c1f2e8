// Package host reads the network that the node itself is on, and tells the loop
// when the kernel's links, addresses or routes change.
package host

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// Part keeps the fact Host current.
type Part struct {
	loop.OwnsNothing
	Config *config.Config
	Conn   *rtnl.Conn
	// Expects reports whether a route or neighbour notification agrees with the
	// plan, and whether it is about an entry of ours at all.
	Expects func(kernel.Message) (expected, ours bool)
	// Missed is called when notifications were lost.
	Missed func()

	// asked is the network whose peers were last looked up.
	asked *plan.Network
	// The ways to all peers were looked up at askedAll, and moved is set if they may have changed since.
	askedAll time.Time
	moved    atomic.Bool
	// ways has the Host's ToNodes.
	ways map[plan.HostRoute]bool
	// These tell the watcher which links and routes concern us.
	host atomic.Pointer[plan.Host]
	plan atomic.Pointer[plan.Plan]
	// interest is the watcher's own.
	interest interest
}

// Open fails without the rights that all later parts need.
func (*Part) Open(context.Context, *plan.Facts) error {
	if !kernel.HasNetAdmin() {
		return errors.New("the daemon needs the capabilities NET_ADMIN and NET_RAW; run it as root")
	}
	return nil
}

// trustWays is how long the ways to the peers are trusted with no notification. It is
// less than the time between periodic audits.
const trustWays = 45 * time.Second

// Apply reads the host when it may have changed. The way to each peer costs a lookup,
// so of those it asks only for the new ones, unless the others may have moved.
func (h *Part) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	h.plan.Store(p)
	n, last, known := cmp.Or(p.Proposed, p.Network), h.asked, h.host.Load()
	if !audit && (n == nil || n == last) {
		return o
	}
	r := &reader{conn: h.Conn, cfg: h.Config, ways: h.ways}
	askAll := n == nil || last == nil || last.Offer.Local != n.Offer.Local
	switch {
	case askAll || audit && (h.moved.Load() || time.Since(h.askedAll) > trustWays):
		h.moved.Store(false)
		h.askedAll = time.Now()
		r.readAll(n)
	case audit:
		r.readLinks(n)
		r.keepWaysToPeers(known)
		r.findWaysToPeers(last, n)
	default:
		r.follow(known, last, n)
	}
	o.Tried(status.Uplink, r.err, loop.Degraded, "")
	if h.asked, h.ways = n, r.ways; r.err != nil {
		h.asked = nil
		return o
	}
	if audit || askAll || len(r.host.ToNodes) != len(known.ToNodes) || len(r.host.Unrouted) != len(known.Unrouted) {
		host := r.host
		h.host.Store(&host)
		o.Learn = func(f *plan.Facts) { f.Host = &host }
	}
	return o
}
