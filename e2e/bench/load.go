package main

import (
	"errors"
	"fmt"
	"net/netip"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// The loads use blocking sockets, with client and server on one core. What they
// measure is therefore the CPU that a packet costs from end to end.

// A load is one kind of traffic.
type load struct {
	name, unit string
	socket     int
	// serve runs until its socket is shut down, and adds the work done to done.
	serve func(fd int, done *atomic.Int64)
	// client repeats its work until more returns false.
	client func(dst unix.Sockaddr, more func() bool) error
	// value turns work per second into the unit.
	value func(rate float64) float64
	scale scale
}

const (
	message   = 64
	batch     = 32
	bulkWrite = 128 << 10
	warmUp    = 20 * time.Millisecond
)

var (
	stream   = &load{"TCP stream", "Gbit/s", unix.SOCK_STREAM, serveStream, sendStream, func(r float64) float64 { return r * 8 / 1e9 }, higher}
	trips    = &load{"round trip", "µs", unix.SOCK_STREAM, serveEcho, sendTrips, func(r float64) float64 { return 1e6 / r }, faster}
	udp      = &load{"small UDP", "kpps", unix.SOCK_DGRAM, serveUDPInBatches, sendUDP, thousands, higher}
	udpWoken = &load{"small UDP read singly", "kpps", unix.SOCK_DGRAM, serveUDP, sendUDP, thousands, higher}
	conns    = &load{"connections", "k/s", unix.SOCK_STREAM, serveOnce, sendConnections, thousands, higher}
)

func thousands(rate float64) float64 { return rate / 1e3 }

// Each sample has its own port, and so meets no conntrack entry of another.
const firstPort, lastPort = 10000, 30000

var nextPort = firstPort

// measure sends the load from one host to dst, where another serves it.
func (ld *load) measure(from, to *lab.Host, dst netip.Addr, length time.Duration) float64 {
	nextPort++
	var fd int
	to.Must(func() (err error) {
		if fd, err = open(ld.socket); err != nil {
			return err
		}
		if err := unix.Bind(fd, &unix.SockaddrInet4{Port: nextPort}); err != nil || ld.socket == unix.SOCK_DGRAM {
			return err
		}
		return unix.Listen(fd, 128)
	})
	var done atomic.Int64
	served := make(chan error)
	go func() {
		served <- to.Do(func() error {
			err := pin()
			ld.serve(fd, &done)
			return err
		})
	}()

	var rate float64
	err := from.Do(func() error {
		if err := pin(); err != nil {
			return err
		}
		start, base := time.Now(), int64(-1)
		return ld.client(&unix.SockaddrInet4{Addr: dst.As4(), Port: nextPort}, func() bool {
			elapsed := time.Since(start)
			if base < 0 && elapsed > warmUp {
				start, base = time.Now(), done.Load()
			} else if base >= 0 && elapsed > length {
				rate = float64(done.Load()-base) / elapsed.Seconds()
				return false
			}
			return true
		})
	})
	_ = unix.Shutdown(fd, unix.SHUT_RDWR)
	if err = errors.Join(err, <-served, unix.Close(fd)); err != nil {
		from.Lab.Must(fmt.Errorf("%s from %s to %s: %w", ld.name, from.Name, dst, err))
	}
	return ld.value(rate)
}

func open(kind int) (int, error) {
	fd, err := unix.Socket(unix.AF_INET, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	patience := &unix.Timeval{Sec: 10}
	err = errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, patience),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, patience))
	if kind == unix.SOCK_DGRAM {
		return fd, errors.Join(err, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20))
	}
	// A namespace inherits the machine's congestion control.
	return fd, errors.Join(err, unix.SetsockoptString(fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "cubic"),
		unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1))
}

// connected calls use with a socket that is connected to dst.
func connected(kind int, dst unix.Sockaddr, use func(fd int) error) error {
	fd, err := open(kind)
	if err != nil {
		return err
	}
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Connect(fd, dst)
	}
	if err == nil || errors.Is(err, unix.EISCONN) {
		err = use(fd)
	}
	return errors.Join(err, unix.Close(fd))
}

// steady repeats a read or write that a signal has interrupted.
func steady(call func(int, []byte) (int, error), fd int, data []byte) (int, error) {
	for {
		if n, err := call(fd, data); !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

// accepting calls use with each connection in turn.
func accepting(listener int, use func(fd int)) {
	for {
		fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC)
		if errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			return
		}
		use(fd)
		_ = unix.Close(fd)
	}
}

func exchange(fd int, data []byte) error {
	if _, err := steady(unix.Write, fd, data); err != nil {
		return err
	}
	n, err := steady(unix.Read, fd, data)
	if err == nil && n != len(data) {
		err = fmt.Errorf("%d of %d bytes came back", n, len(data))
	}
	return err
}

func echo(fd int, data []byte) bool {
	n, err := steady(unix.Read, fd, data)
	if err == nil && n > 0 {
		_, err = steady(unix.Write, fd, data[:n])
	}
	return err == nil && n > 0
}

func serveStream(listener int, done *atomic.Int64) {
	data := make([]byte, bulkWrite)
	accepting(listener, func(fd int) {
		for {
			n, _ := steady(unix.Read, fd, data)
			if n <= 0 {
				return
			}
			done.Add(int64(n))
		}
	})
}

func sendStream(dst unix.Sockaddr, more func() bool) error {
	data := make([]byte, bulkWrite)
	return connected(unix.SOCK_STREAM, dst, func(fd int) (err error) {
		for err == nil && more() {
			_, err = steady(unix.Write, fd, data)
		}
		return err
	})
}

func serveEcho(listener int, done *atomic.Int64) {
	data := make([]byte, message)
	accepting(listener, func(fd int) {
		for echo(fd, data) {
			done.Add(1)
		}
	})
}

func sendTrips(dst unix.Sockaddr, more func() bool) error {
	data := make([]byte, message)
	return connected(unix.SOCK_STREAM, dst, func(fd int) (err error) {
		for err == nil && more() {
			err = exchange(fd, data)
		}
		return err
	})
}

func serveOnce(listener int, done *atomic.Int64) {
	data := make([]byte, message)
	accepting(listener, func(fd int) {
		if echo(fd, data) {
			done.Add(1)
		}
	})
}

func sendConnections(dst unix.Sockaddr, more func() bool) (err error) {
	data := make([]byte, message)
	for err == nil && more() {
		err = connected(unix.SOCK_STREAM, dst, func(fd int) error { return exchange(fd, data) })
	}
	return err
}

type mmsghdr struct {
	unix.Msghdr
	size uint32
}

func newBatch() *[batch]mmsghdr {
	var messages [batch]mmsghdr
	for i := range messages {
		messages[i].Iov = &unix.Iovec{Base: &make([]byte, message)[0], Len: message}
		messages[i].Iovlen = 1
	}
	return &messages
}

// serveUDP answers the first datagram, so that conntrack has seen a reply, and
// counts the rest.
func serveUDP(fd int, done *atomic.Int64) {
	data := make([]byte, message)
	_, from, err := unix.Recvfrom(fd, data, 0)
	for errors.Is(err, unix.EINTR) {
		_, from, err = unix.Recvfrom(fd, data, 0)
	}
	if err != nil || from == nil || unix.Sendto(fd, data, 0, from) != nil {
		return
	}
	for messages := newBatch(); ; {
		n, _, errno := unix.Syscall6(unix.SYS_RECVMMSG, uintptr(fd), uintptr(unsafe.Pointer(messages)), batch, unix.MSG_WAITFORONE, 0, 0)
		if errno == unix.EINTR {
			continue
		} else if errno != 0 || messages[0].size == 0 {
			return
		}
		done.Add(int64(n))
	}
}

// serveUDPInBatches waits its turn. An ordinary thread preempts the sender for
// each datagram, which adds two context switches to its cost.
func serveUDPInBatches(fd int, done *atomic.Int64) {
	if unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_BATCH}, 0) == nil {
		serveUDP(fd, done)
	}
}

func sendUDP(dst unix.Sockaddr, more func() bool) error {
	return connected(unix.SOCK_DGRAM, dst, func(fd int) error {
		if err := exchange(fd, make([]byte, message)); err != nil {
			return err
		}
		for messages := newBatch(); more(); {
			if _, _, errno := unix.Syscall6(unix.SYS_SENDMMSG, uintptr(fd), uintptr(unsafe.Pointer(messages)), batch, 0, 0, 0); errno != 0 && errno != unix.EINTR {
				return errno
			}
		}
		return nil
	})
}
