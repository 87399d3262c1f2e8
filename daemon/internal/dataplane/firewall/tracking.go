package firewall

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/loop"
	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/daemon/internal/rulewalk"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
)

// Tracking finds out whether the host's firewall passes VXLAN only if conntrack
// knows it. Once it has found so, outer packets stay tracked until the daemon ends.
type Tracking struct {
	loop.OwnsNothing
	// Settled is set if outer packets are tracked whatever the host's rules say.
	Settled bool

	read bool
	// rested is when the rules may be read again.
	rested time.Time
}

// restFactor keeps the reading to 1% of the time, however many rules the host has
// and however many peers fail.
const restFactor = 100

// Apply reads the host's rules when there is a first peer on VXLAN, and in an audit.
// It does so while the node is flannel's too, so that a takeover loses no packet.
func (t *Tracking) Apply(ctx context.Context, p *plan.Plan, audit bool) (o loop.Outcome) {
	n, start := cmp.Or(p.Network, p.Proposed), time.Now()
	if t.Settled || n == nil || t.read && !audit {
		return o
	}
	if start.Before(t.rested) {
		return loop.Outcome{Again: t.rested.Sub(start)}
	}
	packets := outerPackets(n)
	if len(packets) == 0 {
		return o
	}
	drop, found := dropsUntracked(ctx, packets)
	t.read, t.rested, t.Settled = true, time.Now().Add(restFactor*time.Since(start)), found
	if found {
		slog.Info("tracking VXLAN, as with vxlan.conntrack: " + drop.String() + " it otherwise")
		o.Learn = func(f *plan.Facts) { f.TrackVXLAN = true }
	}
	return o
}

// outerPackets returns VXLAN from and to the first peer that uses it.
func outerPackets(n *plan.Network) (packets []rulewalk.Packet) {
	for i := 0; n.Offer.Accepts(plan.VXLAN) && len(packets) == 0 && i < len(n.Peers); i++ {
		for _, h := range n.Peers[i].Hops {
			if h.Path != plan.VXLAN {
				continue
			}
			f := inet.FamilyOf(h.Endpoint)
			uplink := &rulewalk.Link{Name: n.Uplink.Links[f].Name, Index: n.Uplink.Links[f].Index}
			local, port := n.Offer.Local[f], uint16(n.Offer.VXLANPort)
			packets = append(packets,
				rulewalk.Packet{In: uplink, Src: h.Endpoint, Dst: local, Protocol: unix.IPPROTO_UDP, Port: port},
				rulewalk.Packet{Out: uplink, Src: local, Dst: h.Endpoint, Protocol: unix.IPPROTO_UDP, Port: port})
		}
	}
	return packets
}

// dropsUntracked takes rules that cannot be read for no evidence.
func dropsUntracked(ctx context.Context, packets []rulewalk.Packet) (_ rulewalk.Drop, found bool) {
	var conn nft.Conn
	defer conn.Close()
	for _, table := range rulewalk.ReadHost(ctx, &conn).Tables {
		for _, tracked := range packets {
			untracked := tracked
			untracked.Untracked = true
			if drops := table.Contrast(untracked, tracked); len(drops) > 0 {
				return drops[0], true
			}
		}
	}
	return rulewalk.Drop{}, false
}
