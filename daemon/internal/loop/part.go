package loop

import (
	"context"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/kernel"
)

// Part keeps one aspect of the node as the plan says, or reads one kind of fact.
// It may also be an Opener, a Watcher and a Stopper.
type Part interface {
	// Apply is called when the plan has changed, and with audit set when the node
	// may have. Without audit it trusts what it wrote last. It never runs twice at once.
	Apply(ctx context.Context, p *plan.Plan, audit bool) Outcome
	// Owned lists what the part has put on the node, in the order of removal. It
	// serves uninstall, rollback and a feature that is off, so it goes by marks
	// alone: it works with no plan, and without Open.
	Owned(ctx context.Context) ([]kernel.Item, error)
}

// Opener checks at start all that can be checked, and fills in the facts that
// never change. Its error ends the daemon before the node has been touched.
type Opener interface {
	Open(ctx context.Context, f *plan.Facts) error
}

// Watcher tells of changes. Watch returns once it misses none, and leaves the
// waiting to a function that it gives to Events.Go.
type Watcher interface {
	Watch(ctx context.Context, e Events) error
}

// Stopper ends what a part runs in this process, and forgets what it wrote. Stop
// is called at exit, and when the network goes unless the part is Always applied.
// Apply may follow.
type Stopper interface {
	Stop()
}

// Entry is a line in the list of parts.
type Entry struct {
	Part
	// On are the topics that call for an audit.
	On Topic
	// Step is the one that waits for the part.
	Step plan.Step
	// Beside is for a part that can block: on a lock, a program, a file or the API.
	// It runs on a goroutine of its own, after all that are not, with the latest plan.
	Beside bool
	// Always applies the part to plans that have no network too.
	Always bool
	// Early has the part watch while the others are opened. That must not touch the node.
	Early bool
	// Stays keeps what the part owns through a rollback.
	Stays bool
}

// Outcome is what came of an Apply.
type Outcome struct {
	// Checks replace the part's earlier ones of the same name.
	Checks []Check
	// Repaired has the kind of each thing that was found changed and put back.
	Repaired []string
	// Waiting holds up the part's step although nothing is wrong.
	Waiting bool
	// Retry asks for an audit soon, and later each time. Again asks for one after
	// just that long.
	Retry bool
	Again time.Duration
	// Then are other parts to audit now.
	Then []Part
	// Learn records facts. It runs on the loop, which then makes a new plan.
	Learn func(*plan.Facts)
	// Fatal ends the daemon.
	Fatal error
}

// Check is a part's word on a condition. Several parts may share one.
type Check struct {
	Name     string
	Err      error
	Severity Severity
	Advice   string
	// Quiet keeps a fault out of the Events, when many nodes would report it.
	Quiet bool
}

// Severity says what a fault holds up.
type Severity int

// The severities.
const (
	// Degraded holds up nothing.
	Degraded Severity = iota
	// Gap holds up the removal of flannel's rules.
	Gap
	// Unready keeps the node's pods from working, and holds up the part's step.
	Unready
)

// UnreadyIf returns Unready or else Degraded.
func UnreadyIf(unready bool) Severity {
	if unready {
		return Unready
	}
	return Degraded
}

// Found records a check of something that the part cannot mend.
func (o *Outcome) Found(name string, err error, s Severity, advice string) {
	o.Checks = append(o.Checks, Check{Name: name, Err: err, Severity: s, Advice: advice})
}

// Tried records a check of the part's own work, which is tried again if it failed.
func (o *Outcome) Tried(name string, err error, s Severity, advice string) {
	o.Found(name, err, s, advice)
	o.Retry = o.Retry || err != nil
}

// RepairedIf records a repair.
func (o *Outcome) RepairedIf(repaired bool, kind string) {
	if repaired {
		o.Repaired = append(o.Repaired, kind)
	}
}

// OwnsNothing is embedded by a part that leaves nothing on the node.
type OwnsNothing struct{}

// Owned returns nothing.
func (OwnsNothing) Owned(context.Context) ([]kernel.Item, error) { return nil, nil }
