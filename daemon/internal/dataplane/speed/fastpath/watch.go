package fastpath

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// xfrmPolicyGroup is XFRMNLGRP_POLICY as a mask.
const xfrmPolicyGroup = 1 << 3

// Watch calls changed, until ctx ends, whenever something that Apply reads from
// the kernel may have changed: links, traffic control or IPsec policies.
func Watch(ctx context.Context, changed func()) error {
	if err := listen(ctx, unix.NETLINK_XFRM, xfrmPolicyGroup, changed); err != nil && !errors.Is(err, unix.EPROTONOSUPPORT) {
		return fmt.Errorf("watching IPsec policies: %w", err)
	}
	if err := listen(ctx, unix.NETLINK_ROUTE, unix.RTMGRP_LINK|unix.RTMGRP_TC, changed); err != nil {
		return fmt.Errorf("watching links: %w", err)
	}
	return nil
}

func listen(ctx context.Context, protocol int, groups uint32, changed func()) error {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return err
	}
	socket := os.NewFile(uintptr(fd), "netlink")
	if err := unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK, Groups: groups}); err != nil {
		return errors.Join(err, socket.Close())
	}
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	go func() {
		// The content does not matter, and an overrun is news too.
		var discard [1]byte
		for {
			if _, err := socket.Read(discard[:]); err != nil && !errors.Is(err, unix.ENOBUFS) {
				return
			}
			changed()
		}
	}()
	return nil
}
