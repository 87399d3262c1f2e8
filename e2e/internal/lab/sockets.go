package lab

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// Port is served on every pod and node, and on Outside.
const Port = 7000

// Marker fills the payload of all traffic that the lab sends, so that a
// capture can be searched for it.
const Marker = "k3snet-lab-payload."

// Timeout is how long one ping, datagram or connection attempt is waited for.
var Timeout = slowerInVM(3 * time.Second)

func payload(size int) []byte { return bytes.Repeat([]byte(Marker), size/len(Marker)+1)[:size] }

// DialContext opens a socket in the host. The address must not be a host name.
func (h *Host) DialContext(ctx context.Context, network, address string) (conn net.Conn, err error) {
	err = h.Do(func() error {
		conn, err = (&net.Dialer{Timeout: Timeout}).DialContext(ctx, network, address)
		return err
	})
	return conn, err
}

// Dial is DialContext with no context.
func (h *Host) Dial(network, address string) (net.Conn, error) {
	return h.DialContext(context.Background(), network, address)
}

// Serve answers on a TCP and UDP port of both families: first a line with the
// host's name and the source that it saw, then an echo.
func (h *Host) Serve(port int) {
	h.Lab.T.Helper()
	h.Must(func() error {
		ln, err := net.ListenTCP("tcp", &net.TCPAddr{Port: port})
		if err != nil {
			return err
		}
		h.own(ln)
		go h.serveTCP(ln)
		return h.listenUDP(port)
	})
}

func (h *Host) listenUDP(port int) error {
	udp, err := net.ListenUDP("udp", &net.UDPAddr{Port: port})
	if err != nil {
		return err
	}
	h.own(udp)
	go h.serveUDP(udp)
	return setsockopt(udp, unix.IPPROTO_IPV6, unix.IPV6_RECVPKTINFO, 1)
}

func (h *Host) serveTCP(ln net.Listener) {
	for {
		conn, err := ln.Accept()
		if err != nil {
			return
		}
		h.own(conn)
		go func() {
			_, _ = fmt.Fprintln(conn, h.Name, conn.RemoteAddr())
			// Hiding the type avoids splice, whose pipes are a scarce resource.
			_, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn})
			_ = conn.Close()
		}()
	}
}

func (h *Host) serveUDP(conn *net.UDPConn) {
	data, oob := make([]byte, 1<<16), make([]byte, 64)
	for {
		n, oobn, _, from, err := conn.ReadMsgUDPAddrPort(data, oob)
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			continue
		}
		// Answer from the address that was asked, by whichever link the routes say.
		clear(oob[unix.CmsgLen(net.IPv6len):])
		_, _, _ = conn.WriteMsgUDPAddrPort(fmt.Appendf(nil, "%s %s\n%s", h.Name, from, data[:n]), oob[:oobn], from)
	}
}

func setsockopt(conn syscall.Conn, level, name, value int) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var inner error
	err = raw.Control(func(fd uintptr) { inner = unix.SetsockoptInt(int(fd), level, name, value) })
	return errors.Join(err, inner)
}

// Reply says who answered, and whom it saw asking.
type Reply struct {
	Server     string
	Source     netip.Addr
	SourcePort int
}

func parseReply(line string) (Reply, error) {
	server, source, _ := strings.Cut(strings.TrimSpace(line), " ")
	from, err := netip.ParseAddrPort(source)
	return Reply{Server: server, Source: from.Addr().Unmap(), SourcePort: int(from.Port())}, err
}

func hostPort(dst netip.Addr, port int) string { return netip.AddrPortFrom(dst, uint16(port)).String() }

// Conn is a TCP connection to a Serve.
type Conn struct {
	net.Conn
	Reply
	host *Host
}

// Connect opens a connection that stays until it is closed or the host goes.
func (h *Host) Connect(dst netip.Addr, port int) (*Conn, error) {
	conn, err := h.Dial("tcp", hostPort(dst, port))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", h.Name, err)
	}
	h.own(conn)
	c := &Conn{Conn: conn, host: h}
	_ = conn.SetDeadline(time.Now().Add(Timeout))
	// Nothing follows the line until we send, so the buffer swallows nothing.
	line, err := bufio.NewReader(conn).ReadString('\n')
	if err == nil {
		c.Reply, err = parseReply(line)
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("%s: %w", h.Name, err)
	}
	return c, conn.SetDeadline(time.Time{})
}

// Echo sends size bytes and wants the same back within Patience.
func (c *Conn) Echo(size int) error {
	_ = c.SetDeadline(time.Now().Add(Patience))
	sent, got := payload(size), make([]byte, size)
	go func() { _, _ = c.Write(sent) }()
	if n, err := io.ReadFull(c, got); err != nil {
		return fmt.Errorf("%s: %d of %d bytes came back: %w", c.host.Name, n, size, err)
	}
	if !bytes.Equal(sent, got) {
		return fmt.Errorf("%s: other bytes came back from %s than were sent", c.host.Name, c.RemoteAddr())
	}
	return nil
}

// TCP makes one connection to a Serve.
func (h *Host) TCP(dst netip.Addr, port int) (Reply, error) {
	c, err := h.Connect(dst, port)
	if err != nil {
		return Reply{}, err
	}
	return c.Reply, c.Close()
}

// UDP sends one datagram to a Serve.
func (h *Host) UDP(dst netip.Addr, port int) (Reply, error) {
	conn, err := h.Dial("udp", hostPort(dst, port))
	if err != nil {
		return Reply{}, fmt.Errorf("%s: %w", h.Name, err)
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(Timeout))
	var line string
	if _, err = conn.Write([]byte(Marker)); err == nil {
		line, err = bufio.NewReader(conn).ReadString('\n')
	}
	if err != nil {
		return Reply{}, fmt.Errorf("%s: %w", h.Name, err)
	}
	return parseReply(line)
}

// Bulk sends size bytes by TCP to dst's Port and back.
func (h *Host) Bulk(dst netip.Addr, size int) error {
	c, err := h.Connect(dst, Port)
	if err != nil {
		return err
	}
	return errors.Join(c.Echo(size), c.Close())
}

// SeenAs returns nil if dst's Port answers by TCP and UDP and sees the host as source.
func (h *Host) SeenAs(dst, source netip.Addr) error {
	for _, try := range []func(netip.Addr, int) (Reply, error){h.TCP, h.UDP} {
		r, err := try(dst, Port)
		if err != nil {
			return err
		}
		if r.Source != source {
			return fmt.Errorf("%s at %s saw %s as %s, want %s", r.Server, dst, h.Name, r.Source, source)
		}
	}
	return nil
}

// Datagram sends size bytes by UDP to dst's Port, in fragments if need be, and
// waits a quarter of Timeout for the echo.
func (h *Host) Datagram(dst netip.Addr, size int) error {
	conn, err := h.Dial("udp", hostPort(dst, Port))
	if err != nil {
		return err
	}
	defer func() { _ = conn.Close() }()
	_ = conn.SetDeadline(time.Now().Add(Timeout / 4))
	if _, err := conn.Write(payload(size)); err != nil {
		return err
	}
	data := make([]byte, size+256)
	n, err := conn.Read(data)
	if err == nil && !bytes.HasSuffix(data[:n], payload(size)) {
		err = errors.New("other bytes came back")
	}
	return err
}
