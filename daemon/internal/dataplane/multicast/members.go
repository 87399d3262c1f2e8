package multicast

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/kube"
	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/querier"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

const (
	// perPod leaves room for other pods.
	perPod = plan.MaxGroups / 3
	// The bridge forgets a member after 260 s.
	askEvery = 100 * time.Second
	// A group is published for linger after its last member has left: a pod that starts again then costs the API nothing.
	linger = 10 * time.Second
	// After a burst, the Node is patched once in patchEvery at most. Each patch goes to every node.
	patchEvery, patchBurst = 5 * time.Second, 10
	// readEvery bounds the work for a pod that joins and leaves without pause.
	readEvery = 50 * time.Millisecond
)

// Members publishes the groups of the node's pods. While multicast is off, it only takes that annotation away.
type Members struct {
	loop.OwnsNothing
	On     bool
	Client *kube.Client

	// woken is set from a notification until the reading that it asks for.
	woken           atomic.Bool
	bridge          int
	asked, lastRead time.Time
	// leaves has the groups to publish: with the time when they go, or zero while they have a member.
	leaves  map[netip.Addr]time.Time
	fault   error
	failed  bool
	patches *rate.Limiter
	// sent is the last patch's text, and the Node that it was for.
	sent   string
	sentTo *plan.Node
}

// Watch follows the bridge's snooping.
func (m *Members) Watch(ctx context.Context, e loop.Events) error {
	m.patches = rate.NewLimiter(rate.Every(patchEvery), patchBurst)
	if !m.On {
		return nil
	}
	listener, err := kernel.Listen(unix.NETLINK_ROUTE, unix.RTNLGRP_MDB)
	if err != nil {
		return err
	}
	wake := func() {
		if !m.woken.Swap(true) {
			e.Wake()
		}
	}
	e.Go(func() error { return listener.Run(ctx, func(kernel.Message) { wake() }, wake) })
	return nil
}

// Apply publishes a join at once, as long as the allowance lasts.
func (m *Members) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	if m.On && audit {
		o.Again = m.read(p)
	}
	if m.Client == nil || p.Self == nil {
		return o
	}
	text := cluster.FormatGroups(slices.SortedFunc(maps.Keys(m.leaves), netip.Addr.Compare))
	var err error
	if patch := cluster.Annotate(p.Self, map[string]string{cluster.GroupsKey: text}); patch != nil && (text != m.sent || p.Self != m.sentTo) {
		if !m.patches.Allow() {
			return loop.Outcome{Again: time.Second}
		}
		if err = patch.Send(ctx, m.Client); err == nil {
			m.sent, m.sentTo = text, p.Self
		} else {
			err, o.Again = fmt.Errorf("publishing the pods' groups: %w", err), patchEvery
		}
	}
	if m.On || m.failed || err != nil {
		o.Found(status.Multicast, errors.Join(err, m.fault), loop.Degraded, "A group that is not published is heard only from pods of the same node")
	}
	m.failed = err != nil
	return o
}

// read updates leaves, and returns when to do that again.
func (m *Members) read(p *plan.Plan) (again time.Duration) {
	now := time.Now()
	if rest := readEvery - now.Sub(m.lastRead); rest > 0 {
		return rest
	}
	m.lastRead = now
	m.woken.Store(false)
	if m.leaves == nil {
		// What an earlier daemon published stands until the pods have had time to answer.
		m.leaves = map[netip.Addr]time.Time{}
		for _, group := range p.Network.Self.Groups {
			m.leaves[group] = time.Time{}
		}
	}
	members, err := withLinks(func(links *rtnl.Conn) ([]rtnl.Membership, error) { return m.snoop(links, p.Network.Pods.Bridge) })
	if m.fault = err; rtnl.IsGone(err) {
		m.fault = nil // its own part makes it, or says why not
	}
	if err != nil {
		return time.Second
	}
	m.fault = m.choose(members, now)
	again = askEvery - now.Sub(m.asked)
	for _, at := range m.leaves {
		if !at.IsZero() {
			again = min(again, at.Sub(now))
		}
	}
	return max(again, readEvery)
}

func (m *Members) snoop(links *rtnl.Conn, name string) ([]rtnl.Membership, error) {
	bridge, err := links.LinkByName(name)
	if err != nil {
		return nil, err
	}
	if bridge.Index != m.bridge || time.Since(m.asked) >= askEvery {
		veths, err := links.Links("veth")
		if err != nil {
			return nil, err
		}
		var ports []int
		for _, l := range veths {
			if l.Master == bridge.Index {
				ports = append(ports, l.Index)
			}
		}
		// The kernel turns snooping off when its table is full.
		if err := errors.Join(links.SetLink(bridge, rtnl.Snooping()), querier.Ask(bridge.MAC, ports)); err != nil {
			return nil, err
		}
		m.bridge, m.asked = bridge.Index, time.Now()
	}
	return links.Memberships(bridge.Index)
}

// choose keeps to the limits. A group that is published keeps its place.
func (m *Members) choose(members []rtnl.Membership, now time.Time) (err error) {
	members = slices.DeleteFunc(members, func(e rtnl.Membership) bool { return !inet.IsClusterGroup(e.Group) })
	joined, count := map[netip.Addr]bool{}, map[int]int{}
	for _, e := range members {
		if _, published := m.leaves[e.Group]; published && count[e.Port] < perPod {
			joined[e.Group] = true
			count[e.Port]++
		}
	}
	for group, at := range m.leaves {
		switch {
		case joined[group]:
			m.leaves[group] = time.Time{}
		case at.IsZero():
			m.leaves[group] = now.Add(linger)
		case !now.Before(at):
			delete(m.leaves, group)
		}
	}
	for _, e := range members {
		switch {
		case joined[e.Group]:
		case count[e.Port] >= perPod || len(m.leaves) >= plan.MaxGroups && !m.evict():
			err = fmt.Errorf("pods have joined more groups than the limit of %d each and %d in all", perPod, plan.MaxGroups)
		default:
			joined[e.Group], m.leaves[e.Group] = true, time.Time{}
			count[e.Port]++
		}
	}
	return err
}

// evict makes room by dropping a group that only lingers.
func (m *Members) evict() bool {
	for group, at := range m.leaves {
		if !at.IsZero() {
			delete(m.leaves, group)
			return true
		}
	}
	return false
}

// Stop forgets the groups.
func (m *Members) Stop() { m.leaves, m.bridge = nil, 0 }

// Describe adds the groups that are published.
func (m *Members) Describe(_ context.Context, n *plan.Network, s *status.Status) {
	s.Groups = n.Self.Groups
}

// Measure counts them.
func (m *Members) Measure(_ context.Context, n *plan.Network, out status.Metrics) {
	if m.On {
		out.Gauge("multicast_groups", "Groups that this node has published.", float64(len(n.Self.Groups)))
	}
}
