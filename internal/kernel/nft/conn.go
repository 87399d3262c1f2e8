package nft

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

const (
	// A transaction is one datagram, however large. The sizes are limits, not allocations.
	sendBuffer, receiveBuffer = 256 << 20, 32 << 20
	// headerSize is that of the header that starts every netfilter message.
	headerSize = 4
)

// patience ends the library's wait for an answer to each message. The kernel gives
// only one when it refuses a transaction as a whole.
var patience = time.Second

// Conn is a netfilter socket that is opened when it is first needed. Closing one
// soon after a deletion takes 15 ms, so an operation shares a single one. Only
// Event may be called concurrently with the rest.
type Conn struct {
	library *nftables.Conn
	socket  *netlink.Conn
	answers kernel.Receiver
	// port is the socket's netlink address, which its notifications carry.
	port atomic.Uint32
}

func (c *Conn) open(options ...nftables.ConnOption) error {
	if c.library != nil {
		return nil
	}
	keep := nftables.WithSockOptions(func(socket *netlink.Conn) error {
		c.socket = socket
		// Without the right to such buffers, all but the largest transactions still fit.
		_, _ = socket.SetWriteBuffer(sendBuffer), socket.SetReadBuffer(receiveBuffer)
		return nil
	})
	library, err := nftables.New(append(options, nftables.AsLasting(), keep)...)
	if err != nil {
		return fmt.Errorf("opening a netfilter socket: %w", err)
	}
	c.library = library
	c.port.Store(c.socket.PID())
	return nil
}

// Close closes the socket. The Conn can be used again.
func (c *Conn) Close() {
	if c.library != nil {
		c.port.Store(0)
		_ = c.library.CloseLasting()
		c.library, c.socket = nil, nil
	}
}

// Descriptor returns the socket's descriptor, or -1 if it is not open.
func (c *Conn) Descriptor() int {
	fd := -1
	if c.library != nil {
		_ = kernel.WithDescriptor(c.socket, func(f int) error { fd = f; return nil })
	}
	return fd
}

// Request is a question or command for any netfilter subsystem.
type Request struct {
	Type       netlink.HeaderType
	Flags      netlink.HeaderFlags
	Family     Family
	Attributes []netlink.Attribute
}

// Do sends a request and hands over the answers as they come. each must not use c,
// or keep the message.
func (c *Conn) Do(r Request, each func(netlink.Message)) error {
	_, err := c.do(r, each)
	return err
}

// do also reports whether some table changed during a listing.
func (c *Conn) do(r Request, each func(netlink.Message)) (interrupted bool, _ error) {
	attributes, err := netlink.MarshalAttributes(r.Attributes)
	if err != nil {
		return false, err
	}
	if err := c.open(); err != nil {
		return false, err
	}
	_, err = c.socket.Send(netlink.Message{
		Header: netlink.Header{Type: r.Type, Flags: netlink.Request | r.Flags},
		Data:   append([]byte{byte(r.Family), unix.NFNETLINK_V0, 0, 0}, attributes...),
	})
	if err == nil {
		interrupted, err = c.receive(r.Flags&(netlink.Dump|netlink.Acknowledge) != 0, each)
	}
	if err != nil && !isAbsent(err) {
		c.Close() // answers may be left unread
	}
	return interrupted, err
}

// receive reads one datagram or, if the answer has a closing message, up to that.
func (c *Conn) receive(hasEnd bool, each func(netlink.Message)) (interrupted bool, _ error) {
	for {
		messages, err := c.answers.Receive(c.socket)
		if err != nil {
			return interrupted, err
		}
		for _, m := range messages {
			interrupted = interrupted || m.Header.Flags&unix.NLM_F_DUMP_INTR != 0
			if len(m.Data) < headerSize {
				return interrupted, kernel.ErrMalformed
			}
			switch errno := -int32(binary.NativeEndian.Uint32(m.Data)); {
			case m.Header.Type != unix.NLMSG_DONE && m.Header.Type != unix.NLMSG_ERROR:
				each(netlink.Message{Header: netlink.Header{Type: netlink.HeaderType(m.Header.Type)}, Data: m.Data})
			case errno != 0:
				return interrupted, unix.Errno(errno)
			default:
				return interrupted, nil
			}
		}
		if !hasEnd {
			return interrupted, nil
		}
	}
}

// transact sends what queue gives the library, as one transaction.
func (c *Conn) transact(id TableID, queue func(*transaction)) error {
	if err := c.open(); err != nil {
		return err
	}
	tx := transaction{Conn: c.library, table: id.inLibrary()}
	queue(&tx)
	if tx.err == nil {
		tx.err = c.flush()
	}
	if tx.err != nil {
		c.Close() // it may hold queued messages and unread answers
		return fmt.Errorf("writing nftables table %s: %w", id.Name, tx.err)
	}
	return nil
}

// flush returns the kernel's verdict on what is queued, however long that takes. The
// kernel works while the request is sent, so the deadline may pass with all answers unread.
func (c *Conn) flush() error {
	_ = c.socket.SetReadDeadline(time.Now().Add(patience))
	err := c.library.Flush()
	_ = c.socket.SetReadDeadline(time.Time{})
	if first, ok := errors.AsType[*netlink.OpError](err); !ok || !errors.Is(first, os.ErrDeadlineExceeded) {
		return err
	}
	for {
		if _, err := c.receive(true, func(netlink.Message) {}); errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// Supported returns an error if the kernel has no nftables, or refuses it to us.
func (c *Conn) Supported() error {
	if err := c.Do(question(unix.NFT_MSG_GETTABLE, netlink.Dump, TableID{Family: Inet}), func(netlink.Message) {}); err != nil {
		return fmt.Errorf("the kernel does not answer for nftables: %w", err)
	}
	return nil
}

// isAbsent tells the errors that mean that there is no such thing, or no nftables at all.
func isAbsent(err error) bool {
	absent := []error{unix.ENOENT, unix.EINVAL, unix.EOPNOTSUPP, unix.EPROTONOSUPPORT, unix.EAFNOSUPPORT}
	return slices.ContainsFunc(absent, func(e error) bool { return errors.Is(err, e) })
}

// Event is a change to some table.
type Event struct {
	Table TableID
	// Chain is set if the change was to a chain or to one of its rules.
	Chain string
	// Set is set if the change was to elements.
	Set          string
	TableDeleted bool
	// Accepts is set if the change was to a rule with that verdict.
	Accepts bool
	// Own means that the Conn made the change.
	Own bool
}

// Event reads a notification of the group NFNLGRP_NFTABLES, which iptables-nft
// causes too. It returns false for a message that names no table.
func (c *Conn) Event(m netlink.Message) (Event, bool) {
	subsystem, kind := m.Header.Type>>8, m.Header.Type&0xff
	if subsystem != unix.NFNL_SUBSYS_NFTABLES || kind == unix.NFT_MSG_NEWGEN || len(m.Data) < headerSize {
		return Event{}, false
	}
	e := Event{Table: tableOf(m), TableDeleted: kind == unix.NFT_MSG_DELTABLE, Own: m.Header.PID != 0 && m.Header.PID == c.port.Load()}
	switch kind {
	case unix.NFT_MSG_NEWRULE, unix.NFT_MSG_DELRULE:
		e.Chain = text(attribute(m.Data[headerSize:], unix.NFTA_RULE_CHAIN))
		e.Accepts = parseRule(m).Verdict() == Accept
	case unix.NFT_MSG_NEWSETELEM, unix.NFT_MSG_DELSETELEM:
		e.Set = text(attribute(m.Data[headerSize:], unix.NFTA_SET_ELEM_LIST_SET))
	case unix.NFT_MSG_NEWCHAIN, unix.NFT_MSG_DELCHAIN:
		e.Chain = text(attribute(m.Data[headerSize:], unix.NFTA_CHAIN_NAME))
	}
	return e, true
}
