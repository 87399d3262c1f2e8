package policy

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/tables"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/layout"
)

// Watch keeps the means to wake the part. The listening begins with the first policy.
func (e *Enforcer) Watch(ctx context.Context, events loop.Events) error {
	e.life, e.events = ctx, events
	return nil
}

// listenToTables notices when others change our tables.
func (e *Enforcer) listenToTables(ctx context.Context) error {
	listener, err := kernel.Listen(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	if err != nil {
		return err
	}
	each := func(m kernel.Message) {
		switch event, ok := e.conn.Event(m); {
		case !ok || event.Own || event.Table.Name != layout.PolicyTable:
		case tables.IsShared(event.Set):
			e.events.Raise(loop.Pods)
		default:
			e.order(tampered)
			e.events.Raise(loop.Rules)
		}
	}
	lost := func() {
		e.order(eventsLost)
		e.events.Raise(loop.Pods)
	}
	go func() {
		if listener.Run(ctx, each, lost) != nil {
			lost() // the minute's survey goes on checking the rules
		}
	}()
	return nil
}

// Surveyor tells the Enforcer that the bridge may have changed, which that cannot tell from being woken by the API.
type Surveyor struct {
	loop.OwnsNothing
	enforcer *Enforcer
	last     time.Time
}

// Apply spaces the surveys, each of which holds the kernel's lock that every ADD needs. Our own plugin's pods do not wait for one.
func (s *Surveyor) Apply(_ context.Context, _ *plan.Plan, audit bool) (o loop.Outcome) {
	if !audit {
		return o
	}
	s.enforcer.mu.Lock()
	rest := time.Duration(len(s.enforcer.ports))*5*time.Millisecond - time.Since(s.last)
	s.enforcer.mu.Unlock()
	if rest > 0 {
		return loop.Outcome{Again: rest}
	}
	s.last = time.Now()
	s.enforcer.order(surveyDue)
	return loop.Outcome{Then: []loop.Part{s.enforcer}}
}
