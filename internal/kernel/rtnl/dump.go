package rtnl

import (
	"cmp"
	"errors"
	"os"
	"sync/atomic"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// maxDatagram is the most that the kernel puts in one part of a dump.
const maxDatagram = 32 << 10

// DumpTries is how often a dump is tried while changes interrupt it.
const DumpTries = 20

// ErrInterrupted means that a table changed each time that it was read. Entries
// that come with this error are real, but may be repeated, and others missing.
var ErrInterrupted = errors.New("the kernel's table kept changing while it was read")

var errMalformed = errors.New("truncated or malformed netlink message")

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
func list[E any](c *Conn, q query, parse func(body []byte) (E, bool)) ([]E, error) {
	var seen []E
	for range DumpTries {
		var entries []E
		err := c.dump(q, func(body []byte) {
			if e, ok := parse(body); ok {
				entries = append(entries, e)
			}
		})
		if err == nil {
			return entries, nil
		} else if !errors.Is(err, ErrInterrupted) {
			return nil, err
		}
		seen = append(entries, seen...)
	}
	return seen, ErrInterrupted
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
		messages, err := c.readPart()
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
				return ErrInterrupted
			default:
				return nil
			}
		}
	}
}

// readPart reads one datagram. The library's Receive will not do for a dump: it
// hides the closing message, which may be the only one that tells of a gap.
//
// There is nothing to wait for. The kernel has queued each part by the time that
// the request, or the read before, returns.
func (c *Conn) readPart() ([]syscall.NetlinkMessage, error) {
	raw, err := c.socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	if c.part == nil {
		c.part = make([]byte, maxDatagram)
	}
	var size int
	var readErr error
	err = raw.Control(func(fd uintptr) { size, _, readErr = unix.Recvfrom(int(fd), c.part, unix.MSG_TRUNC) })
	if err := cmp.Or(err, readErr); err != nil {
		return nil, os.NewSyscallError("netlink receive", err)
	}
	if size > len(c.part) {
		return nil, errMalformed
	}
	messages, err := syscall.ParseNetlinkMessage(c.part[:size])
	if err != nil {
		return nil, errMalformed
	}
	return messages, nil
}
