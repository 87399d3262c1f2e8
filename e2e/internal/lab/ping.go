package lab

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/net/ipv6"
	"golang.org/x/sys/unix"
)

// A raw socket sees every reply that reaches its host; the ID tells ours.
var lastPingID atomic.Uint32

type echoSocket struct {
	conn           *net.IPConn
	dst            netip.Addr
	id             uint16
	request, reply icmp.Type
	headers        int
}

func (h *Host) openEcho(dst netip.Addr) (*echoSocket, error) {
	s := &echoSocket{dst: dst, id: uint16(lastPingID.Add(1)), request: ipv4.ICMPTypeEcho, reply: ipv4.ICMPTypeEchoReply, headers: 28}
	network, level, noFragments := "ip4:1", unix.IPPROTO_IP, unix.IP_MTU_DISCOVER
	if dst.Is6() {
		s.request, s.reply, s.headers = ipv6.ICMPTypeEchoRequest, ipv6.ICMPTypeEchoReply, 48
		network, level, noFragments = "ip6:58", unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER
	}
	return s, h.Do(func() (err error) {
		if s.conn, err = net.ListenIP(network, nil); err != nil {
			return err
		}
		return errors.Join(
			setsockopt(s.conn, level, noFragments, unix.IP_PMTUDISC_DO),
			setsockopt(s.conn, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 8<<20))
	})
}

func (s *echoSocket) send(seq, size int) error {
	m := icmp.Message{Type: s.request, Body: &icmp.Echo{ID: int(s.id), Seq: seq, Data: payload(size - s.headers)}}
	data, err := m.Marshal(nil)
	if err == nil {
		_, err = s.conn.WriteToIP(data, &net.IPAddr{IP: s.dst.AsSlice()})
	}
	return err
}

// receive returns the sequence number of the next reply.
func (s *echoSocket) receive() (int, error) {
	data := make([]byte, 128)
	for {
		n, _, err := s.conn.ReadFromIP(data)
		if err != nil {
			return 0, err
		}
		m, err := icmp.ParseMessage(s.reply.Protocol(), data[:n])
		if err == nil && m.Type == s.reply && binary.BigEndian.Uint16(data[4:]) == s.id {
			return int(binary.BigEndian.Uint16(data[6:])), nil
		}
	}
}

const smallPing = 104

// Ping sends one echo request and waits for the reply.
func (h *Host) Ping(dst netip.Addr) error { return h.ping(dst, smallPing, Timeout) }

// PingSize is Ping with an IP packet of size bytes that may not be fragmented.
func (h *Host) PingSize(dst netip.Addr, size int) error { return h.ping(dst, size, Timeout) }

// PingWithin is Ping with a limit of the caller's.
func (h *Host) PingWithin(dst netip.Addr, limit time.Duration) error {
	return h.ping(dst, smallPing, limit)
}

func (h *Host) ping(dst netip.Addr, size int, limit time.Duration) error {
	s, err := h.openEcho(dst)
	if err == nil {
		defer func() { _ = s.conn.Close() }()
		if err = s.send(0, size); err == nil {
			_ = s.conn.SetDeadline(time.Now().Add(limit))
			_, err = s.receive()
		}
	}
	if err != nil {
		return fmt.Errorf("%s: ping of %d bytes to %s: %w", h.Name, size, dst, err)
	}
	return nil
}

// WaitReach waits until each address answers a ping, and returns how long that took.
func (h *Host) WaitReach(dsts ...netip.Addr) time.Duration {
	h.Lab.T.Helper()
	var took time.Duration
	for _, dst := range dsts {
		limit := 50 * time.Millisecond
		took += h.Lab.Eventually(h.Name+" reaches "+dst.String(), func() error {
			limit = min(limit+50*time.Millisecond, time.Second)
			return h.PingWithin(dst, limit)
		})
	}
	return took
}

// Unreachable returns an error if dst answers a ping within half a second.
func (h *Host) Unreachable(dst netip.Addr) error {
	if h.PingWithin(dst, 500*time.Millisecond) == nil {
		return fmt.Errorf("%s reaches %s", h.Name, dst)
	}
	return nil
}

// PingInterval is the time between a Pinger's requests.
const PingInterval = 10 * time.Millisecond

// Pinger pings in the background, for ten minutes at most.
type Pinger struct {
	host          *Host
	socket        *echoSocket
	stop, stopped chan struct{}

	mu      sync.Mutex
	sent    []time.Time
	replies map[int]int
}

// PingStats is what a Pinger saw.
type PingStats struct {
	Sent, Lost, Duplicates int
	// Outage is the longest time for which requests went unanswered.
	Outage time.Duration
}

// StartPinger starts pinging dst. The first request is sent before it returns.
func (h *Host) StartPinger(dst netip.Addr) *Pinger {
	h.Lab.T.Helper()
	s, err := h.openEcho(dst)
	h.Lab.Must(err)
	h.own(s.conn)
	p := &Pinger{host: h, socket: s, stop: make(chan struct{}), stopped: make(chan struct{}), replies: map[int]int{}}
	_ = p.send()
	go func() {
		defer close(p.stopped)
		for range 10 * time.Minute / PingInterval {
			select {
			case <-p.stop:
				_ = p.send()
				return
			case <-time.After(PingInterval):
				if errors.Is(p.send(), net.ErrClosed) {
					return
				}
			}
		}
	}()
	go func() {
		for {
			seq, err := s.receive()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err == nil {
				p.mu.Lock()
				p.replies[seq]++
				p.mu.Unlock()
			}
		}
	}()
	return p
}

func (p *Pinger) send() error {
	p.mu.Lock()
	seq := len(p.sent)
	p.sent = append(p.sent, time.Now())
	p.mu.Unlock()
	return p.socket.send(seq, smallPing)
}

// Stats returns the counts so far. Requests still under way count as lost.
func (p *Pinger) Stats() PingStats {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := PingStats{Sent: len(p.sent)}
	firstLost := 0
	for seq, at := range p.sent {
		if n := p.replies[seq]; n > 0 {
			s.Duplicates += n - 1
			firstLost = seq + 1
		} else {
			s.Lost++
			s.Outage = max(s.Outage, at.Sub(p.sent[firstLost])+PingInterval)
		}
	}
	return s
}

// Stop sends a last request, waits a moment for missing replies and returns the counts.
func (p *Pinger) Stop() PingStats {
	close(p.stop)
	<-p.stopped
	for end := time.Now().Add(time.Second); p.Stats().Lost > 0 && time.Now().Before(end); {
		time.Sleep(PingInterval)
	}
	_ = p.socket.conn.Close()
	return p.Stats()
}

// WantNoLoss stops the pinger and fails the test unless each request had one reply.
func (p *Pinger) WantNoLoss() {
	t := p.host.Lab.T
	t.Helper()
	if s := p.Stop(); s.Lost > 0 || s.Duplicates > 0 {
		t.Errorf("%s pinging %s: %+v, want no loss and no duplicate", p.host.Name, p.socket.dst, s)
	}
}
