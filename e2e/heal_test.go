package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// damage is done to the first node of a dual-stack lab. Each script ends
// whatever it finds, so that the chaos test can run them in any state.
type damage struct {
	name, script string
}

var tunnelDamage = []damage{
	{"tunnel deleted", "ip link del k3snet.1"},
	{"IPv6 tunnel deleted", "ip link del k3snet6.1"},
	{"tunnel down", "ip link set k3snet.1 down; ip link set k3snet6.1 down"},
	{"tunnel down and up", "for d in k3snet.1 k3snet6.1; do ip link set $d down; ip link set $d up; done"},
	{"tunnel MAC changed", "ip link set k3snet.1 address 02:00:00:00:00:77"},
	{"tunnel MTU changed", "ip link set k3snet6.1 mtu 1000"},
	{"tunnel enslaved", "ip link set k3snet.1 master cni0"},
	{"tunnel source changed", "ip link set k3snet.1 type vxlan local 192.168.77.99"},
	{"tunnel addresses flushed", "ip addr flush dev k3snet.1; ip addr flush dev k3snet6.1"},
	{"tunnel address added", "ip addr add 169.254.7.7/16 dev k3snet.1"},
	{"routes flushed", "ip route flush proto 107; ip -6 route flush proto 107"},
	{"route redirected", "ip route replace 10.42.2.0/24 via 10.42.9.0 dev k3snet.1 onlink"},
	{"stale route", "ip route add 10.42.250.0/24 dev k3snet.1 proto 107"},
	{"neighbours flushed", "ip neigh flush dev k3snet.1 nud all; ip -6 neigh flush dev k3snet6.1 nud permanent"},
	{"neighbour changed", "ip neigh replace 10.42.2.0 lladdr 02:00:00:00:00:66 dev k3snet.1 nud permanent"},
	{"FDB flushed", "bridge fdb show dev k3snet.1 | while read -r mac _; do bridge fdb del $mac dev k3snet.1; done"},
	{"FDB redirected", "bridge fdb show dev k3snet.1 | while read -r mac _; do bridge fdb replace $mac dev k3snet.1 dst 192.168.77.99; done"},
	{"flood entry added", "bridge fdb append 00:00:00:00:00:00 dev k3snet.1 dst 192.168.77.99"},
	{"tunnel does not forward", "echo 0 >/proc/sys/net/ipv4/conf/k3snet.1/forwarding"},
}

var nodeDamage = []damage{
	{"forwarding off", "echo 0 >/proc/sys/net/ipv4/ip_forward; echo 0 >/proc/sys/net/ipv6/conf/all/forwarding"},
	{"bridge deleted", "ip link del cni0"},
	{"bridge down", "ip link set cni0 down"},
	{"bridge addresses flushed", "ip addr flush dev cni0"},
	{"bridge route deleted", "ip route del 10.42.1.0/24 dev cni0"},
	{"bridge does not forward", "echo 0 >/proc/sys/net/ipv4/conf/cni0/forwarding"},
	{"ports released", "for p in $(ip -o link show master cni0 | sed 's/^[0-9]*: //; s/[@:].*//'); do ip link set $p nomaster; done"},
	{"conflist deleted", "rm /etc/cni/net.d/05-k3snet.conflist"},
	{"node.json truncated", ": >/run/k3snet/node.json"},
	{"subnet.env truncated", ": >/run/flannel/subnet.env"},
}

var tableDamage = []damage{
	{"table deleted", "nft delete table inet k3snet"},
	{"table flushed", "nft flush table inet k3snet"},
	{"table dormant", "nft add table inet k3snet '{ flags dormant; }'"},
	{"set flushed", "nft flush set inet k3snet nodes4; nft flush set inet k3snet pods6"},
	{"element added", "nft add element inet k3snet pods4 '{ 198.51.100.0/24 }'"},
	{"rule inserted", "nft insert rule inet k3snet postrouting masquerade"},
	{"policy changed", "nft chain inet k3snet forward '{ policy drop; }'"},
	{"chain added", "nft add chain inet k3snet extra '{ type filter hook forward priority 0; policy drop; }'"},
}

// heals does each damage in turn, and wants the node back as it was.
func heals(l *lab.Lab, n *lab.Node, damages ...damage) {
	l.T.Helper()
	l.CheckTraffic()
	before, daemon := n.Snapshot(), n.Daemon
	for _, d := range damages {
		n.Sh("%s", d.script)
		l.Eventually("healed after: "+d.name, func() error { return n.Snapshot().Equal(before) })
		l.WaitMesh()
		n.Pod().WaitReach(l.Outside.IP(lab.V4))
	}
	l.CheckTraffic()
	n.WaitReady()
	if !daemon.Running() {
		l.T.Errorf("the daemon ended")
	}
}

func TestHeals(t *testing.T) {
	t.Parallel()
	for name, damages := range map[string][]damage{
		"tunnel": tunnelDamage, "node": nodeDamage,
		"rules": append([]damage{{"ruleset flushed", "nft flush ruleset"}}, tableDamage...),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual})
			heals(l, l.Nodes[0], damages...)
			if metricSum(l.Nodes[0], "k3snet_repairs_total") == 0 {
				t.Error("no repair was counted")
			}
		})
	}
}

func TestHealsIPTablesMode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, Args: []string{"--firewall-mode=iptables"}})
	n1 := l.Nodes[0]
	for _, script := range []string{
		"iptables-nft -t nat -F", "iptables-nft -t nat -I K3SNET-POSTROUTING -j MASQUERADE", "nft flush ruleset", "ipset flush k3snet-nodes4",
	} {
		n1.Sh("%s", script)
		l.Eventually("healed after: "+script, func() error {
			return errors.Join(n1.Pod().SeenAs(l.Outside.IP(lab.V4), n1.IP(lab.V4)), n1.Pod().SeenAs(l.Nodes[1].Pod().IP(lab.V4), n1.Pod().IP(lab.V4)))
		})
	}
	l.CheckTraffic()
}

func TestHealsAfterTheUplink(t *testing.T) {
	t.Parallel()
	for _, backend := range []string{"vxlan", "host-gw"} {
		t.Run(backend, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Args: []string{"--backend=" + backend}})
			n1, n2 := l.Nodes[0], l.Nodes[1]
			l.WaitMesh()

			// Its routes go without a notification.
			n1.Sh("ip link set eth0 down; ip link set eth0 up; ip route replace default via 192.168.77.1")
			l.CheckTraffic()

			n1.Sh("ip link del eth0")
			l.Eventually("n1 says that it has no uplink", func() error { return failsWith(n1.Ready(), "no interface") })
			n1.Plug(l.LAN, "eth1", n1.Addrs[0].String())
			n1.Sh("ip route replace default via 192.168.77.1")
			l.CheckTraffic()

			// One node's smaller MTU reaches the other through its Node or, with
			// a nodes file, through ICMP; its own applies at once.
			n1.Sh("ip link set eth1 mtu 1400")
			want := map[string]int{"vxlan": 1350, "host-gw": 1400}[backend]
			n1.WaitStatus(fmt.Sprintf(`"mtu":%d,"bridge"`, want))
			pod := n1.AddPod("after")
			if pod.MTU() != want {
				t.Errorf("a new pod has MTU %d, want %d", pod.MTU(), want)
			}
			l.Must(pod.PingSize(n2.Pod().IP(lab.V4), want))
		})
	}
}

// failsWith returns nil if err holds text.
func failsWith(err error, text string) error {
	if err == nil || !strings.Contains(err.Error(), text) {
		return fmt.Errorf("want a failure with %q, got: %w", text, err)
	}
	return nil
}

func TestNodesOfMixedMTU(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, MTU: 9000, NoDaemon: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n2.Sh("ip link set eth0 mtu 1500")
	l.StartDaemons()
	l.WaitMesh()
	for _, f := range l.Families() {
		// UDP has no MSS to agree on, so only the route's MTU can save this.
		l.Eventually("a large datagram arrives", func() error { return n1.Pod().Datagram(n2.Pod().IP(f), 8000) })
		l.Must(n1.Pod().Bulk(n2.Pod().IP(f), 1<<20))
	}
}

func TestNarrowRouteToAPeerIsNotFragmented(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	n1, far := l.Nodes[0], l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork()})
	n1.Sh("ip route add 192.168.78.0/24 via 192.168.77.1 mtu 1280")
	n1.WaitStatus(`"mtu":1230`)
	l.WaitMesh()
	fragments := func() string { return n1.Sh("nstat -asz IpFragCreates | awk '/IpFrag/ { print $2 }'") }
	before := fragments()
	l.Must(n1.Pod().Bulk(far.Pod().IP(lab.V4), 1<<20))
	if after := fragments(); after != before {
		t.Errorf("the node had made %s fragments, and now %s", before, after)
	}
}

func TestUnderlayTooSmallForIPv6(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.DualOnIPv4, MTU: 1280})
	l.WaitMesh()
	// Fragments carry the traffic, so it is named and is no fault.
	l.Nodes[0].WaitLog("IPv6 needs 1280")
	l.Eventually("the node is healthy", func() error { return healthz(l.Nodes[0]) })
	l.Must(l.Nodes[0].Pod().Bulk(l.Nodes[1].Pod().IP(lab.V6), 1<<20))
}

// Kernels before 5.14 have a broadcast route for the bridge's network address.
func TestTunnelsAddressBeatsTheOldBroadcastRoute(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()
	n1.Sh("ip route append broadcast 10.42.1.0 dev cni0 table local proto kernel scope link src 10.42.1.1; ip link del k3snet.1")
	n2.WaitReach(n1.PodCIDR(lab.V4).Addr())
	l.CheckTraffic()
}

func TestOldPathStaysWhileTheNewOneFails(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	args := []string{"--backend=wireguard", "--wireguard-encryption=preferred", "--cluster-cidr=10.42.0.0/16"}
	n2.RestartDaemon(args...)
	l.WaitMesh()
	pinger := n1.Pod().StartPinger(n2.Pod().IP(lab.V4))
	n1.StopDaemon()
	n1.Sh("ip link add k3snet-wg type bridge") // the name is taken
	n1.Args = args
	n1.LaunchDaemon()
	l.Eventually("n1 names the device", func() error { return failsWith(n1.Ready(), "k3snet-wg") })
	l.CheckTraffic()
	pinger.WantNoLoss()

	n1.Sh("ip link del k3snet-wg")
	n1.WaitRoute(n2, "k3snet-wg")
	l.CheckTraffic()
}

func TestChecksumOffloadCanBeTurnedOff(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1 := l.Nodes[0]
	n1.Sh("ethtool -k k3snet.1 | grep 'tx-checksum-ip-generic: on'")
	n1.RestartDaemon("--vxlan-checksum-offload=false")
	n1.Sh("ethtool -k k3snet.1 | grep 'tx-checksum-ip-generic: off'")
	l.CheckTraffic()
}

func TestFightIsBoundedAndNamed(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1 := l.Nodes[0]
	l.WaitMesh()
	start := time.Now()
	rival := n1.Start(lab.Cmd{Args: []string{"sh", "-c", "for i in $(seq 3000); do ip route flush proto 107; sleep 0.02; done"}})
	l.Eventually("the fight is named", func() error { return failsWith(healthz(n1), "another program keeps changing") })
	rival.Kill()
	// The allowance is ten at once and two a second, beside the timers.
	if repairs, limit := metricSum(n1, `k3snet_repairs_total{kind="route"}`), 15+3*time.Since(start).Seconds(); repairs > limit {
		t.Errorf("%.0f repairs, want at most %.0f", repairs, limit)
	}
	l.CheckTraffic()
}

func TestForeignRouteIsNamedAndLeft(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n1 := l.Nodes[0]
	n1.Sh("ip route add 10.42.2.0/25 via 192.168.77.1; ip route add 10.43.0.0/16 dev k3snet.1")
	l.Eventually("the route is named", func() error { return failsWith(healthz(n1), "10.42.2.0/25 via 192.168.77.1") })
	n1.Sh("ip route del 10.42.2.0/25; ip route del 10.43.0.0/16 dev k3snet.1") // both are still there
	l.Eventually("n1 is healthy", func() error { return healthz(n1) })
}

func TestIdleDaemonWritesNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true})
	n1 := l.Nodes[0]
	n1.Sh("iptables-nft -P FORWARD DROP; iptables-legacy -P FORWARD DROP")
	l.StartDaemons()
	l.CheckTraffic()
	activity := func() string {
		return fmt.Sprint(
			"routes ", metricSum(n1, "k3snet_route_writes_total"), " repairs ", metricSum(n1, "k3snet_repairs_total"),
			" rules ", n1.Sh("nft -a list table inet k3snet | grep -o 'handle [0-9]*' | xargs"),
			" children's faults ", strings.Fields(n1.ReadFile(fmt.Sprintf("/proc/%d/stat", n1.Daemon.Pid)))[10],
			" Node ", l.API.GetNode(n1.Name).ResourceVersion)
	}
	// Its own first writes to iptables make it look once more.
	l.Eventually("five seconds pass with no write and no command", func() error {
		before := activity()
		time.Sleep(5 * time.Second)
		if after := activity(); after != before {
			return fmt.Errorf("before: %s\nafter: %s", before, after)
		}
		return nil
	})

	// Nor does a restart write anything.
	version, rules := l.API.GetNode(n1.Name).ResourceVersion, n1.Sh("nft -a -s list ruleset")
	n1.RestartDaemon()
	if writes := metricSum(n1, "k3snet_route_writes_total"); writes != 0 || version != l.API.GetNode(n1.Name).ResourceVersion || rules != n1.Sh("nft -a -s list ruleset") {
		t.Errorf("a restart wrote %.0f routes, or the Node, or rules", writes)
	}
}

func healthz(n *lab.Node) error {
	body, err := n.Get("http://127.0.0.1:9477/healthz")
	if err != nil {
		return fmt.Errorf("%w: %s", err, body)
	}
	return nil
}

// metricSum adds up the series whose text starts with prefix.
func metricSum(n *lab.Node, prefix string) (sum float64) {
	n.Lab.T.Helper()
	body, err := n.Get("http://127.0.0.1:9477/metrics")
	n.Lab.Must(err)
	found := false
	for line := range strings.Lines(body) {
		if fields := strings.Fields(line); strings.HasPrefix(line, prefix) {
			value, err := strconv.ParseFloat(fields[len(fields)-1], 64)
			n.Lab.Must(err)
			sum, found = sum+value, true
		}
	}
	if !found {
		n.Lab.T.Fatalf("no metric starts with %s:\n%s", prefix, body)
	}
	return sum
}

// peerStates returns what a daemon says of each peer, as "state: reason".
func peerStates(n *lab.Node) (map[string]string, error) {
	text, err := n.Status()
	if err != nil {
		return nil, err
	}
	var status struct {
		Peers []struct{ Name, State, Reason string }
	}
	err = json.Unmarshal([]byte(text), &status)
	states := map[string]string{}
	for _, p := range status.Peers {
		states[p.Name] = p.State + ": " + p.Reason
	}
	return states, err
}

func waitPeer(n *lab.Node, peer, state, reason string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(fmt.Sprintf("%s has %s as %s (%s)", n.Name, peer, state, reason), func() error {
		states, err := peerStates(n)
		if got := states[peer]; err == nil && (got == "" || !strings.HasPrefix(got, state) || !strings.Contains(got, reason)) {
			return fmt.Errorf("it is %q", got)
		}
		return err
	})
}
