package policy

import (
	"bufio"
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/fence"
)

// door is where the plugin names a new pod's veth, and waits until the connection is closed.
type door struct {
	listener *net.UnixListener
	// taken are the callers that a pass has seen.
	taken []caller

	mu      sync.Mutex
	arrived []caller
}

type caller struct {
	net.Conn
	veth string
}

func (d *door) open(wake func()) error {
	if d.listener != nil && files.Exists(layout.PolicySocket) {
		return nil
	}
	d.close()
	_ = os.Remove(layout.PolicySocket)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: layout.PolicySocket, Net: "unix"})
	if err != nil {
		return err
	}
	d.listener = listener
	go func() {
		for {
			conn, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				time.Sleep(100 * time.Millisecond) // out of descriptors
				continue
			}
			go d.greet(conn, wake)
		}
	}()
	return os.Chmod(layout.PolicySocket, 0o600)
}

func (d *door) greet(conn net.Conn, wake func()) {
	time.AfterFunc(fence.Patience, func() { _ = conn.Close() })
	line, err := bufio.NewReader(io.LimitReader(conn, 64)).ReadString('\n')
	if err != nil {
		return
	}
	d.mu.Lock()
	d.arrived = append(d.arrived, caller{conn, strings.TrimSpace(line)})
	d.mu.Unlock()
	wake()
}

// take returns the veths that have been named since the last call.
func (d *door) take() (veths []string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, c := range d.arrived {
		veths = append(veths, c.veth)
	}
	d.taken, d.arrived = append(d.taken, d.arrived...), nil
	return veths
}

// answer lets the ADDs go on whose pod is done.
func (d *door) answer(done func(veth string) bool) {
	d.taken = slices.DeleteFunc(d.taken, func(c caller) bool {
		if !done(c.veth) {
			return false
		}
		_ = c.Close()
		return true
	})
}

func (d *door) close() {
	if d.listener != nil {
		_ = d.listener.Close()
		d.listener = nil
	}
	d.take()
	d.answer(func(string) bool { return true })
}
