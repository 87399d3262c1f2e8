package probe

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"k3snet.io/k3snet/daemon/internal/status"
)

// The flag is refused beside a configuration file, which is what the manifest and the chart use.
func TestAdviceNamesTheSettingOfTheMTU(t *testing.T) {
	p := prober(1)
	for range 10 {
		round(p, 1300)
	}
	advice := p.Describe(p.network, p.network.Peers[0], nil).Advice
	if !strings.Contains(advice, "Set mtu to 1300") || strings.Contains(advice, "--") {
		t.Error(advice)
	}
}

func TestFewFailingPeersAreNamedInMetrics(t *testing.T) {
	p := prober(30)
	for i, peer := range p.network.Peers {
		peer.Node.Name = fmt.Sprintf("n%02d", i)
		if i >= 10 {
			peer.Problem = errors.New("junk")
		}
	}
	p.health.targets[p.network.Peers[5].Hops[0].CIDR] = &target{verdict: Verdict{State: Blocked}}
	part := &Part{Prober: p, Refused: func() map[netip.Prefix]error { return nil }}
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(func(m chan<- prometheus.Metric) {
		part.Measure(t.Context(), p.network, status.Metrics(m))
	}))
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	var got []string
	for _, family := range families {
		for _, m := range family.GetMetric() {
			if family.GetName() == "k3snet_peer_unreachable" {
				got = append(got, m.GetLabel()[0].GetValue()+" "+m.GetLabel()[1].GetValue())
			}
		}
	}
	if len(got) != maxNamed || got[0] != "n05 blocked" || got[maxNamed-1] != "n18 skipped" {
		t.Errorf("named are %q", got)
	}
}
