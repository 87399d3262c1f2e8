package rtnl

import (
	"errors"
	"sync/atomic"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Dumps counts the tables that the process has read through Links, Routes,
// Neighbours and FDB, which are those that grow with the cluster.
var Dumps atomic.Uint64

// A query asks for one of the kernel's tables.
type query struct {
	kind    netlink.HeaderType
	body    []byte
	counted bool
	// onePart is a number of entries that surely fit in the first part. The kernel
	// fills a part in one go, so these have no gap even if it reports a change.
	onePart int
}

// list returns the entries that parse accepts. Those that it does not cost no memory.
// Beside kernel.ErrInterrupted it returns those of all tries, the latest first.
func list[E any](c *Conn, q query, parse func(body []byte) (E, bool)) ([]E, error) {
	var seen []E
	return kernel.Retry(func() (entries []E, err error) {
		err = c.dump(q, func(body []byte) {
			if e, ok := parse(body); ok {
				entries = append(entries, e)
			}
		})
		if errors.Is(err, kernel.ErrInterrupted) {
			seen = append(entries, seen...)
			return seen, err
		} else if err != nil {
			return nil, err
		}
		return entries, nil
	})
}

// dump reads a table once. each must not keep the body.
func (c *Conn) dump(q query, each func(body []byte)) error {
	if q.counted {
		Dumps.Add(1)
	}
	if _, err := c.socket.Send(request(q.kind, netlink.Dump, q.body)); err != nil {
		return err
	}
	entries, interrupted := 0, false
	for {
		messages, err := c.answers.Receive(c.socket)
		if err != nil {
			return c.discardAfter(err)
		}
		for _, m := range messages {
			interrupted = interrupted || m.Header.Flags&unix.NLM_F_DUMP_INTR != 0
			switch errno := -int32(u32(m.Data)); {
			case m.Header.Type != unix.NLMSG_DONE && m.Header.Type != unix.NLMSG_ERROR:
				entries++
				each(m.Data)
			case errno != 0:
				return unix.Errno(errno)
			case interrupted && (entries > q.onePart || q.onePart == 0):
				return kernel.ErrInterrupted
			default:
				return nil
			}
		}
	}
}
