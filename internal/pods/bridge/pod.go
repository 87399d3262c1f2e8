package bridge

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/namespace"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

// settleTimeout bounds the wait for work that the kernel does in the background.
const settleTimeout = 10 * time.Second

// SetLoopback raises or lowers lo.
func SetLoopback(c *rtnl.Conn, up bool) error {
	return c.SetLink(rtnl.Link{Index: 1, Name: "lo"}, rtnl.Up(up))
}

// DefaultRoute returns the prefix that holds every address of a's family.
func DefaultRoute(a netip.Addr) netip.Prefix { return netip.PrefixFrom(a, 0).Masked() }

// CreateVeth makes a pod's veth pair, both ends down.
func CreateVeth(c *rtnl.Conn, name, ifName string, ns namespace.Pod, mtu int) error {
	switch err := c.CreateVeth(name, ifName, ns.Descriptor(), mtu); {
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

// PodAddresses returns the addresses at the pod's end of a veth, but for IPv6 link-local ones.
func PodAddresses(c *rtnl.Conn, veth rtnl.Link) (addresses []netip.Addr, err error) {
	all, err := c.FarAddresses(veth)
	for _, a := range all {
		if addr := a.Prefix.Addr(); !inet.IsLinkLocal6(addr) && !slices.Contains(addresses, addr) {
			addresses = append(addresses, addr)
		}
	}
	return addresses, err
}

// Pod is the wanted state of a new veth pair.
type Pod struct {
	Veth, IfName string
	MAC          inet.MAC
	Addresses    []netip.Prefix
	// Routes lack their link.
	Routes []rtnl.Route
	// Unmanaged says that the network gives no addresses, so that the pod has to check its own for duplicates.
	Unmanaged bool
	// Announce tells every other pod about the MAC.
	Announce bool
}

// Connect plugs a new veth into the bridge and configures the pod's end. When
// it returns, the first packet gets through. It updates br, and returns the host's
// end and which of the routes it added. It can be repeated with more for the pod.
func Connect(c *rtnl.Conn, br *rtnl.Link, cfg Config, ns namespace.Pod, p Pod) (port rtnl.Link, added []bool, err error) {
	port, err = c.LinkByName(p.Veth)
	if err != nil {
		return port, nil, err
	}
	// A port needs no IPv6 of its own, which would add routes to the node and
	// listen to the pod's router advertisements.
	if err := sysctl.SetIfPresent(sysctl.IPv6(p.Veth, "disable_ipv6"), "1"); err != nil {
		return port, nil, err
	}
	if err := c.SetLink(port, rtnl.Up(true)); err != nil {
		return port, nil, err
	}
	err = ns.Do(func(inside *rtnl.Conn) error {
		end, err := inside.LinkByName(p.IfName)
		if err != nil {
			return err
		}
		added, err = configurePod(inside, end, cfg, p)
		if err != nil {
			return err
		}
		// A new IPv6 address sends a multicast while it holds the kernel's link
		// lock. On a full bridge that takes milliseconds, so the port joins after.
		if err := waitUsable(inside, &end, p.Addresses); err != nil {
			return err
		}
		if err := join(c, br, cfg, &port); err != nil {
			return err
		}
		if p.Announce {
			if err := Announce(inside, end); err != nil {
				return err
			}
		}
		// A seed that fails costs only the broadcast that it would have saved.
		_ = c.SeedPort(port.Index, p.MAC)
		for _, gateway := range cfg.Gateways {
			_ = inside.SeedNeighbour(end.Index, gateway.Addr(), br.MAC)
		}
		for _, address := range p.Addresses {
			if len(cfg.Gateways) > 0 {
				_ = c.SeedNeighbour(br.Index, address.Addr(), p.MAC)
			}
		}
		return nil
	})
	// A bridge takes large segments only once it has a port that does.
	mayResize := cfg.BigTCP || !cfg.Shared
	if sizes := bigTCP(*br, cfg.BigTCP); err == nil && sizes != nil && mayResize {
		err = c.SetLink(*br, sizes...)
	}
	return port, added, err
}

// join makes port a forwarding port of br, and updates both.
func join(c *rtnl.Conn, br *rtnl.Link, cfg Config, port *rtnl.Link) error {
	if err := c.SetLink(*port, rtnl.Master(br.Index)); errors.Is(err, unix.EXFULL) {
		return fmt.Errorf("bridge %s is full, at the kernel's limit of 1,023 ports: %w", br.Name, err)
	} else if err != nil {
		return err
	}
	if cfg.Shared && br.Bridge.STP {
		return nil // the port stays blocked for up to half a minute
	}
	if err := waitUsable(c, port, nil); err != nil {
		return err
	}
	return waitUsable(c, br, cfg.Gateways)
}

// configurePod runs inside the pod.
func configurePod(c *rtnl.Conn, end rtnl.Link, cfg Config, p Pod) (added []bool, err error) {
	if err := SetLoopback(c, true); err != nil {
		return nil, err
	}
	addresses := p.Addresses
	switch {
	case !end.Sysctls.HasIPv6, p.Unmanaged:
	case cfg.Shared:
		err = sysctl.SetIfPresent(sysctl.IPv6(end.Name, "accept_dad"), "0")
	default:
		// The kernel's own link-local address would be unusable for the second or
		// two of duplicate address detection.
		err = errors.Join(sysctl.SetIfPresent(sysctl.IPv6(end.Name, "accept_ra"), "0"), c.SetLink(end, rtnl.NoLinkLocal()))
	}
	if inet.First(addresses, inet.IPv6).IsValid() {
		addresses = append(slices.Clone(addresses), linkLocal(p.MAC))
		if end.Sysctls.IPv6Off {
			for _, name := range []string{"lo", end.Name} {
				err = errors.Join(err, sysctl.SetIfPresent(sysctl.IPv6(name, "disable_ipv6"), "0"))
			}
		}
	}
	if err != nil {
		return nil, err
	}
	if err := c.SetLink(end, append(bigTCP(end, cfg.BigTCP), rtnl.MAC(p.MAC), rtnl.Up(true))...); err != nil {
		return nil, err
	}
	for _, address := range addresses {
		if err := addAddress(c, end, address); err != nil {
			return nil, err
		}
	}
	return addRoutes(c, end, cfg, p.Routes)
}

// addRoutes leaves alone a route that the pod has, as over another interface. On a shared bridge the new one goes beside it.
func addRoutes(c *rtnl.Conn, end rtnl.Link, cfg Config, routes []rtnl.Route) (added []bool, err error) {
	added = make([]bool, len(routes))
	for i, route := range routes {
		route.Link = end.Index
		if cfg.Shared {
			added[i], err = true, c.AddRouteBeside(route)
		} else {
			added[i], err = c.AddRoute(route)
		}
		if err != nil {
			return nil, err
		}
	}
	return added, nil
}

// waitUsable waits until a link carries packets for its addresses, and updates l.
func waitUsable(c *rtnl.Conn, l *rtnl.Link, addresses []netip.Prefix) error {
	return settle(func() (string, error) {
		// Reading a link makes newer kernels finish its change of state at once.
		now, err := c.LinkByName(l.Name)
		if err != nil || !now.Running || now.Port.Blocked {
			return l.Name + " to come up", err
		}
		*l = now
		// Even without duplicate detection, IPv6 takes an address into use in
		// the background.
		if a := inet.First(addresses, inet.IPv6).Addr(); a.IsValid() {
			if route, _ := c.RouteTo(a); route.Type != unix.RTN_LOCAL {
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
