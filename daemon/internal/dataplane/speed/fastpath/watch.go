package fastpath

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// xfrmPolicyGroup is XFRMNLGRP_POLICY.
const xfrmPolicyGroup = 4

// Changes takes what Watch finds. Calls may be concurrent.
type Changes struct {
	// Devices is for all that Apply reads from the kernel: links, traffic control and
	// IPsec policies. It has the index of the link that has changed, if that is what it was.
	Devices func(link int)
	// Neighbour is for a MAC that permits may have wrong.
	Neighbour func()
}

// Watch tells of changes, and also once it is listening, for what it may have
// missed. It returns when ctx ends or a socket fails.
func Watch(ctx context.Context, c Changes) error {
	lost := func() {
		c.Devices(0)
		c.Neighbour()
	}
	macs := neighbours{}
	each := func(m kernel.Message) {
		switch kind := m.Header.Type; {
		case kind == unix.RTM_NEWNEIGH || kind == unix.RTM_DELNEIGH:
			if macs.moved(m) {
				c.Neighbour()
			}
		case kind == unix.RTM_NEWLINK && len(m.Data) >= unix.SizeofIfInfomsg:
			c.Devices(int(binary.NativeEndian.Uint32(m.Data[4:])))
		default:
			c.Devices(0)
		}
	}
	group, ctx := errgroup.WithContext(ctx)
	listen := func(each func(kernel.Message), protocol int, groups ...int) error {
		listener, err := kernel.Listen(protocol, groups...)
		if err != nil {
			return err
		}
		lost()
		return listener.Run(ctx, each, lost)
	}
	group.Go(func() error {
		err := listen(func(kernel.Message) { c.Devices(0) }, unix.NETLINK_XFRM, xfrmPolicyGroup)
		if err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
			return fmt.Errorf("watching IPsec policies: %w", err)
		}
		return nil
	})
	group.Go(func() error {
		if err := listen(each, unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC, unix.RTNLGRP_NEIGH); err != nil {
			return fmt.Errorf("watching links: %w", err)
		}
		return nil
	})
	return group.Wait()
}

// neighbours has the MAC that was last announced for each address on each link.
type neighbours map[rtnl.Neighbour]inet.MAC

// moved passes over the many notifications of a neighbour's state, and over the
// permanent entries of peers, which ChangePeers stands for.
func (known neighbours) moved(m kernel.Message) bool {
	n, ok := rtnl.ParseNeighbour(m.Data)
	key := rtnl.Neighbour{Link: n.Link, Addr: n.Addr}
	if !ok || n.FDB {
		return false
	}
	if m.Header.Type == unix.RTM_DELNEIGH || n.Permanent {
		delete(known, key)
		return false
	}
	if n.MAC == (inet.MAC{}) || known[key] == n.MAC {
		return false
	}
	known[key] = n.MAC
	return true
}
