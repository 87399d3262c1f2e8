package canary

import (
	"context"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/packet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/fence"
	"k3snet.io/k3snet/pkg/config"
)

const (
	// A round comes with every third poll, and each second while a way is in doubt.
	calmRound, briskRound = 5 * time.Second, time.Second
	// missesToFault in a row outlast the daemon's own repairs.
	missesToFault = 3
	// While the same ways fail, the host's rules are read again after rereadAfter, and for at most a thousandth of the time.
	rereadAfter, restFactor = time.Minute, 1000
)

// Part sends the probes, and reports on them.
type Part struct {
	loop.OwnsNothing
	Rig        *Rig
	Masquerade config.Masquerade

	links  *rtnl.Conn
	rules  nft.Conn
	socket *packet.Socket
	// injected are the rig's link and those that its filters lead to.
	injected []int
	warned   bool

	sampled *plan.Network
	samples []plan.Hop
	hadExit [2]bool

	next time.Time
	// misses counts by the way's name. failing are those that had too many when the rules were last read.
	misses  map[string]int
	failing map[string]fate
	reread  time.Time
	found   diagnosis
	// refused is what network policy had counted at that time.
	refused uint64

	settled atomic.Pointer[diagnosis]
}

// Cut returns what stops pod traffic within the cluster. known is false before the first round, and while a way is in doubt.
func (p *Part) Cut() (known bool, _ error) {
	if d := p.settled.Load(); d != nil {
		return true, d.inside
	}
	return false, nil
}

// Apply is polled.
func (p *Part) Apply(ctx context.Context, pl *plan.Plan, _ bool) (o loop.Outcome) {
	if pl.Network == nil {
		if p.found.err() != nil {
			o.Found(status.PodTraffic, nil, loop.Degraded, "")
		}
		p.Stop()
		return o
	}
	if !pl.Gate.Served || time.Now().Before(p.next) {
		return o
	}
	ways, fates := p.round(pl.Network)
	p.next = time.Now().Add(calmRound)

	misses, failing, doubtful := map[string]int{}, map[string]fate{}, false
	for i, w := range ways {
		if fates[i] == passed {
			continue
		}
		misses[w.name] = p.misses[w.name] + 1
		if misses[w.name] >= missesToFault {
			failing[w.name] = fates[i]
			continue
		}
		doubtful = true
		if fates[i] == unsent && w.noRoute == nil {
			p.injected, o.Then = nil, []loop.Part{p.Rig} // it may be damaged
		}
	}
	p.misses = misses
	if doubtful {
		p.settled.Store(nil)
		p.next, o.Again = time.Now().Add(briskRound), briskRound
		return o
	}

	faulty := p.found.err() != nil
	stale := time.Now().After(p.reread) && (faulty || slices.Contains(fates, lost))
	if stale || !maps.Equal(failing, p.failing) {
		start := time.Now()
		p.found = diagnose(ctx, p.links, ways, fates, p.policyRefuses())
		p.failing, p.reread = failing, time.Now().Add(max(rereadAfter, restFactor*time.Since(start)))
	}
	p.settled.Store(new(p.found))
	// What was not measured is not said to hold.
	if err := p.found.err(); err != nil || faulty || slices.Contains(fates, passed) {
		o.Found(status.PodTraffic, err, loop.Degraded, p.found.advice)
	}
	return o
}

// policyRefuses reports whether our own network policy has dropped probes since the last call. It knows
// them by their mark, which is all that a pod cannot forge, but which the host's rules may overwrite.
func (p *Part) policyRefuses() bool {
	before := p.refused
	counts, _ := p.rules.Packets(fence.Verdicts) // there is no such table without a policy
	p.refused = counts[layout.ProbeCounter]
	return p.refused != before && p.refused > 0
}

// round returns no ways if the node cannot be probed.
func (p *Part) round(n *plan.Network) ([]way, []fate) {
	link := int(p.Rig.link.Load())
	if link == 0 || p.open() != nil {
		return nil, nil
	}
	ways := p.findWays(n)
	if len(ways) == 0 {
		return nil, nil
	}
	links := []int{link}
	for _, w := range ways {
		if !slices.Contains(links, w.in.Index) {
			links = append(links, w.in.Index)
		}
	}
	if !slices.Equal(links, p.injected) {
		err := tc.Inject(link, links[1:])
		if err != nil && !p.warned {
			p.warned = true
			logUnchecked(err)
		}
		p.injected = links // after a failure the controls are lost, and the routes are still checked
	}
	fates, err := sender{link: link, socket: p.socket, rules: &p.rules}.try(ways)
	if err != nil {
		clear(fates)
	}
	return ways, fates
}

func (p *Part) open() (err error) {
	if p.links == nil {
		p.links, err = rtnl.Dial()
	}
	if err == nil && p.socket == nil {
		if p.socket, err = packet.Open(); err == nil {
			err = p.socket.Mark(layout.ProbeMark)
		}
	}
	return err
}

// Stop closes the sockets, and forgets all.
func (p *Part) Stop() {
	if p.links != nil {
		p.links.Close()
	}
	if p.socket != nil {
		p.socket.Close()
	}
	p.rules.Close()
	p.links, p.socket, p.injected, p.sampled, p.misses, p.failing, p.found = nil, nil, nil, nil, nil, nil, diagnosis{}
	p.settled.Store(nil)
}
