package takeover

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/firewall"
	"k3snet.io/k3snet/daemon/internal/nodefiles"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rtnl"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// Node is the host that changes hands.
type Node struct {
	Config *config.Config
	Links  *netlink.Handle
	Conn   *rtnl.Conn
}

// flannel's WireGuard devices, by family.
var wireGuardNames = [2]string{"flannel-wg", "flannel-wg-v6"}

// deviceName also covers flannel's ipip and udp backends, in order to name them.
var deviceName = regexp.MustCompile(`^flannel((-v6)?\.[0-9]+|-wg(-v6)?|\.ipip|[0-9]+)$`)

// tunnels returns the devices that are flannel's, and those that are ours.
func (n Node) tunnels() (flannels, ours []netlink.Link, err error) {
	for _, kind := range []string{"vxlan", "wireguard", "tun", "ipip"} {
		links, err := n.Conn.Links(kind)
		if err != nil {
			return nil, nil, fmt.Errorf("listing links: %w", err)
		}
		for _, l := range links {
			into := &ours
			if !plan.IsTunnel(l.Name) && !plan.IsTunnel(l.Alias) {
				if into = &flannels; !deviceName.MatchString(l.Name) {
					continue
				}
			}
			link, err := n.Links.LinkByIndex(int(l.Index))
			if _, gone := errors.AsType[netlink.LinkNotFoundError](err); gone {
				continue
			} else if err != nil {
				return nil, nil, fmt.Errorf("reading %s: %w", l.Name, err)
			}
			*into = append(*into, link)
		}
	}
	return flannels, ours, nil
}

// published returns the offer on self if flannel wrote it.
func published(self *plan.Node) *plan.Offer {
	if self.Listed || self.Offer == nil || !self.Offer.Flannel {
		return nil
	}
	return self.Offer
}

// Findings say whose the node is.
type Findings struct {
	// Signs name what there is of flannel's.
	Signs []string
	// Flannels is set if they outweigh what there is of ours.
	Flannels bool
	// InForce is set if the runtime calls our plugin. Served is set if there is
	// any trace of k3snet serving the node.
	InForce, Served bool
}

// Find looks for flannel. Its files and annotations outlast it, and a saved rule
// set can bring its rules back, so these weigh less than its devices.
func (n Node) Find(self *plan.Node) (f Findings, err error) {
	flannels, ours, err := n.tunnels()
	if err != nil {
		return f, err
	}
	_, f.InForce = nodefiles.InForce(n.Config.CNI.ConfDir)
	_, annotated := self.Own.Annotations[cluster.NodeAnnotation]
	f.Served = f.InForce || annotated || len(ours) > 0

	// Rules that cannot be read are no reason to keep a node without flannel down.
	f.Signs, _ = firewall.RemoveFlannel(true)
	for _, link := range flannels {
		f.Signs = append(f.Signs, "link "+link.Attrs().Name)
	}
	if !f.Served && self.Own.Annotations[n.Config.AnnotationPrefix+"kube-subnet-manager"] == "true" {
		f.Signs = append(f.Signs, "annotations")
	}
	// In mode custom the conflist is the user's, and may well use flannel's plugin.
	if !f.Served && n.Config.Mode == config.ModeK3snet {
		f.Signs = append(f.Signs, n.conflists()...)
	}
	f.Flannels = len(flannels) > 0 || len(f.Signs) > 0 && !f.InForce
	return f, nil
}

// Stranded returns an error if all peers run flannel and none would talk to a
// node that publishes want. On a new node flannel is then about to start.
func Stranded(self *plan.Node, nodes []*plan.Node, want *plan.Offer) (err error) {
	for _, peer := range nodes {
		switch o := peer.Offer; {
		case o == nil || peer.Name == self.Name:
		case peer.Listed || !o.Flannel || o.BackendType == want.BackendType && (o.BackendType != "vxlan" || o.VNI == want.VNI):
			return nil
		case o.BackendType == want.BackendType:
			err = fmt.Errorf("flannel's VNI on the other nodes is %d but k3snet's is %d: set vxlan.vni: %[1]d", o.VNI, want.VNI)
		default:
			err = fmt.Errorf("flannel's backend on the other nodes is not k3snet's: set backend: %s", cmp.Or(o.BackendType, "external"))
		}
	}
	return err
}

// Mismatch returns an error if publishing want, or setting up its tunnels,
// would cut the node off from flannel's peers.
func (n Node) Mismatch(self *plan.Node, want *plan.Offer) error {
	flannels, _, err := n.tunnels()
	if err != nil {
		return err
	}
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
			differs("backend", "backend", "--backend", theirs, string(n.Config.Backend))
		case "":
			differs("backend", "backend", "--backend", config.BackendExternal, n.Config.Backend)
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
		if text, ok := self.Own.Annotations[n.Config.AnnotationPrefix+"backend-type"]; ok {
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
			if port := theirs.WireGuardPorts[f]; port != 0 && (f == inet.IPv4 || n.Config.WireGuard.Mode == config.WireGuardSeparate) {
				differs("WireGuard port", [2]string{"wireguard.port", "wireguard.portV6"}[f], [2]string{"--wireguard-port", "--wireguard-port-v6"}[f], port, want.WireGuardPorts[f])
			}
			if !n.Config.Families.For(theirs.Public[f]) {
				problems = append(problems, fmt.Sprintf("flannel carries %s but k3snet has it off: set families.%s: true, and add its range to any clusterCIDRs", f, strings.ToLower(f.String())))
			} else if theirs.Public[f] != want.Public[f] {
				moves(theirs.Public[f], want.Public[f])
			}
		}
	}
	// A device of an earlier backend or VNI lingers until a reboot, and is swept.
	for _, link := range flannels {
		v, ok := link.(*netlink.Vxlan)
		if !ok || theirs != nil && (theirs.BackendType != "vxlan" || theirs.VNI != v.VxlanId) || !backend("vxlan") {
			continue
		}
		differs("VNI", "vxlan.vni", "--vxlan-vni", v.VxlanId, n.Config.VXLAN.VNI)
		differs("VXLAN port", "vxlan.port", "--vxlan-port", v.Port, n.Config.VXLAN.Port)
		differs("GBP", "vxlan.gbp", "--vxlan-gbp", v.GBP, n.Config.VXLAN.GBP)
		local := underlay.Addr(v.SrcAddr)
		if f := inet.FamilyOf(local); len(problems) == 0 && local.IsValid() && local != want.Local[f] && local != want.Public[f] {
			moves(local, want.Local[f])
		}
	}
	if len(problems) == 0 {
		return nil
	}
	return errors.New(strings.Join(problems, "; "))
}

// names returns what k3snet and flannel each call the device that does link's job.
func names(link netlink.Link) (ours, flannels string) {
	a := link.Attrs()
	f := inet.IPv4
	if strings.Contains(a.Name, "-v6") || strings.HasPrefix(a.Name, "k3snet6") {
		f = inet.IPv6
	}
	if v, ok := link.(*netlink.Vxlan); ok {
		return plan.VXLANName(f, v.VxlanId), [2]string{"flannel.", "flannel-v6."}[f] + strconv.Itoa(v.VxlanId)
	}
	return [2]string{plan.WireGuardName, plan.WireGuard6Name}[f], wireGuardNames[f]
}
