package membership

import (
	"context"
	"errors"
	"fmt"
	"log/slog"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
)

// Standing tells what the plan says of this node itself.
type Standing struct {
	loop.OwnsNothing
	// NodesFile is set if the Nodes come from one.
	NodesFile bool
	logged    string
	served    bool
}

// Apply ends the daemon if the configuration has never fitted the node.
func (s *Standing) Apply(_ context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	awaitsNodes := p.Self == nil && p.Withheld == nil && p.Ownership.Owner != plan.HandedBack
	if p.Fatal != nil || awaitsNodes {
		return loop.Outcome{Fatal: p.Fatal}
	}
	o.Found(status.PodCIDR, p.Withheld, loop.Unready, s.podCIDRAdvice(p.Withheld))

	// On a node that is not ours, the takeover says why there can be no network.
	var unplanned, narrow error
	if p.Ownership.Owner == plan.Ours {
		unplanned = p.Unplanned
	}
	advice := "The daemon goes on as soon as the interface has its address"
	if _, ok := errors.AsType[plan.OfferError](unplanned); ok {
		advice = "Correct the annotation or the address"
	}
	if unplanned == nil && p.Network != nil {
		o.Found(status.Uplink, p.Network.Isolation, loop.Degraded, plan.IsolationAdvice)
	} else {
		o.Found(status.Uplink, unplanned, loop.Unready, advice)
	}

	if n := p.Network; n != nil {
		if errors.Is(n.MTUWarning, plan.ErrLost) {
			narrow = n.MTUWarning
		}
		if now := fmt.Sprint(n.Term, n.Offer.Public, n.Pods.MTU, n.Overlap, n.MTUWarning); now != s.logged {
			s.logged = now
			slog.Info("this node", "podCIDRs", n.PodCIDRs, "interface", n.Uplink.Link().Name,
				"addresses", n.Offer.Local.List(), "public", n.Offer.Public.List(), "mtu", n.Pods.MTU)
			for _, warning := range []error{n.Overlap, n.MTUWarning} {
				if warning != nil {
					slog.Warn(warning.Error())
				}
			}
		}
	}
	o.Found(status.PodMTU, narrow, loop.Degraded, "Raise the underlay's MTU, or use a backend with less overhead")
	if p.Gate.Served && !s.served {
		slog.Info("ready: this node can serve pods")
	}
	s.served = p.Gate.Served
	return o
}

func (s *Standing) podCIDRAdvice(err error) string {
	switch {
	case !errors.Is(err, plan.ErrNoPodCIDR):
		return "If the name is wrong, set NODE_NAME or --hostname-override; a Node with the wrong podCIDR has to be deleted and registered again"
	case s.NodesFile:
		return "Give it podCIDRs in the nodes file"
	}
	return "Run kube-controller-manager with --allocate-node-cidrs and --cluster-cidr, or give this daemon --pod-cidr"
}
