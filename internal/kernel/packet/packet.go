// Package packet builds IP packets, and sends and receives whole Ethernet frames. That needs NET_RAW.
package packet

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// offloadSize is that of a struct virtio_net_hdr, which comes before each frame.
const offloadSize = 10

// Socket is a packet socket. It receives nothing before Listen.
type Socket struct {
	fd   int
	file *os.File
}

// Open returns a new socket.
func Open() (*Socket, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a packet socket, which needs NET_RAW: %w", err)
	}
	s := &Socket{fd, os.NewFile(uintptr(fd), "packet")}
	if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1); err != nil {
		s.Close()
		return nil, fmt.Errorf("setting up a packet socket: %w", err)
	}
	return s, nil
}

// Mark gives all that the socket sends a packet mark. It needs NET_ADMIN.
func (s *Socket) Mark(mark int) error {
	return unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_MARK, mark)
}

// Close ends a Receive too.
func (s *Socket) Close() { _ = s.file.Close() }

func address(link int, ethertype uint16) *unix.SockaddrLinklayer {
	return &unix.SockaddrLinklayer{Ifindex: link, Protocol: binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, ethertype))}
}

// Send sends a frame out of a link. The error is ENOBUFS if the link's traffic control drops it.
func (s *Socket) Send(link int, ethertype uint16, frame []byte) error {
	return unix.Sendto(s.fd, append(make([]byte, offloadSize), frame...), 0, address(link, ethertype))
}

// SendTCP sends a frame as the kernel's TCP would: the device completes the checksum,
// and cuts the payload into segments. The TCP header starts at tcp and has no options.
func (s *Socket) SendTCP(link int, ethertype uint16, frame []byte, tcp, segment int) error {
	const headerSize, checksumAt = 20, 16
	offload := []byte{unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, unix.VIRTIO_NET_HDR_GSO_TCPV4}
	if len(frame) <= tcp+headerSize+segment {
		offload[1], segment = unix.VIRTIO_NET_HDR_GSO_NONE, 0
	} else if ethertype == unix.ETH_P_IPV6 {
		offload[1] = unix.VIRTIO_NET_HDR_GSO_TCPV6
	}
	for _, field := range []int{tcp + headerSize, segment, tcp, checksumAt} {
		offload = binary.NativeEndian.AppendUint16(offload, uint16(field))
	}
	return unix.Sendto(s.fd, append(offload, frame...), 0, address(link, ethertype))
}

// Listen receives those frames of a link that have this big-endian word at this offset.
func (s *Socket) Listen(link int, ethertype uint16, offset int, word uint32) error {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: uint32(offset)},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: word, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: 1 << 16},
		{Code: unix.BPF_RET | unix.BPF_K},
	}
	return errors.Join(
		unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}),
		unix.Bind(s.fd, address(link, ethertype)))
}

// Receive returns the first bytes of the next frame, or os.ErrDeadlineExceeded.
func (s *Socket) Receive(deadline time.Time) ([]byte, error) {
	if err := s.file.SetReadDeadline(deadline); err != nil {
		return nil, err
	}
	buffer := make([]byte, 128)
	n, err := s.file.Read(buffer)
	return buffer[min(offloadSize, n):n], err
}
