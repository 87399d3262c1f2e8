package probe

import (
	"errors"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// discardPort is hardly ever open, and a refusal is as good an answer as any.
const discardPort = 9

// knock asks a node that answers no ping by TCP. Like a ping's, the answer
// counts only within the round. With no address to send from, the kernel picks one.
func (p *Prober) knock(from, to netip.Addr, answered func()) {
	if !to.IsValid() || p.sockets[inet.FamilyOf(to)] == nil {
		return
	}
	token := p.expect(answered)
	go func() {
		dialer := net.Dialer{Timeout: briskRound, LocalAddr: net.TCPAddrFromAddrPort(netip.AddrPortFrom(from, 0))}
		conn, err := dialer.Dial("tcp", netip.AddrPortFrom(to, discardPort).String())
		if err == nil {
			_ = conn.Close()
		}
		if err == nil || errors.Is(err, unix.ECONNREFUSED) {
			p.received(echo{from: to, reply: true, token: token})
		}
	}()
}
