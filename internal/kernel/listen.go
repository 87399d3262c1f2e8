package kernel

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Message is one netlink message.
type Message = netlink.Message

// Listener receives the kernel's notifications.
type Listener struct {
	conn *netlink.Conn
}

// Listen joins multicast groups of a netlink protocol. Notifications queue up
// from then on, so nothing is missed before Run.
func Listen(protocol int, groups ...int) (*Listener, error) {
	conn, err := netlink.Dial(protocol, &netlink.Config{MessageBufferSize: 64 << 10})
	if err != nil {
		return nil, fmt.Errorf("open a netlink socket: %w", err)
	}
	// A small buffer costs only a needless full comparison after a burst.
	_ = conn.SetReadBuffer(2 << 20)
	for _, group := range groups {
		if err := conn.JoinGroup(uint32(group)); err != nil {
			_ = conn.Close()
			return nil, fmt.Errorf("join netlink group %d: %w", group, err)
		}
	}
	return &Listener{conn}, nil
}

// Subscribe sends a request that makes the kernel notify this socket. If that fails, it closes the listener.
func (l *Listener) Subscribe(kind netlink.HeaderType, body []byte) error {
	// The answer may come after the first notifications, which are lost.
	_, err := l.conn.Send(Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | netlink.Acknowledge}, Data: body})
	for answered := false; err == nil && !answered; {
		var messages []Message
		messages, err = l.conn.Receive()
		answered = slices.ContainsFunc(messages, func(m Message) bool { return m.Header.Type == netlink.Error })
	}
	if err != nil {
		_ = l.conn.Close()
	}
	return err
}

// Ignore has the kernel leave out the notifications of some kinds that a socket's own requests cause.
func (l *Listener) Ignore(port uint32, kinds ...uint16) error {
	// A filter reads in network order, and the header is in the machine's.
	const kindAt, portAt = 4, 12
	port = binary.BigEndian.Uint32(binary.NativeEndian.AppendUint32(nil, port))
	program := []bpf.Instruction{
		bpf.LoadAbsolute{Off: portAt, Size: 4},
		bpf.JumpIf{Val: port, SkipFalse: uint8(len(kinds) + 1)},
		bpf.LoadAbsolute{Off: kindAt, Size: 2},
	}
	for i, kind := range kinds {
		kind = binary.BigEndian.Uint16(binary.NativeEndian.AppendUint16(nil, kind))
		program = append(program, bpf.JumpIf{Val: uint32(kind), SkipTrue: uint8(len(kinds) - i)})
	}
	filter, err := bpf.Assemble(append(program, bpf.RetConstant{Val: math.MaxUint32}, bpf.RetConstant{}))
	if err != nil {
		return err
	}
	return l.conn.SetBPF(filter)
}

// Run calls each for every notification, and lost when some were dropped or
// could not be read, until ctx ends. Then it closes the listener.
func (l *Listener) Run(ctx context.Context, each func(Message), lost func()) error {
	defer context.AfterFunc(ctx, func() { _ = l.conn.Close() })()
	defer l.conn.Close()
	for {
		for m, err := range l.conn.ReceiveIter() {
			switch {
			case ctx.Err() != nil:
				return nil
			case err == nil:
				each(m)
			case isBroken(err):
				return err
			default:
				lost()
			}
		}
	}
}

// isBroken tells a socket that has failed from an overrun or a damaged message.
func isBroken(err error) bool {
	_, failed := errors.AsType[*os.SyscallError](err)
	return failed && !errors.Is(err, unix.ENOBUFS)
}
