package daemon

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// After a patch, the next waits this long: for the watch to bring the result,
// and to bound a fight with whoever else writes the annotations.
const (
	afterPatch  = 500 * time.Millisecond
	afterRefuse = 2 * time.Second
)

// publisher sends patches beside the loop, which an API outage must not stall.
type publisher struct {
	busy atomic.Bool
	// failure is that of the last patch.
	failure atomic.Pointer[error]
	// done is set once the Node has said all that it should.
	done bool
	// sent is the offer in the last patch.
	sent *plan.Offer
}

func (d *daemon) publish(ctx context.Context) {
	pub := &d.publisher
	if d.client == nil {
		pub.done = true
		return
	}
	// Peers must not be told of a node that cannot take their traffic.
	local := func(c status.Condition) bool { return c.Name != status.Published && c.Name != status.CNIConfig }
	if d.withheld || slices.ContainsFunc(d.conditions.Faults(true), local) && !pub.done {
		return
	}
	patch := cluster.Publish(d.self, &d.plan.Offer, d.cfg.AnnotationPrefix, d.cfg.SetNetworkUnavailable)
	if patch == nil {
		pub.done = true
		pub.failure.Store(nil)
		d.conditions.Clear(status.Published)
		return
	}
	if failure := pub.failure.Load(); failure != nil {
		advice := "Peers do not learn this node's present address until the API server answers"
		if kube.Refused(*failure) {
			advice = rbacAdvice
		}
		d.report(status.Published, fmt.Errorf("writing this node's annotations: %w", *failure), severity(!pub.done || kube.Refused(*failure)), advice)
	}
	if pub.busy.Swap(true) {
		return
	}
	if pub.done && pub.failure.Load() == nil && reflect.DeepEqual(pub.sent, &d.plan.Offer) {
		// Perhaps a second host has this node's name.
		d.repairs.note("annotation")
	}
	pub.sent = new(d.plan.Offer)
	d.tasks.Go(func() {
		wait := afterPatch
		pub.failure.Store(nil)
		if err := patch.Send(ctx, d.client); err != nil {
			wait = afterRefuse
			pub.failure.Store(&err)
			d.queue.now(checkFiles)
		}
		time.AfterFunc(wait, func() {
			pub.busy.Store(false)
			d.queue.now(checkFiles)
		})
	})
}

// A fault becomes an Event once it has lasted, and again after a long while.
const (
	eventAfter = 15 * time.Second
	eventEvery = 30 * time.Minute
)

func (d *daemon) sendEvents(ctx context.Context) {
	if d.client == nil || d.store.View().Err != nil {
		return
	}
	for _, c := range d.conditions.Faults(false) {
		if last, sent := d.events[c.Name]; c.Quiet || time.Since(c.Since) < eventAfter || sent && time.Since(last) < eventEvery {
			continue
		}
		d.events[c.Name] = time.Now()
		d.tasks.Go(func() {
			if err := cluster.Warn(ctx, d.client, d.name, "K3snet"+c.Name, c.String()); err != nil && ctx.Err() == nil {
				slog.Warn("cannot record an Event", "error", err)
			}
		})
	}
}
