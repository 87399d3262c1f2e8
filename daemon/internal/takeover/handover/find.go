package handover

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/dataplane/routing"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/takeover"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/flannel/rules"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout/conflist"
	"k3snet.io/k3snet/pkg/config"
)

// tunnels returns the devices that are flannel's, and those that are ours.
func (h site) tunnels() (flannels, ours []rtnl.Link, err error) {
	ours, others, err := routing.FindTunnels(h.conn, "ipip")
	return slices.DeleteFunc(others, func(l rtnl.Link) bool { return !flannel.IsDevice(l.Name) }), ours, err
}

// published returns the offer on self if flannel wrote it.
func published(self *plan.Node) *plan.Offer {
	if self.Listed || self.Offer == nil || !self.Offer.Flannel {
		return nil
	}
	return self.Offer
}

// look finds out whose the node is. flannel's files and annotations outlast it,
// and a saved rule set can bring its rules back, so these weigh less than its devices.
func (h site) look(ctx context.Context, p *plan.Plan, taking bool) (f takeover.Findings, err error) {
	flannels, ours, err := h.tunnels()
	if err != nil {
		return f, fmt.Errorf("looking for flannel's state: %w", err)
	}
	self := p.Self
	_, f.InForce = conflist.InForce(h.cfg.CNI.ConfDir)
	_, annotated := self.Own.Annotations[cluster.NodeAnnotation]
	served := f.InForce || annotated || len(ours) > 0
	f.Adopted = slices.ContainsFunc(slices.Concat(flannels, ours), func(l rtnl.Link) bool { return l.Kind == "vxlan" && flannel.IsDevice(l.Name) })

	// Reading the rules may wait for iptables' lock. A plain restart has no use for them.
	if taking || !f.InForce || len(flannels) > 0 {
		// Rules that cannot be read are no reason to keep a node without flannel down.
		items, _ := rules.Owned(ctx)
		f.Signs = kernel.Names(items)
	}
	for _, link := range flannels {
		f.Signs = append(f.Signs, "link "+link.Name)
	}
	if !served && self.Own.Annotations[h.cfg.AnnotationPrefix+flannel.ManagerKey] == "true" {
		f.Signs = append(f.Signs, "annotations")
	}
	// In mode custom the conflist is the user's, and may well use flannel's plugin.
	if !served && h.cfg.Mode == config.ModeK3snet {
		f.Signs = append(f.Signs, h.conflists()...)
	}
	f.Flannels = len(flannels) > 0 || len(f.Signs) > 0 && !f.InForce

	switch n := p.Proposed; {
	case n == nil:
		f.Mismatch = p.Unplanned
	case f.Flannels:
		f.Mismatch = errors.Join(h.mismatch(self, &n.Offer, flannels), h.podMismatch(n.PodCIDRs))
		// Reading all of the host's rules is too much for a node that only waits.
		if request, _ := takeover.Requested(self.Own.Labels); f.Mismatch == nil && (taking || request == takeover.Check) {
			f.Mismatch = h.firewallMismatch(ctx, n, flannels, !taking)
		}
	case !served:
		f.Stranded = stranded(n)
	}
	return f, nil
}

// names returns what k3snet and flannel each call the device that does link's job.
func names(link rtnl.Link) (ours, flannels string) {
	f := inet.IPv4
	if strings.Contains(link.Name, "-v6") || strings.HasPrefix(link.Name, "k3snet6") {
		f = inet.IPv6
	}
	if link.Kind == "vxlan" {
		return plan.VXLANName(f, link.VXLAN.VNI), flannel.VXLANName(f, link.VXLAN.VNI)
	}
	return [2]string{plan.WireGuardName, plan.WireGuard6Name}[f], flannel.WireGuardNames[f]
}
