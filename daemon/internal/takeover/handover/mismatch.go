package handover

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/pkg/config"
)

// stranded returns an error if all peers run flannel and none would talk to a
// node with this network. On a new node flannel is then about to start.
func stranded(n *plan.Network) (err error) {
	want := n.Offer
	for _, peer := range n.Peers {
		switch o := peer.Node.Offer; {
		case o == nil:
		case peer.Node.Listed || !o.Flannel || o.BackendType == want.BackendType && (o.BackendType != "vxlan" || o.VNI == want.VNI):
			return nil
		case o.BackendType == want.BackendType:
			err = fmt.Errorf("flannel's VNI on the other nodes is %d but k3snet's is %d: set vxlan.vni: %[1]d", o.VNI, want.VNI)
		default:
			err = fmt.Errorf("flannel's backend on the other nodes is not k3snet's: set backend: %s", cmp.Or(o.BackendType, "external"))
		}
	}
	return err
}

// mismatch returns an error if publishing want, or setting up its tunnels,
// would cut the node off from flannel's peers.
func (h site) mismatch(self *plan.Node, want *plan.Offer, flannels []rtnl.Link) error {
	var problems []string
	differs := func(what, key, flag string, theirs, ours any) {
		problem := fmt.Sprintf("flannel's %s is %v but k3snet's is %v: set %s: %[2]v (%[5]s=%[2]v)", what, theirs, ours, key, flag)
		if theirs != ours && !strings.Contains(strings.Join(problems, "\n"), problem) {
			problems = append(problems, problem)
		}
	}
	backend := func(theirs string) bool {
		switch theirs {
		case want.BackendType:
		case "vxlan", "host-gw", "wireguard":
			differs("backend", "backend", "--backend", theirs, string(h.cfg.Backend))
		case "":
			differs("backend", "backend", "--backend", config.BackendExternal, h.cfg.Backend)
		default:
			problems = append(problems, fmt.Sprintf("flannel's backend is %.40q, which k3snet lacks: move flannel to vxlan, host-gw or wireguard first", theirs))
		}
		return theirs == want.BackendType
	}
	moves := func(theirs, ours netip.Addr) {
		fix := fmt.Sprintf("give --iface=%s, or --public-ip if that address is not the node's own", theirs)
		if f := inet.FamilyOf(theirs); ours.IsValid() && (ours == self.Own.Overwrite[f] || ours == self.Own.Public[f]) {
			fix = "remove the Node annotation that names the latter, or restart flannel so that it follows it too"
		}
		problems = append(problems, fmt.Sprintf("flannel uses address %s but k3snet would use %s: %s", theirs, ours, fix))
	}

	theirs := published(self)
	if _, served := self.Own.Annotations[cluster.NodeAnnotation]; !served && theirs == nil {
		// A backend that we lack leaves no offer.
		if text, ok := self.Own.Annotations[h.cfg.AnnotationPrefix+flannel.BackendKey]; ok {
			backend(text)
		}
	}
	if theirs != nil && backend(theirs.BackendType) {
		if theirs.BackendType == "vxlan" {
			differs("VNI", "vxlan.vni", "--vxlan-vni", theirs.VNI, want.VNI)
		}
		for _, f := range inet.Families {
			if !theirs.Public[f].IsValid() {
				continue
			}
			if port := theirs.WireGuardPorts[f]; port != 0 && (f == inet.IPv4 || h.cfg.WireGuard.Mode == config.WireGuardSeparate) {
				key, flag := [2]string{"wireguard.port", "wireguard.portV6"}[f], [2]string{"--wireguard-port", "--wireguard-port-v6"}[f]
				differs("WireGuard port", key, flag, port, want.WireGuardPorts[f])
			}
			if !h.cfg.Families.For(theirs.Public[f]) {
				problems = append(problems, fmt.Sprintf("flannel carries %s but k3snet has it off: set families.%s: true, and add its range to any clusterCIDRs", f, strings.ToLower(f.String())))
			} else if theirs.Public[f] != want.Public[f] {
				moves(theirs.Public[f], want.Public[f])
			}
		}
	}
	// A device of an earlier backend or VNI lingers until a reboot, and is swept.
	for _, link := range flannels {
		v := link.VXLAN
		earlier := theirs != nil && (theirs.BackendType != "vxlan" || theirs.VNI != v.VNI)
		if link.Kind != "vxlan" || earlier || !backend("vxlan") {
			continue
		}
		differs("VNI", "vxlan.vni", "--vxlan-vni", v.VNI, h.cfg.VXLAN.VNI)
		differs("VXLAN port", "vxlan.port", "--vxlan-port", v.Port, h.cfg.VXLAN.Port)
		differs("GBP", "vxlan.gbp", "--vxlan-gbp", v.GBP, h.cfg.VXLAN.GBP)
		local := v.Local
		if f := inet.FamilyOf(local); len(problems) == 0 && local.IsValid() && local != want.Local[f] && local != want.Public[f] {
			moves(local, want.Local[f])
		}
	}
	if len(problems) == 0 {
		return nil
	}
	return errors.New(strings.Join(problems, "; "))
}
