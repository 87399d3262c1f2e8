package stories

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A step is something that happens in a story. An error that the story does not
// allow for ends it as a failure.
type step struct {
	name string
	do   func(*actor) error
}

// An actor plays one story on one stage, and has both ends of its connection.
type actor struct {
	*stage
	*story
	backend int
	// dst and at are where the last connection was aimed, and where it arrived.
	dst netip.AddrPort
	at  *lab.Pod
	// ends are the client's and the server's.
	ends [2]*net.TCPConn
	flow net.Conn
	// saw is what the last step has shown to the application.
	saw string
	// stuck is set while data cannot be acknowledged.
	stuck bool
	// stream is set once a UDP connection is sure to have had a packet after two seconds.
	stream   bool
	answered time.Time
}

const client, server = 0, 1

var endNames = [...]string{"the client", "the server"}

func (a *actor) source() netip.AddrPort { return netip.AddrPortFrom(a.client.IP(a.family), a.port) }

func (a *actor) dial(network string, port uint16, local net.Addr) (conn net.Conn, err error) {
	a.dst = netip.AddrPortFrom(a.backends[a.backend].IP(a.family), port)
	if a.service {
		a.dst = netip.AddrPortFrom(services[a.family], port)
	}
	err = a.client.Do(func() error {
		conn, err = (&net.Dialer{LocalAddr: local, Timeout: lab.Patience, KeepAlive: -1}).Dial(network, a.dst.String())
		return err
	})
	return conn, err
}

func (a *actor) close() {
	for i, conn := range a.ends {
		if conn != nil {
			_, _ = conn.SetLinger(0), conn.Close()
		}
		a.ends[i] = nil
	}
	if a.flow != nil {
		_ = a.flow.Close()
	}
}

func onSocket(conn *net.TCPConn, f func(fd int) error) (err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	failed := raw.Control(func(fd uintptr) { err = f(int(fd)) })
	return errors.Join(failed, err)
}

// settle waits until all that was sent has been acknowledged.
func (a *actor) settle() error {
	for _, conn := range a.ends {
		for queued, end := 1, time.Now().Add(lab.Patience); conn != nil && !a.stuck; time.Sleep(20 * time.Millisecond) {
			err := onSocket(conn, func(fd int) (err error) { queued, err = unix.IoctlGetInt(fd, unix.SIOCOUTQ); return err })
			if err != nil || time.Now().After(end) {
				return errors.Join(err, fmt.Errorf("%d bytes stay unacknowledged", queued))
			} else if queued == 0 {
				break
			}
		}
	}
	return nil
}

// observe says what the application has seen, and what conntrack makes of it.
func (a *actor) observe(stream bool) string {
	if a.at == nil || a.flow != nil && !stream {
		return a.saw
	}
	protocol := uint8(unix.IPPROTO_TCP)
	if a.flow != nil {
		protocol = unix.IPPROTO_UDP
	}
	text := a.saw + "; " + a.entry(a.Nodes[0], protocol, a.source(), a.dst)
	if a.at.Node != a.Nodes[0] {
		text += "; " + a.entry(a.at.Node, protocol, a.source(), netip.AddrPortFrom(a.at.IP(a.family), a.dst.Port()))
	}
	return text
}

var noise = sync.OnceValue(func() []byte {
	data := make([]byte, 1<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
})

// transfer sends size bytes from one end, and wants the same at the other.
func (a *actor) transfer(from, size int) error {
	sender, receiver := a.ends[from], a.ends[1-from]
	_, _ = sender.SetDeadline(time.Now().Add(lab.Patience)), receiver.SetDeadline(time.Now().Add(lab.Patience))
	go func() {
		for left := size; left > 0; left -= len(noise()) {
			_, _ = sender.Write(noise()[:min(left, len(noise()))])
		}
	}()
	buffer := make([]byte, min(size, 1<<16))
	for done := 0; done < size; done += len(buffer) {
		buffer = buffer[:min(len(buffer), size-done)]
		if _, err := io.ReadFull(receiver, buffer); err != nil {
			return fmt.Errorf("after %d bytes: %w", done, err)
		} else if !bytes.HasPrefix(noise()[done%len(noise()):], buffer) {
			return fmt.Errorf("after %d bytes, others arrived than were sent", done)
		}
	}
	return nil
}

// onConnection passes over a step if the story's connection was refused.
func onConnection(name string, do func(*actor) error) step {
	return step{name, func(a *actor) error {
		if a.ends[client] == nil {
			return nil
		}
		return do(a)
	}}
}

var connect = step{"connect", func(a *actor) error {
	conn, err := a.dial("tcp", storyPort, net.TCPAddrFromAddrPort(a.source()))
	if errors.Is(err, syscall.ECONNREFUSED) {
		a.saw = "refused"
		return nil
	} else if err != nil {
		return err
	}
	a.ends[client] = conn.(*net.TCPConn)
	select {
	case far := <-a.arrivals(a.port):
		a.ends[server], a.at, a.saw = far.TCPConn, far.by, "reached "+far.by.Name
		return far.SetKeepAlive(false)
	case <-time.After(lab.Patience):
		return errors.New("no backend has the connection")
	}
}}

func send(from, size int) step {
	return onConnection(fmt.Sprintf("%s sends %d bytes", endNames[from], size), func(a *actor) error { return a.transfer(from, size) })
}

func chat(trips, size int) step {
	return onConnection(fmt.Sprintf("%d round trips of %d bytes", trips, size), func(a *actor) (err error) {
		for i := 0; i < 2*trips && err == nil; i++ {
			err = a.transfer(i%2, size)
		}
		return err
	})
}

func idle(d time.Duration) step {
	return step{fmt.Sprint("idle for ", d), func(*actor) error { time.Sleep(d); return nil }}
}

// lose has the backend drop or refuse the client's packets for a while, so that they are sent again.
func lose(how string, size int, d time.Duration) step {
	return onConnection(fmt.Sprintf("%d bytes are %s for %v", size, how, d), func(a *actor) error {
		if err := a.list(a.at.Host, how, a.port, true); err != nil {
			return err
		}
		lifted := make(chan error)
		time.AfterFunc(d, func() { lifted <- a.list(a.at.Host, how, a.port, false) })
		// The last exchange keeps late duplicates from having the last word.
		return errors.Join(a.transfer(client, size), <-lifted, a.settle(), a.transfer(server, 1))
	})
}

var vanish = onConnection("the backend vanishes, and the client sends", func(a *actor) error {
	a.stuck = true
	if err := a.list(a.at.Host, "dropped", a.port, true); err != nil {
		return err
	}
	_, err := a.ends[client].Write(noise()[:100])
	return err
})

// readToEnd records how an end learns that the connection is over.
func (a *actor) readToEnd(end int) error {
	_ = a.ends[end].SetDeadline(time.Now().Add(lab.Patience))
	_, err := a.ends[end].Read(make([]byte, 1))
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	} else if errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	a.saw = fmt.Sprint(endNames[end], " reads: ", err)
	return nil
}

func reset(by int) step {
	return onConnection(endNames[by]+" resets", func(a *actor) error {
		defer a.close()
		return errors.Join(a.ends[by].SetLinger(0), a.ends[by].Close(), a.readToEnd(1-by))
	})
}

// finish has one end close, and the other send some more before it does too.
func finish(by, more int) step {
	return onConnection(fmt.Sprintf("%s closes, and gets %d bytes more", endNames[by], more), func(a *actor) error {
		err := errors.Join(a.ends[by].CloseWrite(), a.readToEnd(1-by), a.transfer(1-by, more), a.ends[1-by].CloseWrite(),
			a.readToEnd(by), a.settle(), a.ends[client].Close(), a.ends[server].Close())
		a.ends = [2]*net.TCPConn{}
		return err
	})
}

func useBackend(i int) step {
	return step{fmt.Sprint("the backend becomes number ", i), func(a *actor) error {
		name := func() string { return fmt.Sprint("backend", a.backend) }
		err := a.list(a.Nodes[0].Host, name(), a.port, false)
		a.backend = i
		return errors.Join(err, a.list(a.Nodes[0].Host, name(), a.port, true))
	}}
}

func deny(on bool) step {
	return step{fmt.Sprint("new connections are denied: ", on), func(a *actor) error { return a.list(a.Nodes[0].Host, "denied", a.port, on) }}
}

// cut is what a NetworkPolicy does to a connection that has lost its permission.
var cut = onConnection("the connection is denied and forgotten, and the client sends", func(a *actor) error {
	defer a.close()
	if err := deny(true).do(a); err != nil {
		return err
	}
	if _, err := a.track(a.Nodes[0], trackerDelete, unix.IPPROTO_TCP, a.source(), a.dst); err != nil {
		return err
	}
	_, err := a.ends[client].Write([]byte{1})
	a.at = nil
	return errors.Join(err, a.readToEnd(client))
})
