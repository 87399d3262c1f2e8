// Package namespace enters a pod's network namespace.
package namespace

import (
	"errors"
	"fmt"
	"io/fs"

	"github.com/containernetworking/plugins/pkg/ns"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// Pod is an open network namespace that is not the caller's own.
type Pod struct {
	handle ns.NetNS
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
	p := Pod{handle}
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
	own, err := netns.GetFromPath("/proc/thread-self/ns/net")
	if err != nil {
		return fmt.Errorf("open the node's network namespace: %w", err)
	}
	defer own.Close()
	if own.Equal(netns.NsHandle(p.Descriptor())) {
		return fmt.Errorf("%s is the node's own network namespace", p.handle.Path())
	}
	return nil
}

// Descriptor is valid until Close.
func (p Pod) Descriptor() int { return int(p.handle.Fd()) }

// Close closes the handle.
func (p Pod) Close() { _ = p.handle.Close() }

// Do runs f on a thread inside the namespace, with a socket there. Sysctls and
// new sockets are the pod's. Sockets that were opened earlier stay where they are.
func (p Pod) Do(f func(*rtnl.Conn) error) error {
	return p.handle.Do(func(ns.NetNS) error {
		c, err := rtnl.Dial()
		if err != nil {
			return err
		}
		defer c.Close()
		return f(c)
	})
}
