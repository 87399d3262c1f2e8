package serve

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
)

// ErrLocked means that a daemon is running.
var ErrLocked = errors.New("a k3snet daemon is running on this node")

// beaconName is an abstract socket's. Unlike the lock file, it cannot be deleted.
const beaconName = "@k3snet-daemon"

// Lock keeps a second daemon, and an uninstall, off the node.
type Lock struct {
	// Every release takes the file. The beacon covers the time after it was deleted.
	file   *files.Locked
	beacon net.Listener
}

// TakeLock fails with ErrLocked if the node is another's.
func TakeLock() (*Lock, error) {
	l := &Lock{}
	if err := l.light(); err != nil {
		return nil, err
	}
	if err := l.lockFile(); err != nil {
		l.Release()
		return nil, err
	}
	return l, nil
}

func (l *Lock) lockFile() error {
	file, err := files.TryLock(layout.DaemonLock)
	switch {
	case errors.Is(err, files.ErrBusy):
		return ErrLocked
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; run this as root", err)
	case err != nil:
		return err
	}
	if l.file != nil {
		l.file.Unlock()
	}
	l.file = file
	return nil
}

// light takes the beacon. Any user could hold that name, so it keeps the daemon
// from starting only if its holder is root or this same user.
func (l *Lock) light() error {
	beacon, err := net.Listen("unix", beaconName)
	if err != nil {
		if uid, known := holder(); known && (uid == 0 || uid == os.Geteuid()) {
			return ErrLocked
		}
		slog.Warn("only the lock file keeps a second daemon off this node", "error", err)
		return nil
	}
	l.beacon = beacon
	go func() {
		for {
			c, err := beacon.Accept()
			if err != nil {
				return
			}
			_ = c.Close()
		}
	}()
	return nil
}

func holder() (uid int, known bool) {
	c, err := net.DialTimeout("unix", beaconName, time.Second)
	if err != nil {
		return 0, false
	}
	defer func() { _ = c.Close() }()
	raw, err := c.(*net.UnixConn).SyscallConn()
	if err != nil {
		return 0, false
	}
	_ = raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			uid, known = int(peer.Uid), true
		}
	})
	return uid, known
}

// Release frees the node.
func (l *Lock) Release() {
	if l.beacon != nil {
		_ = l.beacon.Close()
	}
	if l.file != nil {
		l.file.Unlock()
	}
}
