package loop

import (
	"context"
	"errors"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel"
)

// Owned lists what the parts own. What was set up last is removed first, so that
// no pod starts on half a network.
func Owned(ctx context.Context, entries []Entry) (items []kernel.Item, err error) {
	for _, e := range slices.Backward(entries) {
		some, failed := e.Owned(ctx)
		items, err = append(items, some...), errors.Join(err, failed)
	}
	return items, err
}

// Remove removes what a part owns, and lists it.
func Remove(ctx context.Context, part Part) (removed []string, err error) {
	items, err := part.Owned(ctx)
	return kernel.Names(items), errors.Join(err, kernel.Remove(items))
}

// Feature returns e if the feature is on. Otherwise it returns an entry that only
// removes what e has left, and has the named condition only if that fails.
func Feature(on bool, condition string, e Entry) Entry {
	if on {
		return e
	}
	return Entry{Part: &leftovers{part: e.Part, condition: condition}, Beside: true, Step: e.Step, Stays: e.Stays}
}

type leftovers struct {
	part      Part
	condition string
	failed    bool
}

func (l *leftovers) Apply(ctx context.Context, _ *plan.Plan, audit bool) (o Outcome) {
	if !audit {
		return o
	}
	_, err := Remove(ctx, l.part)
	if err != nil || l.failed {
		o.Tried(l.condition, err, Degraded, "It is off, but not all that it changed could be restored")
	}
	l.failed = err != nil
	return o
}

func (l *leftovers) Owned(ctx context.Context) ([]kernel.Item, error) { return l.part.Owned(ctx) }
