package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// Both routers take only routes that carry both communities, and announce a route of their own.
const (
	routersOwn = "198.18.0.0/24"

	// One eBGP session for each node carries both families.
	frrConf = `router bgp 64512
 bgp router-id 10.96.0.1
 no bgp network import-check
 neighbor nodes peer-group
 neighbor nodes remote-as 4200000000
 neighbor nodes passive
 neighbor nodes password open-sesame
 neighbor 10.101.1.1 peer-group nodes
 neighbor 10.102.1.1 peer-group nodes
 neighbor 10.102.2.1 peer-group nodes
 address-family ipv4 unicast
  network ` + routersOwn + `
  neighbor nodes route-map tagged in
  neighbor nodes route-map all out
 exit-address-family
 address-family ipv6 unicast
  neighbor nodes activate
  neighbor nodes route-map tagged in
 exit-address-family
bgp community-list standard short permit 64512:7
bgp large-community-list standard long permit 4200000000:1:2
route-map tagged permit 10
 match community short
 match large-community long
route-map all permit 10
`
	// Each family has an iBGP session of its own.
	birdConf = `router id 10.96.0.1;
protocol device {}
protocol static { ipv4; route ` + routersOwn + ` blackhole; }
protocol kernel { ipv4 { export where source = RTS_BGP; }; merge paths; }
protocol kernel { ipv6 { export where source = RTS_BGP; }; merge paths; }
filter tagged { if (64512, 7) ~ bgp_community && (4200000000, 1, 2) ~ bgp_large_community then accept; reject; }
template bgp node { local as 4200000000; direct; passive; password "open-sesame"; error wait time 1, 1; }
template bgp four from node { ipv4 { import filter tagged; export where source = RTS_STATIC; }; }
template bgp six from node { ipv6 { import filter tagged; export none; }; }
protocol bgp from four { neighbor 10.101.1.1 internal; }
protocol bgp from four { neighbor 10.102.1.1 internal; }
protocol bgp from four { neighbor 10.102.2.1 internal; }
protocol bgp from six { neighbor fd00:96::11 internal; }
protocol bgp from six { neighbor fd00:96::21 internal; }
protocol bgp from six { neighbor fd00:96::22 internal; }
`
)

func TestBGP(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		start func(*lab.Host) *lab.Process
		peers string
	}{
		"frr":  {func(h *lab.Host) *lab.Process { return h.StartFRR(frrConf) }, "gateway=64512,10.9.9.9=1@10.9.0.0/16"},
		"bird": {func(h *lab.Host) *lab.Process { return h.StartBIRD(birdConf) }, "10.96.0.1=4200000000@10.96.0.0/11,gateway6=4200000000"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := newCloudWithBGP(t, c.peers)
			master, worker, victim := l.Nodes[0], l.Nodes[1], l.Nodes[2]
			l.Must(master.Pod().Unreachable(worker.Pod().IP(lab.V4)))
			master.WaitStatus("nothing listens on the router's TCP port 179")
			c.start(l.Router)
			for _, n := range l.Nodes {
				waitAnnounced(n, true)
			}
			l.CheckTraffic()
			says(master, "status", "established, announces 10.43.0.0/16", "fd00:201:0:1::/64")
			if routes := l.Router.Sh("ip route show 10.43.0.0/16"); !strings.Contains(routes, "via 10.10") || metricSum(master, "k3snet_bgp_session_up") == 0 {
				t.Errorf("the Services are routed by %q, or no session is counted", routes)
			}
			wantNone(master, "a route that was learnt", `^route `+routersOwn)
			if sockets := master.Sh("ss -Hltn"); strings.Contains(sockets, ":179 ") {
				t.Errorf("the node listens:\n%s", sockets)
			}

			t.Log("what no Service takes does not go back to the router")
			unserved := netip.MustParseAddr("10.43.0.99")
			var captures []*lab.Capture
			for _, n := range l.Nodes {
				captures = append(captures, n.Capture("eth0"))
			}
			l.Must(l.Outside.Unreachable(unserved))
			seen := 0
			for _, c := range captures {
				seen += len(c.Stop().Containing(string(unserved.AsSlice())))
			}
			if seen == 0 || seen > 20 {
				t.Errorf("the nodes have seen %d packets for it", seen)
			}

			t.Log("a restart loses no packet")
			pingers := []*lab.Pinger{master.Pod().StartPinger(worker.Pod().IP(lab.V4)), master.Pod().StartPinger(worker.Pod().IP(lab.V6))}
			for _, stop := range []func(){worker.StopDaemon, worker.KillDaemon} {
				stop()
				// FRR takes longer to drop a route than the daemon takes to start.
				enough := pingers[0].Stats().Sent + int(time.Second/lab.PingInterval)
				l.Eventually("the daemon has been away for a second's pings", func() error {
					if sent := pingers[0].Stats().Sent; sent < enough {
						return fmt.Errorf("%d of %d are sent", sent, enough)
					}
					return nil
				})
				worker.StartDaemon()
				l.Eventually("the sessions are back", func() error { return sessionsUp(worker) })
			}
			for _, p := range pingers {
				p.WantNoLoss()
			}

			t.Log("a node withdraws a range that it has lost")
			victim.Unregister()
			waitAnnounced(victim, false)
			victim.Register()
			waitAnnounced(victim, true)

			t.Log("a wrong number or password is named")
			right := victim.Args
			victim.RestartDaemon(slices.Concat(right, []string{"--bgp-asn=64999"})...)
			says(victim, "doctor", "the router expects 10.102.2.1 in another AS than 64999")
			victim.RestartDaemon(append(slices.DeleteFunc(slices.Clone(right), isPeerFlag), "--bgp-peer=10.96.0.1=65000")...)
			says(victim, "status", "but bgp.peers says 65000")
			victim.WriteFile("/etc/bgp-password", "open-barley")
			victim.RestartDaemon(right...)
			victim.WaitStatus("as when the password is wrong")
			victim.WriteFile("/etc/bgp-password", "open-sesame")
			waitAnnounced(victim, true)
			l.Eventually("the sessions are back", func() error { return sessionsUp(victim) })

			t.Log("a dead node's range is withdrawn")
			victim.RestartDaemon(slices.Concat(right, []string{"--bgp-hold-time=3s", "--bgp-restart-time=1h"})...)
			l.Eventually("the sessions are back", func() error { return sessionsUp(victim) })
			victim.NFT("table inet dead { chain out { type filter hook output priority 0; policy drop; }; }")
			waitAnnounced(victim, false)
			waitAnnounced(worker, true)
		})
	}
}

func isPeerFlag(arg string) bool { return strings.HasPrefix(arg, "--bgp-peer") }

// newCloudWithBGP is the layout of docs/backends.md, in dual stack.
func newCloudWithBGP(t *testing.T, peers string) *lab.Lab {
	l := lab.New(t, lab.Options{Stack: lab.Dual, NoDaemon: true, Args: []string{
		"--backend=external", "--bridge=cbr0", "--hairpin-mode=promiscuous-bridge", "--bgp-asn=4200000000", "--bgp-peer=" + peers,
		"--bgp-password-file=/etc/bgp-password", "--bgp-community=64512:7,4200000000:1:2", "--bgp-service-cidr=10.43.0.0/16", "--ipv6-masq",
	}})
	subnet := l.AddNetwork("vpc", "10.96.0.1/11", "fd00:96::1/64")
	for _, row := range [][5]string{
		{"master1", "10.101.1.1/11", "fd00:96::11/64", "10.201.1.0/24", "fd00:201:0:1::/64"},
		{"worker1", "10.102.1.1/11", "fd00:96::21/64", "10.202.1.0/24", "fd00:202:0:1::/64"},
		{"worker2", "10.102.2.1/11", "fd00:96::22/64", "10.202.2.0/24", "fd00:202:0:2::/64"},
	} {
		n := l.AddNode(lab.NodeOptions{Name: row[0], Network: subnet, Addrs: row[1:3], PodCIDRs: row[3:]})
		n.WriteFile("/etc/bgp-password", "\ufeffopen-sesame\r\n")
	}
	l.StartDaemons()
	return l
}

func waitAnnounced(n *lab.Node, want bool) {
	n.Lab.T.Helper()
	routed := func(cidr netip.Prefix, f lab.Family) error {
		route := n.Lab.Router.Sh("ip -%d route show %s", f, cidr)
		if strings.Contains(route, "via "+n.IP(f).String()+" ") != want {
			return fmt.Errorf("the route to %s is %q", cidr, route)
		}
		return nil
	}
	n.Lab.Eventually(fmt.Sprintf("the router has %s's ranges: %t", n.Name, want), func() error {
		return errors.Join(routed(n.PodCIDR(lab.V4), lab.V4), routed(n.PodCIDR(lab.V6), lab.V6))
	})
}

func sessionsUp(n *lab.Node) error {
	text, err := n.Status()
	if err == nil && (!strings.Contains(text, `"established":true`) || strings.Contains(text, `"established":false`)) {
		err = errors.New(text)
	}
	return err
}
