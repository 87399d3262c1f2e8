package multicast

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// Copies keeps the tunnels' entries for multicast MACs. Rules lists them as owned.
type Copies struct {
	loop.OwnsNothing
	last *plan.Network

	mu sync.Mutex
	// wanted counts the peers that want each entry. Two may have one address.
	wanted map[rtnl.Neighbour]int
}

// Watch notices an entry that someone else has added or removed.
func (c *Copies) Watch(ctx context.Context, e loop.Events) error {
	listener, err := kernel.Listen(unix.NETLINK_ROUTE, unix.RTNLGRP_NEIGH)
	if err != nil {
		return err
	}
	each := func(m kernel.Message) {
		n, ok := rtnl.ParseNeighbour(m.Data)
		c.mu.Lock()
		defer c.mu.Unlock()
		ours := func(t plan.Tunnel) bool { return t.Device.Index == n.Link }
		if ok && n.IsFlooding() && c.last != nil && slices.ContainsFunc(c.last.Tunnels, ours) &&
			(c.wanted[n] > 0) == (m.Header.Type == unix.RTM_DELNEIGH) {
			e.Raise(loop.Routes)
		}
	}
	e.Go(func() error { return listener.Run(ctx, each, func() { e.Raise(loop.Routes) }) })
	return nil
}

func entries(n *plan.Network, p *plan.Peer) (list []rtnl.Neighbour) {
	for _, c := range n.Copies(p) {
		if t := n.Tunnel(c.Tunnel); t.Device.Index != 0 {
			list = append(list, rtnl.Neighbour{Addr: c.Endpoint, Link: t.Device.Index, MAC: c.MAC, FDB: true, Via: t.Via, Permanent: true})
		}
	}
	return list
}

// Apply costs only the peers that have changed, unless it is an audit or a tunnel has.
func (c *Copies) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n := p.Network
	c.mu.Lock()
	last, touched := c.last, map[rtnl.Neighbour]bool{}
	sameTunnels := last != nil && slices.Equal(last.Tunnels, n.Tunnels)
	if !sameTunnels {
		last, c.wanted, audit = nil, map[rtnl.Neighbour]int{}, true
	}
	for was, is := range plan.Changes(last, n) {
		for _, e := range entries(n, was) {
			if c.wanted[e]--; c.wanted[e] == 0 {
				delete(c.wanted, e)
			}
			touched[e] = true
		}
		for _, e := range entries(n, is) {
			c.wanted[e]++
			touched[e] = true
		}
	}
	c.last = n
	c.mu.Unlock()
	if !audit && len(touched) == 0 {
		return o
	}

	planned := len(touched) > 0
	repaired, err := withLinks(func(links *rtnl.Conn) (bool, error) {
		changed := slices.Collect(maps.Keys(touched))
		if audit {
			have, err := present(links, n)
			if err != nil {
				return false, err
			}
			changed = slices.Concat(kernel.Difference(have, slices.Collect(maps.Keys(c.wanted))))
		}
		var errs []error
		for _, e := range changed {
			errs = append(errs, links.SetFlooding(e, c.wanted[e] > 0))
		}
		return len(changed) > 0 && sameTunnels && !planned, errors.Join(errs...)
	})
	o.RepairedIf(repaired, repairKind)
	if audit || err != nil {
		o.Tried(status.Multicast, err, loop.Degraded, "")
	}
	return o
}

func present(links *rtnl.Conn, n *plan.Network) (have []rtnl.Neighbour, _ error) {
	for _, t := range n.Tunnels {
		if t.Path != plan.VXLAN || t.Device.Index == 0 {
			continue
		}
		all, err := links.FDB(t.Device.Index)
		if err != nil {
			return nil, err
		}
		have = append(have, slices.DeleteFunc(all, func(e rtnl.Neighbour) bool { return !e.IsFlooding() })...)
	}
	return have, nil
}

// removeCopies takes the entries off our tunnels, also off one that a rollback has given flannel's name.
func removeCopies(links *rtnl.Conn) error {
	tunnels, err := links.Links("vxlan")
	for _, t := range tunnels {
		if !plan.IsTunnel(t.Name) && !flannel.IsDevice(t.Name) {
			continue
		}
		all, listErr := links.FDB(t.Index)
		for _, e := range slices.DeleteFunc(all, func(e rtnl.Neighbour) bool { return !e.IsFlooding() }) {
			err = errors.Join(err, links.SetFlooding(e, false))
		}
		err = errors.Join(err, listErr)
	}
	return err
}

// Stop forgets what was written.
func (c *Copies) Stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.last, c.wanted = nil, nil
}
