package fastpath

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// xfrmPolicyGroup is XFRMNLGRP_POLICY.
const xfrmPolicyGroup = 4

// Watch calls changed whenever something that Apply reads from the kernel may
// have changed: links, traffic control or IPsec policies. It also does so once it
// is listening, for what it may have missed. Calls may be concurrent. Watch
// returns when ctx ends or a socket fails.
func Watch(ctx context.Context, changed func()) error {
	group, ctx := errgroup.WithContext(ctx)
	listen := func(protocol int, groups ...int) error {
		listener, err := kernel.Listen(protocol, groups...)
		if err != nil {
			return err
		}
		changed()
		return listener.Run(ctx, func(kernel.Message) { changed() }, changed)
	}
	group.Go(func() error {
		if err := listen(unix.NETLINK_XFRM, xfrmPolicyGroup); err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
			return fmt.Errorf("watching IPsec policies: %w", err)
		}
		return nil
	})
	group.Go(func() error {
		if err := listen(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK, unix.RTNLGRP_TC); err != nil {
			return fmt.Errorf("watching links: %w", err)
		}
		return nil
	})
	return group.Wait()
}
