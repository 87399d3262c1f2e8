// Package policy enforces NetworkPolicy and ClusterNetworkPolicy. It is a thin shell: source reads the API, verdict says what
// policies mean, compile turns them into entries, and tables writes those. The plugin's share is in internal/pods/fence.
package policy

import (
	"context"
	"maps"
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

	conn    nft.Conn
	writer  tables.Writer
	support *tables.Support
	door    door
	locals  locals
	drops   drops
	// lastNetwork and world are what the ranges were last taken from, and the result.
	lastNetwork *plan.Network
	world       *verdict.World
	// stalled is set while the lists that the policies need are not complete.
	stalled bool
	// compiled is set once the compiler has the cluster's policies, and written while the kernel holds all its entries.
	compiled, written bool
	// settled is set once the node has been as the policies want, and retired while it has none.
	settled, retired bool
	syncedAt         time.Time

	// mu guards what other goroutines read.
	mu       sync.Mutex
	source   *source.Source
	compiler *compile.Compiler
	// update is the source's last, less its Pods.
	update spec.Update
	// ports has the bridge's pods, as of the last pass that wrote them.
	ports []port
}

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
	case len(u.Policies) == 0 || e.unsupported(p.Network):
		err = e.retire(ctx)
	default:
		if !slices.Equal(u.Policies, last.Policies) || !slices.Equal(u.Local, last.Local) {
			e.order(portsChanged)
		}
		e.followWorld(p.Network, last, u)
		// The plugin may remove an element just before we do.
		if err = e.enforce(ctx, p.Network, u, &o); err != nil {
			err = e.enforce(ctx, p.Network, u, &o)
		}
	}
	o.Waiting = !e.settled
	e.report(u, err, &o)
	return o
}

// unsupported asks the kernel when the first policy comes, and again only after a restart.
func (e *Enforcer) unsupported(n *plan.Network) bool {
	shape := tables.Shape{Bridge: n.Pods.Bridge, PodCIDRs: n.PodCIDRs, Audit: e.cfg.NetworkPolicyAudit}
	if e.support == nil {
		e.support = new(tables.Try(&e.conn, shape))
	}
	shape.Silent = e.support.Log != nil
	if shape.Bridge != e.writer.Bridge || !slices.Equal(shape.PodCIDRs, e.writer.PodCIDRs) {
		e.writer, e.written = tables.Writer{Conn: &e.conn, Shape: shape, NoFrames: e.support.Frames != nil}, false
	}
	return e.support.Verdicts != nil
}

// enforce is one pass. Its order is half of the agreement with the plugin: see fence.Admit.
func (e *Enforcer) enforce(ctx context.Context, n *plan.Network, u spec.Update, o *loop.Outcome) (err error) {
	e.retired = false
	if !u.Have.Local {
		e.source.Want(spec.Scope{Local: true})
		e.stalled = true
		return nil
	}
	knocked := e.door.take()
	due := chore(e.due.Swap(0))
	if due&eventsLost != 0 && time.Since(e.syncedAt) < time.Minute {
		due &^= eventsLost
		e.order(eventsLost)
	}
	wasWritten := e.written
	defer func() {
		if err != nil {
			e.written = false
		}
	}()
	if due&(tampered|eventsLost) != 0 {
		e.written = false
	}
	if e.written && due&surveyDue != 0 {
		if e.written, err = e.writer.Intact(); err != nil {
			return err
		}
	}

	var have fence.Content
	var notice fence.Notice
	local := due != 0 || len(knocked) > 0 || e.stalled || !e.written
	if local {
		notice = noticeOf(u, e.cfg.NetworkPolicyRouters)
		if err := e.announce(notice); err != nil {
			return err
		}
		if have, err = e.writer.ReadShared(); err != nil {
			return err
		}
		if err := e.locals.read(ctx, n.Pods, knocked, due&surveyDue != 0 || !e.written); err != nil {
			return err
		}
	}

	e.mu.Lock()
	var ports []port
	if local {
		ports = e.identify(u.Local, notice)
		need, taken := e.compiler.Set(inputOf(n, u, e.world, ports), u.Have)
		e.source.Want(need)
		e.stalled, e.compiled = !taken, e.compiled || taken
	}
	if !e.compiled {
		e.mu.Unlock()
		return nil
	}
	added, removed, narrowed := e.compiler.Changes()
	want := fence.Content{}
	if local {
		want = e.sharedContent(ports, notice, have)
	}
	if !e.written {
		maps.Copy(want, tables.Encode(e.compiler.Entries))
	}
	e.mu.Unlock()

	if e.written {
		change := tables.Change{Added: tables.Encode(slices.Values(added)), Removed: tables.Encode(slices.Values(removed))}
		if local {
			change.Compare(have, want)
		}
		err = e.writer.Write(change)
	} else {
		var changed bool
		changed, err = e.writer.Sync(have, want)
		o.RepairedIf(changed && wasWritten && len(added)+len(removed) == 0, "policy")
		e.syncedAt, narrowed = time.Now(), true
	}
	if err != nil {
		return err
	}
	e.written, e.settled = true, true
	if local {
		e.mu.Lock()
		e.ports = ports
		e.mu.Unlock()
		e.door.answer(func(veth string) bool { return !e.stalled && !e.locals.awaits(ports, veth) })
	}
	if narrowed || closesAny(have, want) {
		e.Cutter.request()
	}
	if e.Cutter.pending() {
		o.Then = []loop.Part{&e.Cutter}
	}
	return nil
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
	if e.retired {
		return nil
	}
	e.Stop()
	_, err := loop.Remove(ctx, e)
	e.retired, e.settled = err == nil, true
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
	e.compiler.Set(compile.Input{World: &verdict.World{}}, spec.Scope{Local: true})
	e.compiler.Changes()
	e.ports, e.locals, e.world, e.lastNetwork = nil, locals{}, nil, nil
	e.stalled, e.compiled, e.written, e.settled, e.retired = false, false, false, false, false
}

// Owned lists the tables before the notice, which tells the plugin to keep them right.
func (e *Enforcer) Owned(context.Context) ([]kernel.Item, error) {
	var conn nft.Conn
	defer conn.Close()
	items, err := tables.Owned(&conn)
	return slices.Concat(items, files.FileItem(layout.PolicyFile), files.FileItem(layout.PolicySocket)), err
}
