package rtnl

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// batchSize keeps the refusals of one batch within a default receive buffer.
const batchSize = 64

// Writes counts the entries that the process has passed to Replace and Delete.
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

// Delete removes entries, in the manner of Replace. One that has gone is no refusal.
func Delete[E Entry](c *Conn, entries []E) (refused map[E]error, err error) {
	return write(c, entries, true)
}

// ReplaceAll is Replace with the first refusal as its error.
func ReplaceAll[E Entry](c *Conn, entries []E) error { return writeAll(c, entries, false) }

// DeleteAll is Delete with the first refusal as its error.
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
	flags := netlink.Create | netlink.Replace
	if remove {
		flags = 0
	}
	refused := map[E]error{}
	var requests []netlink.Message
	var bodies []byte
	for batch := range slices.Chunk(entries, batchSize) {
		requests, bodies = requests[:0], bodies[:0]
		for _, e := range batch {
			kind, extended := e.encode(bodies, remove)
			requests, bodies = append(requests, request(kind, flags, extended[len(bodies):])), extended
		}
		Writes.Add(uint64(len(batch)))
		err := c.sendBatch(requests, func(i int, reason error) {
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

// sendBatch sends requests in one datagram. The kernel answers those that it
// refuses, in order, and the last one in any case.
func (c *Conn) sendBatch(requests []netlink.Message, refused func(i int, reason error)) error {
	last := len(requests) - 1
	requests[last].Header.Flags |= netlink.Acknowledge
	sent, err := c.socket.SendMessages(requests)
	if err != nil {
		return err
	}
	for {
		_, err := c.socket.Receive()
		if err == nil {
			return nil
		}
		sequence, reason := refusal(err)
		i := slices.IndexFunc(sent, func(m netlink.Message) bool { return m.Header.Sequence == sequence })
		if reason == nil || i < 0 {
			return c.discardAfter(err)
		}
		refused(i, reason)
		if i == last {
			return nil
		}
	}
}
