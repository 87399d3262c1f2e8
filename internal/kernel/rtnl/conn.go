// Package rtnl speaks routing netlink: links, addresses, routes and neighbours.
// They are comparable values, read by the same code from dumps and notifications.
//
// The transport is mdlayher/netlink. The messages are parsed here, since
// vishvananda/netlink lacks a bridge's netfilter switches, port flags in a link
// dump and the addresses at a veth's far end.
package rtnl

import (
	"errors"
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// Conn is a routing socket. It is for one goroutine at a time.
type Conn struct {
	socket *netlink.Conn
	// part holds the part of a dump that is being read.
	part []byte
}

// Dial opens a socket, which stays in the calling thread's network namespace.
func Dial() (*Conn, error) {
	// Without strict checking the kernel ignores a dump's filters, and gives
	// the host's addresses when asked for a pod's.
	socket, err := netlink.Dial(unix.NETLINK_ROUTE, &netlink.Config{Strict: true})
	if errors.Is(err, unix.ENOPROTOOPT) {
		return nil, fmt.Errorf("open a netlink socket (Linux 5.4 or later is needed): %w", err)
	} else if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	return &Conn{socket: socket}, nil
}

// Close closes the socket.
func (c *Conn) Close() { _ = c.socket.Close() }

func request(kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) netlink.Message {
	return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: body}
}

// ask sends a request that has one reply, and returns that reply's body.
func (c *Conn) ask(kind netlink.HeaderType, flags netlink.HeaderFlags, parts ...[]byte) ([]byte, error) {
	replies, err := c.socket.Execute(request(kind, flags, slices.Concat(parts...)))
	if _, reason := refusal(err); reason != nil {
		return nil, reason
	}
	if err == nil && len(replies) != 1 {
		err = errMalformed
	}
	if err != nil {
		return nil, c.discardAfter(err)
	}
	return replies[0].Data, nil
}

// change sends a request and waits for its acknowledgement.
func (c *Conn) change(kind netlink.HeaderType, flags netlink.HeaderFlags, parts ...[]byte) error {
	_, err := c.ask(kind, flags|netlink.Acknowledge, parts...)
	return err
}

// refusal tells which request the kernel refused, and why. The reason is nil if
// err is a failure of the socket instead.
func refusal(err error) (sequence uint32, reason error) {
	op, ok := errors.AsType[*netlink.OpError](err)
	if !ok {
		return 0, nil
	}
	errno, ok := op.Err.(unix.Errno) //nolint:errorlint // The socket's own errors are the wrapped ones.
	switch {
	case !ok:
		return 0, nil
	case op.Message == "":
		return op.Sequence, errno
	}
	return op.Sequence, fmt.Errorf("%w (%s)", errno, op.Message)
}

// discardAfter empties the socket after a failure, and returns that failure. What
// is left would pass for the next reply, and after an overrun the kernel drops
// every reply until the socket is empty.
func (c *Conn) discardAfter(failure error) error {
	for {
		_, err := c.readPart()
		if err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, errMalformed) {
			return failure
		}
	}
}
