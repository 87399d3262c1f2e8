package kernel

import (
	"cmp"
	"errors"
	"os"
	"syscall"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// maxDatagram is the most that the kernel puts in one part of a dump.
const maxDatagram = 32 << 10

// ErrMalformed means that an answer could not be read.
var ErrMalformed = errors.New("truncated or malformed netlink message")

// Receiver reads the answers to requests. The library's Receive takes two system calls
// for a datagram, and hides a dump's closing message, which may be the only one that
// tells of a gap.
type Receiver struct {
	datagram []byte
}

// Receive reads one datagram, whose messages are valid until the next call.
//
// There is nothing to wait for. The kernel has queued each answer by the time that
// the request, or the read before, returns.
func (r *Receiver) Receive(socket *netlink.Conn) ([]syscall.NetlinkMessage, error) {
	if r.datagram == nil {
		r.datagram = make([]byte, maxDatagram)
	}
	var size int
	err := WithDescriptor(socket, func(fd int) (err error) {
		size, _, err = unix.Recvfrom(fd, r.datagram, unix.MSG_TRUNC)
		return os.NewSyscallError("netlink receive", err)
	})
	if err != nil {
		return nil, err
	}
	if size > len(r.datagram) {
		return nil, ErrMalformed
	}
	messages, err := syscall.ParseNetlinkMessage(r.datagram[:size])
	if err != nil {
		return nil, ErrMalformed
	}
	return messages, nil
}

// WithDescriptor lends out a socket's descriptor.
func WithDescriptor(socket *netlink.Conn, use func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return cmp.Or(err, useErr)
}
