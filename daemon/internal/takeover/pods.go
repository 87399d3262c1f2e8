package takeover

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

const leaseRoot = "/var/lib/cni/networks"

// PodMismatch returns an error unless the node's pods are as flannel's usual
// plugins make them. Canal's, for one, are on no bridge and have their leases
// elsewhere, so k3snet would give their addresses out again.
func (n Node) PodMismatch(podCIDRs []netip.Prefix) error {
	return errors.Join(n.podsOffTheBridge(podCIDRs), foreignLeases(podCIDRs), n.conflistMismatch())
}

func holds(ranges []netip.Prefix, a netip.Addr) bool {
	return slices.ContainsFunc(ranges, func(r netip.Prefix) bool { return r.Contains(a) })
}

func (n Node) podsOffTheBridge(podCIDRs []netip.Prefix) error {
	routes, err := n.Conn.Routes(func(rt rtnl.Route) bool {
		return rt.Link != 0 && slices.ContainsFunc(podCIDRs, func(r netip.Prefix) bool { return rt.Dst.Bits() >= r.Bits() && r.Contains(rt.Dst.Addr()) })
	})
	for _, rt := range routes {
		link, gone := n.Links.LinkByIndex(int(rt.Link))
		if gone != nil {
			continue
		}
		switch name := link.Attrs().Name; {
		case name == n.Config.Bridge, rt.Dst.IsSingleIP() && slices.ContainsFunc(podCIDRs, func(r netip.Prefix) bool { return r.Addr() == rt.Dst.Addr() }):
			// The second is a tunnel's own address.
		case link.Type() == "bridge":
			return fmt.Errorf("the pods are on bridge %s but k3snet's is %s: set bridge: %[1]s", name, n.Config.Bridge)
		default:
			return fmt.Errorf("%s is reached over %s and not a bridge, so k3snet cannot adopt this node's pods: drain it first", rt.Dst, name)
		}
	}
	return err
}

func foreignLeases(podCIDRs []netip.Prefix) error {
	paths, _ := filepath.Glob(leaseRoot + "/*/*") // the pattern is valid
	for _, path := range paths {
		dir := filepath.Dir(path)
		if a, err := netip.ParseAddr(filepath.Base(path)); err == nil && filepath.Base(dir) != "cbr0" && holds(podCIDRs, a) {
			return fmt.Errorf("%s is leased in %s, and k3snet reads only network cbr0: drain the node, then remove that directory", a, dir)
		}
	}
	return nil
}

// conflistMismatch returns an error if our conflist would not come into force,
// or would drop a plugin.
func (n Node) conflistMismatch() error {
	cni := n.Config.CNI
	if n.Config.Mode != config.ModeK3snet {
		return nil
	}
	if err := unix.Access(cni.ConfDir, unix.W_OK); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("the daemon cannot write to %s: make it root's: %w", cni.ConfDir, err)
	}
	flannels := n.conflists()
	if _, ours := nodefiles.InForce(cni.ConfDir); !ours {
		for _, path := range n.confFiles(nodefiles.ConfSuffixes...) {
			if path < nodefiles.ConflistPath(cni) && !slices.Contains(flannels, path) {
				return fmt.Errorf("the runtime would go on using %s, which sorts before k3snet's conflist: remove it, or set mode: custom to keep it", path)
			}
		}
	}
	for _, path := range flannels {
		for _, plugin := range pluginTypes(path) {
			if plugin != "flannel" && plugin != "portmap" && plugin != "bandwidth" && cni.ConfFile == "" {
				return fmt.Errorf("%s chains the plugin %.40q, which k3snet's conflist lacks: give a conflist with both in cni.confFile", path, plugin)
			}
		}
	}
	return nil
}
