// Package namespace enters a pod's network namespace.
package namespace

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// Pod is an open network namespace that is not the caller's own.
type Pod struct {
	handle ns.NetNS
	// home is the namespace of the thread that opened it, where Do returns to.
	home netns.NsHandle
}

// Open opens the network namespace at path.
func Open(path string) (Pod, error) {
	handle, err := ns.GetNS(path)
	if _, missing := errors.AsType[ns.NSPathNotExistErr](err); missing {
		return Pod{}, &fs.PathError{Op: "open", Path: path, Err: unix.ENOENT}
	}
	if _, other := errors.AsType[ns.NSPathNotNSErr](err); other {
		return Pod{}, fmt.Errorf("%s is not a network namespace", path)
	}
	if err != nil {
		return Pod{}, err
	}
	home, err := netns.GetFromPath("/proc/thread-self/ns/net")
	if err != nil {
		_ = handle.Close()
		return Pod{}, fmt.Errorf("open the node's network namespace: %w", err)
	}
	p := Pod{handle, home}
	if err := p.check(); err != nil {
		p.Close()
		return Pod{}, err
	}
	return p, nil
}

// check adds what the library leaves out: it takes any namespace, or file in /proc.
func (p Pod) check() error {
	if kind, err := unix.IoctlRetInt(p.Descriptor(), unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		return fmt.Errorf("%s is not a network namespace", p.handle.Path())
	}
	if p.home.Equal(netns.NsHandle(p.Descriptor())) {
		return fmt.Errorf("%s is the node's own network namespace", p.handle.Path())
	}
	return nil
}

// Descriptor is valid until Close.
func (p Pod) Descriptor() int { return int(p.handle.Fd()) }

// Close closes the handles.
func (p Pod) Close() {
	_ = p.handle.Close()
	_ = p.home.Close()
}

// Do runs f inside the namespace, with a socket there. Sysctls and new sockets are
// the pod's. Sockets that were opened earlier stay where they are.
//
// It moves the caller's thread. The library's Do starts another, which slows an ADD.
func (p Pod) Do(f func(*rtnl.Conn) error) (err error) {
	runtime.LockOSThread()
	if err := p.handle.Set(); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the pod's network namespace: %w", err)
	}
	defer func() {
		if back := netns.Set(p.home); back != nil {
			// The thread stays locked, so that nothing else runs on it.
			err = errors.Join(err, fmt.Errorf("leave the pod's network namespace: %w", back))
			return
		}
		runtime.UnlockOSThread()
	}()
	c, err := rtnl.Dial()
	if err != nil {
		return err
	}
	defer c.Close()
	return f(c)
}
