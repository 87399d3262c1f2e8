// Package rtnl speaks routing netlink for the tables that grow with the
// cluster: routes, neighbours and forwarding entries. Its entries are
// comparable values, read by the same code from dumps and from notifications,
// and written in batches. Links and addresses are left to the netlink library.
package rtnl

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var native = binary.NativeEndian

// batchSize keeps the errors of one batch within a default receive buffer.
const batchSize = 64

// ErrInterrupted means that a table changed while it was read, so that entries
// may be missing.
var ErrInterrupted = errors.New("the kernel's table kept changing while it was read")

// Conn is a routing socket. It is not safe for concurrent use.
type Conn struct {
	fd  int
	seq uint32
	in  []byte
	out []byte
	// Dumps and Writes count requests, and may be read concurrently.
	Dumps, Writes atomic.Uint64
}

// Dial opens a socket in the caller's network namespace.
func Dial() (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("netlink socket", err)
	}
	// Both only improve error reports.
	_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_EXT_ACK, 1)
	_ = unix.SetsockoptInt(fd, unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
	return &Conn{fd: fd, in: make([]byte, 64<<10)}, nil
}

// Close closes the socket.
func (c *Conn) Close() { _ = unix.Close(c.fd) }

// Message is one netlink message.
type Message struct {
	Type, Flags uint16
	Seq, Sender uint32
	Body        []byte
}

func messages(b []byte) iter.Seq[Message] {
	return func(yield func(Message) bool) {
		for len(b) >= unix.NLMSG_HDRLEN {
			size := int(native.Uint32(b))
			if size < unix.NLMSG_HDRLEN || size > len(b) {
				return
			}
			if !yield(Message{native.Uint16(b[4:]), native.Uint16(b[6:]), native.Uint32(b[8:]), native.Uint32(b[12:]), b[unix.NLMSG_HDRLEN:size]}) {
				return
			}
			b = b[min(align(size), len(b)):]
		}
	}
}

// Attributes yields the attributes that follow a header of the given size.
func Attributes(b []byte, header int) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for b = b[min(header, len(b)):]; len(b) >= 4; {
			size := int(native.Uint16(b))
			if size < 4 || size > len(b) || !yield(native.Uint16(b[2:])&^(unix.NLA_F_NESTED|unix.NLA_F_NET_BYTEORDER), b[4:size]) {
				return
			}
			b = b[min(align(size), len(b)):]
		}
	}
}

func align(n int) int { return (n + 3) &^ 3 }

func appendAttribute(b []byte, typ uint16, value []byte) []byte {
	b = native.AppendUint16(native.AppendUint16(b, uint16(4+len(value))), typ)
	return append(append(b, value...), make([]byte, align(len(value))-len(value))...)
}

func appendUint32(b []byte, typ uint16, value uint32) []byte {
	return native.AppendUint32(native.AppendUint16(native.AppendUint16(b, 8), typ), value)
}

func (c *Conn) queue(typ, flags uint16, body func([]byte) []byte) {
	c.seq++
	start := len(c.out)
	c.out = native.AppendUint16(native.AppendUint16(native.AppendUint32(c.out, 0), typ), flags|unix.NLM_F_REQUEST)
	c.out = body(native.AppendUint32(native.AppendUint32(c.out, c.seq), 0))
	native.PutUint32(c.out[start:], uint32(len(c.out)-start))
}

func (c *Conn) send() error {
	defer func() { c.out = c.out[:0] }()
	for {
		if err := unix.Sendto(c.fd, c.out, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); !errors.Is(err, unix.EINTR) {
			return os.NewSyscallError("netlink send", err)
		}
	}
}

// receive never waits: the kernel has queued its answer by the time the send,
// or the receive before, returns.
func (c *Conn) receive() ([]byte, error) {
	n, _, err := unix.Recvfrom(c.fd, c.in, unix.MSG_DONTWAIT)
	if err != nil {
		return nil, os.NewSyscallError("netlink receive", err)
	}
	return c.in[:n], nil
}

// failure returns the error in an NLMSG_ERROR or NLMSG_DONE, if any.
func failure(m Message) error {
	if len(m.Body) < 4 || native.Uint32(m.Body) == 0 {
		return nil
	}
	errno := unix.Errno(-int32(native.Uint32(m.Body)))
	if m.Type == unix.NLMSG_ERROR && m.Flags&unix.NLM_F_CAPPED != 0 {
		for typ, value := range Attributes(m.Body, 4+unix.NLMSG_HDRLEN) {
			if typ == unix.NLMSGERR_ATTR_MSG {
				return fmt.Errorf("%s: %w", unix.ByteSliceToString(value), errno)
			}
		}
	}
	return errno
}

// dump calls each for every entry of a table, or fails.
func (c *Conn) dump(typ uint16, header []byte, each func([]byte)) error {
	c.Dumps.Add(1)
	c.queue(typ, unix.NLM_F_DUMP, func(b []byte) []byte { return append(b, header...) })
	if err := c.send(); err != nil {
		return err
	}
	var interrupted error
	for {
		data, err := c.receive()
		if err != nil {
			return err
		}
		for m := range messages(data) {
			if m.Seq != c.seq {
				continue
			}
			if m.Flags&unix.NLM_F_DUMP_INTR != 0 {
				interrupted = ErrInterrupted
			}
			if m.Type == unix.NLMSG_DONE || m.Type == unix.NLMSG_ERROR {
				return errors.Join(failure(m), interrupted)
			}
			each(m.Body)
		}
	}
}

// Entry is a Route or a Neighbour.
type Entry interface {
	comparable
	fmt.Stringer
	encode(b []byte, remove bool) []byte
	types() (add, remove uint16)
}

// Replace writes entries, and returns the kernel's reason for each that it
// refused.
func Replace[E Entry](c *Conn, entries []E) (map[E]error, error) {
	return write(c, entries, false)
}

// Delete removes entries. One that is already gone is no error.
func Delete[E Entry](c *Conn, entries []E) (map[E]error, error) {
	return write(c, entries, true)
}

func write[E Entry](c *Conn, entries []E, remove bool) (map[E]error, error) {
	refused := map[E]error{}
	for len(entries) > 0 {
		batch := entries[:min(batchSize, len(entries))]
		entries = entries[len(batch):]
		first := c.seq + 1
		for _, e := range batch {
			typ, del := e.types()
			flags := uint16(unix.NLM_F_CREATE | unix.NLM_F_REPLACE)
			if remove {
				typ, flags = del, 0
			}
			c.queue(typ, flags, func(b []byte) []byte { return e.encode(b, remove) })
		}
		c.Writes.Add(uint64(len(batch)))
		if err := c.send(); err != nil {
			return refused, err
		}
		// No acknowledgements were asked for, so only failures are queued.
		for {
			data, err := c.receive()
			if errors.Is(err, unix.EAGAIN) {
				break
			}
			if err != nil {
				return refused, err
			}
			for m := range messages(data) {
				err := failure(m)
				gone := errors.Is(err, unix.ESRCH) || errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENODEV)
				if i := m.Seq - first; m.Type == unix.NLMSG_ERROR && i < uint32(len(batch)) && err != nil && (!remove || !gone) {
					refused[batch[i]] = err
				}
			}
		}
	}
	return refused, nil
}
