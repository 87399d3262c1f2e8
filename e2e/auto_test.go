package e2e

import (
	"errors"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// checkSources makes the switch drop pod addresses from some nodes, as a cloud does.
func checkSources(l *lab.Lab, nodes ...*lab.Node) (stop func()) {
	l.T.Helper()
	for _, n := range nodes {
		l.Router.NFT(`table bridge cloud { chain sources { type filter hook prerouting priority 0;
			iifname %s ip saddr 10.42.0.0/16 drop; iifname %[1]s ip6 saddr fd00:42::/56 drop; }; }`, n.SwitchPort())
	}
	return func() { l.Router.NFT("delete table bridge cloud") }
}

func bothRouteBy(a, b *lab.Node, link string) func() error {
	return func() error { return errors.Join(a.RoutesBy(b, link), b.RoutesBy(a, link)) }
}

func TestAutoFollowsTheSwitch(t *testing.T) {
	t.Parallel()
	for name, checked := range map[string]int{"both-ways": 2, "one-way": 1} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, NoDaemon: true, Args: caseAuto.flags})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			stopChecking := checkSources(l, l.Nodes[:checked]...)
			l.StartDaemons()
			l.CheckTraffic()
			n1.WaitStatus("on VXLAN: probes")
			conn, err := n1.Pod().Connect(n2.Pod().IP(lab.V4), lab.Port)
			l.Must(err)
			startPingers := func() []*lab.Pinger {
				return []*lab.Pinger{n1.Pod().StartPinger(n2.Pod().IP(lab.V4)), n2.Pod().StartPinger(n1.Pod().IP(lab.V6))}
			}

			pingers := startPingers()
			l.Consistently(4*time.Second, "they stay on VXLAN", bothRouteBy(n1, n2, byVXLAN))
			stopChecking()
			l.Eventually("they go direct", bothRouteBy(n1, n2, byUplink))
			l.Must(conn.Echo(1 << 20))
			for _, p := range pingers {
				p.WantNoLoss()
			}

			pingers = startPingers()
			checkSources(l, l.Nodes[:checked]...)
			l.Eventually("they are back on VXLAN", bothRouteBy(n1, n2, byVXLAN))
			l.Must(conn.Echo(1 << 20))
			for _, p := range pingers {
				s := p.Stop()
				t.Logf("the fall back took %v", s.Outage)
				if s.Lost == 0 || s.Outage > 5*time.Second {
					t.Errorf("want an outage, of at most 5 s: %+v", s)
				}
			}

			// A path that has failed once must be good for longer than three rounds.
			start := time.Now()
			stopChecking()
			l.Eventually("they go direct again", bothRouteBy(n1, n2, byUplink))
			if took := time.Since(start); took < 5*time.Second {
				t.Errorf("they went direct again after only %v, so a poor link would flap", took)
			}
		})
	}
}

func TestAutoRestartLosesNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Args: caseAuto.flags})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.Eventually("they go direct", bothRouteBy(n1, n2, byUplink))
	pinger := n1.Pod().StartPinger(n2.Pod().IP(lab.V4))
	n1.KillDaemon()
	n2.WaitRoute(n1, byVXLAN) // its probes go unanswered, and the two paths differ for a while
	l.CheckTraffic()
	n1.StartDaemon()
	n2.RestartDaemon()
	l.Eventually("they are direct again", bothRouteBy(n1, n2, byUplink))
	pinger.WantNoLoss()
}

func TestAutoStaysOnVXLANUnderStrictRPFilter(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3, API: true, NoDaemon: true, Args: caseAuto.flags})
	strict, n2, n3 := l.Nodes[0], l.Nodes[1], l.Nodes[2]
	strict.SetSysctl("net/ipv4/conf/eth0/rp_filter", "1")
	l.StartDaemons()
	// By the time that the others are direct, it would have been too.
	l.Eventually("the others go direct", bothRouteBy(n2, n3, byUplink))
	l.CheckTraffic()
	l.Must(bothRouteBy(strict, n2, byVXLAN)())
	strict.WaitStatus("rp_filter is strict on eth0")
	n2.WaitStatus("rp_filter")
}
