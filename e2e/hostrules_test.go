package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func inEachMode(t *testing.T, f func(t *testing.T, flag string)) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			f(t, "--firewall-mode="+mode)
		})
	}
}

func inEachFlavour(t *testing.T, f func(t *testing.T, flavour string)) {
	t.Parallel()
	for _, flavour := range []string{"nft", "legacy"} {
		t.Run(flavour, func(t *testing.T) {
			t.Parallel()
			f(t, flavour)
		})
	}
}

func waitSeenAs(from *lab.Host, dst, source netip.Addr) {
	from.Lab.T.Helper()
	from.Lab.Eventually(fmt.Sprintf("%s sees %s as %s", dst, from.Name, source), func() error { return from.SeenAs(dst, source) })
}

func TestDropAboveTheAcceptStands(t *testing.T) {
	inEachFlavour(t, func(t *testing.T, flavour string) {
		l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
		n1, n2, iptables := l.Nodes[0], l.Nodes[1], "iptables-"+flavour
		n1.Sh("%[1]s -N POLICY; %[1]s -A FORWARD -j POLICY; %[1]s -A FORWARD -j REJECT", iptables)
		l.StartDaemons()
		l.WaitMesh()
		n1.Sh("%s -w -I FORWARD -j DROP", iptables)
		want := n1.Run(iptables, "-w", "-S", "FORWARD")
		n1.WaitStatus("rule 1 of " + iptables + "'s FORWARD chain drops")
		wantFinding(n1, "foreign-firewall", "rule 1 of chain FORWARD .* drops traffic")
		n1.RestartDaemon()
		if got := n1.Run(iptables, "-w", "-S", "FORWARD"); got != want {
			t.Errorf("the chain is:\n%s\nand was:\n%s", got, want)
		}
		l.Must(n2.Pod().Unreachable(n1.Pod().IP(lab.V4)))

		for _, mend := range []string{"-I FORWARD -s 10.42.0.0/16 -j ACCEPT", "-D FORWARD 1"} {
			n1.WaitStatus("FORWARD chain drops")
			n1.Sh("%s -w %s", iptables, mend)
			l.Eventually("the fault is over after "+mend, func() error {
				if status, err := n1.Status(); err != nil || strings.Contains(status, "FORWARD chain drops") {
					return errors.Join(err, errors.New(status))
				}
				return nil
			})
			l.WaitMesh()
			n1.Sh("%s -w -D FORWARD -s 10.42.0.0/16 -j ACCEPT || true", iptables)
		}
		l.CheckTraffic()
	})
}

// k3s's policy controller, and k3s-killall.sh, do this with the host's programs.
func TestRulesSurviveAnOlderIPTables(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		args := []string{mode, "--backend=host-gw", "--ipv6-masq", "--iface=eth0"}
		l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, NoDaemon: true, Args: args})
		n1, old := l.Nodes[0], l.OldIPTables()
		n1.Sh(`for t in iptables ip6tables; do $t -P FORWARD DROP
			$t -t nat -A POSTROUTING -o other -j ACCEPT; $t -t nat -A OUTPUT -o other -j ACCEPT; done`)
		l.StartDaemons()
		pod := addLoadedPod(n1, 8080)
		for _, backend := range []string{"host-gw", "vxlan"} {
			for _, n := range l.Nodes {
				n.RestartDaemon(append(args, "--backend="+backend)...)
			}
			l.WaitMesh()
			n1.StopDaemon()
			const list = `for t in iptables ip6tables; do for table in raw mangle nat filter; do $t -t $table -S; done; done`
			want := n1.Sh(list)
			n1.Sh(`for t in iptables ip6tables; do saved=$(%[1]s$t-save); echo "$saved" | %[1]s$t-restore; done`, old)
			if got := n1.Sh(list); got != want || !strings.Contains(got, "K3SNET-HP") || !strings.Contains(got, "connmark") {
				t.Fatalf("the rules are:\n%s\nand were:\n%s", got, want)
			}
			l.Must(pod.answersOutside())
			l.Must(l.Nodes[1].Pod().SeenAs(pod.IP(lab.V4), l.Nodes[1].Pod().IP(lab.V4)))
		}
	})
}

func TestHostsNATRulesKeepTheirEffect(t *testing.T) {
	inEachFlavour(t, func(t *testing.T, flavour string) {
		l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, Args: []string{"--ipv6-masq"}})
		n, pod := l.Nodes[0], l.Nodes[0].Pod()
		partner := l.AddHost("partner")
		partner.Plug(l.LAN, "eth0", "192.168.77.200/24", "fd00:77::200/64")
		partner.Serve(lab.Port)
		nat := map[lab.Family]string{lab.V4: "iptables-" + flavour + " -w -t nat", lab.V6: "ip6tables-" + flavour + " -w -t nat"}
		// The mark must not outlive our chain.
		n.NFT(`table inet late { chain post { type filter hook postrouting priority 200; meta mark != 0 drop; }; }`)
		for _, f := range l.Families() {
			partner.Sh("ip route add %s via %s", n.PodCIDR(f), n.IP(f))
			n.Sh("T='%s'; $T -N SITE; $T -I POSTROUTING -j SITE; $T -A SITE -d %s -j ACCEPT", nat[f], partner.IP(f))
		}
		for _, f := range l.Families() {
			waitSeenAs(pod.Host, partner.IP(f), pod.IP(f))
			l.Must(pod.SeenAs(l.Outside.IP(f), n.IP(f)))
		}

		// A restart leaves no moment without the exemption.
		handles := func() string { return n.Sh("nft -a -s list chain inet k3snet postrouting") }
		before := handles()
		n.RestartDaemon()
		if after := handles(); after != before {
			t.Errorf("the chain was written anew:\n%s", after)
		}

		n.Sh("ip addr add 192.168.77.99/24 dev eth0")
		n.Sh("%s -I POSTROUTING -d %s -j SNAT --to-source 192.168.77.99", nat[lab.V4], partner.IP(lab.V4))
		l.Must(pod.SeenAs(partner.IP(lab.V4), netip.MustParseAddr("192.168.77.99")))

		for _, f := range l.Families() {
			n.Sh("%s -F", nat[f])
			waitSeenAs(pod.Host, partner.IP(f), n.IP(f))
		}
		l.Eventually("our chain goes with the exemption", func() error { return n.Kernel().Matching("K3SNET-NOT-EXEMPT").Equal(nil) })
	})
}

// In IPVS mode a Service's address is the node's own, and nat accepts its packets.
func TestHostPortYieldsToAServiceOnALocalAddress(t *testing.T) {
	inEachFlavour(t, func(t *testing.T, flavour string) {
		l := lab.New(t, lab.Options{Nodes: 1, Args: []string{"--host-port-addresses=all"}})
		n, service := l.Nodes[0], netip.MustParseAddr("10.43.0.1")
		n.Sh("ip addr add %s dev lo", service)
		early := n.NewPod("early")
		early.Runtime.CapabilityArgs = mapped(lab.Port, "")
		l.Must(early.Add())
		n.Sh(`T="iptables-%s -t nat"; $T -N KUBE-SERVICES; $T -A PREROUTING -j KUBE-SERVICES; $T -A OUTPUT -j KUBE-SERVICES
			$T -A KUBE-SERVICES -d %s -j ACCEPT`, flavour, service)
		serviceAnswers := func() (err error) {
			for _, from := range []*lab.Host{n.Host, n.Pod().Host} {
				if reply, failed := from.TCP(service, lab.Port); failed != nil || reply.Server != n.Name {
					err = errors.Join(err, failed, fmt.Errorf("%q answers %s", reply.Server, from.Name))
				}
			}
			return err
		}
		l.Eventually("the Service answers", serviceAnswers)
		l.Must(answers(l.Outside, n.IP(lab.V4), lab.Port, early, l.Outside.IP(lab.V4)))

		n.WaitReady()
		late := addLoadedPod(n, 8080)
		late.wantWhole()
		l.Eventually("the Service still answers", serviceAnswers)
		late.removeCleanly()

		n.Sh("iptables-%s -w -t nat -F KUBE-SERVICES", flavour)
		l.Eventually("the ports are back in nftables", func() error { return n.Kernel().Matching("K3SNET-HP").Equal(nil) })
		l.Must(answers(l.Outside, n.IP(lab.V4), lab.Port, early, l.Outside.IP(lab.V4)))
	})
}

func TestPodsLeaveThroughAnotherNode(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: []string{mode}})
		n1, n2, outside := l.Nodes[0], l.Nodes[1], l.Outside.IP(lab.V4)
		n2.Sh("iptables -P FORWARD DROP")
		l.StartDaemons()
		l.WaitMesh()
		n1.Sh("ip route add 198.51.100.0/24 via %s dev k3snet.1 onlink", n2.PodCIDR(lab.V4).Addr())
		l.Must(n1.Pod().SeenAs(outside, n2.IP(lab.V4)))
	})
}

func TestEgressAddress(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		args := []string{mode, "--ipv6-masq"}
		l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, Args: args})
		n, n2, pod := l.Nodes[0], l.Nodes[1], l.Nodes[0].Pod()
		n.Plug(l.AddFarNetwork(), "eth1", "192.168.78.11/24", "fd00:78::11/64")
		routed := map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("203.0.113.1"), lab.V6: netip.MustParseAddr("2001:db8:5::1")}
		chosen := map[lab.Family]netip.Addr{lab.V4: routed[lab.V4].Next(), lab.V6: routed[lab.V6].Next()}
		gateways := map[lab.Family][2]string{lab.V4: {"192.168.77.1", "192.168.78.1"}, lab.V6: {"fd00:77::1", "fd00:78::1"}}
		for _, f := range l.Families() {
			for _, a := range []netip.Addr{routed[f], chosen[f]} {
				l.Router.Sh("ip route add %s via %s", a, n.IP(f))
				n.Sh("ip addr add %s dev lo", a)
			}
			n.Sh("ip -%d route replace default src %s nexthop via %s nexthop via %s", f, routed[f], gateways[f][0], gateways[f][1])
			waitSeenAs(pod.Host, l.Outside.IP(f), routed[f])
			l.Must(pod.SeenAs(n2.IP(f), n.IP(f)))
		}
		// The route's other link.
		n.Sh("ip route add 198.51.100.2 via 192.168.78.1")
		waitSeenAs(pod.Host, l.Outside.IP(lab.V4), routed[lab.V4])

		n.RestartDaemon(append(args, fmt.Sprintf("--masquerade-address=%s,%s", chosen[lab.V4], chosen[lab.V6]))...)
		for _, f := range l.Families() {
			l.Must(pod.SeenAs(l.Outside.IP(f), chosen[f]))
			l.Must(pod.SeenAs(n2.IP(f), n.IP(f)))
			l.Must(pod.SeenAs(n2.Pod().IP(f), pod.IP(f)))
		}
		if repairs := metricSum(n, `k3snet_repairs_total{kind="firewall"}`); repairs > 0 {
			t.Errorf("the rules were repaired %.0f times", repairs)
		}
	})
}

func TestOuterPacketsLeaveByTheNamedUplinkOnly(t *testing.T) {
	inEachMode(t, func(t *testing.T, mode string) {
		l := lab.New(t, lab.Options{Nodes: 2, Args: []string{mode, "--iface=eth0"}})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		l.WaitMesh()
		n1.Plug(l.AddFarNetwork(), "public", "192.168.78.11/24")
		capture := n1.Capture("public")
		n1.StopDaemon()
		n1.Sh("ip route del default; ip route del 192.168.77.0/24; ip route add default via 192.168.78.1")
		l.Must(n1.Pod().Unreachable(n2.Pod().IP(lab.V4)))
		// The daemon sends them by the uplink all the same, as flannel does.
		n1.StartDaemon()
		l.WaitMesh()
		if leaked := capture.Stop().UDP(8472); len(leaked) > 0 || metricSum(n1, `k3snet_dropped_packets_total{kind="cleartext"}`) == 0 {
			t.Errorf("%d packets left by the other link, or no drop was counted", len(leaked))
		}
		n1.Sh("ip link set eth0 arp off; ip neigh flush dev eth0")
		wantFinding(n1, "route-lookups", "out of public instead of the uplink eth0")
		n1.Sh("ip link set eth0 arp on; ip neigh flush dev eth0 nud all")

		// With a default route of its own, the uplink is one of two NICs to the same network.
		n1.Sh("ip route add default via 192.168.77.1 dev eth0 onlink metric 100")
		l.WaitMesh()
	})
}

// A host with two uplinks routes replies by a mark that it keeps in the connection.
func TestTunnelledTrafficCarriesNoMark(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true})
	for _, n := range l.Nodes {
		n.Sh("iptables -P FORWARD DROP")
		n.NFT(`table inet late { chain post { type filter hook postrouting priority 200; meta mark != 0 drop; ct mark != 0 drop; }; }`)
	}
	l.StartDaemons()
	l.CheckTraffic()
}
