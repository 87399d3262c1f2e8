// Package policy enforces NetworkPolicy and ClusterNetworkPolicy. It is a thin shell: source reads the API, verdict says what
// policies mean, compile turns them into entries, and tables writes those. The plugin's share is in internal/pods/fence.
package policy

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/source"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/fence"
	"k3snet.io/k3snet/pkg/config"
)

// Enforcer is the part that keeps the tables. Surveyor and Cutter are parts too, which work for it.
type Enforcer struct {
	Surveyor Surveyor
	Cutter   Cutter

	cfg    *config.Config
	client *kube.Client
	// life ends with the daemon, and session when the last policy goes.
	life       context.Context
	endSession context.CancelFunc
	events     loop.Events
	due        atomic.Uint32

	conn   nft.Conn
	writer tables.Writer
	door   door
	locals locals
	drops  drops
	// support is the kernel's, as of triedAt. foundTables says that an earlier daemon's were there then.
	support     tables.Support
	triedAt     time.Time
	foundTables bool
	// lastNetwork is what the world's ranges were taken from.
	lastNetwork *plan.Network
	// incomplete is set, since listingSince, while the lists that the policies need are.
	incomplete   atomic.Bool
	listingSince time.Time
	// kernel says what the tables hold, and syncedAt when all of that was last compared.
	kernel   holding
	syncedAt time.Time
	// settled is set once the node has been as the policies want.
	settled bool

	// mu guards what other goroutines read.
	mu       sync.Mutex
	source   *source.Source
	compiler *compile.Compiler
	// update is the source's last, less its Pods.
	update spec.Update
	world  *verdict.World
	// ports has the bridge's pods, as of the last pass that wrote them.
	ports []port
}

// holding is what is known of the kernel's tables.
type holding int

const (
	unknown holding = iota
	absent
	asCompiled
)

// chore is something that the next pass has to look at.
type chore uint32

const (
	// portsChanged calls for the records and the shared sets, surveyDue for the kernel's links and our rules too.
	portsChanged chore = 1 << iota
	surveyDue
	// tampered calls for all elements at once, and eventsLost at most once a minute: our own large writes cause that.
	tampered
	eventsLost
)

// New returns the part. It touches nothing, and client may be nil if only Owned is called.
func New(cfg *config.Config, client *kube.Client) *Enforcer {
	e := &Enforcer{cfg: cfg, client: client, compiler: compile.New()}
	e.Surveyor.enforcer, e.Cutter.enforcer = e, e
	return e
}

func (e *Enforcer) order(c chore) { e.due.Or(uint32(c)) }

// Apply takes up what has changed in the API and on the bridge. It changes nothing until the policies have been listed.
func (e *Enforcer) Apply(ctx context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	e.mu.Lock()
	if e.source == nil {
		e.source = source.New(e.client, p.Name, e.events.Wake)
		go e.source.Run(e.life)
	}
	last, u := e.update, e.source.Take()
	e.compiler.ChangePods(u.Pods)
	u.Pods = nil
	e.update = u
	e.mu.Unlock()

	var err error
	switch {
	case !u.Listed:
	case len(u.Policies) == 0 || !e.supported(p.Network):
		err = e.retire(ctx)
	default:
		if !slices.Equal(u.Policies, last.Policies) || !slices.Equal(u.Local, last.Local) {
			e.order(portsChanged)
		}
		e.followWorld(p.Network, last, u)
		var repaired bool
		// The plugin may remove an element just before we do.
		if repaired, err = e.enforce(ctx, p.Network, u); err != nil {
			repaired, err = e.enforce(ctx, p.Network, u)
		}
		o.RepairedIf(repaired, "policy")
	}
	if e.Cutter.pending() {
		o.Then = []loop.Part{&e.Cutter}
	}
	o.Waiting = !e.settled
	e.report(u, err, &o)
	return o
}

// supported asks the kernel when the first policy comes, and once a minute while it lacks something. Tables that exist are
// proof enough, and are never given up for a trial that has failed.
func (e *Enforcer) supported(n *plan.Network) bool {
	shape := tables.Shape{Bridge: n.Pods.Bridge, PodCIDRs: n.PodCIDRs, Audit: e.cfg.NetworkPolicyAudit, Multicast: e.cfg.Multicast}
	if e.triedAt.IsZero() || e.support != (tables.Support{}) && time.Since(e.triedAt) >= time.Minute {
		e.support, e.triedAt = tables.Try(&e.conn, shape), time.Now()
		if e.foundTables, _ = e.conn.Exists(fence.Verdicts); e.foundTables {
			e.support.Verdicts = nil
		}
	}
	shape.Silent = e.support.Log != nil
	if w := (tables.Writer{Conn: &e.conn, Shape: shape, NoFrames: e.support.Frames != nil}); !w.Equal(e.writer) {
		e.writer, e.kernel = w, unknown
	}
	return e.support.Verdicts == nil
}

// announce tells the plugin that there are policies, and begins to listen to it and to the log.
func (e *Enforcer) announce(notice fence.Notice) error {
	if e.endSession == nil {
		session, end := context.WithCancel(e.life)
		if err := e.listenToTables(session); err != nil {
			end()
			return err
		}
		e.endSession = end
		e.listenToDrops(session)
	}
	if err := e.door.open(e.events.Wake); err != nil {
		return err
	}
	_, err := notice.Write()
	return err
}

// retire leaves the node as if policy were off.
func (e *Enforcer) retire(ctx context.Context) error {
	if e.kernel == absent {
		return nil
	}
	e.Stop()
	_, err := loop.Remove(ctx, e)
	if e.settled, e.foundTables = true, false; err == nil {
		e.kernel = absent
	}
	return err
}

// Stop leaves the tables in force.
func (e *Enforcer) Stop() {
	if e.endSession != nil {
		e.endSession()
		e.endSession = nil
	}
	e.door.close()
	e.conn.Close()
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.source != nil {
		e.source.Want(spec.Scope{})
	}
	e.compiler.Set(compile.Input{World: &verdict.World{}}, spec.Scope{}, true)
	e.compiler.Changes()
	e.ports, e.locals, e.world, e.lastNetwork = nil, locals{}, nil, nil
	e.kernel, e.settled, e.listingSince, e.foundTables = unknown, false, time.Time{}, e.kernel == asCompiled
	e.incomplete.Store(false)
}

// Owned lists the tables before the notice, which tells the plugin to keep them right.
func (e *Enforcer) Owned(context.Context) ([]kernel.Item, error) {
	var conn nft.Conn
	defer conn.Close()
	items, err := tables.Owned(&conn)
	return slices.Concat(items, files.FileItem(layout.PolicyFile), files.FileItem(layout.PolicySocket)), err
}
