package stories

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"syscall"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// udpStreamAfter is when a packet earns a UDP connection the long timeout, and a little.
const udpStreamAfter = 2100 * time.Millisecond

var connectUDP = step{"connect by UDP", func(a *actor) error {
	conn, err := a.dial("udp", lab.Port, net.UDPAddrFromAddrPort(a.source()))
	a.flow, a.at = conn, a.backends[a.backend]
	return err
}}

// sendUntil sends a datagram again, as one may be lost while a neighbour changes.
func (a *actor) sendUntil(want error) (err error) {
	for end := time.Now().Add(lab.Patience); time.Now().Before(end); {
		text, reply := fmt.Append(nil, lab.Marker, rand.Uint64()), make([]byte, 200)
		_ = a.flow.SetDeadline(time.Now().Add(lab.Timeout))
		_, err = a.flow.Write(text)
		for n := 0; err == nil && !bytes.HasSuffix(reply[:n], text); {
			n, err = a.flow.Read(reply)
		}
		if errors.Is(err, want) {
			return nil
		}
	}
	return fmt.Errorf("got %w, want %w", err, want)
}

func datagrams(trips int) step {
	return step{fmt.Sprint(trips, " datagrams come back"), func(a *actor) (err error) {
		a.stream = !a.answered.IsZero() && time.Since(a.answered) > udpStreamAfter
		for i := 0; i < trips && err == nil; i++ {
			err = a.sendUntil(nil)
			a.answered = cmp.Or(a.answered, time.Now())
		}
		return err
	}}
}

var refuseDatagram = step{"a datagram is refused", func(a *actor) error {
	return errors.Join(a.list(a.at.Host, "refused", a.port, true), a.sendUntil(syscall.ECONNREFUSED),
		a.list(a.at.Host, "refused", a.port, false))
}}
