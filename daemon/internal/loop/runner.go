package loop

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// Failed work is tried again after firstRetry, doubling up to lastRetry.
const (
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// runner is what the loop keeps of a part. But for the atomic fields, only the
// loop's goroutine uses it.
type runner struct {
	Entry
	woken atomic.Bool
	since atomic.Pointer[time.Time]

	audit, busy bool
	// given is the plan of the latest call, and applied that of the latest to return.
	given, applied *plan.Plan
	checks         []Check
	waiting        bool

	timer      *time.Timer
	next       time.Time
	retryAfter time.Duration
}

type result struct {
	runner  *runner
	outcome Outcome
	audited bool
	stopped bool
}

func networkOf(p *plan.Plan) *plan.Network {
	if p == nil {
		return nil
	}
	return p.Network
}

// due reports whether the part has work with p, and is free to do it.
func (r *runner) due(p *plan.Plan) bool {
	switch {
	case r.busy:
		return false
	case r.Always:
		return r.audit || p != r.given
	}
	return p.Network != networkOf(r.given) || r.audit && p.Network != nil
}

// begin returns the part's work with p, for any goroutine to do.
func (r *runner) begin(ctx context.Context, p *plan.Plan) func() result {
	// A part that is new to the node or its podCIDRs knows nothing to trust.
	last := networkOf(r.given)
	fresh := r.given == nil || p.Network != nil && (last == nil || last.Term != p.Network.Term)
	done := result{runner: r, audited: r.audit || fresh, stopped: p.Network == nil && !r.Always}
	r.given, r.audit, r.busy = p, false, true
	return func() result {
		r.since.Store(new(time.Now()))
		defer r.since.Store(nil)
		if !done.stopped {
			done.outcome = r.Apply(ctx, p, done.audited)
		} else if part, ok := r.Part.(Stopper); ok {
			part.Stop()
		}
		return done
	}
}

// end records a result, and returns the names of the checks that it touches.
func (r *runner) end(done result) (names []string) {
	r.busy, r.applied, r.waiting = false, r.given, done.outcome.Waiting
	checks := done.outcome.Checks
	if done.stopped {
		for _, c := range r.checks {
			checks = append(checks, Check{Name: c.Name})
		}
	}
	for _, c := range checks {
		r.checks = append(slices.DeleteFunc(r.checks, func(old Check) bool { return old.Name == c.Name }), c)
		names = append(names, c.Name)
	}
	return names
}

// schedule arranges the audit that a result asks for. An earlier one stands.
func (r *runner) schedule(done result, wake func()) {
	o, now := done.outcome, time.Now()
	pending := r.next.After(now)
	after := o.Again
	switch {
	case o.Retry && !pending:
		r.retryAfter = min(max(2*r.retryAfter, firstRetry), lastRetry)
		after = r.retryAfter
	case o.Retry:
		after = max(r.retryAfter, firstRetry)
	case done.audited:
		r.retryAfter = 0
	}
	if after <= 0 || pending && r.next.Before(now.Add(after)) {
		return
	}
	if r.timer != nil {
		r.timer.Stop()
	}
	r.timer, r.next = time.AfterFunc(after, wake), now.Add(after)
}
