package firewall

import (
	"context"
	"log/slog"
	"sync"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// StaleFlows deletes the connections whose first packet met the wrong rules. NAT
// is decided once, so they would stay broken for as long as their sender keeps trying.
type StaleFlows struct {
	loop.OwnsNothing
	mu sync.Mutex
	// joined were masqueraded before their node was known.
	joined netipx.IPSetBuilder
	// unanswered is set after a time without the masquerade rule.
	unanswered bool
}

// note takes in a write of the table, and reports whether it may have left stale flows.
func (s *StaleFlows) note(last, n *plan.Network, did edits, audited bool) bool {
	var joined netipx.IPSetBuilder
	// The kernel itself ends a masqueraded flow that moves to another device,
	// so an orderly join through a tunnel leaves nothing stale.
	if n.ByUplink || audited {
		for _, r := range did.added {
			joined.AddRange(r)
		}
		for _, r := range did.removed {
			joined.RemoveRange(r)
		}
	}
	if n.ByUplink && last != nil && !last.ByUplink {
		for _, peer := range n.Peers {
			for _, h := range peer.Hops {
				if h.Path.Untunnelled() {
					joined.AddPrefix(h.CIDR)
				}
			}
		}
	}
	set, _ := joined.IPSet() // it passes over a range that is not valid
	unanswered := did.rules && last != nil
	s.add(set, unanswered)
	return unanswered || len(set.Ranges()) > 0
}

// noteRules takes in that rules were wrong or missing for a time.
func (s *StaleFlows) noteRules() { s.add(nil, true) }

func (s *StaleFlows) add(joined *netipx.IPSet, unanswered bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.joined.AddSet(joined)
	s.unanswered = s.unanswered || unanswered
}

// Apply reads the connections only if some may be stale.
func (s *StaleFlows) Apply(_ context.Context, p *plan.Plan, _ bool) (o loop.Outcome) {
	s.mu.Lock()
	joined, _ := s.joined.IPSet()
	unanswered := s.unanswered
	s.joined, s.unanswered = netipx.IPSetBuilder{}, false
	s.mu.Unlock()
	if !unanswered && len(joined.Ranges()) == 0 {
		return o
	}

	var conn nft.Conn
	defer conn.Close()
	filter := conntrack.Filter{Masqueraded: !unanswered, Unanswered: len(joined.Ranges()) == 0}
	err := conntrack.Delete(&conn, filter, func(flow conntrack.Flow) bool {
		source := flow.Original.Source.Addr()
		if !inet.Contains(p.Network.PodCIDRs, source) {
			return false
		}
		if masqueraded := flow.Reply.Destination.Addr() != source; masqueraded {
			return joined.Contains(flow.Reply.Source.Addr())
		}
		return unanswered && !flow.Answered
	})
	if err != nil {
		slog.Warn("connections that began before their peer was known may stay masqueraded", "error", err)
		s.add(joined, unanswered)
		o.Retry = true
	}
	return o
}
