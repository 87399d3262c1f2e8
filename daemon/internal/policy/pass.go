package policy

import (
	"context"
	"maps"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/compile"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/fence"
)

// listGrace is how long a change waits for the Pods that it needs to be listed. After that it is enforced, with those as
// strangers. It is shorter than an ADD's wait, so that the cluster's first policy is in force before a pod starts.
const listGrace = fence.Patience / 2

// A pass reads, compiles and writes, in that order. That is half of the agreement with the plugin: see fence.Admit.
type pass struct {
	*Enforcer
	network *plan.Network
	api     spec.Update
	// whole is set if every element is to be compared with the kernel, and local if more than remote Pods may have changed.
	whole, local bool

	notice         fence.Notice
	have, want     fence.Content
	decided        []port
	added, removed []compile.Entry
	narrowed       bool
}

// enforce reports whether it has undone someone else's change.
func (e *Enforcer) enforce(ctx context.Context, n *plan.Network, u spec.Update) (repaired bool, err error) {
	trusted := e.kernel == asCompiled
	p := &pass{Enforcer: e, network: n, api: u, whole: !trusted}
	if !u.Have.Local {
		e.kernel = unknown
		return false, p.awaitLocalPods()
	}
	if err = p.read(ctx); err == nil && p.compile() {
		repaired, err = p.write()
	} else {
		e.kernel = unknown
	}
	return repaired && trusted, err
}

// awaitLocalPods has new pods wait for the cluster's first policy. A notice that is there already is better informed.
func (p *pass) awaitLocalPods() error {
	p.source.Want(spec.Scope{Local: true})
	p.await(true)
	if files.Exists(layout.PolicyFile) {
		return nil
	}
	return p.announce(noticeOf(p.api, p.cfg.NetworkPolicyRouters))
}

func (p *pass) await(listing bool) {
	p.incomplete.Store(listing)
	if !listing {
		p.listingSince = time.Time{}
	} else if p.listingSince.IsZero() {
		p.listingSince = time.Now()
	}
}

func (p *pass) read(ctx context.Context) (err error) {
	knocked, due := p.door.take(), chore(p.due.Swap(0))
	if due&eventsLost != 0 && time.Since(p.syncedAt) < time.Minute {
		due &^= eventsLost
		p.order(eventsLost)
	}
	p.whole = p.whole || due&(tampered|eventsLost) != 0
	if !p.whole && due&surveyDue != 0 {
		intact, err := p.writer.Intact()
		if err != nil {
			return err
		}
		p.whole = !intact
	}
	if p.local = p.whole || due != 0 || len(knocked) > 0 || p.incomplete.Load(); !p.local {
		return nil
	}
	p.notice = noticeOf(p.api, p.cfg.NetworkPolicyRouters)
	if err := p.announce(p.notice); err != nil {
		return err
	}
	if p.have, err = p.writer.ReadShared(); err != nil {
		return err
	}
	return p.locals.read(ctx, p.network.Pods, knocked, p.whole || due&surveyDue != 0)
}

// compile reports false while there is nothing to write yet.
func (p *pass) compile() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	compiled := func() bool { return len(p.compiler.Input().Policies) > 0 }
	if p.local {
		// An earlier daemon's tables know more than incomplete lists.
		inherited := !compiled() && p.foundTables
		impatient := !inherited && p.incomplete.Load() && time.Since(p.listingSince) >= listGrace
		p.decided = p.identify(p.api.Local, p.notice)
		need := p.compiler.Set(inputOf(p.network, p.api, p.world, p.decided), p.api.Have, impatient)
		p.source.Want(need)
		complete := p.api.Have.Covers(need)
		p.narrowed = complete && p.incomplete.Load() // strangers were spared so far
		p.await(!complete)
	}
	if !compiled() {
		return false
	}
	var narrowed bool
	p.added, p.removed, narrowed = p.compiler.Changes()
	p.narrowed, p.want = p.narrowed || narrowed, fence.Content{}
	if p.local {
		p.want = p.sharedContent(p.decided, p.notice, p.have)
	}
	if p.whole {
		maps.Copy(p.want, tables.Encode(p.compiler.Entries))
	}
	return true
}

func (p *pass) write() (repaired bool, err error) {
	p.kernel = unknown
	if p.whole {
		repaired, err = p.writer.Sync(p.have, p.want)
		p.syncedAt = time.Now()
	} else {
		change := tables.Change{Added: tables.Encode(slices.Values(p.added)), Removed: tables.Encode(slices.Values(p.removed))}
		if p.local {
			change.Compare(p.have, p.want)
		}
		err = p.writer.Write(change)
	}
	if err != nil {
		return false, err
	}
	p.kernel, p.settled = asCompiled, true
	if p.local {
		p.mu.Lock()
		p.ports = p.decided
		p.mu.Unlock()
		p.door.answer(func(veth string) bool { return !p.incomplete.Load() && !p.locals.awaits(p.ports, veth) })
	}
	if p.whole || p.narrowed || closesAny(p.have, p.want) {
		p.Cutter.request()
	}
	return repaired && len(p.added)+len(p.removed) == 0, nil
}
