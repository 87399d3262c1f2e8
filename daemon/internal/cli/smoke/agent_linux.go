package smoke

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const tryTimeout = time.Second

// greeting is an agent's answer over TCP.
type greeting struct {
	Pod    string
	Client netip.Addr
	MTU    int
}

// Agent is the program of the test's pods. It answers on TCP and UDP, and runs
// the checks in its argument, if any, leaving the failures in report.
func Agent(ctx context.Context, argument, report string) error {
	var t task
	if err := json.Unmarshal([]byte(argument), &t); err != nil {
		return fmt.Errorf("read the task: %w", err)
	}
	stop, err := answer()
	if err != nil {
		return err
	}
	defer stop()
	if len(t.Checks) == 0 {
		<-ctx.Done()
		return nil
	}
	checks := slices.Concat(t.Checks, t.Later)
	reasons := make([]string, len(checks))
	var wg sync.WaitGroup
	for i, c := range checks {
		wg.Go(func() {
			err := c.try()
			for end := time.Now().Add(t.Patience); err != nil && ctx.Err() == nil && time.Now().Before(end); {
				time.Sleep(200 * time.Millisecond)
				err = c.try()
			}
			if err != nil {
				reasons[i] = fmt.Sprintf("%.*s", maxReasonSize, err)
			}
		})
	}
	wg.Wait()
	data, err := json.Marshal(reasons)
	if err != nil {
		return err
	}
	return os.WriteFile(report, data, 0o644)
}

func answer() (stop func(), err error) {
	name, err := os.Hostname()
	if err != nil {
		return nil, err
	}
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{Port: agentPort})
	if err != nil {
		return nil, err
	}
	udp, err := net.ListenUDP("udp", &net.UDPAddr{Port: agentPort})
	if err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	// The kernel completes a connection that nobody accepts.
	guarded, err := net.ListenTCP("tcp", &net.TCPAddr{Port: guardedPort})
	if err != nil {
		return nil, errors.Join(err, tcp.Close(), udp.Close())
	}
	go func() {
		for {
			conn, err := tcp.Accept()
			if err != nil {
				return
			}
			_ = json.NewEncoder(conn).Encode(greeting{name, addrOf(conn.RemoteAddr()), mtuOf(addrOf(conn.LocalAddr()))})
			_ = conn.Close()
		}
	}()
	go func() {
		for buf := make([]byte, 1<<16); ; {
			n, from, err := udp.ReadFromUDPAddrPort(buf)
			if err != nil {
				return
			}
			_, _ = udp.WriteToUDPAddrPort(buf[:n], from)
		}
	}()
	return func() { _, _, _ = tcp.Close(), udp.Close(), guarded.Close() }, nil
}

func (c check) try() error {
	if c.Node == "" {
		return plain(c.reachOut())
	}
	conn, err := net.DialTimeout("tcp", c.Addr.String(), tryTimeout)
	if err != nil {
		return plain(err)
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(tryTimeout))
	var g greeting
	if err := json.NewDecoder(conn).Decode(&g); err != nil {
		return plain(err)
	}
	self := addrOf(conn.LocalAddr())
	switch {
	case g.Pod != c.Pod:
		return fmt.Errorf("another pod answered: %s", g.Pod)
	case c.Kind == podToPod && g.Client != self:
		return fmt.Errorf("the source address was changed to %s", g.Client)
	case c.Kind == fullMTU:
		return echo(c.Addr, min(g.MTU, mtuOf(self), 1<<16-1))
	case c.Kind == policy:
		return wantClosed(netip.AddrPortFrom(c.Addr.Addr(), guardedPort))
	}
	return nil
}

// wantClosed tries more than once, since a lost packet or a stalled process looks like a policy.
func wantClosed(to netip.AddrPort) error {
	for range 3 {
		if conn, err := net.DialTimeout("tcp", to.String(), tryTimeout); err == nil {
			_ = conn.Close()
			return fmt.Errorf("port %d answers, though a NetworkPolicy closes it", to.Port())
		}
	}
	return nil
}

// reachOut tries what is not one of the test's pods.
func (c check) reachOut() error {
	ctx, cancel := context.WithTimeout(context.Background(), 3*tryTimeout)
	defer cancel()
	dial, address := (&net.Dialer{}).DialContext, c.Name
	switch c.Kind {
	case dns:
		_, err := net.DefaultResolver.LookupHost(ctx, c.Name)
		return err
	case api:
		// The handshake shows that large packets come back. Nothing is sent after it, so the server need not be trusted.
		dial = (&tls.Dialer{Config: &tls.Config{InsecureSkipVerify: true}}).DialContext
		address = net.JoinHostPort(os.Getenv("KUBERNETES_SERVICE_HOST"), os.Getenv("KUBERNETES_SERVICE_PORT"))
	}
	conn, err := dial(ctx, "tcp", address)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// echo sends one packet of exactly size bytes that may not be fragmented. TCP
// would not do: offloads carry oversized segments across virtual links.
func echo(to netip.AddrPort, size int) error {
	headers, level, option := 20+8, unix.IPPROTO_IP, unix.IP_MTU_DISCOVER
	if to.Addr().Is6() {
		headers, level, option = 40+8, unix.IPPROTO_IPV6, unix.IPV6_MTU_DISCOVER
	}
	if size <= headers {
		return errors.New("the pod's MTU could not be read")
	}
	dialer := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		var err error
		failed := raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, unix.IP_PMTUDISC_DO) })
		return errors.Join(failed, err)
	}}
	conn, err := dialer.Dial("udp", to.String())
	if err != nil {
		return plain(err)
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(tryTimeout))
	sent, got := bytes.Repeat([]byte{'k'}, size-headers), make([]byte, size)
	n, err := conn.Write(sent)
	if err == nil {
		n, err = conn.Read(got)
	}
	if err != nil {
		return fmt.Errorf("small packets pass, but not one of %d bytes: %w", size, plain(err))
	}
	if !bytes.Equal(got[:n], sent) {
		return fmt.Errorf("a packet of %d bytes came back changed", size)
	}
	return nil
}

// plain drops the addresses from an error, since the report names them.
func plain(err error) error {
	if e, ok := errors.AsType[*net.DNSError](err); ok && e.IsNotFound {
		return errors.New("the name server does not know the name")
	} else if ok {
		return errors.New("no answer from the name server")
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return errno
	}
	if e, ok := errors.AsType[net.Error](err); ok && e.Timeout() {
		return errors.New("no answer")
	}
	return err
}

func addrOf(a net.Addr) netip.Addr {
	tcp, _ := a.(*net.TCPAddr)
	return tcp.AddrPort().Addr().Unmap()
}

// mtuOf returns the MTU of the link that holds addr, or 0.
func mtuOf(addr netip.Addr) int {
	links, _ := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			if prefix, err := netip.ParsePrefix(a.String()); err == nil && prefix.Addr() == addr {
				return link.MTU
			}
		}
	}
	return 0
}
