// Package bridge manages the bridge and the pods' veth pairs.
//
// It writes its own rtnetlink messages, on one blocking socket. Much of what
// it needs is not in the netlink library: a bridge's netfilter switches, port
// flags in a link dump, the addresses at a veth's far end, an echoed delete.
package bridge

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/pods/state"
)

// errInterrupted means that a dump raced with a change, and may have gaps.
var errInterrupted = errors.New("netlink dump interrupted")

var native = binary.NativeEndian

// Conn is an rtnetlink socket. It is for one goroutine.
type Conn struct {
	fd  int
	seq uint32
	buf []byte
}

// Dial opens a socket in the calling thread's network namespace.
func Dial() (*Conn, error) {
	fd, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	// Without strict checking the kernel ignores a dump's filters, and gives
	// the host's addresses when asked for a pod's.
	for _, option := range []int{unix.NETLINK_GET_STRICT_CHK, unix.NETLINK_CAP_ACK, unix.NETLINK_EXT_ACK} {
		if err := unix.SetsockoptInt(fd, unix.SOL_NETLINK, option, 1); err != nil {
			state.Close(fd)
			return nil, fmt.Errorf("set netlink option %d (Linux 5.4 or later is needed): %w", option, err)
		}
	}
	return &Conn{fd: fd, buf: make([]byte, 32<<10)}, nil
}

// Close closes the socket.
func (c *Conn) Close() { state.Close(c.fd) }

func (c *Conn) message(kind, flags uint16, parts ...[]byte) []byte {
	c.seq++
	msg := make([]byte, unix.SizeofNlMsghdr, 256)
	for _, part := range parts {
		msg = append(msg, part...)
	}
	native.PutUint32(msg, uint32(len(msg)))
	native.PutUint16(msg[4:], kind)
	native.PutUint16(msg[6:], flags|unix.NLM_F_REQUEST)
	native.PutUint32(msg[8:], c.seq)
	return msg
}

// change sends a request and waits for its acknowledgement.
func (c *Conn) change(kind, flags uint16, parts ...[]byte) error {
	return c.query(kind, flags|unix.NLM_F_ACK, func([]byte) {}, parts...)
}

// query sends a request and passes each reply to visit, which must not keep it.
func (c *Conn) query(kind, flags uint16, visit func([]byte), parts ...[]byte) error {
	msg := c.message(kind, flags, parts...)
	for {
		if _, err := unix.Write(c.fd, msg); err == nil {
			return c.receive(visit)
		} else if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// receive reads the answer to the last request: one reply, a dump or an error.
func (c *Conn) receive(visit func([]byte)) error {
	var outcome error
	for {
		n, err := unix.Read(c.fd, c.buf)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return err
		}
		for rest := c.buf[:n]; len(rest) >= unix.SizeofNlMsghdr; {
			size, kind, flags, seq := int(native.Uint32(rest)), native.Uint16(rest[4:]), native.Uint16(rest[6:]), native.Uint32(rest[8:])
			if size < unix.SizeofNlMsghdr || size > len(rest) {
				return errors.New("truncated netlink message")
			}
			body := rest[unix.SizeofNlMsghdr:size]
			rest = rest[min(align(size), len(rest)):]
			// An echoed delete has a sequence number only on some kernels.
			if seq != c.seq && kind != unix.RTM_DELLINK {
				continue
			}
			if flags&unix.NLM_F_DUMP_INTR != 0 {
				outcome = errInterrupted
			}
			if kind == unix.NLMSG_ERROR || kind == unix.NLMSG_DONE {
				if err := kernelError(kind, body); err != nil {
					return err
				}
				return outcome
			}
			visit(body)
			if flags&unix.NLM_F_MULTI == 0 {
				return nil
			}
		}
	}
}

func kernelError(kind uint16, body []byte) error {
	if u32(body) == 0 {
		return nil
	}
	errno := unix.Errno(-int32(u32(body)))
	skip := 4
	if kind == unix.NLMSG_ERROR {
		skip += unix.SizeofNlMsghdr
	}
	for kind, value := range attrs(body, skip) {
		if kind == unix.NLMSGERR_ATTR_MSG {
			return fmt.Errorf("%w (%s)", errno, unix.ByteSliceToString(value))
		}
	}
	return errno
}

// dump lists objects, and tries again when a change interrupts it. If every
// try is interrupted it returns all that it saw, with errInterrupted.
func dump[T any](c *Conn, kind uint16, parse func([]byte) T, parts ...[]byte) ([]T, error) {
	var seen []T
	for range 5 {
		var list []T
		err := c.query(kind, unix.NLM_F_DUMP, func(b []byte) { list = append(list, parse(b)) }, parts...)
		if !errors.Is(err, errInterrupted) {
			return list, err
		}
		seen = append(list, seen...)
	}
	return seen, errInterrupted
}

func align(n int) int { return (n + 3) &^ 3 }

// attr encodes one attribute. Nested attributes are its parts.
func attr(kind uint16, parts ...[]byte) []byte {
	b := slices.Concat(append([][]byte{make([]byte, 4)}, parts...)...)
	native.PutUint16(b, uint16(len(b)))
	native.PutUint16(b[2:], kind)
	return append(b, make([]byte, align(len(b))-len(b))...)
}

func attrInt(kind uint16, v int) []byte { return attr(kind, native.AppendUint32(nil, uint32(v))) }

func attrString(kind uint16, s string) []byte { return attr(kind, []byte(s), []byte{0}) }

func attrBool(kind uint16, on bool) []byte {
	if on {
		return attr(kind, []byte{1})
	}
	return attr(kind, []byte{0})
}

// attrs walks the attributes that follow a header of the given size.
func attrs(b []byte, header int) iter.Seq2[uint16, []byte] {
	return func(yield func(uint16, []byte) bool) {
		for b := b[min(header, len(b)):]; len(b) >= 4; {
			size := int(native.Uint16(b))
			kind := native.Uint16(b[2:]) &^ (unix.NLA_F_NESTED | unix.NLA_F_NET_BYTEORDER)
			if size < 4 || size > len(b) || !yield(kind, b[4:size]) {
				return
			}
			b = b[min(align(size), len(b)):]
		}
	}
}

func u32(b []byte) uint32 {
	if len(b) < 4 {
		return 0
	}
	return native.Uint32(b)
}

func isSet(b []byte) bool { return len(b) > 0 && b[0] != 0 }
