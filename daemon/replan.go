package daemon

import (
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/vishvananda/netlink"

	"k3snet.io/k3snet/daemon/internal/cluster"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/pkg/config"
)

// replan replaces d.plan if a new one can be made, and otherwise says why not.
// It returns an error only if the configuration has never fitted the node.
func (d *daemon) replan(w work) error {
	view := d.store.View()
	d.reportSource(view)
	// The Nodes may arrive before the first pass that asks for the host.
	if w&readHost != 0 || d.host.Links == nil {
		host, err := underlay.Read(d.links, d.conn, d.cfg.Node.InterfaceCanReach, d.carriesPods)
		if err != nil {
			d.step(readHost, status.Uplink, err, degraded, "")
			return nil
		}
		d.host = host
	}
	if !view.Synced {
		if view.Err != nil {
			if err := d.router.DropOldRejections(); err != nil {
				slog.Warn("cannot look for the routes of earlier cluster CIDRs", "error", err)
			}
		}
		return nil
	}

	self, err := d.findSelf(view)
	if errors.Is(err, plan.ErrMisconfigured) && d.plan == nil {
		return err
	}
	// Whichever way this ends, the last word on the podCIDR is reported.
	withheld := err
	defer func() { d.withhold(withheld) }()
	if self == nil {
		return nil
	}
	in := plan.Input{Config: d.cfg, Self: self, Nodes: view.Nodes, APIServer: d.apiServer(), MACs: d.keptMACs(self), Proven: d.prober.Proven()}
	if !d.admit(in) {
		return nil
	}
	in.Adopted = d.handover.adopted
	previous := ""
	if d.plan != nil {
		previous = d.plan.Uplink.Link().Name
	}
	if in.Uplink, err = plan.SelectUplink(d.host, d.cfg.Node, self, previous); err != nil {
		d.report(status.Uplink, err, unready, "The daemon goes on as soon as the interface has its address")
		return nil
	}
	if d.cfg.Backend == config.BackendWireGuard && (d.key == "" || w&readHost != 0) {
		d.key, err = d.router.WireGuardKey()
		if d.step(readHost, status.WireGuardKey, err, severity(d.key == ""), "Make room for the key file, or give another path"); d.key == "" {
			return nil
		}
	}
	in.WireGuardKey = d.key

	p, err := plan.Make(in)
	switch {
	case errors.Is(err, plan.ErrMisconfigured) && d.plan == nil:
		return err
	case errors.Is(err, plan.ErrMisconfigured):
		withheld = err
		return nil
	case !d.report(status.Uplink, err, unready, "Correct the annotation or the address"):
		return nil
	case p.Conflict != "" && withheld == nil:
		withheld = errors.New(p.Conflict)
	}
	d.report(status.PodMTU, problem(p.MTUWarning), degraded, "Raise the underlay's MTU, or use a backend with less overhead")
	if old := d.plan; old == nil || old.Offer.Public != p.Offer.Public || old.MTU != p.MTU || !slices.Equal(old.PodCIDRs, p.PodCIDRs) {
		slog.Info("this node", "podCIDRs", p.PodCIDRs, "interface", p.Uplink.Link().Name, "addresses", p.Offer.Local.List(), "public", p.Offer.Public.List(), "mtu", p.MTU)
	}
	if d.client != nil && d.plan != nil && d.plan.Offer.Local != p.Offer.Local {
		// A connection from the old address would hold up the news for seconds.
		d.client.Reconnect()
	}
	d.self, d.plan = self, p
	return nil
}

// findSelf returns this node. If that has gone or lost its podCIDR, it returns
// the last good one, if any, beside the error.
func (d *daemon) findSelf(view cluster.View) (*plan.Node, error) {
	self := view.Node(d.name)
	if self == nil {
		where := "the cluster"
		if d.client == nil {
			where = d.cfg.Node.NodesFile
		}
		return d.self, fmt.Errorf("waiting for a node named %q to appear in %s", d.name, where)
	}
	if _, err := plan.OwnRanges(d.cfg, self); err != nil {
		return d.self, err
	}
	return self, nil
}

// withhold stops new pods while our podCIDR may be someone else's.
func (d *daemon) withhold(err error) {
	advice := "If the name is wrong, set NODE_NAME or --hostname-override; a Node with the wrong podCIDR has to be deleted and registered again"
	switch {
	case errors.Is(err, plan.ErrNoPodCIDR) && d.client == nil:
		advice = "Give it podCIDRs in the nodes file"
	case errors.Is(err, plan.ErrNoPodCIDR):
		advice = "Run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr, or give this daemon --pod-cidr"
	}
	d.withheld = !d.report(status.PodCIDR, err, unready, advice)
}

// keptMACs returns the tunnel MACs that peers know, unless they were derived
// from a podCIDR that may now go to another node.
func (d *daemon) keptMACs(self *plan.Node) (macs [2]inet.MAC) {
	ranges, _ := plan.OwnRanges(d.cfg, self)
	switch published := self.Offer; {
	case self.Listed:
	case d.plan != nil && d.self.UID == self.UID && slices.Equal(d.plan.PodCIDRs, ranges):
		macs = d.plan.Offer.MACs
	case published != nil && (published.Flannel || slices.Equal(published.PodCIDRs, ranges)):
		macs = published.MACs
	}
	return macs
}

// carriesPods tells the links that can never be the uplink.
func (d *daemon) carriesPods(a *netlink.LinkAttrs) bool {
	return plan.CarriesPods(d.cfg.Bridge, a.Name, a.Alias)
}

func (d *daemon) reportSource(view cluster.View) {
	err := view.Err
	if d.client == nil {
		d.report(status.NodeList, err, degraded, "The last good list stays in force until the file is corrected")
		return
	}
	var refused error
	if view.Refused {
		refused, err = err, nil
	} else if err == nil && !view.Synced {
		return // the first answer is on its way
	}
	d.report(status.Credentials, refused, unready, rbacAdvice)
	d.report(status.NodeList, err, severity(!view.Synced),
		"Running pods are not affected, but changes to Nodes are missed. Check the API server, or give --kube-api-url if its Service address needs the pod network")
}

const rbacAdvice = "The daemon needs get, list and watch on nodes, patch on nodes/status, and create and patch on events. Apply the shipped RBAC; a kubelet's credentials are not enough"
