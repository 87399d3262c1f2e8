package daemon

import (
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"k3snet.io/k3snet/daemon/internal/status"
)

// This many repairs of one kind within the window mean that another program
// wants it otherwise.
const (
	fightRepairs = 20
	fightWindow  = 30 * time.Second
)

// repairs counts what was found changed and put back.
type repairs struct {
	mu     sync.Mutex
	totals map[string]uint64
	recent map[string][]time.Time
}

func (r *repairs) note(kind string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.totals == nil {
		r.totals, r.recent = map[string]uint64{}, map[string][]time.Time{}
	}
	r.totals[kind]++
	times := append(r.recent[kind], time.Now())
	r.recent[kind] = times[max(0, len(times)-fightRepairs):]
	if !fighting(r.recent[kind]) {
		slog.Info("repaired what something else had changed", "kind", kind)
	}
}

func fighting(times []time.Time) bool {
	return len(times) == fightRepairs && time.Since(times[0]) < fightWindow
}

func (r *repairs) counts() map[string]uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	counts := map[string]uint64{}
	maps.Copy(counts, r.totals)
	return counts
}

func (r *repairs) fights() (kinds []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for kind, times := range r.recent {
		// Dead leases are the runtime's doing, and many are no fight.
		if fighting(times) && kind != "lease" {
			kinds = append(kinds, kind)
		}
	}
	slices.Sort(kinds)
	return kinds
}

func (d *daemon) reportInterference() {
	var err error
	if kinds := d.repairs.fights(); len(kinds) > 0 {
		err = fmt.Errorf("another program keeps changing what k3snet sets up: %v", kinds)
	}
	d.report(status.Interference, err, degraded, "Look for another pod network, a network manager or a firewall manager on this node, and keep it off k3snet's links and rules. For annotations, look for a second host with this node's name")
}
