package handover

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/pkg/config"
)

// podMismatch returns an error unless the node's pods are as flannel's usual
// plugins make them. Canal's, for one, are on no bridge and have their leases
// elsewhere, so k3snet would give their addresses out again.
func (h site) podMismatch(podCIDRs []netip.Prefix) error {
	return errors.Join(h.podsOffTheBridge(podCIDRs), foreignLeases(podCIDRs), h.conflistMismatch())
}

func (h site) podsOffTheBridge(podCIDRs []netip.Prefix) error {
	// Only a route straight onto a link can lead to a pod.
	routes, err := h.conn.Routes(func(rt rtnl.Route) bool {
		return rt.Type == unix.RTN_UNICAST && rt.Link != 0 && !rt.Gateway.IsValid() && inet.Covers(podCIDRs, rt.Dst)
	})
	for _, rt := range routes {
		link, gone := h.conn.LinkByIndex(rt.Link)
		if gone != nil {
			continue
		}
		tunnelsOwn := slices.ContainsFunc(podCIDRs, func(r netip.Prefix) bool { return rt.Dst == inet.Single(r.Addr()) })
		switch name := link.Name; {
		case name == h.cfg.Bridge, tunnelsOwn:
		case link.Kind == "bridge":
			return fmt.Errorf("the pods are on bridge %s but k3snet's is %s: set bridge: %[1]s", name, h.cfg.Bridge)
		default:
			return fmt.Errorf("%s is reached over %s and not a bridge, so k3snet cannot adopt this node's pods: drain it first", rt.Dst, name)
		}
	}
	return err
}

func foreignLeases(podCIDRs []netip.Prefix) error {
	paths, _ := filepath.Glob(layout.LeaseRoot + "/*/*") // the pattern is valid
	for _, path := range paths {
		dir := filepath.Dir(path)
		a, err := netip.ParseAddr(filepath.Base(path))
		if err == nil && filepath.Base(dir) != layout.Network && inet.Contains(podCIDRs, a) && !abandoned(path) {
			return fmt.Errorf("%s is leased in %s, and k3snet reads only network cbr0: drain the node, then remove that directory", a, dir)
		}
	}
	return nil
}

// abandoned reports a lease that an earlier network left: it is from before this
// boot, and cbr0 has given out addresses since. Its age alone may be a clock's jump.
func abandoned(lease string) bool {
	var system unix.Sysinfo_t
	old, oldErr := os.Stat(lease)
	current, currentErr := os.Stat(filepath.Join(layout.LeaseRoot, layout.Network))
	if errors.Join(oldErr, currentErr, unix.Sysinfo(&system)) != nil {
		return false
	}
	boot := time.Now().Add(-time.Duration(system.Uptime) * time.Second)
	return old.ModTime().Before(boot) && current.ModTime().After(boot)
}

// conflistMismatch returns an error if our conflist would not come into force,
// or would drop a plugin.
func (h site) conflistMismatch() error {
	cni := h.cfg.CNI
	if h.cfg.Mode != config.ModeK3snet {
		return nil
	}
	if err := unix.Access(cni.ConfDir, unix.W_OK); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the daemon cannot write to %s: make it root's: %w", cni.ConfDir, err)
	}
	flannels := h.conflists()
	if _, ours := conflist.InForce(cni.ConfDir); !ours {
		for _, path := range conflist.Files(cni.ConfDir) {
			if path < conflist.Path(cni.ConfDir) && !slices.Contains(flannels, path) {
				return fmt.Errorf("the runtime would go on using %s, which sorts before k3snet's conflist: remove it, or set mode: custom to keep it", path)
			}
		}
	}
	if inK3s := conflistsIn(flannel.K3sConfDir); len(flannels) == 0 && len(inK3s) > 0 && cni.ConfDir != flannel.K3sConfDir {
		if first := conflist.Files(flannel.K3sConfDir)[0]; first != inK3s[0] {
			return fmt.Errorf("pods start through %s, which k3s no longer reads once its flannel is off: "+
				"install that plugin for %s instead, and remove the file", first, cni.ConfDir)
		}
		flannels = inK3s
	}
	for _, path := range flannels {
		for _, plugin := range pluginTypes(path) {
			if plugin != flannel.Plugin && plugin != "portmap" && plugin != "bandwidth" && cni.ConfFile == "" {
				return fmt.Errorf("%s chains the plugin %.40q, which k3snet's conflist lacks: give a conflist with both in cni.confFile", path, plugin)
			}
		}
	}
	return nil
}
