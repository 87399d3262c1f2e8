package lab

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/netip"
	"os"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Host is anything with a network namespace: a node, a pod, the router. Only
// nodes have files of their own, which their pods share.
type Host struct {
	Name string
	Lab  *Lab
	// Addrs are the addresses of the first NIC.
	Addrs []netip.Prefix

	net, mnt, uts *os.File
	nics          []*nic
	knocks        int // sent by UDP

	mu        sync.Mutex
	sockets   []io.Closer
	processes []*Process
}

// AddHost adds a host that is not yet plugged in.
func (l *Lab) AddHost(name string) *Host {
	l.T.Helper()
	h := l.track(&Host{Name: name, Lab: l})
	l.Must(h.makeNet())
	return h
}

func (l *Lab) track(h *Host) *Host {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hosts = append(l.hosts, h)
	return h
}

// makeNet gives h a network stack that does not depend on the machine's settings.
func (h *Host) makeNet() error {
	return onThread(func() (err error) {
		if h.net, err = unshare(unix.CLONE_NEWNET, "net"); err != nil {
			return err
		}
		for _, key := range []string{
			"ipv4/ip_forward", "ipv4/conf/all/rp_filter", "ipv4/conf/default/rp_filter",
			"ipv6/conf/all/forwarding", "ipv6/conf/all/disable_ipv6",
			"bridge/bridge-nf-call-iptables", "bridge/bridge-nf-call-ip6tables",
		} {
			if err := sysctl("net/"+key, "0"); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		return linkUp("lo")
	})
}

// unshare moves the thread to a new namespace, and returns what keeps it alive.
func unshare(flag int, kind string) (*os.File, error) {
	if err := unix.Unshare(flag); err != nil {
		return nil, fmt.Errorf("unshare %s: %w", kind, err)
	}
	return os.Open("/proc/thread-self/ns/" + kind)
}

// Do runs f in the host's namespaces. Sockets that f opens and processes that
// it starts stay there, but goroutines that it starts do not run there.
func (h *Host) Do(f func() error) error {
	return onThread(func() error {
		// A thread that shares its root directory cannot change mount namespace.
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return err
		}
		for _, ns := range []*os.File{h.net, h.uts, h.mnt} {
			if ns == nil {
				continue
			}
			if err := unix.Setns(int(ns.Fd()), 0); err != nil {
				return fmt.Errorf("enter %s: %w", h.Name, err)
			}
		}
		return f()
	})
}

// Must is Do that ends the test on an error.
func (h *Host) Must(f func() error) {
	h.Lab.T.Helper()
	if err := h.Do(f); err != nil {
		h.Lab.T.Fatalf("%s: %v", h.Name, err)
	}
}

// NamespacePath returns a path of the host's "net", "mnt" or "uts" namespace,
// or "" if it has none of that kind. It is valid in the sandbox's PID namespace.
func (h *Host) NamespacePath(kind string) string {
	ns := map[string]*os.File{"net": h.net, "mnt": h.mnt, "uts": h.uts}[kind]
	if ns == nil {
		return ""
	}
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.Fd())
}

// IP returns the host's first address of a family, or the zero value.
func (h *Host) IP(f Family) netip.Addr { return pick(h.Addrs, f).Addr() }

// Link returns a link as it is now, or nil if there is none of that name.
func (h *Host) Link(name string) netlink.Link {
	h.Lab.T.Helper()
	var link netlink.Link
	h.Must(func() (err error) {
		if link, err = netlink.LinkByName(name); errors.As(err, &netlink.LinkNotFoundError{}) {
			return nil
		}
		return err
	})
	return link
}

// RouteDevice returns the link by which the host would send to dst.
func (h *Host) RouteDevice(dst netip.Addr) (name string, err error) {
	err = h.Do(func() error {
		routes, err := netlink.RouteGet(dst.AsSlice())
		if err != nil {
			return fmt.Errorf("%s: route to %s: %w", h.Name, dst, err)
		}
		if via := routes[0].Gw.String(); via == "169.254.255.107" || via == "fe80::6b33:736e:0:0" {
			return fmt.Errorf("%s: the route to %s is the cluster CIDR's dead end", h.Name, dst)
		}
		link, err := netlink.LinkByIndex(routes[0].LinkIndex)
		if err == nil {
			name = link.Attrs().Name
		}
		return err
	})
	return name, err
}

func sysctl(key, value string) error { return os.WriteFile("/proc/sys/"+key, []byte(value), 0) }

// SetSysctl sets a key such as "net/ipv4/ip_forward".
func (h *Host) SetSysctl(key, value string) {
	h.Lab.T.Helper()
	if !strings.HasPrefix(key, "net/") {
		h.Lab.T.Fatalf("sysctl %s is the whole machine's; only net/... may be set", key)
	}
	h.Must(func() error { return sysctl(key, value) })
}

// Sysctl reads a key such as "net/ipv4/ip_forward".
func (h *Host) Sysctl(key string) string {
	h.Lab.T.Helper()
	return strings.TrimSpace(h.ReadFile("/proc/sys/" + key))
}

// ReadFile returns a file as the host sees it.
func (h *Host) ReadFile(path string) string {
	h.Lab.T.Helper()
	var data []byte
	h.Must(func() (err error) { data, err = os.ReadFile(path); return err })
	return string(data)
}

// Forward makes the host a router.
func (h *Host) Forward() {
	h.Lab.T.Helper()
	h.SetSysctl("net/ipv4/ip_forward", "1")
	h.SetSysctl("net/ipv6/conf/all/forwarding", "1")
}

// own has c closed with the host: an open socket keeps its namespace alive.
func (h *Host) own(c io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.sockets = append(h.sockets, c)
}

// close ends the host's processes and lets go of its network namespace.
func (h *Host) close() {
	h.mu.Lock()
	sockets, processes := h.sockets, h.processes
	h.sockets = nil
	h.mu.Unlock()
	for _, p := range processes {
		p.Kill()
	}
	for _, c := range sockets {
		_ = c.Close()
	}
	_ = h.net.Close()
}
