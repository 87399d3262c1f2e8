// Package loop runs the daemon: it gathers facts, makes the plan, and applies an
// ordered list of parts to it. It knows nothing of what any part does.
package loop

import (
	"context"
	"errors"
	"runtime/debug"
	"runtime/metrics"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

const (
	// PollEvery is the pace of the topic Poll.
	PollEvery  = 2 * time.Second
	auditEvery = time.Minute
	// Memory is given back when trimAfter bytes were allocated since the last time, and no pass has run for trimDelay.
	trimAfter, trimDelay = 8 << 20, 250 * time.Millisecond
	// exitGrace is for a part that is stuck where its context cannot reach it.
	exitGrace = 2 * time.Second
)

// Loop is safe to look at, through Plan, Parts and BusySince, while it runs.
type Loop struct {
	health  *status.Health
	runners []*runner
	queue   *queue
	// results has room for every part, so none ever waits for the loop.
	results chan result
	tasks   sync.WaitGroup
	fail    context.CancelCauseFunc
	shown   atomic.Pointer[plan.Plan]

	// facts.Last is the present plan.
	facts   plan.Facts
	planner plan.Planner
}

// fatal tells the loop's own reasons to end from the caller's.
type fatal struct{ error }

// New returns a loop that tells health how the parts fare.
func New(facts plan.Facts, entries []Entry, health *status.Health) *Loop {
	l := &Loop{health: health, facts: facts, queue: newQueue(), results: make(chan result, len(entries))}
	for _, e := range entries {
		l.runners = append(l.runners, &runner{Entry: e})
	}
	l.shown.Store(&plan.Plan{})
	return l
}

// Plan returns the plan as of the last pass.
func (l *Loop) Plan() *plan.Plan { return l.shown.Load() }

// Parts yields the parts in their order.
func (l *Loop) Parts(yield func(Part) bool) {
	for _, r := range l.runners {
		if !yield(r.Part) {
			return
		}
	}
}

// BusySince returns when the part began that has been at work the longest, or
// the present time.
func (l *Loop) BusySince() time.Time {
	earliest := time.Now()
	for _, r := range l.runners {
		if since := r.since.Load(); since != nil && since.Before(earliest) {
			earliest = *since
		}
	}
	return earliest
}

// Run keeps the node as planned until ctx ends, and leaves it so. It returns an
// error only for what waiting cannot mend.
func (l *Loop) Run(ctx context.Context) error {
	ctx, l.fail = context.WithCancelCause(ctx)
	defer l.stop()
	for _, early := range []bool{true, false} {
		if err := l.open(ctx, early); err != nil {
			return err
		}
	}
	l.serve(ctx)
	if cause, ok := errors.AsType[fatal](context.Cause(ctx)); ok {
		return cause.error
	}
	return nil
}

// open opens and watches the parts that are Early, or else the others.
func (l *Loop) open(ctx context.Context, early bool) error {
	for _, r := range l.runners {
		if part, ok := r.Part.(Opener); ok && r.Early == early {
			if err := part.Open(ctx, &l.facts); err != nil {
				return err
			}
		}
	}
	for _, r := range l.runners {
		if part, ok := r.Part.(Watcher); ok && r.Early == early {
			if err := part.Watch(ctx, Events{l, r}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *Loop) serve(ctx context.Context) {
	poll, audit, trim := time.NewTicker(PollEvery), time.NewTicker(auditEvery), time.NewTimer(time.Second)
	defer poll.Stop()
	defer audit.Stop()
	defer trim.Stop()
	var rested <-chan time.Time
	var trimmed uint64
	wake := l.queue.wake
	l.replan()
	l.queue.now(0)
	for ctx.Err() == nil {
		woken := false
		select {
		case <-ctx.Done():
			continue
		case <-trim.C:
			debug.FreeOSMemory()
			trimmed = allocated()
			continue
		case <-rested:
			wake = l.queue.wake
			continue
		case <-audit.C:
			l.queue.now(periodic)
			continue
		case <-poll.C:
			l.mark(Poll)
		case done := <-l.results:
			l.take(done)
		case <-wake:
			woken = true
			l.mark(l.queue.take())
		}

		start := time.Now()
		l.pass(ctx)
		took := time.Since(start)
		if allocated()-trimmed >= trimAfter {
			trim.Reset(trimDelay)
		}
		if woken {
			l.health.Passes.Observe(took.Seconds())
			// While a large cluster churns, let changes gather and leave the
			// processor to others half of the time.
			wake, rested = nil, time.After(min(took, 250*time.Millisecond))
		}
	}
}

// allocated returns how many bytes the process has allocated in its life.
func allocated() uint64 {
	sample := [1]metrics.Sample{{Name: "/gc/heap/allocs:bytes"}}
	metrics.Read(sample[:])
	return sample[0].Value.Uint64()
}

func (l *Loop) wake(r *runner) {
	r.woken.Store(true)
	l.queue.now(0)
}

func (l *Loop) mark(t Topic) {
	for _, r := range l.runners {
		if r.woken.Swap(false) || r.On&t != 0 {
			r.audit = true
		}
	}
}

// pass applies the parts that do not block, in order, until the plan stands
// still. Then it starts the others. Start, repair and every change come through here.
func (l *Loop) pass(ctx context.Context) {
	for moved := true; moved && ctx.Err() == nil; {
		moved = l.noteProgress()
		for _, r := range l.runners {
			if !r.Beside && ctx.Err() == nil && r.due(l.facts.Last) {
				l.take(r.begin(ctx, l.facts.Last)())
				moved = true
			}
		}
	}
	l.shown.Store(l.facts.Last)
	for _, r := range l.runners {
		if r.Beside && ctx.Err() == nil && r.due(l.facts.Last) {
			work := r.begin(ctx, l.facts.Last)
			go func() { l.results <- work() }()
		}
	}
}

func (l *Loop) replan() { l.facts.Last = l.planner.Make(l.facts) }

// take acts on what came of a part's work.
func (l *Loop) take(done result) {
	r, o := done.runner, done.outcome
	changed := r.end(done)
	for _, name := range changed {
		l.health.Conditions.Set(l.condition(name))
	}
	for _, kind := range o.Repaired {
		l.health.Repairs.Note(kind)
	}
	r.schedule(done, func() { l.wake(r) })
	for _, part := range o.Then {
		for _, other := range l.runners {
			other.audit = other.audit || other.Part == part
		}
	}
	if o.Learn != nil {
		o.Learn(&l.facts)
		l.replan()
	}
	if o.Fatal != nil {
		l.fail(fatal{o.Fatal})
	}
}

// stop waits for the watchers and the parts at work, and then stops all parts.
func (l *Loop) stop() {
	l.fail(nil)
	l.tasks.Wait()
	busy := func(r *runner) bool { return r.busy }
	grace := time.After(exitGrace)
	for patient := true; patient && slices.ContainsFunc(l.runners, busy); {
		select {
		case done := <-l.results:
			done.runner.busy = false
		case <-grace:
			patient = false
		}
	}
	for _, r := range l.runners {
		if r.timer != nil {
			r.timer.Stop()
		}
		if part, ok := r.Part.(Stopper); ok && !r.busy {
			part.Stop()
		}
	}
}
