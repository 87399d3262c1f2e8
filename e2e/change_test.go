package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// changeLab has a network on which every backend works.
func changeLab(t *testing.T, b backendCase) *lab.Lab {
	// The check costs each restart a second, so only some labs have it.
	check := b.name == caseVXLAN.name
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true, CheckRollouts: check, Args: b.args(lab.Dual)})
	l.RoutePodsOnRouter()
	for _, n := range l.Nodes {
		n.GiveWireGuardKey() // the same in every lab, so that states compare
	}
	l.StartDaemons()
	return l
}

// backendState is all of a node, and what it publishes, but its pods' history.
func backendState(n *lab.Node) lab.Snapshot {
	s := n.Snapshot().Without(`^file /var/lib/cni/`)
	for key, value := range n.Lab.API.GetNode(n.Name).Annotations {
		s = append(s, "annotation "+key+" "+value)
	}
	return s
}

func TestChangingBackend(t *testing.T) {
	t.Parallel()
	cases := []backendCase{caseVXLAN, caseHostGW, caseDirect, caseAuto, caseExternal, casePreferred}
	pairs := [][2]backendCase{{casePreferred, caseWireGuard}}
	for i, a := range cases {
		for _, b := range cases[i+1:] {
			pairs = append(pairs, [2]backendCase{a, b})
		}
	}

	fresh := map[string][]lab.Snapshot{}
	for _, b := range append(cases, caseWireGuard) {
		t.Run("fresh-"+b.name, func(t *testing.T) {
			l := changeLab(t, b)
			checkBackend(l, b)
			for _, n := range l.Nodes {
				n.RemovePods()
				fresh[b.name] = append(fresh[b.name], backendState(n))
			}
		})
	}

	for _, pair := range pairs {
		t.Run(pair[0].name+"+"+pair[1].name, func(t *testing.T) {
			t.Parallel()
			l := changeLab(t, pair[0])
			for _, to := range []backendCase{pair[1], pair[0]} {
				l.WaitMesh()
				var conns []*lab.Conn
				for _, f := range l.Families() {
					conn, err := l.Nodes[0].Pod().Connect(l.Nodes[1].Pod().IP(f), lab.Port)
					l.Must(err)
					conns = append(conns, conn)
				}
				// The pods and connections from before go on, half way and at the end.
				for i, link := range []string{sharedLink(pair[0], pair[1]), to.link} {
					l.Nodes[i].RestartDaemon(to.args(lab.Dual)...)
					l.Eventually("both take "+link, bothRouteBy(l.Nodes[0], l.Nodes[1], link))
					l.WaitMesh()
					for _, f := range l.Families() {
						a, b := l.Nodes[0].Pod(), l.Nodes[1].Pod()
						l.Must(a.SeenAs(b.IP(f), a.IP(f)))
						l.Must(b.SeenAs(a.IP(f), b.IP(f)))
					}
					for _, conn := range conns {
						l.Must(conn.Echo(256 << 10))
					}
				}
				for _, n := range l.Nodes {
					n.AddPod("new") // the plugin learns the MTU from an ADD
					n.RemovePods()
				}
				for i, want := range fresh[to.name] {
					l.Eventually("the state is that of a fresh start on "+to.name, func() error { return backendState(l.Nodes[i]).Equal(want) })
				}
			}
		})
	}
}

// sharedLink is the path between two nodes on different backends.
func sharedLink(a, b backendCase) string {
	either := func(name string) bool { return a.name == name || b.name == name }
	switch {
	case a.link == byWireGuard && b.link == byWireGuard:
		return byWireGuard
	case either("host-gw") || either("external"):
		return byUplink
	}
	return byVXLAN
}

func TestRunningPodsSurviveAChangeOfMTU(t *testing.T) {
	t.Parallel()
	for name, c := range map[string][2]backendCase{"down": {caseHostGW, caseVXLAN}, "up": {caseVXLAN, caseHostGW}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := changeLab(t, c[0])
			n1, n2 := l.Nodes[0], l.Nodes[1]
			l.WaitMesh()
			for _, n := range l.Nodes {
				n.RestartDaemon(c[1].args(lab.Dual)...)
			}
			l.Eventually("both have changed", bothRouteBy(n1, n2, c[1].link))
			pods := []*lab.Pod{n1.Pod(), n2.Pod(), n1.AddPod("new1"), n2.AddPod("new2")}
			if got, want := pods[2].MTU(), c[1].podMTU(lab.Dual); got != want {
				t.Errorf("a new pod's MTU is %d, want %d", got, want)
			}
			for _, f := range l.Families() {
				for _, from := range pods {
					l.Must(from.Bulk(l.Outside.IP(f), 256<<10))
					for _, to := range pods {
						if from != to {
							l.Must(from.Bulk(to.IP(f), 256<<10))
							// UDP has no MSS to agree on. The first may be spent on learning the path's MTU.
							l.Eventually(from.Name+" sends a large datagram to "+to.Name, func() error { return from.Datagram(to.IP(f), 4000) })
						}
					}
				}
			}
		})
	}
}
