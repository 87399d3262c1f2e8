package policy

import (
	"context"
	"net/netip"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods"
)

// Cutter ends the connections that have lost their permission, by deleting them from conntrack. It is a part of its own because
// that table may be large, and no new pod or policy should wait for the reading.
type Cutter struct {
	loop.OwnsNothing
	enforcer *Enforcer
	// asked and done number the requests.
	asked, done atomic.Uint64
	// awaited is set while the Enforcer has something to do afterwards.
	awaited    atomic.Bool
	cut        atomic.Uint64
	restsUntil time.Time
}

// request returns a number for hasDone.
func (c *Cutter) request() uint64 { return c.asked.Add(1) }

func (c *Cutter) hasDone(request uint64) bool { return c.done.Load() >= request }

func (c *Cutter) pending() bool { return !c.hasDone(c.asked.Load()) }

// Apply serves all requests so far with one reading. Then it rests for twenty times as long, up to half a minute.
func (c *Cutter) Apply(_ context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	asked, start := c.asked.Load(), time.Now()
	if c.hasDone(asked) {
		return o
	}
	if start.Before(c.restsUntil) {
		return loop.Outcome{Again: c.restsUntil.Sub(start)}
	}
	var err error
	if !c.enforcer.cfg.NetworkPolicyAudit {
		err = c.sweep(p.Network.PodCIDRs)
	}
	c.restsUntil = time.Now().Add(min(20*time.Since(start), 30*time.Second))
	o.Tried(status.NetworkPolicy, err, loop.Degraded, "Connections that have lost their permission may go on. The kernel needs nf_conntrack_netlink")
	if err == nil {
		c.done.Store(asked)
		if c.awaited.Load() {
			c.enforcer.order(portsChanged)
			o.Then = []loop.Part{c.enforcer}
		}
	}
	return o
}

func (c *Cutter) sweep(podCIDRs []netip.Prefix) error {
	own, err := hostAddresses()
	if err != nil {
		return err
	}
	e := c.enforcer
	e.mu.Lock()
	ports := map[netip.Addr]port{}
	for _, p := range e.ports {
		for _, a := range p.Addresses {
			ports[a] = p
		}
	}
	e.mu.Unlock()

	denies := func(a netip.Addr, d spec.Direction, peer netip.Addr, to verdict.Port) bool {
		if own[a] || !inet.Contains(podCIDRs, a) {
			return false
		}
		p, present := ports[a]
		switch {
		case !present:
			return !pods.IsLeased(a)
		case p.free:
			return false
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		if e.incomplete.Load() && e.podAt(peer) == nil && e.compiler.Input().World.Endpoint(peer, nil).Unclaimed {
			return false // it may be a friend
		}
		return !p.judged && e.isClosed(a) || !e.compiler.Allows(a, d, peer, to)
	}
	var conn nft.Conn
	defer conn.Close()
	return conntrack.Delete(&conn, conntrack.Filter{}, func(f conntrack.Flow) bool {
		// These are the addresses that the rules see: after DNAT, and before masquerade.
		client, server := f.Original.Source.Addr(), f.Reply.Source.Addr()
		to := verdict.Port{Protocol: spec.Protocol(f.Protocol), Number: f.Reply.Source.Port()}
		lost := !own[client] && (denies(client, spec.Egress, server, to) || denies(server, spec.Ingress, client, to))
		if lost && f.Answered {
			c.cut.Add(1)
		}
		return lost
	})
}

// isClosed looks again, since the pod may have been judged during the reading. The caller holds the lock.
func (e *Enforcer) isClosed(a netip.Addr) bool {
	p, found := e.portAt(a)
	return found && p.closed()
}

func hostAddresses() (map[netip.Addr]bool, error) {
	links, err := rtnl.Dial()
	if err != nil {
		return nil, err
	}
	defer links.Close()
	addresses, err := links.Addresses(0)
	own := map[netip.Addr]bool{}
	for _, a := range addresses {
		own[a.Prefix.Addr()] = true
	}
	return own, err
}
