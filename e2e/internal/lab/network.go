package lab

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"
)

// Network is a switch: a bridge called Name in its router's namespace.
type Network struct {
	Name     string
	Router   *Host
	Gateways []netip.Prefix
}

type nic struct {
	network *Network
	name    string
	port    string // the switch's end
	mac     net.HardwareAddr
	addrs   []netip.Prefix
}

// AddNetwork adds a switch on which the lab's router has the given addresses,
// such as "192.168.78.1/24".
func (l *Lab) AddNetwork(name string, gateways ...string) *Network {
	l.T.Helper()
	return l.Router.addNetwork(name, gateways)
}

func (h *Host) addNetwork(name string, gateways []string) *Network {
	l := h.Lab
	l.T.Helper()
	l.networks++
	w := &Network{Name: name, Router: h, Gateways: prefixes(gateways)}
	h.Must(func() error {
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU = name, l.Options.MTU
		attrs.HardwareAddr = net.HardwareAddr{2, 0x1a, 0xb0, 0, 0, byte(l.networks)}
		if err := netlink.LinkAdd(&netlink.Bridge{LinkAttrs: attrs, MulticastSnooping: new(false)}); err != nil {
			return fmt.Errorf("add switch %s: %w", name, err)
		}
		return configure(name, w.Gateways)
	})
	return w
}

// Plug gives the host a NIC on w with addresses such as "192.168.78.5/24". The
// first NIC gets the default routes. It returns the name of the switch's port.
func (h *Host) Plug(w *Network, name string, addrs ...string) string {
	l := h.Lab
	l.T.Helper()
	l.ports++
	c := &nic{
		network: w, name: name, addrs: prefixes(addrs),
		port: fmt.Sprintf("port%d", l.ports),
		mac:  net.HardwareAddr{2, 0x1a, 0xb1, 0, byte(l.ports >> 8), byte(l.ports)},
	}
	if h.nics = append(h.nics, c); len(h.nics) == 1 {
		h.Addrs = c.addrs
	}
	h.connect(c)
	return c.port
}

// SwitchPort returns the name, on the router, of the first NIC's far end.
func (h *Host) SwitchPort() string { return h.nics[0].port }

func (h *Host) connect(c *nic) {
	h.Lab.T.Helper()
	c.network.Router.Must(func() error {
		bridge, err := netlink.LinkByName(c.network.Name)
		if err != nil {
			return err
		}
		attrs := netlink.NewLinkAttrs()
		attrs.Name, attrs.MTU, attrs.MasterIndex = c.port, bridge.Attrs().MTU, bridge.Attrs().Index
		veth := netlink.NewVeth(attrs)
		veth.PeerName, veth.PeerHardwareAddr, veth.PeerNamespace = c.name, c.mac, netlink.NsFd(h.net.Fd())
		if err := netlink.LinkAdd(veth); err != nil {
			return fmt.Errorf("add %s of %s: %w", c.name, h.Name, err)
		}
		return errors.Join(sysctl("net/ipv6/conf/"+c.port+"/disable_ipv6", "1"), netlink.LinkSetUp(veth))
	})
	h.Must(func() error {
		if err := configure(c.name, c.addrs); err != nil || c != h.nics[0] {
			return err
		}
		return c.addDefaultRoutes()
	})
	// The kernel notices a carrier later, unless it is asked about the link.
	for _, end := range []struct {
		host *Host
		name string
	}{{h, c.name}, {c.network.Router, c.port}, {c.network.Router, c.network.Name}} {
		h.Lab.Eventually(end.name+" is up", func() error {
			if state := end.host.Link(end.name).Attrs().OperState; state != netlink.OperUp && state != netlink.OperUnknown {
				return fmt.Errorf("it is %v", state)
			}
			return nil
		})
	}
}

func (h *Host) disconnect(c *nic) error {
	err := h.Do(func() error {
		link, err := netlink.LinkByName(c.name)
		if err != nil {
			return err
		}
		return netlink.LinkDel(link)
	})
	// The link also goes with its router, a moment after that is closed.
	if errors.As(err, &netlink.LinkNotFoundError{}) || errors.Is(err, unix.ENODEV) {
		return nil
	}
	return err
}

// configure brings a link up with addresses that can be used at once.
func configure(name string, addrs []netip.Prefix) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	if err := errors.Join(sysctl("net/ipv6/conf/"+name+"/accept_dad", "0"), netlink.LinkSetUp(link)); err != nil {
		return err
	}
	for _, p := range addrs {
		if err := netlink.AddrAdd(link, &netlink.Addr{IPNet: netipx.PrefixIPNet(p), Flags: unix.IFA_F_NODAD}); err != nil {
			return fmt.Errorf("add %s to %s: %w", p, name, err)
		}
	}
	return nil
}

// hostAddrs returns the nth host's addresses on w: .n and ::n, both in decimal.
func (w *Network) hostAddrs(n int, families []Family) []string {
	var out []string
	for _, gw := range w.Gateways {
		if !slices.Contains(families, FamilyOf(gw.Addr())) {
			continue
		}
		b := gw.Masked().Addr().AsSlice()
		if gw.Addr().Is4() {
			b[3] = byte(n)
		} else {
			b[14], b[15] = byte(n/100), byte(n/10%10<<4|n%10)
		}
		a, _ := netip.AddrFromSlice(b)
		out = append(out, netip.PrefixFrom(a, gw.Bits()).String())
	}
	return out
}

// AddFarNetwork adds a second subnet, 192.168.78.0/24 and fd00:78::/64, for
// nodes that are off-link from the LAN.
func (l *Lab) AddFarNetwork() *Network {
	l.T.Helper()
	return l.AddNetwork("far", "192.168.78.1/24", "fd00:78::1/64")
}

// AddNAT adds a private network, 172.30.0.0/24 and fd00:30::/64, behind a
// router that masquerades it onto the LAN and lets only replies in. The public
// addresses are the result's Router.Addrs.
func (l *Lab) AddNAT() *Network {
	l.T.Helper()
	box := l.AddHost(fmt.Sprintf("nat%d", l.networks))
	box.Forward()
	box.Plug(l.LAN, "eth0", l.LAN.hostAddrs(200+l.networks, l.Options.Stack.Underlay())...)
	box.NFT(`table inet nat {
		chain out { type nat hook postrouting priority 100; oifname eth0 masquerade; }
		chain through { type filter hook forward priority 0; ct status dnat accept; iifname eth0 ct state new drop; }
		chain in { type filter hook input priority 0; iifname eth0 meta l4proto udp drop; }
	}`)
	return box.addNetwork("inside", []string{"172.30.0.1/24", "fd00:30::1/64"})
}

// Renumber gives the first NIC other addresses on the same network.
func (h *Host) Renumber(addrs ...string) {
	h.Lab.T.Helper()
	c := h.nics[0]
	c.addrs = prefixes(addrs)
	h.Addrs = c.addrs
	h.Run("ip", "addr", "flush", "dev", c.name, "scope", "global")
	h.Must(func() error { return errors.Join(configure(c.name, c.addrs), c.addDefaultRoutes()) })
}

func (c *nic) addDefaultRoutes() error {
	for _, gw := range c.network.Gateways {
		if pick(c.addrs, FamilyOf(gw.Addr())).IsValid() {
			if err := netlink.RouteReplace(&netlink.Route{Gw: gw.Addr().AsSlice()}); err != nil {
				return fmt.Errorf("default route via %s: %w", gw.Addr(), err)
			}
		}
	}
	return nil
}
