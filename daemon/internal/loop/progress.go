package loop

import (
	"errors"
	"reflect"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// noteProgress makes the parts' results a fact, and reports whether that was news.
// The plan decides from this what happens next. Conditions decide nothing.
func (l *Loop) noteProgress() bool {
	progress := plan.Progress{Idle: true}
	n := l.facts.Last.Network
	if n != nil {
		progress.Term = n.Term
	}
	for step := range progress.Done {
		progress.Done[step] = n != nil
	}
	for _, r := range l.runners {
		applied := networkOf(r.applied)
		if applied == nil || applied.Term != progress.Term || r.waiting {
			progress.Done[r.Step] = false
		}
		if applied != nil || networkOf(r.given) != nil {
			progress.Idle = false
		}
		for _, c := range r.checks {
			switch {
			case c.Err == nil:
			case c.Severity == Unready:
				progress.Obstacles[r.Step] = append(progress.Obstacles[r.Step], c.condition().String())
			case c.Severity == Gap:
				progress.Gaps = append(progress.Gaps, c.condition().String())
			}
		}
	}
	progress.Done[plan.NoStep] = true
	if reflect.DeepEqual(progress, l.facts.Progress) {
		return false
	}
	l.facts.Progress = progress
	l.replan()
	return true
}

// condition joins all parts' checks of one name.
func (l *Loop) condition(name string) status.Condition {
	joined := Check{Name: name}
	for _, r := range l.runners {
		i := slices.IndexFunc(r.checks, func(c Check) bool { return c.Name == name && c.Err != nil })
		if i < 0 {
			continue
		}
		c := r.checks[i]
		if joined.Err == nil || c.Severity > joined.Severity {
			joined.Severity, joined.Advice, joined.Quiet = c.Severity, c.Advice, c.Quiet
		}
		joined.Err = errors.Join(joined.Err, c.Err)
	}
	return joined.condition()
}

func (c Check) condition() status.Condition {
	if c.Err == nil {
		return status.Condition{Name: c.Name, OK: true}
	}
	return status.Condition{
		Name: c.Name, Message: strings.ReplaceAll(c.Err.Error(), "\n", "; "), Advice: c.Advice, Unready: c.Severity == Unready, Quiet: c.Quiet,
	}
}
