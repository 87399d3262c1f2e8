package firewall

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
	"k3snet.io/k3snet/internal/layout"
)

// Monitor tells the loop when rules change.
type Monitor struct {
	loop.OwnsNothing
	firewall *Firewall
	events   loop.Events
	polled   map[legacyTable]xt.Fingerprint
	polls    int
	// portsInIPTables follows the plan.
	portsInIPTables atomic.Bool
}

// A legacy table of up to smallTable bytes, some 2,000 rules, is read at every poll. Of a
// larger one only the outline is, and it counts as changed at every largeEvery'th poll.
const (
	smallTable = 1 << 20
	largeEvery = 30
)

type legacyTable struct {
	family inet.Family
	name   string
}

// Watch follows nftables' notifications, which iptables-nft sends too.
func (w *Monitor) Watch(ctx context.Context, e loop.Events) error {
	w.events = e
	listener, err := kernel.Listen(unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	if err != nil {
		return nil // a kernel without nftables has nothing to tell about it
	}
	const all = loop.Rules | loop.Forward | loop.NAT | loop.Pods
	e.Go(func() error {
		return listener.Run(ctx, func(m kernel.Message) { e.Raise(w.topic(m)) }, func() { e.Raise(all) })
	})
	return nil
}

func (w *Monitor) topic(m kernel.Message) (t loop.Topic) {
	event, ok := w.firewall.Table.conn.Event(m)
	if !ok || event.Own {
		return 0
	}
	// kube-proxy rewrites its own chains all the time; they are not our concern.
	concerns := func(c chains.Chain) bool {
		return event.Table.Name == c.Table && (event.Chain == c.Name || event.Chain == c.Parent || event.TableDeleted)
	}
	iptables := w.firewall.usesIPTables()
	if event.Table.Name == layout.DaemonTable || iptables && slices.ContainsFunc(xtChains[:], concerns) {
		t |= loop.Rules
	}
	if concerns(acceptChain) {
		t |= loop.Forward
	}
	others := event.Chain != "" && !strings.HasPrefix(event.Chain, "KUBE-")
	if event.Table.Name == markChain.Table && (others || event.Accepts || event.TableDeleted) {
		t |= loop.NAT
	}
	podsTable := event.Table.Name == layout.HostPortTable || strings.HasPrefix(event.Table.Name, layout.DedupeTable)
	if podsTable || event.Table.Name == layout.MulticastTable || others && w.portsInIPTables.Load() {
		t |= loop.Pods
	}
	return t
}

// Apply polls iptables-legacy, which announces no change.
func (w *Monitor) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	w.portsInIPTables.Store(p.Network.Pods.IPTables != "")
	if !audit {
		return o
	}
	w.polls++
	last := w.polled
	if w.firewall.ranIPTables.Swap(false) {
		last = nil
	}
	w.polled = map[legacyTable]xt.Fingerprint{}
	for _, family := range inet.Families {
		for _, name := range xt.LegacyTables(family) {
			var topic loop.Topic
			if name == acceptChain.Table {
				topic |= loop.Forward
			}
			if name == markChain.Table {
				topic |= loop.NAT
			}
			if w.firewall.usesIPTables() {
				topic |= loop.Rules
			}
			if w.portsInIPTables.Load() {
				topic |= loop.Pods
			}
			if topic == 0 {
				continue
			}
			id := legacyTable{family, name}
			w.polled[id] = xt.LegacyFingerprint(family, name, smallTable)
			if w.polled[id] != last[id] || w.polled[id].Partial && w.polls%largeEvery == 0 {
				w.events.Raise(topic)
			}
		}
	}
	return o
}
