package rtnl

import (
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// Listener receives the kernel's notifications.
type Listener struct {
	file *os.File
}

// Listen joins multicast groups of a netlink protocol.
func Listen(protocol int, groups ...int) (*Listener, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	l := &Listener{file: os.NewFile(uintptr(fd), "netlink")}
	// A small buffer costs only a needless full comparison after a burst.
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 2<<20)
	err = unix.Bind(fd, &unix.SockaddrNetlink{Family: unix.AF_NETLINK})
	for _, group := range groups {
		err = errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, group))
	}
	if err != nil {
		_ = l.file.Close()
		return nil, os.NewSyscallError("joining netlink groups", err)
	}
	return l, nil
}

// Run calls each for every notification, and lost when some were dropped,
// until ctx ends. Then it closes the listener.
func (l *Listener) Run(ctx context.Context, each func(Message), lost func()) error {
	defer context.AfterFunc(ctx, func() { _ = l.file.Close() })()
	defer func() { _ = l.file.Close() }()
	buf := make([]byte, 64<<10)
	for {
		n, err := l.file.Read(buf)
		switch {
		case ctx.Err() != nil:
			return nil
		case errors.Is(err, unix.ENOBUFS):
			lost()
		case err != nil:
			return err
		}
		for m := range messages(buf[:max(n, 0)]) {
			each(m)
		}
	}
}
