package routing

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/offload"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
)

// Tunnels sets up the planned devices. Those that the plan has no use for stay
// until Routes has moved their traffic.
type Tunnels struct {
	conn      *rtnl.Conn
	routes    *Routes
	userspace userspace

	// These are what was last tried, and complete is set if all of it worked.
	tried    []plan.Tunnel
	podCIDRs []netip.Prefix
	complete bool
	surplus  []rtnl.Link
}

// FindTunnels returns our tunnels, and the other links of the same kinds.
func FindTunnels(conn *rtnl.Conn, moreKinds ...string) (ours, others []rtnl.Link, err error) {
	for _, kind := range append([]string{"vxlan", "wireguard", "tun"}, moreKinds...) {
		links, err := conn.Links(kind)
		if err != nil {
			return nil, nil, err
		}
		for _, l := range links {
			if plan.IsTunnel(l.Name) || plan.IsTunnel(l.Alias) {
				ours = append(ours, l)
			} else {
				others = append(others, l)
			}
		}
	}
	return ours, others, nil
}

// Apply tells the plan which devices there are.
func (t *Tunnels) Apply(_ context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n := p.Network
	want := slices.Clone(n.Tunnels)
	for i := range want {
		want[i].Device = plan.Device{}
	}
	same := slices.Equal(want, t.tried) && slices.Equal(n.PodCIDRs, t.podCIDRs)
	if same && !audit {
		return o
	}
	stood := same && t.complete
	t.tried, t.podCIDRs, t.complete = want, n.PodCIDRs, false
	o.Then = []loop.Part{t.routes}
	unused, others, err := FindTunnels(t.conn)
	if err != nil {
		o.Tried(status.Tunnels, err, loop.Unready, "")
		return o
	}

	devices := map[string]plan.Device{}
	for _, tunnel := range want {
		var link rtnl.Link
		if i := slices.IndexFunc(unused, func(l rtnl.Link) bool { return l.Name == tunnel.Name || l.Alias == tunnel.Name }); i >= 0 {
			link = unused[i]
			unused = slices.Delete(unused, i, i+1)
		}
		changed, failed := t.ensure(n, tunnel, &link)
		if link.Index != 0 {
			devices[tunnel.Name] = plan.Device{Index: link.Index, Name: link.Name}
		}
		if failed != nil {
			err = errors.Join(err, explain(tunnel, failed, others))
		}
		o.RepairedIf(stood && changed && failed == nil, "tunnel")
	}
	t.surplus, t.complete = unused, err == nil
	o.Tried(status.Tunnels, err, loop.Unready, "")
	o.Learn = func(f *plan.Facts) { f.Devices = devices }
	return o
}

func (t *Tunnels) dropSurplus() error {
	for ; len(t.surplus) > 0; t.surplus = t.surplus[1:] {
		t.userspace.stop(t.surplus[0].Name)
		if err := t.conn.DeleteLink(t.surplus[0]); err != nil {
			return err
		}
	}
	return nil
}

// ensure makes link what want says. link is zero while there is no such device.
func (t *Tunnels) ensure(n *plan.Network, want plan.Tunnel, link *rtnl.Link) (changed bool, err error) {
	if link.Index != 0 && !t.fits(n, want, *link) {
		unfit := *link
		*link = rtnl.Link{}
		if err := t.conn.DeleteLink(unfit); err != nil {
			return false, err
		}
	}
	if link.Index == 0 {
		changed = true
		*link, err = t.create(want)
	}
	mend := func(wrong bool, s rtnl.Setting) {
		if wrong && err == nil {
			changed, err = true, t.conn.SetLink(*link, s)
		}
	}
	mend(link.Master != 0, rtnl.Master(0))
	mend(link.MTU != want.MTU, rtnl.MTU(want.MTU))
	mend(want.Path == plan.VXLAN && link.MAC != want.MAC, rtnl.MAC(want.MAC))
	if err == nil {
		_, err = ensureSysctls(n.TunnelSysctls(link.Name, sysctl.StrictRP(link.Name)))
	}
	// It is only ever turned off. Hosts that need that often have a udev rule for
	// it, which is not ours to undo.
	if err == nil && want.NoChecksumOffload {
		err = offload.DisableTxChecksum(link.Name)
	}
	mend(!link.Up, rtnl.Up(true))
	if err != nil {
		return changed, err
	}
	readdressed, err := t.ensureAddresses(n, link.Index)
	return changed || readdressed, err
}

// fits reports whether link has the settings that cannot be changed in place.
func (t *Tunnels) fits(n *plan.Network, want plan.Tunnel, link rtnl.Link) bool {
	if want.Path == plan.WireGuard {
		return link.Kind == "wireguard" || t.userspace.runs(link.Name)
	}
	// Our own devices have no parent, so that they outlive the uplink. flannel's have it as theirs.
	have := link.VXLAN
	if have.Parent == n.Uplink.Links[inet.FamilyOf(want.Local)].Index {
		have.Parent = 0
	}
	return link.Kind == "vxlan" && have == vxlanOf(want)
}

func vxlanOf(t plan.Tunnel) rtnl.VXLAN {
	return rtnl.VXLAN{VNI: t.VNI, Port: t.Port, Local: t.Local, GBP: t.GBP}
}

func (t *Tunnels) create(want plan.Tunnel) (_ rtnl.Link, err error) {
	if want.Path == plan.VXLAN {
		// udev rewrites a MAC that the kernel chose, but not one that was given.
		err = t.conn.CreateVXLAN(want.Name, vxlanOf(want), rtnl.MTU(want.MTU), rtnl.MAC(want.MAC))
	} else {
		err = t.conn.CreateLink(want.Name, "wireguard", rtnl.MTU(want.MTU))
		if errors.Is(err, unix.EOPNOTSUPP) {
			err = t.userspace.start(want)
		}
	}
	if err != nil {
		return rtnl.Link{}, err
	}
	return t.conn.LinkByName(want.Name)
}

// explain turns the kernel's terse refusals into a cause and a fix.
func explain(t plan.Tunnel, err error, others []rtnl.Link) error {
	rival := slices.IndexFunc(others, func(l rtnl.Link) bool { return l.Kind == "vxlan" && l.VXLAN.VNI == t.VNI && l.VXLAN.Port == t.Port })
	switch {
	case errors.Is(err, unix.EEXIST) && rival >= 0:
		return fmt.Errorf("cannot create %s: %s already has VNI %d on port %d; remove it, or choose another VNI or port",
			t.Name, others[rival].Name, t.VNI, t.Port)
	case errors.Is(err, unix.EOPNOTSUPP) && t.Path == plan.VXLAN:
		return fmt.Errorf("cannot create %s: the kernel has no VXLAN; install and load the vxlan module, or use backend host-gw", t.Name)
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("cannot start %s: another program has UDP port %d; stop it, or choose another port", t.Name, t.Port)
	}
	return fmt.Errorf("setting up %s: %w", t.Name, err)
}

// Stop ends userspace WireGuard. The kernel's devices stay.
func (t *Tunnels) Stop() {
	t.userspace.stopAll()
	t.tried, t.podCIDRs, t.complete, t.surplus = nil, nil, false, nil
}

// Owned lists our devices, adopted ones too.
func (*Tunnels) Owned(context.Context) ([]kernel.Item, error) {
	conn, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ours, _, err := FindTunnels(conn)
	items := []kernel.Item{{Remove: removeStaleSockets}}
	for _, l := range ours {
		items = append(items, rtnl.Item("link "+l.Name, func(c *rtnl.Conn) error { return c.DeleteLink(l) }))
	}
	return items, err
}

// Describe lists the tunnels that exist.
func (t *Tunnels) Describe(_ context.Context, n *plan.Network, s *status.Status) {
	for _, tunnel := range n.Tunnels {
		if dev := tunnel.Device; dev.Index != 0 {
			s.Node.Tunnels = append(s.Node.Tunnels, status.Tunnel{
				Name: dev.Name, Path: string(tunnel.Path), Port: tunnel.Port, VNI: tunnel.VNI, MTU: tunnel.MTU, Userspace: t.userspace.runs(dev.Name),
			})
		}
	}
}
