package routing

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"slices"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/sysctl"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
)

// findTunnels returns our tunnels, and other people's VXLAN devices.
func (r *Router) findTunnels() (ours, foreign []rtnl.Link, err error) {
	for _, kind := range []string{"vxlan", "wireguard", "tun"} {
		links, err := r.conn.Links(kind)
		if err != nil {
			return nil, nil, fmt.Errorf("listing links: %w", err)
		}
		for _, l := range links {
			switch {
			case plan.IsTunnel(l.Name) || plan.IsTunnel(l.Alias):
				ours = append(ours, l)
			case kind == "vxlan":
				foreign = append(foreign, l)
			}
		}
	}
	return ours, foreign, nil
}

// Tunnels sets up p's devices. Those that it has no use for stay until Routes
// has moved their traffic.
func (r *Router) Tunnels(p *plan.Plan, audit bool) error {
	last := r.tunnelPlan
	unchanged := last != nil && slices.Equal(last.Tunnels, p.Tunnels) && slices.Equal(last.PodCIDRs, p.PodCIDRs)
	if unchanged && !audit {
		r.tunnelPlan = p
		return nil
	}
	r.tunnelPlan, r.unsure = nil, true
	found, foreign, err := r.findTunnels()
	if err != nil {
		return err
	}
	devices := map[string]Device{}
	var errs []error
	for _, t := range p.Tunnels {
		var link netlink.Link
		if i := slices.IndexFunc(found, func(l rtnl.Link) bool { return l.Name == t.Name || l.Alias == t.Name }); i >= 0 {
			if link, err = r.links.LinkByIndex(int(found[i].Index)); err != nil {
				return fmt.Errorf("reading %s: %w", found[i].Name, err)
			}
			found = slices.Delete(found, i, i+1)
		}
		link, changed, err := r.ensureTunnel(p, t, link)
		if link != nil {
			devices[t.Name] = Device{int32(link.Attrs().Index), link.Attrs().Name}
		}
		if err != nil {
			errs = append(errs, r.explain(t, err, foreign))
		} else if changed && unchanged {
			r.repaired("tunnel")
		}
	}
	r.devices, r.surplus = devices, nil
	for _, l := range found {
		r.surplus = append(r.surplus, Device{l.Index, l.Name})
	}
	if len(errs) == 0 {
		r.tunnelPlan = p
	}
	return errors.Join(errs...)
}

func (r *Router) dropSurplus() error {
	for len(r.surplus) > 0 {
		dev := r.surplus[0]
		r.wg.stop(dev.Name)
		err := r.links.LinkDel(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: int(dev.Index)}})
		if err != nil && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("removing %s: %w", dev.Name, err)
		}
		r.surplus = r.surplus[1:]
	}
	return nil
}

// ensureTunnel makes link, which may be nil, what t says. It returns the
// device if there is one, also beside an error.
func (r *Router) ensureTunnel(p *plan.Plan, t plan.Tunnel, link netlink.Link) (_ netlink.Link, changed bool, err error) {
	if link != nil && !r.fits(p, t, link) {
		if err := r.links.LinkDel(link); err != nil {
			return nil, false, err
		}
		link = nil
	}
	if link == nil {
		if link, err = r.create(t); err != nil {
			return nil, false, err
		}
		changed = true
	}
	fix := func(wrong bool, mend func() error) {
		if wrong && err == nil {
			changed, err = true, mend()
		}
	}
	a := link.Attrs()
	fix(a.MasterIndex != 0, func() error { return r.links.LinkSetNoMaster(link) })
	fix(a.MTU != t.MTU, func() error { return r.links.LinkSetMTU(link, t.MTU) })
	fix(t.Path == plan.VXLAN && !bytes.Equal(a.HardwareAddr, t.MAC[:]), func() error { return r.links.LinkSetHardwareAddr(link, t.MAC[:]) })
	if err != nil {
		return link, changed, err
	}
	if err := errors.Join(tunnelSysctls(p, a.Name), r.checksumOffload(t, a.Name)); err != nil {
		return link, changed, err
	}
	fix(a.Flags&net.FlagUp == 0, func() error { return r.links.LinkSetUp(link) })
	if err != nil {
		return link, changed, err
	}
	readdressed, err := r.ensureAddresses(p, link)
	return link, changed || readdressed, err
}

// fits reports whether link has the settings that cannot be changed in place.
func (r *Router) fits(p *plan.Plan, t plan.Tunnel, link netlink.Link) bool {
	if t.Path == plan.WireGuard {
		return link.Type() == "wireguard" || r.wg.running(link.Attrs().Name)
	}
	v, ok := link.(*netlink.Vxlan)
	if !ok {
		return false
	}
	// Our own devices have no parent, so that they outlive the uplink.
	parent := v.VtepDevIndex == 0 || v.VtepDevIndex == int(p.Uplink.Links[inet.FamilyOf(t.Local)].Index)
	return parent && v.VxlanId == t.VNI && v.Port == t.Port && v.GBP == t.GBP && !v.Learning && underlay.Addr(v.SrcAddr) == t.Local
}

func (r *Router) create(t plan.Tunnel) (netlink.Link, error) {
	attrs := netlink.NewLinkAttrs()
	attrs.Name, attrs.MTU = t.Name, t.MTU
	var err error
	if t.Path == plan.VXLAN {
		// udev rewrites a MAC that the kernel chose, but not one that was given.
		attrs.HardwareAddr = t.MAC[:]
		err = r.links.LinkAdd(&netlink.Vxlan{LinkAttrs: attrs, VxlanId: t.VNI, Port: t.Port, SrcAddr: t.Local.AsSlice(), GBP: t.GBP})
	} else if err = r.links.LinkAdd(&netlink.Wireguard{LinkAttrs: attrs}); errors.Is(err, unix.EOPNOTSUPP) {
		err = r.wg.start(t)
	}
	if err != nil {
		return nil, err
	}
	return r.links.LinkByName(t.Name)
}

// explain turns the kernel's terse refusals into a cause and a fix.
func (r *Router) explain(t plan.Tunnel, err error, foreign []rtnl.Link) error {
	for _, l := range foreign {
		link, _ := r.links.LinkByIndex(int(l.Index))
		if v, ok := link.(*netlink.Vxlan); ok && errors.Is(err, unix.EEXIST) && v.VxlanId == t.VNI && v.Port == t.Port {
			return fmt.Errorf("cannot create %s: %s already has VNI %d on port %d; remove it, or choose another VNI or port", t.Name, l.Name, t.VNI, t.Port)
		}
	}
	switch {
	case errors.Is(err, unix.EOPNOTSUPP) && t.Path == plan.VXLAN:
		return fmt.Errorf("cannot create %s: the kernel has no VXLAN; install and load the vxlan module, or use backend host-gw", t.Name)
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("cannot start %s: another program has UDP port %d; stop it, or choose another port", t.Name, t.Port)
	}
	return fmt.Errorf("setting up %s: %w", t.Name, err)
}

func tunnelSysctls(p *plan.Plan, name string) error {
	settings := [][2]string{
		{"ipv6/conf/" + name + "/accept_ra", "0"},
		{"ipv6/conf/" + name + "/accept_dad", "0"},
	}
	// One end of a pair changes path before the other. A filter that is off
	// stays off: a loose one costs each packet a second route lookup.
	if sysctl.StrictRP(name) {
		settings = append(settings, [2]string{"ipv4/conf/" + name + "/rp_filter", "2"})
	}
	if p.Range(inet.IPv6).IsValid() {
		settings = append(settings, [2]string{"ipv6/conf/" + name + "/disable_ipv6", "0"})
	}
	for _, s := range settings {
		// The IPv6 ones are absent from a kernel without IPv6.
		if _, err := sysctl.Ensure(s[0], s[1]); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// checksumOffload only ever turns it off. Hosts that need that often have a
// udev rule for it, which is not ours to undo.
func (r *Router) checksumOffload(t plan.Tunnel, name string) error {
	if t.Path != plan.VXLAN || r.cfg.VXLAN.ChecksumOffload {
		return nil
	}
	e, err := ethtool.NewEthtool()
	if err != nil {
		return err
	}
	defer e.Close()
	const feature = "tx-checksum-ip-generic"
	if features, err := e.Features(name); err != nil || !features[feature] {
		return err
	}
	return e.Change(name, map[string]bool{feature: false})
}
