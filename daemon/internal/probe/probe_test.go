package probe

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
)

// prober has no sockets, so its probes go nowhere.
func prober(peers int) *Prober {
	p := New()
	p.network = &plan.Network{}
	for i := range peers {
		cidr := netip.MustParsePrefix(fmt.Sprintf("10.%d.%d.0/24", i/256, i%256))
		p.network.Peers = append(p.network.Peers, &plan.Peer{Node: &plan.Node{}, Hops: []plan.Hop{
			{CIDR: cidr, Path: plan.VXLAN, Endpoint: netip.MustParseAddr("192.0.2.1"), MTU: 1450},
		}})
	}
	return p
}

// round answers the probes up to a size.
func round(p *Prober, passes int) {
	clear(p.pending)
	p.healthRound(&Change{})
	for _, t := range p.health.probed {
		for _, size := range t.tried {
			if size <= passes {
				t.largest = max(t.largest, size)
			}
		}
	}
}

func TestFindsTheLargestPacketThatPasses(t *testing.T) {
	for passes := smallest(inet.IPv4); passes < 1450; passes++ {
		p := prober(1)
		cidr := p.network.Peers[0].Hops[0].CIDR
		for range 8 {
			round(p, passes)
			if v := p.Verdict(cidr); v.Fault() && v != (Verdict{MTU, passes}) {
				t.Fatalf("%d bytes pass, but the verdict is %v", passes, v)
			}
		}
		if !p.Verdict(cidr).Fault() {
			t.Fatalf("%d bytes pass, but there is no verdict", passes)
		}
		round(p, 1450)
		if round(p, 1450); p.Verdict(cidr).State != OK {
			t.Fatalf("after the mend: %v", p.Verdict(cidr))
		}
	}
}

func TestRateIsBoundedAndEveryPeerHasItsTurn(t *testing.T) {
	const peers = 2000
	p := prober(peers)
	for range peers / perRound {
		if round(p, 0); len(p.pending) > 4*perRound {
			t.Fatalf("%d probes in a round", len(p.pending))
		}
	}
	if len(p.health.targets) != peers {
		t.Errorf("%d peers were probed", len(p.health.targets))
	}
}

func TestDirectPathDoesNotFlap(t *testing.T) {
	// Per round: + both ways work, a only our probe is answered, h we only hear
	// the peer, - neither. Below, D is where the path counts as proven.
	const (
		events = "aaaahhhh++++--+---++++++++hhh++++++++"
		proven = "..........DDDDDDD......DDDDD........."
	)
	path := &directPath{unanswered: roundsToLose, unheard: roundsToLose, needed: roundsToProve}
	var got strings.Builder
	for _, e := range events {
		if e == '+' || e == 'a' {
			path.unanswered = 0
		}
		if e == '+' || e == 'h' {
			path.unheard = 0
		}
		path.judge()
		got.WriteString(map[bool]string{true: "D", false: "."}[path.proven])
	}
	if got.String() != proven {
		t.Errorf("\n%s\n%s, want\n%s", events, &got, proven)
	}
}
