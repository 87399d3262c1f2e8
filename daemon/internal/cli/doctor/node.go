package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/internal/pods"
	"k3snet.io/k3snet/pkg/config"
)

const (
	seeLog      = "read its log: kubectl -n kube-system logs -l app.kubernetes.io/name=k3snet --prefix, or journalctl -u k3snet"
	loadModules = "run modprobe %s on the host; some distributions keep it in a package of extra modules"
)

func checkDaemon(_ context.Context, f *facts) ([]Finding, error) {
	if f.shutOut() {
		return nil, errNoRights
	}
	if f.daemonErr != nil {
		return []Finding{{"the daemon is not running, or does not answer: " + f.daemonErr.Error(), "start it; if it ends at once, " + seeLog}}, nil
	}
	return nil, nil
}

// ownChecks are the conditions on which another check says more.
var ownChecks = []string{
	status.Credentials, status.BridgeNetfilter, status.ConflistInForce, status.PolicyRouting, status.Peers, status.PeerProbes,
}

func checkConditions(_ context.Context, f *facts) (findings []Finding, err error) {
	for _, c := range f.status.Conditions {
		said := slices.Contains(ownChecks, c.Name) || c.Name == status.NodeList && f.apiUnreachable()
		named := c.Name == status.PodTraffic && c.Advice != status.UnnamedDropAdvice
		if !c.OK && !said && !named {
			findings = append(findings, Finding{c.Name + ": " + c.Message, cmp.Or(c.Advice, seeLog)})
		}
	}
	if f.daemonErr != nil {
		err = errors.New("the daemon does not answer")
	}
	return findings, err
}

func checkKernel(_ context.Context, f *facts) (findings []Finding, err error) {
	lacks := func(module, effect string) {
		findings = append(findings, Finding{"the kernel lacks " + module + ", so " + effect, fmt.Sprintf(loadModules, module)})
	}
	if _, err := sysctl.Get("bridge/bridge-nf-call-iptables"); errors.Is(err, fs.ErrNotExist) {
		lacks("br_netfilter", "Services and NetworkPolicies fail between pods of one node")
	}
	if !f.privileged {
		return findings, errNoRights
	}
	kinds := []string{"bridge", "veth"}
	switch b := f.cfg.Backend; {
	case b == config.BackendVXLAN, b == config.BackendAuto,
		b == config.BackendWireGuard && f.cfg.WireGuard.Encryption == config.EncryptionPreferred:
		kinds = append(kinds, "vxlan")
	}
	for _, kind := range kinds {
		if !f.hasLinkKind(kind) {
			lacks(kind, "no "+kind+" device can be made")
		}
	}
	if f.cfg.Backend == config.BackendWireGuard && !hasWireGuard(f) {
		lacks("wireguard", "the daemon would have to carry the packets, and it has no /dev/net/tun for that")
	}
	if f.firewallErr != nil {
		findings = append(findings, Finding{f.firewallErr.Error(), "provide what is missing, or set firewall.mode to auto"})
	}
	return findings, nil
}

// hasLinkKind asks for a link with a multicast MAC. A driver that is there
// refuses the address, so nothing is made.
func (f *facts) hasLinkKind(kind string) bool {
	const name = "k3snet-doctor"
	err := f.conn.CreateLink(name, kind, rtnl.MAC(inet.MAC{1}))
	if link, missing := f.conn.LinkByName(name); err == nil && missing == nil {
		_ = f.conn.DeleteLink(link)
	}
	return !errors.Is(err, unix.EOPNOTSUPP)
}

func hasWireGuard(f *facts) bool {
	_, noTUN := os.Stat("/dev/net/tun")
	running := slices.ContainsFunc(f.status.Node.Tunnels, func(t status.Tunnel) bool { return t.Userspace })
	return kernel.HasWireGuard() || noTUN == nil || running
}

func checkForwarding(_ context.Context, f *facts) (findings []Finding, _ error) {
	for _, r := range f.status.Node.PodCIDRs {
		name := "ipv4/ip_forward"
		if r.Addr().Is6() {
			name = "ipv6/conf/all/forwarding"
		}
		if value, err := sysctl.Get(name); err == nil && value == "0" {
			findings = append(findings, Finding{
				"net/" + name + " is 0, so pods cannot leave the node",
				"a running daemon turns it on; remove whatever turns it off, often a file in /etc/sysctl.d",
			})
		}
	}
	if len(f.status.Node.PodCIDRs) == 0 {
		return nil, f.unplanned()
	}
	return findings, nil
}

func checkPlugin(_ context.Context, f *facts) (findings []Finding, _ error) {
	if f.shutOut() {
		return nil, errNoRights
	}
	names := []string{"k3snet"}
	if path, ours := conflist.InForce(f.cfg.CNI.ConfDir); ours {
		_, c, _ := conflist.Read(path)
		for _, p := range c.Plugins {
			if !slices.Contains(names, p.Type) {
				names = append(names, p.Type)
			}
		}
	}
	for _, name := range names {
		path, fix := filepath.Join(f.cfg.CNI.BinDir, name), "the conflist calls this plugin: install it, or take it out of the conflist"
		if name == "k3snet" {
			fix = "run k3snet-daemon install, or restart the DaemonSet's pod; cni.binDir must be the directory that the runtime uses"
		}
		switch info, err := os.Stat(path); {
		case errors.Is(err, fs.ErrPermission):
			return findings, errNoRights
		case err != nil && name != "k3snet" && isLink(path): // its target may lie outside this container
		case err != nil:
			findings = append(findings, Finding{path + " is missing, so no pod can start", fix})
		case !info.Mode().IsRegular() || info.Mode()&0o111 == 0 || info.Size() == 0:
			findings = append(findings, Finding{path + " is not a program that can be run, so no pod can start", fix})
		}
	}
	return findings, nil
}

func isLink(path string) bool {
	_, err := os.Readlink(path)
	return err == nil
}

func checkConflist(_ context.Context, f *facts) ([]Finding, error) {
	if f.shutOut() {
		return nil, errNoRights
	}
	dir, own := f.cfg.CNI.ConfDir, conflist.Path(f.cfg.CNI.ConfDir)
	if _, err := os.ReadDir(dir); errors.Is(err, fs.ErrPermission) {
		return nil, errNoRights
	}
	path, ours := conflist.InForce(dir)
	_, missing := os.Stat(own)
	switch {
	case f.cfg.Mode == config.ModeCustom && path == "":
		return []Finding{{dir + " has no conflist, so no pod can start", "in mode custom you bring the conflist: add one, or set mode to k3snet"}}, nil
	case f.cfg.Mode == config.ModeCustom, path == own:
		return nil, nil
	case missing != nil:
		return []Finding{{own + " is missing", "the daemon writes it once the node can serve pods: mend the other faults first"}}, nil
	case ours:
		return nil, nil
	}
	return []Finding{{
		path + " sorts before " + own + ", so the runtime uses it for new pods",
		"remove or rename it, and stop the program that writes it",
	}}, nil
}

func checkAddresses(_ context.Context, f *facts) (findings []Finding, _ error) {
	if len(f.status.Node.PodCIDRs) == 0 {
		return nil, f.unplanned()
	}
	usage, err := pods.Usage(layout.PodSettings{Bridge: f.cfg.Bridge, PodCIDRs: f.status.Node.PodCIDRs})
	for _, u := range usage {
		// A tenth of a small range is less than one address.
		if used := uint64(u.Used); u.Free < used && u.Free <= max(2, used/9) {
			findings = append(findings, Finding{
				fmt.Sprintf("the addresses of %s are nearly exhausted: %d used, %d free", u.CIDR, u.Used, u.Free),
				"run fewer pods here (the kubelet's maxPods), or give nodes larger ranges (the controller-manager's --node-cidr-mask-size)",
			})
		}
	}
	return findings, err
}
