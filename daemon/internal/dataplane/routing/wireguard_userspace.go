package routing

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.zx2c4.com/wireguard/conn"
	"golang.zx2c4.com/wireguard/device"
	"golang.zx2c4.com/wireguard/tun"

	"k3snet.io/k3snet/daemon/internal/plan"
)

// socketDir is where wgctrl and the wg tool look for userspace devices, so
// they are configured by the same code as the kernel's.
const socketDir = "/var/run/wireguard"

type userspaceDevice struct {
	device  *device.Device
	control net.Listener
}

// userspace runs WireGuard devices in this process, where the kernel has none.
type userspace struct {
	// devices holds a *userspaceDevice by name. The status reads it too.
	devices sync.Map
}

func (u *userspace) start(t plan.Tunnel) error {
	u.stop(t.Name)
	socket := filepath.Join(socketDir, t.Name+".sock")
	if err := os.MkdirAll(socketDir, 0o755); err != nil {
		return err
	}
	_ = os.Remove(socket)
	control, err := listenPrivately(socket)
	if err != nil {
		return err
	}
	link, err := tun.CreateTUN(t.Name, t.MTU)
	if err != nil {
		_ = control.Close()
		return fmt.Errorf("the kernel has no WireGuard, and running it in the daemon needs /dev/net/tun; load the wireguard module or provide that device: %w", err)
	}
	log := &device.Logger{Verbosef: device.DiscardLogf, Errorf: func(format string, args ...any) {
		slog.Debug("wireguard: " + fmt.Sprintf(format, args...))
	}}
	d := &userspaceDevice{device.NewDevice(link, conn.NewDefaultBind(), log), control}
	go func() {
		for {
			c, err := control.Accept()
			if err != nil {
				return
			}
			go d.device.IpcHandle(c)
		}
	}()
	u.devices.Store(t.Name, d)
	slog.Info("the kernel has no WireGuard, so it runs in the daemon; its traffic pauses while the daemon restarts", "link", t.Name)
	return nil
}

// listenPrivately returns a socket that only root could ever connect to: it
// hands out the private key.
func listenPrivately(path string) (net.Listener, error) {
	config := net.ListenConfig{Control: func(_, _ string, c syscall.RawConn) (err error) {
		// bind gives the file the socket's mode.
		failed := c.Control(func(fd uintptr) { err = syscall.Fchmod(int(fd), 0o600) })
		return errors.Join(failed, err)
	}}
	return config.Listen(context.Background(), "unix", path)
}

func (u *userspace) runs(name string) bool {
	_, ok := u.devices.Load(name)
	return ok
}

// up opens the port now and reports a failure. Left to itself, the device does
// so a moment after its link comes up, and only logs.
func (u *userspace) up(name string) error {
	if d, ok := u.devices.Load(name); ok {
		return d.(*userspaceDevice).device.Up()
	}
	return nil
}

func (u *userspace) stop(name string) {
	if stored, ok := u.devices.LoadAndDelete(name); ok {
		d := stored.(*userspaceDevice)
		_ = d.control.Close()
		d.device.Close()
		_ = os.Remove(socketDir) // only if it is empty
	}
}

func (u *userspace) stopAll() {
	for name := range u.devices.Range {
		u.stop(name.(string))
	}
}

// removeStaleSockets cleans up after a daemon that was killed.
func removeStaleSockets() error {
	for _, name := range []string{plan.WireGuardName, plan.WireGuard6Name} {
		switch err := os.Remove(filepath.Join(socketDir, name+".sock")); {
		case err == nil:
			_ = os.Remove(socketDir)
		case !errors.Is(err, fs.ErrNotExist):
			return err
		}
	}
	return nil
}
