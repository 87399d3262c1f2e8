package bridge

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/pods/state"
)

// settleTimeout bounds the wait for work that the kernel does in the background.
const settleTimeout = 10 * time.Second

const ownNetNS = "/proc/thread-self/ns/net"

// NetNS is an open network namespace.
type NetNS struct {
	fd int
	// Own says that it is the caller's.
	Own bool
}

// OpenNetNS opens the network namespace at path.
func OpenNetNS(path string) (NetNS, error) {
	fd, err := state.Open(path, unix.O_RDONLY|unix.O_NONBLOCK)
	if err != nil {
		return NetNS{}, err
	}
	if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
		state.Close(fd)
		return NetNS{}, fmt.Errorf("%s is not a network namespace", path)
	}
	var own, other unix.Stat_t
	same := unix.Stat(ownNetNS, &own) == nil && unix.Fstat(fd, &other) == nil && own.Dev == other.Dev && own.Ino == other.Ino
	return NetNS{fd: fd, Own: same}, nil
}

// Close closes the handle.
func (ns NetNS) Close() { state.Close(ns.fd) }

// Do runs f inside the namespace, with a socket there. Sockets that were opened
// earlier stay in their own namespace.
func (ns NetNS) Do(f func(*Conn) error) (err error) {
	runtime.LockOSThread()
	home, err := state.Open(ownNetNS, unix.O_RDONLY)
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	defer state.Close(home)
	if err := unix.Setns(ns.fd, unix.CLONE_NEWNET); err != nil {
		runtime.UnlockOSThread()
		return fmt.Errorf("enter the pod's network namespace: %w", err)
	}
	defer func() {
		if back := unix.Setns(home, unix.CLONE_NEWNET); back != nil {
			// The thread stays locked, so that nothing else runs on it.
			err = errors.Join(err, fmt.Errorf("leave the pod's network namespace: %w", back))
			return
		}
		runtime.UnlockOSThread()
	}()
	c, err := Dial()
	if err != nil {
		return err
	}
	defer c.Close()
	return f(c)
}

// SetLoopback raises or lowers lo.
func (c *Conn) SetLoopback(up bool) error {
	lo := Link{Index: 1, Name: "lo"}
	if up {
		return c.setUp(lo)
	}
	return c.setFlags(lo, 0, unix.IFF_UP)
}

// CreateVeth makes a pod's veth pair, both ends down. The far end is made
// inside the pod: moving it there would take twenty times as long.
func (c *Conn) CreateVeth(name, ifName string, ns NetNS, mtu int) error {
	// One queue each: by default the kernel sets up, and later tears down, a
	// pair for every CPU.
	common := slices.Concat(attrInt(unix.IFLA_MTU, mtu), attrInt(unix.IFLA_NUM_TX_QUEUES, 1), attrInt(unix.IFLA_NUM_RX_QUEUES, 1))
	peer := attr(vethInfoPeer, linkHeader(0, 0, 0), attrString(unix.IFLA_IFNAME, ifName), attrInt(unix.IFLA_NET_NS_FD, ns.fd), common)
	err := c.create(name, "veth", peer, common)
	switch {
	case err == nil:
		return nil
	case !errors.Is(err, unix.EEXIST):
		return fmt.Errorf("create veth %s: %w", name, err)
	case c.MayExist(name):
		return fmt.Errorf("this container's interface %s already exists, behind %s: DEL it first", ifName, name)
	default:
		return fmt.Errorf("an interface named %s already exists in the pod", ifName)
	}
}

// Pod is the wanted state of a new veth pair.
type Pod struct {
	Veth, IfName string
	MAC          net.HardwareAddr
	// Addresses pair up with the bridge's gateways.
	Addresses []netip.Prefix
	// Announce tells every other pod about the MAC.
	Announce bool
}

// Connect plugs a new veth into the bridge and configures the pod's end. When
// it returns, the first packet gets through. It returns the host's end, and the
// gateways that became default routes.
func (c *Conn) Connect(bridge Link, b Bridge, ns NetNS, p Pod) (port Link, defaults []netip.Addr, err error) {
	if port, err = c.Get(p.Veth); err != nil {
		return port, nil, err
	}
	// A port needs no IPv6 of its own, which would add routes to the node and
	// listen to the pod's router advertisements.
	if err := writeSysctl(conf6(p.Veth, "disable_ipv6"), "1"); err != nil {
		return port, nil, err
	}
	if err := c.setUp(port); err != nil {
		return port, nil, err
	}
	err = ns.Do(func(pod *Conn) error {
		end, err := pod.Get(p.IfName)
		if err != nil {
			return err
		}
		if defaults, err = pod.configure(end, b, p); err != nil {
			return err
		}
		// A new IPv6 address sends a multicast while it holds the kernel's link
		// lock. On a full bridge that takes milliseconds, so the port joins after.
		if err := pod.waitUsable(&end, p.Addresses); err != nil {
			return err
		}
		if err := c.set(port, attrInt(unix.IFLA_MASTER, bridge.Index)); errors.Is(err, unix.EXFULL) {
			return fmt.Errorf("bridge %s is full, at the kernel's limit of 1,023 ports: %w", bridge.Name, err)
		} else if err != nil {
			return err
		}
		if err := c.waitUsable(&port, nil); err != nil {
			return err
		}
		if err := c.waitUsable(&bridge, b.Gateways); err != nil {
			return err
		}
		if p.Announce {
			if err := pod.Announce(end); err != nil {
				return err
			}
		}
		c.seedPort(port, p.MAC)
		for i, address := range p.Addresses {
			pod.seedNeighbour(end, b.Gateways[i].Addr(), bridge.MAC)
			c.seedNeighbour(bridge, address.Addr(), p.MAC)
		}
		return nil
	})
	// A bridge takes large segments only once it has a port that does.
	if big := bridge.bigTCP(b.BigTCP); err == nil && big != nil {
		err = c.set(bridge, big)
	}
	return port, defaults, err
}

// configure runs inside the pod.
func (c *Conn) configure(end Link, b Bridge, p Pod) (defaults []netip.Addr, err error) {
	if err := c.SetLoopback(true); err != nil {
		return nil, err
	}
	addresses := p.Addresses
	if end.hasIPv6 {
		err = errors.Join(writeSysctl(conf6(end.Name, "accept_ra"), "0"), c.set(end, attr(unix.IFLA_AF_SPEC, noLinkLocal())))
	}
	if slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return p.Addr().Is6() }) {
		addresses = append(slices.Clone(addresses), linkLocal(p.MAC))
		if end.ipv6Off {
			err = errors.Join(err, writeSysctl(conf6("lo", "disable_ipv6"), "0"), writeSysctl(conf6(end.Name, "disable_ipv6"), "0"))
		}
	}
	if err != nil {
		return nil, err
	}
	if err := c.setUp(end, attr(unix.IFLA_ADDRESS, p.MAC), end.bigTCP(b.BigTCP)); err != nil {
		return nil, err
	}
	for _, address := range addresses {
		if err := c.addAddress(end, address); err != nil {
			return nil, err
		}
	}
	for _, gateway := range b.Gateways {
		added, err := c.addDefaultRoute(end, gateway.Addr())
		if err != nil {
			return nil, err
		}
		if added {
			defaults = append(defaults, gateway.Addr())
		}
	}
	return defaults, nil
}

// waitUsable waits until a link carries packets for its addresses, and updates l.
func (c *Conn) waitUsable(l *Link, addresses []netip.Prefix) error {
	return settle(func() (string, error) {
		// Reading a link makes newer kernels finish its change of state at once.
		now, err := c.Get(l.Name)
		if err != nil || !now.running() || now.blocked {
			return l.Name + " to come up", err
		}
		*l = now
		// Even without duplicate detection, IPv6 takes an address into use in
		// the background.
		for _, address := range addresses {
			if a := address.Addr(); a.Is6() && !c.routeTo(a).local {
				return a.String() + " to become usable", nil
			}
		}
		return "", nil
	})
}

// settle polls until pending has nothing left to wait for.
func settle(pending func() (string, error)) error {
	deadline := time.Now().Add(settleTimeout)
	for pause := 20 * time.Microsecond; ; pause = min(2*pause, 10*time.Millisecond) {
		what, err := pending()
		if what == "" || err != nil {
			return err
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("waited %v for %s", settleTimeout, what)
		}
		// time.Sleep would round this up to a millisecond.
		spec := unix.NsecToTimespec(pause.Nanoseconds())
		_ = unix.Nanosleep(&spec, nil)
	}
}
