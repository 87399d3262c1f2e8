package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// Policy finds the host's routing rules that take packets for pods away from the
// main table, where their routes are. It adds no rule of its own: a VPN may be
// meant to take everything.
type Policy struct {
	loop.OwnsNothing
	Conn   *rtnl.Conn
	tracer *Tracer
	last   *plan.Network

	mu sync.Mutex
	// own is about this node's pods, and peers about the others' by podCIDR.
	own   *Detour
	peers map[netip.Prefix]*Detour
}

// Apply looks up the pods' ranges, but only on a host with such rules.
func (p *Policy) Apply(_ context.Context, pl *plan.Plan, audit bool) (o loop.Outcome) {
	p.mu.Lock()
	defer p.mu.Unlock()
	n := pl.Network
	if audit || p.tracer == nil {
		t, err := NewTracer(p.Conn, n.Pods.Bridge, n.PodCIDRs)
		if err != nil {
			o.Tried(status.PolicyRouting, err, loop.Degraded, "")
			return o
		}
		p.tracer, p.last, p.own, p.peers = t, nil, t.ToOwnPods(), map[netip.Prefix]*Detour{}
	}
	for was, is := range plan.Changes(p.last, n) {
		for _, h := range was.Hops {
			delete(p.peers, h.CIDR)
		}
		for _, h := range is.Hops {
			if d := p.tracer.ToPeersPods(h); d != nil {
				p.peers[h.CIDR] = d
			}
		}
	}
	p.last = n

	check, first := loop.Check{Name: status.PolicyRouting}, p.own
	if first == nil && len(p.peers) > 0 {
		first = p.peers[slices.MinFunc(slices.Collect(maps.Keys(p.peers)), netip.Prefix.Compare)]
	}
	if first != nil {
		check.Err, check.Advice = errors.New(first.Cause), first.Fix
	}
	o.Checks = []loop.Check{check}
	return o
}

// Explain names the rule that breaks the way to or from a peer's podCIDR, if one does.
func (p *Policy) Explain(podCIDR netip.Prefix) (cause, fix string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := cmp.Or(p.peers[podCIDR], p.own, &Detour{})
	return d.Cause, d.Fix
}

// Detour is a rule's doing, in words.
type Detour struct {
	Cause, Fix string
}

// Tracer follows packets through the host's routing rules.
type Tracer struct {
	conn     *rtnl.Conn
	podCIDRs []netip.Prefix
	// bridge has no index while it is missing.
	bridge rtnl.Link
	// rules are all by family, and early the foreign ones ahead of the main table.
	rules, early [2][]rtnl.Rule
}

// NewTracer reads the rules.
func NewTracer(conn *rtnl.Conn, bridge string, podCIDRs []netip.Prefix) (_ *Tracer, err error) {
	t := &Tracer{conn: conn, podCIDRs: podCIDRs}
	t.bridge, _ = conn.LinkByName(bridge)
	for _, f := range inet.Families {
		if t.rules[f], err = conn.Rules(f); err != nil {
			return nil, err
		}
		for _, r := range t.rules[f] {
			if r.Priority < mainPriority && r.Table != unix.RT_TABLE_LOCAL && r.Table != unix.RT_TABLE_MAIN {
				t.early[f] = append(t.early[f], r)
			}
		}
	}
	return t, nil
}

// mainPriority is that of the kernel's own rule for the main table.
const mainPriority = 32766

// ToOwnPods returns what diverts packets for this node's pods, or nil.
func (t *Tracer) ToOwnPods() (d *Detour) {
	for _, own := range t.podCIDRs {
		if t.bridge.Index != 0 {
			d = cmp.Or(d, t.divert(rtnl.Flow{To: FirstPod(own)}, own, netip.Addr{}))
		}
	}
	return d
}

// ToPeersPods returns what diverts the node's or its pods' packets from a hop, or nil.
func (t *Tracer) ToPeersPods(h plan.Hop) *Detour {
	if h.Path == plan.External {
		return nil // any table may know the way
	}
	d := t.divert(rtnl.Flow{To: FirstPod(h.CIDR)}, h.CIDR, h.Endpoint)
	if own := inet.First(t.podCIDRs, inet.FamilyOf(h.CIDR.Addr())); d == nil && own.IsValid() && t.bridge.Index != 0 {
		d = t.divert(rtnl.Flow{From: FirstPod(own), To: FirstPod(h.CIDR), In: t.bridge.Index}, h.CIDR, h.Endpoint)
	}
	return d
}

// divert has no quarrel with a table that leads to the pods' links or to their node.
func (t *Tracer) divert(flow rtnl.Flow, pods netip.Prefix, node netip.Addr) *Detour {
	f := inet.FamilyOf(flow.To)
	rules := slices.DeleteFunc(slices.Clone(t.early[f]), func(r rtnl.Rule) bool { return !r.MayMatch(flow) })
	if len(rules) == 0 {
		return nil
	}
	hops, err := t.conn.Match(flow)
	i, does := slices.IndexFunc(rules, func(r rtnl.Rule) bool { return r.Rejects }), "rejects packets for "+pods.String()
	if err == nil {
		rt := hops[0]
		if rt.Table == 0 || node.IsValid() && rt.Gateway == node {
			return nil
		}
		link, _ := t.conn.LinkByIndex(rt.Link)
		if plan.CarriesPods(t.bridge.Name, link.Name, link.Alias) {
			return nil
		}
		i = slices.IndexFunc(rules, func(r rtnl.Rule) bool { return r.Table == rt.Table })
		does = fmt.Sprintf("sends packets for %s to table %d, and so out of %s", pods, rt.Table, link.Name)
	}
	if i < 0 {
		return nil
	}
	ip, priority := [2]string{"ip", "ip -6"}[f], rules[i].Priority
	return &Detour{
		Cause: fmt.Sprintf("this node's %s rule %d %s", ip, priority, does),
		Fix: fmt.Sprintf("let the main table route the pods, now and at boot: %s rule add pref %d to %s lookup main; "+
			"give the whole cluster CIDR there to cover all nodes", ip, max(priority, 1)-1, pods),
	}
}

// Rule returns the number of the rule that leads a flow to a table other than main.
func (t *Tracer) Rule(flow rtnl.Flow, table uint32) (priority uint32, ok bool) {
	for _, r := range t.rules[inet.FamilyOf(flow.To)] {
		if table != 0 && r.Table == table && r.MayMatch(flow) {
			return r.Priority, true
		}
	}
	return 0, false
}
