package kube

import (
	"errors"
	"syscall"

	"golang.org/x/sys/unix"
)

// Keepalives pause while data is unacknowledged, as it stays for good once this
// node has changed its address.
func boundUnacknowledged(_, _ string, c syscall.RawConn) (err error) {
	failed := c.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 10_000) })
	return errors.Join(failed, err)
}
