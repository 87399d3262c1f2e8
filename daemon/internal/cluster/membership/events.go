package membership

import (
	"context"
	"log/slog"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// A fault becomes an Event once it has lasted, and again after a long while.
const (
	eventAfter = 15 * time.Second
	eventEvery = 30 * time.Minute
)

// Recorder turns lasting faults into Events on the Node.
type Recorder struct {
	loop.OwnsNothing
	Follower *Follower
	Health   *status.Health
	sent     map[string]time.Time
}

// Apply is polled. It sends nothing while the API is away.
func (r *Recorder) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	client := r.Follower.Client
	if !audit || client == nil || p.Name == "" || r.Follower.store.View().Err != nil {
		return o
	}
	if r.sent == nil {
		r.sent = map[string]time.Time{}
	}
	for _, c := range r.Health.Conditions.Faults() {
		if c.Quiet || time.Since(c.Since) < eventAfter || time.Since(r.sent[c.Name]) < eventEvery {
			continue
		}
		r.sent[c.Name] = time.Now()
		if err := cluster.Warn(ctx, client, p.Name, "K3snet"+c.Name, c.String()); err != nil && ctx.Err() == nil {
			slog.Warn("cannot record an Event", "error", err)
		}
	}
	return o
}
