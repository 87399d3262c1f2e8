package membership

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
)

// A fault becomes an Event once it has lasted, and again after a long while. One that
// has ended and come back waits less, or the last word would be that all is well.
const (
	eventAfter   = 15 * time.Second
	eventEvery   = 30 * time.Minute
	relapseEvery = 2 * time.Minute
	// settledAfter its start, a daemon has found again the faults that are still there.
	settledAfter = 15 * time.Second
)

// Recorder turns lasting faults, and their ends, into Events on the Node.
type Recorder struct {
	Follower *Follower
	Health   *status.Health

	started time.Time
	sent    map[string]time.Time
	// warned are the conditions whose last Event was a warning. Many a fault ends by a restart, so they are stored.
	warned []string
}

// Open reads what an earlier daemon has warned of.
func (r *Recorder) Open(context.Context, *plan.Facts) error {
	r.started, r.sent = time.Now(), map[string]time.Time{}
	files.ReadJSON(layout.WarnedFile, &r.warned)
	return nil
}

// Apply is polled. It sends nothing while the API is away.
func (r *Recorder) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	client := r.Follower.Client
	if !audit || client == nil || p.Name == "" || r.Follower.store.View().Err != nil {
		return o
	}
	var err error
	before, faults := slices.Clone(r.warned), r.Health.Conditions.Faults()
	for _, c := range faults {
		pause, known := relapseEvery, slices.Contains(r.warned, c.Name)
		if known {
			pause = eventEvery
		}
		if c.Quiet || time.Since(c.Since) < eventAfter || time.Since(r.sent[c.Name]) < pause {
			continue
		}
		r.sent[c.Name] = time.Now()
		failed := cluster.Record(ctx, client, p.Name, cluster.Warning, "K3snet"+c.Name, c.String())
		if err = errors.Join(err, failed); failed == nil && !known {
			r.warned = append(r.warned, c.Name)
		}
	}
	r.warned = slices.DeleteFunc(r.warned, func(name string) bool {
		lasts := slices.ContainsFunc(faults, func(c status.Condition) bool { return c.Name == name })
		if lasts || time.Since(r.started) < settledAfter {
			return false
		}
		err = errors.Join(err, cluster.Record(ctx, client, p.Name, cluster.Normal, "K3snet"+name+"Recovered", name+": in order now"))
		return true
	})
	if !slices.Equal(before, r.warned) {
		err = errors.Join(err, r.store())
	}
	if err != nil && ctx.Err() == nil {
		slog.Warn("cannot record an Event", "error", err)
	}
	return o
}

func (r *Recorder) store() error {
	if len(r.warned) == 0 {
		return files.Remove(layout.WarnedFile)
	}
	return files.WriteJSON(layout.WarnedFile, r.warned)
}

// Owned lists the file of warnings.
func (*Recorder) Owned(context.Context) ([]kernel.Item, error) {
	return files.FileItem(layout.WarnedFile), nil
}
