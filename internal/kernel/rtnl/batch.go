package rtnl

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// batchSize keeps the refusals of one batch within a default receive buffer.
const batchSize = 64

// Writes counts the entries that the process has asked to replace or delete.
var Writes atomic.Uint64

// Entry is a Route or a Neighbour.
type Entry interface {
	comparable
	fmt.Stringer
	// encode appends the body of a request to write or remove the entry.
	encode(b []byte, remove bool) (netlink.HeaderType, []byte)
}

// Replace writes entries in order, and returns the kernel's reason for each that
// it refused. After an error it is not known which were written.
func Replace[E Entry](c *Conn, entries []E) (refused map[E]error, err error) {
	return write(c, entries, false)
}

// ReplaceAll is Replace with the first refusal as its error.
func ReplaceAll[E Entry](c *Conn, entries []E) error { return writeAll(c, entries, false) }

// DeleteAll removes entries, in the manner of ReplaceAll. One that has gone is no refusal.
func DeleteAll[E Entry](c *Conn, entries []E) error { return writeAll(c, entries, true) }

func writeAll[E Entry](c *Conn, entries []E, remove bool) error {
	refused, err := write(c, entries, remove)
	if err != nil || len(refused) == 0 {
		return err
	}
	first := entries[slices.IndexFunc(entries, func(e E) bool { return refused[e] != nil })]
	return fmt.Errorf("the %s: %w", first, refused[first])
}

func write[E Entry](c *Conn, entries []E, remove bool) (map[E]error, error) {
	refused := map[E]error{}
	var datagram []byte
	for batch := range slices.Chunk(entries, batchSize) {
		datagram = appendBatch(datagram[:0], batch, remove)
		Writes.Add(uint64(len(batch)))
		err := c.sendBatch(datagram, len(batch), func(i int, reason error) {
			gone := errors.Is(reason, unix.ESRCH) || errors.Is(reason, unix.ENOENT) || IsGone(reason)
			if !remove || !gone {
				refused[batch[i]] = reason
			}
		})
		if err != nil {
			return refused, err
		}
	}
	return refused, nil
}

// appendBatch appends requests that are numbered from zero. The library would copy each twice.
func appendBatch[E Entry](b []byte, batch []E, remove bool) []byte {
	for i, e := range batch {
		flags := netlink.Request
		if !remove {
			flags |= netlink.Create | netlink.Replace
		}
		if i == len(batch)-1 {
			flags |= netlink.Acknowledge
		}
		var header [unix.NLMSG_HDRLEN]byte
		kind, extended := e.encode(append(b, header[:]...), remove)
		message := extended[len(b):]
		native.PutUint32(message, uint32(len(message)))
		native.PutUint16(message[4:], uint16(kind))
		native.PutUint16(message[6:], uint16(flags))
		native.PutUint32(message[8:], uint32(i))
		b = extended
	}
	return b
}

// sendBatch sends what appendBatch made. The kernel answers the requests that it
// refuses, in order, and the last one in any case.
func (c *Conn) sendBatch(datagram []byte, requests int, refused func(i int, reason error)) error {
	err := kernel.WithDescriptor(c.socket, func(fd int) error { return os.NewSyscallError("netlink send", unix.Sendto(fd, datagram, 0, nil)) })
	if err != nil {
		return err
	}
	for {
		m, err := c.reply()
		if err != nil {
			return err
		}
		if m.Header.Seq >= uint32(requests) {
			return c.discardAfter(kernel.ErrMalformed)
		}
		i := int(m.Header.Seq)
		if reason := refusal(m); reason != nil {
			refused(i, reason)
		}
		if i == requests-1 {
			return nil
		}
	}
}
