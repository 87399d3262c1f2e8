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
// counts only within the round.
func (p *Prober) knock(to netip.Addr, answered func()) {
	if !to.IsValid() || p.sockets[inet.FamilyOf(to)] == nil {
		return
	}
	token := p.expect(answered)
	go func() {
		conn, err := net.DialTimeout("tcp", netip.AddrPortFrom(to, discardPort).String(), briskRound)
		if err == nil {
			_ = conn.Close()
		}
		if err == nil || errors.Is(err, unix.ECONNREFUSED) {
			p.received(echo{from: to, reply: true, token: token})
		}
	}()
}
