package firewall

import (
	"context"
	"maps"
	"net/netip"
	"strings"
	"time"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/plan/ruleset"
	"k3snet.io/k3snet/daemon/internal/status"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/kernel/xt/ipset"
)

// countTimeout keeps iptables' lock from holding up the status.
const countTimeout = 2 * time.Second

// Describe adds what the rules have dropped.
func (t *Table) Describe(ctx context.Context, _ *plan.Network, s *status.Status) {
	maps.Copy(s.Drops, t.firewall.drops(ctx))
	s.RefusedSources = append(s.RefusedSources, t.firewall.Refused()...)
}

// Measure does the same for a scrape. It exports nothing rather than a false
// zero, which would look like a reset.
func (t *Table) Measure(ctx context.Context, _ *plan.Network, m status.Metrics) {
	if drops := t.firewall.drops(ctx); drops != nil {
		for _, kind := range ruleset.DropKinds {
			m.Counter("dropped_packets_total", "Packets that k3snet's rules dropped.", drops[kind], "kind", kind)
		}
	}
}

// drops returns the packets dropped since the rules were written, by kind, or nil
// if they cannot be read.
func (f *Firewall) drops(ctx context.Context) map[string]uint64 {
	ctx, cancel := context.WithTimeout(ctx, countTimeout)
	defer cancel()
	var conn nft.Conn
	defer conn.Close()
	drops := map[string]uint64{}
	add := func(byComment map[string]uint64, err error) bool {
		for comment, packets := range byComment {
			for _, kind := range ruleset.DropKinds {
				if strings.Contains(comment, "["+kind) {
					drops[kind] += packets
				}
			}
		}
		return err == nil
	}
	if !f.usesIPTables() {
		if !add(conn.Packets(tableID)) {
			return nil
		}
		return drops
	}
	for _, family := range inet.Families {
		for _, hook := range []ruleset.Hook{ruleset.Prerouting, ruleset.Input, ruleset.Forward, ruleset.Egress} {
			if !add(xtChains[hook].Packets(ctx, &conn, xt.Tool{Flavour: f.flavour, Family: family})) {
				return nil
			}
		}
	}
	return drops
}

// Refused returns some sources whose VXLAN packets were dropped lately, in order.
func (f *Firewall) Refused() (addrs []netip.Addr) {
	var conn nft.Conn
	defer conn.Close()
	// The set of a family that is not in use does not exist.
	for _, family := range inet.Families {
		id := setID{ruleset.Refused, family}
		if !f.usesIPTables() {
			some, _ := conn.Addresses(tableID, id.String())
			addrs = append(addrs, some...)
			continue
		}
		members, _ := ipset.Members(id.ipset())
		for _, p := range members {
			addrs = append(addrs, p.Addr())
		}
	}
	return addrs
}
