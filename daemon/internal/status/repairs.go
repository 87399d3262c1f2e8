package status

import (
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"
)

// This many repairs of one kind within the window mean that another program
// wants it otherwise.
const (
	fightRepairs = 20
	fightWindow  = 30 * time.Second
)

// Repairs counts what was found changed and put back.
type Repairs struct {
	mu     sync.Mutex
	totals map[string]uint64
	recent map[string][]time.Time
}

// Note counts one repair.
func (r *Repairs) Note(kind string) {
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

// Counts returns the totals by kind.
func (r *Repairs) Counts() map[string]uint64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	counts := map[string]uint64{}
	maps.Copy(counts, r.totals)
	return counts
}

// Fights returns the kinds that another program keeps undoing.
func (r *Repairs) Fights() (kinds []string) {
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
