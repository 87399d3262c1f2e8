// Package host reads the network that the node itself is on, and tells the loop
// when the kernel's links, addresses or routes change.
package host

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"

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

// Apply reads the host when it may have changed, and otherwise asks the way to new peers.
func (h *Part) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	h.plan.Store(p)
	n, last, known := cmp.Or(p.Proposed, p.Network), h.asked, h.host.Load()
	h.asked = n
	var host *plan.Host
	var err error
	switch {
	case audit, n != nil && (last == nil || last.Offer.Local != n.Offer.Local):
		host, err = Read(h.Conn, h.Config, n)
	case n != nil && n != last:
		host, err = follow(h.Conn, h.Config, known, last, n)
	default:
		return o
	}
	o.Tried(status.Uplink, err, loop.Degraded, "")
	if err == nil && host != known {
		h.host.Store(host)
		o.Learn = func(f *plan.Facts) { f.Host = host }
	}
	return o
}
