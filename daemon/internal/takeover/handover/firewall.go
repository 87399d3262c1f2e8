package handover

import (
	"context"
	"fmt"
	"slices"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/internal/flannel"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/chains"
)

// hostRules compares what the host's firewall does to flannel's traffic and to
// ours. Rules that cannot be read are no evidence.
type hostRules struct {
	site
	nft    *nft.Conn
	tables []*rulewalk.Table
	// packets are the pod network's, as they look under flannel.
	packets []rulewalk.Packet
}

// firewallMismatch returns an error if the host's rules would stop traffic that they
// pass under flannel. While flannel runs, it also does if they would pass more: once
// it has stopped, its own rules may be gone, and a refusal leaves the node to nobody.
func (h site) firewallMismatch(ctx context.Context, n *plan.Network, flannels []rtnl.Link, flannelRuns bool) error {
	conn := &nft.Conn{}
	defer conn.Close()
	r := hostRules{h, conn, rulewalk.ReadHost(ctx, conn).Tables, rulewalk.PodPackets(h.conn, h.cfg.Bridge, n)}
	for _, tunnel := range flannels {
		if err := r.acceptsByName(tunnel); err != nil {
			return err
		}
		if err := r.deniesByName(tunnel); err != nil && flannelRuns {
			return err
		}
	}
	if err := r.routedIn(n); err != nil || !flannelRuns || !h.cfg.Firewall.AcceptForward {
		return err
	}
	return r.closedToPods(ctx)
}

// successor returns the link that replaces flannel's tunnel, which keeps its name only until a reboot.
func successor(tunnel rtnl.Link) *rulewalk.Link {
	name, _ := names(tunnel)
	return &rulewalk.Link{Name: name, Index: -1}
}

func (r hostRules) acceptsByName(tunnel rtnl.Link) error {
	renamed := func(l *rulewalk.Link) *rulewalk.Link {
		if l != nil && l.Index == tunnel.Index {
			return successor(tunnel)
		}
		return l
	}
	for _, theirs := range r.packets {
		ours := theirs
		ours.In, ours.Out = renamed(theirs.In), renamed(theirs.Out)
		for _, t := range r.tables {
			for _, drop := range t.Contrast(ours, theirs) {
				if lifted := drop.InForward() && drop.Rule == 0 && r.cfg.Firewall.AcceptForward; !lifted {
					return fmt.Errorf("%s pod traffic by %s, which replaces %s at the next reboot: accept it there in the same way",
						drop, successor(tunnel).Name, tunnel.Name)
				}
			}
		}
	}
	return nil
}

func (r hostRules) deniesByName(tunnel rtnl.Link) error {
	for _, t := range r.tables {
		if drop, found := t.Denial(rulewalk.Link{Name: tunnel.Name, Index: tunnel.Index}, *successor(tunnel)); found {
			return fmt.Errorf("%s some traffic by %s, but none by %s, which replaces it at the next reboot: add the same rule for that",
				drop, tunnel.Name, successor(tunnel).Name)
		}
	}
	return nil
}

// closedToPods finds a FORWARD chain whose end stops pod traffic under flannel, and
// which our accept would open: at the latest after a reboot, when it is added anew.
func (r hostRules) closedToPods(ctx context.Context) error {
	for _, p := range r.packets {
		for _, t := range r.tables {
			for _, drop := range t.Follow(p) {
				if drop.InForward() && (drop.Rule == 0 || drop.Rule == r.closingRule(ctx, drop, inet.FamilyOf(p.Dst))) {
					return fmt.Errorf("%s pod traffic under flannel, which k3snet would accept: "+
						"to keep it so, set firewall.acceptForward: false (--iptables-forward-rules=false); or accept it above that", drop)
				}
			}
		}
	}
	return nil
}

// closingRule returns the number of the chain's last rule but for flannel's, if that stops all.
func (r hostRules) closingRule(ctx context.Context, in rulewalk.Drop, f inet.Family) int {
	tool := xt.Tool{Flavour: xt.Legacy, Family: f}
	if in.Tool == rulewalk.NFT {
		tool.Flavour = xt.NFT
	}
	rules, _, _ := chains.List(ctx, r.nft, tool, "filter", in.Chain)
	rules = slices.DeleteFunc(rules, func(rule xt.Spec) bool { return rule.Target() == flannel.ForwardChain })
	if len(rules) == 0 || !chains.RejectsAll(rules[len(rules)-1]) {
		return 0
	}
	return len(rules)
}
