// Package handover carries out the actions of package takeover.
//
// Every action reads what is there and can be repeated, so a daemon that is
// killed finishes the job when it starts again. Each adds the new owner's state
// before it deletes the old owner's.
package handover

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"slices"
	"time"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/takeover"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

// pollEvery is for flanneld's start and the probes' first answers.
const pollEvery = 200 * time.Millisecond

// Part drives the state machine, and tells the plan whose the node is.
type Part struct {
	loop.OwnsNothing
	Config *config.Config
	// Parts returns the list of parts. A rollback removes what they own, unless it Stays.
	Parts func() []loop.Entry
	// Unproven says why the peers are not known to answer, if they are not.
	Unproven func(*plan.Network) string

	state  takeover.State
	events loop.Events
	// self outlives its Node object.
	self *plan.Node
}

// site is the node that changes hands.
type site struct {
	cfg  *config.Config
	conn *rtnl.Conn
}

// Watch starts the machine.
func (h *Part) Watch(_ context.Context, e loop.Events) error {
	h.state, h.events = takeover.State{Forced: h.Config.Node.Takeover}, e
	return nil
}

// Apply goes as far as it can without waiting.
func (h *Part) Apply(ctx context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	if p.Self != nil {
		h.self = p.Self
	}
	for done := []takeover.Action{takeover.Wait}; ; {
		var action takeover.Action
		h.state, action = h.state.Next(p, time.Now())
		if slices.Contains(done, action) {
			break
		}
		done = append(done, action)
		result := h.perform(ctx, action, p)
		h.state, o.Retry = h.state.After(result), result.Err != nil
	}

	if h.state.Polls() {
		o.Again = pollEvery
	}
	name := p.Name
	if h.Config.Node.NodesFile != "" {
		name = ""
	}
	if fault := h.state.Fault(name); fault.Err != nil || h.state.Phase != takeover.Looking {
		o.Found(status.Takeover, fault.Err, loop.UnreadyIf(fault.Unready), fault.Advice)
	}
	if ownership := h.state.Ownership(); !reflect.DeepEqual(ownership, p.Ownership) {
		o.Learn = func(f *plan.Facts) { f.Ownership = ownership }
	}
	return o
}

func (h *Part) perform(ctx context.Context, action takeover.Action, p *plan.Plan) (r takeover.Result) {
	conn, err := rtnl.Dial()
	if err != nil {
		return takeover.Result{Err: err}
	}
	defer conn.Close()
	here := site{h.Config, conn}
	switch action {
	case takeover.Look:
		r.Found, r.Err = here.look(ctx, p, h.state.Taking())
	case takeover.Adopt:
		slog.Info("taking over from flannel")
		r.Err = here.adopt(h.self)
	case takeover.Clear:
		r.Err = here.clear(ctx, p.Network)
		h.events.Raise(loop.Routes) // flannel's routes hid ours
		if r.Err == nil {
			slog.Info("took over from flannel")
		}
	case takeover.Prove:
		r.Left = h.unproven(p.Network)
	case takeover.Release:
		r.Err = here.release(h.self)
		if r.Err == nil {
			r.Err = handOverPods(ctx)
		}
	case takeover.Await:
		// Each time, since our conflist starts pods until flannel serves.
		r.Err = handOverPods(ctx)
		if err := here.flannelServes(ctx); err != nil {
			r.Left = err.Error()
		}
	case takeover.Retire:
		r.Err = h.retire(ctx, here)
	case takeover.Finish:
		r.Err = errors.Join(files.Remove(layout.NodeFile), pods.DisownBridge(h.Config.Bridge), h.retire(ctx, here))
	}
	r.At = time.Now()
	return r
}

func (h *Part) unproven(n *plan.Network) string {
	generated := h.Config.Mode == config.ModeK3snet && h.Config.CNI.ConfFile == ""
	if path, callsUs := conflist.InForce(h.Config.CNI.ConfDir); generated && !callsUs {
		return "the runtime uses " + path + ", which does not call k3snet"
	}
	return h.Unproven(n)
}

func handOverPods(ctx context.Context) error {
	if err := pods.HandToFlannel(ctx); err != nil {
		return fmt.Errorf("handing over the pods: %w", err)
	}
	return nil
}

func (h *Part) retire(ctx context.Context, here site) error {
	if err := here.restoreConflists(); err != nil {
		return err
	}
	leaving := slices.DeleteFunc(slices.Clone(h.Parts()), func(e loop.Entry) bool { return e.Stays })
	items, err := loop.Owned(ctx, leaving)
	return errors.Join(err, kernel.Remove(items), handOverPods(ctx))
}
