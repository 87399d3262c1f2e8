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
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Conn is a routing socket. It is for one goroutine at a time.
type Conn struct {
	socket  *netlink.Conn
	answers kernel.Receiver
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

// Port returns the socket's netlink address, which the notifications of its requests carry.
func (c *Conn) Port() uint32 { return c.socket.PID() }

// Close closes the socket.
func (c *Conn) Close() { _ = c.socket.Close() }

func request(kind netlink.HeaderType, flags netlink.HeaderFlags, body []byte) netlink.Message {
	return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: body}
}

// ask sends a request that has one reply. The reply's body is valid until c is next used.
func (c *Conn) ask(kind netlink.HeaderType, flags netlink.HeaderFlags, parts ...[]byte) ([]byte, error) {
	sent, err := c.socket.Send(request(kind, flags, slices.Concat(parts...)))
	if err != nil {
		return nil, err
	}
	m, err := c.reply()
	if err != nil {
		return nil, err
	}
	if m.Header.Seq != sent.Header.Sequence {
		return nil, c.discardAfter(kernel.ErrMalformed)
	}
	return m.Data, refusal(m)
}

// change sends a request and waits for its acknowledgement.
func (c *Conn) change(kind netlink.HeaderType, flags netlink.HeaderFlags, parts ...[]byte) error {
	_, err := c.ask(kind, flags|netlink.Acknowledge, parts...)
	return err
}

// refusal returns the kernel's reason, if m says that it refused a request.
func refusal(m syscall.NetlinkMessage) error {
	errno := unix.Errno(-intOf(m.Data))
	if m.Header.Type != unix.NLMSG_ERROR || errno == 0 {
		return nil
	}
	// The number is followed by the whole request, and that by any explanation.
	requestSize := u32(m.Data[4:])
	for kind, text := range kernel.Attributes(m.Data[4:], int(requestSize)) {
		if kind == unix.NLMSGERR_ATTR_MSG {
			return fmt.Errorf("%w (%s)", errno, unix.ByteSliceToString(text))
		}
	}
	return errno
}

// reply reads a datagram that holds one message.
func (c *Conn) reply() (syscall.NetlinkMessage, error) {
	messages, err := c.answers.Receive(c.socket)
	if err == nil && len(messages) != 1 {
		err = kernel.ErrMalformed
	}
	if err != nil {
		return syscall.NetlinkMessage{}, c.discardAfter(err)
	}
	return messages[0], nil
}

// discardAfter empties the socket after a failure, and returns that failure. What
// is left would pass for the next reply, and after an overrun the kernel drops
// every reply until the socket is empty.
func (c *Conn) discardAfter(failure error) error {
	for {
		_, err := c.answers.Receive(c.socket)
		if err != nil && !errors.Is(err, unix.ENOBUFS) && !errors.Is(err, kernel.ErrMalformed) {
			return failure
		}
	}
}

// Item removes with a socket of its own, since it may do so on any goroutine.
func Item(name string, remove func(*Conn) error) kernel.Item {
	return kernel.Item{Name: name, Remove: func() error {
		conn, err := Dial()
		if err != nil {
			return err
		}
		defer conn.Close()
		return remove(conn)
	}}
}
