package fastpath

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/packet"
)

// The self-check sends TCP segments to a closed port of a peer, whose kernel
// answers with a RST. Those from trialPort skip the VXLAN device both ways, and
// those from controlPort do not.
const (
	discardPort, trialPort, controlPort = 9, 10, 11

	checkRounds, failedRounds = 6, 3
	answerWithin              = 500 * time.Millisecond
	tcpSize                   = 20
)

// ErrUnchecked means that the self-check has shown nothing either way.
var ErrUnchecked = errors.New("no peer answers the self-check")

// A Target is a way through a tunnel, between the addresses on its two devices.
type Target struct {
	Node     string
	Tunnel   int
	From, To netip.Addr
	FromMAC  inet.MAC
	ToMAC    inet.MAC
	MTU      int
}

// Check returns nil if one of the targets answers what the programs encapsulate.
// It needs a State that is OnTrial.
func (f *FastPath) Check(ctx context.Context, targets []Target) error {
	var lost error
	for round, failed := 0, 0; round < checkRounds && ctx.Err() == nil; round++ {
		err := f.try(targets[round%len(targets)])
		if err == nil {
			return nil
		} else if !errors.Is(err, ErrUnchecked) {
			lost = err
			failed++
		}
		if failed == failedRounds {
			return lost
		}
	}
	return ErrUnchecked
}

func (f *FastPath) try(t Target) error {
	s, err := packet.Open()
	if err != nil {
		return err
	}
	defer s.Close()
	before, err := f.Counters()
	if err != nil {
		return err
	}
	// This also earns the peer's permits.
	if t.ask(s, controlPort, 3) != nil {
		return ErrUnchecked
	}
	for _, c := range []struct {
		what     string
		segments int
	}{{"a full-sized packet", 1}, {"a packet for the NIC to segment", 3}} {
		if err := t.ask(s, trialPort, c.segments); errors.Is(err, os.ErrDeadlineExceeded) {
			return fmt.Errorf("node %s answers the VXLAN device, but not %s from the fast path", t.Node, c.what)
		} else if err != nil {
			return ErrUnchecked // the tunnel has gone
		}
	}
	if after, err := f.Counters(); err != nil || after.Encapsulated == before.Encapsulated {
		return ErrUnchecked
	}
	return nil
}

// ask sends full segments, and waits for the answer.
func (t Target) ask(s *packet.Socket, port uint16, segments int) error {
	family, token := inet.FamilyOf(t.To), rand.Uint32()
	ethertype, ipSize := family.EtherType(), packet.HeaderSize[family]
	tcp, segment := packet.EthernetSize+ipSize, t.MTU-ipSize-tcpSize
	// A RST has the number that was acknowledged as its own.
	if err := s.Listen(t.Tunnel, ethertype, tcp+4, token); err != nil {
		return err
	}
	frame := packet.Frame(t.FromMAC, t.ToMAC, family, t.packet(port, token, segments*segment))
	if err := s.SendTCP(t.Tunnel, ethertype, frame, tcp, segment); err != nil {
		return err
	}
	for deadline := time.Now().Add(answerWithin); ; {
		answer, err := s.Receive(deadline)
		if err != nil || len(answer) >= tcp+tcpSize && binary.BigEndian.Uint32(answer[tcp+4:]) == token {
			return err
		}
	}
}

// packet returns an IP packet whose TCP checksum is yet to be completed.
func (t Target) packet(port uint16, ack uint32, payload int) []byte {
	const plainACK, window = tcpSize/4<<12 | 0x10, 1
	pseudo := packet.PseudoSum(t.From, t.To, unix.IPPROTO_TCP, tcpSize+payload)
	tcp := packet.Words(port, discardPort, 0, 0, uint16(ack>>16), uint16(ack), plainACK, window, pseudo, 0)
	return slices.Concat(packet.Header(t.From, t.To, unix.IPPROTO_TCP, tcpSize+payload), tcp, make([]byte, payload))
}
