package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/pkg/config"
	"k3snet.io/k3snet/pkg/podnet"
)

// plannedPodNode is what the plugin has to know.
func (d *daemon) plannedPodNode() podnet.Node {
	cfg, p := d.cfg, d.plan
	inForce, ours := nodefiles.InForce(cfg.CNI.ConfDir)
	n := podnet.Node{
		Ready: true, Bridge: cfg.Bridge, MTU: p.MTU, HairpinMode: cfg.HairpinMode, PodCIDRs: p.PodCIDRs,
		Firewall: string(d.firewall.Mode()), HostPortCIDRs: slices.Clone(cfg.HostPorts.CIDRs), HostPortLoopback: cfg.HostPorts.Loopback,
		PrimaryAddresses: p.Uplink.Local.List(), BigTCP: cfg.BigTCP, Reclaim: ours || inForce == "",
	}
	if cfg.HostPorts.Primary {
		for _, a := range n.PrimaryAddresses {
			n.HostPortCIDRs = append(n.HostPortCIDRs, netip.PrefixFrom(a, a.BitLen()))
		}
	}
	var rival error
	if own := nodefiles.ConflistPath(cfg.CNI); !ours && inForce != "" && inForce < own {
		rival = fmt.Errorf("the runtime uses %s, which does not call k3snet", inForce)
	}
	// With a conflist of their own, users may well call other plugins.
	if cfg.Mode == config.ModeK3snet {
		d.report(status.ConflistInForce, rival, degraded, "Remove that file, or rename it to sort after "+nodefiles.ConflistName)
	}
	return n
}

func (d *daemon) applyPods(w work) {
	n := d.plannedPodNode()
	same := reflect.DeepEqual(n, d.podNode)
	if same && w&checkPods == 0 {
		return
	}
	d.podNode = n
	start := time.Now()
	repaired, err := podnet.Repair(n)
	d.queue.pacePods(time.Since(start))
	if same {
		for _, kind := range repaired {
			d.repairs.note(kind)
		}
	}
	missing, err := split(err, podnet.ErrNoBridgeNetfilter)
	d.report(status.BridgeNetfilter, missing, degraded, "Services and policies fail between pods of one node. Run: modprobe br_netfilter")
	// One pod's trouble must not close the node to all others.
	d.step(checkPods, status.PodNetwork, err, severity(err != nil && !d.hasGateways()), "")
}

// hasGateways reports whether the bridge is up, with its addresses.
func (d *daemon) hasGateways() bool {
	bridge, err := d.links.LinkByName(d.cfg.Bridge)
	if err != nil || bridge.Type() != "bridge" || bridge.Attrs().Flags&net.FlagUp == 0 {
		return false
	}
	addrs, _ := underlay.Retry(func() ([]netlink.Addr, error) { return d.links.AddrList(bridge, netlink.FAMILY_ALL) })
	return !slices.ContainsFunc(d.plan.PodCIDRs, func(c netip.Prefix) bool {
		return !slices.ContainsFunc(addrs, func(a netlink.Addr) bool { return underlay.Addr(a.IP) == c.Addr().Next() })
	})
}

// split parts a joined error into those that are target and the rest.
func split(err, target error) (matching, rest error) {
	joined, ok := err.(interface{ Unwrap() []error })
	switch {
	case !errors.Is(err, target):
		return nil, err
	case !ok:
		return err, nil
	}
	for _, part := range joined.Unwrap() {
		m, r := split(part, target)
		matching, rest = errors.Join(matching, m), errors.Join(rest, r)
	}
	return matching, rest
}

// obstacles describes what keeps the node from serving pods, CNIConfig aside.
func (d *daemon) obstacles() string {
	var all []string
	for _, c := range d.conditions.Faults(true) {
		if c.Name != status.CNIConfig {
			all = append(all, c.String())
		}
	}
	return strings.Join(all, "; ")
}

// explainWait leaves the reason for the plugin to give to the kubelet. It does
// not withdraw what an earlier daemon has set up, so pods keep starting while
// the API is away, unless the podCIDR is in doubt.
func (d *daemon) explainWait() {
	reason := d.obstacles()
	n, err := podnet.ReadNode()
	if reason == "" || d.handover.held && !d.handover.inForce || err == nil && n.Ready && !d.withheld {
		return
	}
	n.Ready, n.Reason = false, reason
	if _, err := podnet.WriteNode(n); err != nil {
		slog.Debug("cannot tell the plugin why pods must wait", "error", err)
	}
}

// applyFiles opens the node for pods, which comes last. Later faults are told
// through health and never by taking the conflist away.
func (d *daemon) applyFiles() {
	if d.withheld || !d.ready.Load() && (d.obstacles() != "" || !d.publisher.done) {
		d.explainWait()
		return
	}
	_, err := podnet.WriteNode(d.podNode)
	errs := []error{err}
	if path := d.cfg.SubnetFile; path != "" {
		_, err := nodefiles.Write(path, nodefiles.SubnetEnv(d.cfg, d.plan.PodCIDRs, d.plan.MTU))
		errs = append(errs, err)
	}
	if d.cfg.Mode == config.ModeCustom {
		errs = append(errs, nodefiles.RetireConflist(d.cfg.CNI))
	} else if err == nil {
		wrote, err := nodefiles.WriteConflist(d.cfg.CNI, d.conflist)
		if errs = append(errs, err); wrote && d.ready.Load() {
			d.repairs.note("file")
		}
	}
	const advice = "Check that the disk has room and the directory is writable; if it is not root's, give it to root or set the chart value dacOverride=true"
	if d.step(checkFiles, status.CNIConfig, errors.Join(errs...), unready, advice) && !d.ready.Load() {
		slog.Info("ready: this node can serve pods")
		d.becomeReady()
	}
}

func (d *daemon) becomeReady() {
	d.ready.Store(true)
	// systemd waits for this in a unit of Type=notify.
	if socket := os.Getenv("NOTIFY_SOCKET"); socket != "" {
		if c, err := net.Dial("unixgram", socket); err == nil {
			_, _ = c.Write([]byte("READY=1"))
			_ = c.Close()
		}
	}
}
