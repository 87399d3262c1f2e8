package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
)

// Knock is the start of a connection by TCP or UDP. Under any other protocol it is a ping.
type Knock struct {
	From     *Host
	To       netip.AddrPort
	Protocol corev1.Protocol
}

func (k Knock) String() string { return fmt.Sprintf("%s to %s by %s", k.From.Name, k.To, k.Protocol) }

// Answer is what came of a Knock.
type Answer string

// The answers.
const (
	Silence Answer = "silence"
	Opened  Answer = "opened"
	Refused Answer = "refused"
)

// Listen answers knocks at these ports, more cheaply than Serve.
func (h *Host) Listen(ports ...int32) {
	h.Lab.T.Helper()
	for _, port := range ports {
		h.Must(func() error {
			ln, err := net.ListenTCP("tcp", &net.TCPAddr{Port: int(port)})
			if err != nil {
				return err
			}
			h.own(ln)
			go func() {
				for conn, err := ln.Accept(); err == nil; conn, err = ln.Accept() {
					_ = conn.Close()
				}
			}()
			return h.listenUDP(int(port))
		})
	}
}

// KnockAll sends thousands of knocks at once. It waits up to limit for those that are awaited, and then a moment for the others.
func (l *Lab) KnockAll(knocks []Knock, limit time.Duration, awaited func(i int) bool) []Answer {
	l.T.Helper()
	sockets := slices.Repeat([]unix.PollFd{{Fd: -1}}, len(knocks))
	defer func() {
		for _, s := range sockets {
			_ = unix.Close(int(s.Fd))
		}
	}()
	byHost := map[*Host][]int{}
	for i, k := range knocks {
		byHost[k.From] = append(byHost[k.From], i)
	}
	for h, indexes := range byHost {
		h.Must(func() error {
			err := sysctl("net/ipv4/ping_group_range", "0 0")
			for _, i := range indexes {
				if err == nil {
					sockets[i], err = knocks[i].send()
				}
			}
			return err
		})
	}

	answers := slices.Repeat([]Answer{Silence}, len(knocks))
	for end, last := time.Now().Add(limit), false; ; time.Sleep(20 * time.Millisecond) {
		if _, err := unix.Poll(sockets, 0); errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			l.Must(err)
		}
		waiting := false
		for i, s := range sockets {
			if s.Revents&unix.POLLERR != 0 {
				answers[i] = Refused
			} else if s.Revents != 0 {
				answers[i] = Opened
			}
			waiting = waiting || answers[i] == Silence && awaited(i)
		}
		if last {
			return answers
		}
		last = !waiting || time.Now().After(end)
	}
}

// send returns the socket, and the event that means an answer.
func (k Knock) send() (unix.PollFd, error) {
	domain, icmp, echoRequest := unix.AF_INET6, unix.IPPROTO_ICMPV6, byte(128)
	var to unix.Sockaddr = &unix.SockaddrInet6{Addr: k.To.Addr().As16(), Port: int(k.To.Port())}
	if k.To.Addr().Is4() {
		domain, icmp, echoRequest = unix.AF_INET, unix.IPPROTO_ICMP, 8
		to = &unix.SockaddrInet4{Addr: k.To.Addr().As4(), Port: int(k.To.Port())}
	}
	kind, protocol, event := unix.SOCK_DGRAM, icmp, int16(unix.POLLIN)
	switch k.Protocol {
	case corev1.ProtocolTCP:
		kind, protocol, event = unix.SOCK_STREAM, 0, unix.POLLOUT
	case corev1.ProtocolUDP:
		protocol = 0
	}
	fd, err := unix.Socket(domain, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, protocol)
	if err == nil && k.Protocol == corev1.ProtocolUDP {
		// On a port that the kernel picks again, a knock would pass as part of an earlier flow until that is cut.
		k.From.knocks++
		port := 21000 + k.From.knocks%11000
		err = unix.Bind(fd, map[int]unix.Sockaddr{
			unix.AF_INET: &unix.SockaddrInet4{Port: port}, unix.AF_INET6: &unix.SockaddrInet6{Port: port},
		}[domain])
	}
	if err == nil {
		// A reset leaves no socket behind to meet a later knock.
		err = errors.Join(unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1}), unix.Connect(fd, to))
	}
	if err == nil && kind == unix.SOCK_DGRAM {
		_, err = unix.Write(fd, []byte{echoRequest, 7: 0})
	}
	if err != nil && !errors.Is(err, unix.EINPROGRESS) {
		return unix.PollFd{Fd: int32(fd)}, fmt.Errorf("%v: %w", k, err)
	}
	return unix.PollFd{Fd: int32(fd), Events: event}, nil
}
