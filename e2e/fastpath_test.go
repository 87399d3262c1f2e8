package e2e

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const (
	beLiberal = "net/netfilter/nf_conntrack_tcp_be_liberal"
	ignoreRST = "net/netfilter/nf_conntrack_tcp_ignore_invalid_rst"
)

var fastServices = map[lab.Family]netip.Addr{lab.V4: netip.MustParseAddr("10.43.0.9"), lab.V6: netip.MustParseAddr("fd00:43::9")}

// fastLab has the fast path on n1 and n2, with one pod each on it. Like
// kube-proxy, every node drops what conntrack calls invalid.
func fastLab(t *testing.T, o lab.Options) (l *lab.Lab, a, b *lab.Pod) {
	o.NoDaemon, o.Nodes = true, max(o.Nodes, 2)
	l = lab.New(t, o)
	for i, n := range l.Nodes {
		n.NFT(`table inet test {
			counter forwarded {}
			chain input { type filter hook input priority 0; }
			chain output { type filter hook output priority 0; }
			chain forward { type filter hook forward priority 0; counter name forwarded; ct state invalid drop; }
			chain services { type nat hook prerouting priority -100; }
			chain hairpin { type nat hook postrouting priority 100; }
		}`)
		if i < 2 {
			n.EnableFastPath()
		}
	}
	l.StartDaemons()
	l.WaitMesh()
	l.Nodes[0].WaitFastPath(1)
	l.Nodes[1].WaitFastPath(1)
	return l, l.Nodes[0].Pod(), l.Nodes[1].Pod()
}

// fastService makes a port of fastServices on n lead to a pod.
func fastService(n *lab.Node, port int, to *lab.Pod) {
	for _, f := range n.Lab.Families() {
		ip := map[lab.Family]string{lab.V4: "ip", lab.V6: "ip6"}[f]
		n.NFT(`add rule inet test services %[1]s daddr %[2]s meta l4proto { tcp, udp } th dport %[3]d dnat %[1]s to %[4]s
			add rule inet test hairpin %[1]s saddr %[5]s %[1]s daddr %[5]s masquerade`,
			ip, fastServices[f], port, netip.AddrPortFrom(to.IP(f), lab.Port), to.IP(f))
	}
}

func fastMetric(n *lab.Node, series string) float64 {
	n.Lab.T.Helper()
	v, err := n.FastPathMetric(series)
	n.Lab.Must(err)
	return v
}

func fastPackets(path string) string { return `packets_total{path="` + path + `"}` }

// fastCarries waits until, during one call of traffic, each series has grown on n.
func fastCarries(n *lab.Node, by float64, traffic func() error, series ...string) {
	n.Lab.T.Helper()
	n.Lab.Eventually("the fast path of "+n.Name+" carries the traffic", func() error {
		var before []float64
		for _, s := range series {
			v, err := n.FastPathMetric(s)
			if err != nil {
				return err // the programs may be loaded after the daemon is ready
			}
			before = append(before, v)
		}
		n.Lab.Must(traffic())
		for i, s := range series {
			if grown := fastMetric(n, s) - before[i]; grown < by {
				return fmt.Errorf("%s grew by %v, want %v", s, grown, by)
			}
		}
		return nil
	})
}

func fastConnect(from *lab.Pod, dst netip.Addr, port int) *lab.Conn {
	from.Lab.T.Helper()
	c, err := from.Connect(dst, port)
	from.Lab.Must(err)
	return c
}

// fastTrips makes 50 round trips.
func fastTrips(trip func() error) func() error {
	return func() (err error) {
		for i := 0; i < 50 && err == nil; i++ {
			err = trip()
		}
		return err
	}
}

// A udpFlow keeps its ports, unlike the lab's single datagrams.
type udpFlow struct {
	net.Conn
	sent int
}

func newUDPFlow(from *lab.Pod, dst netip.Addr, port int) *udpFlow {
	from.Lab.T.Helper()
	c, err := from.Dial("udp", netip.AddrPortFrom(dst, uint16(port)).String())
	from.Lab.Must(err)
	from.Lab.T.Cleanup(func() { _ = c.Close() })
	return &udpFlow{Conn: c}
}

func (u *udpFlow) trip() error { return u.tripWithin(lab.Timeout) }

func (u *udpFlow) tripWithin(limit time.Duration) error {
	u.sent++
	text, reply := fmt.Sprint(lab.Marker, u.sent), make([]byte, 200)
	_ = u.SetDeadline(time.Now().Add(limit))
	_, err := u.Write([]byte(text))
	for n := 0; err == nil && !strings.HasSuffix(string(reply[:n]), text); {
		n, err = u.Read(reply)
	}
	return err
}

// fastPort returns the name of a pod's veth on its node.
func fastPort(p *lab.Pod) (name string) {
	index := p.Link("eth0").Attrs().ParentIndex
	p.Node.Must(func() error {
		link, err := netlink.LinkByIndex(index)
		if err == nil {
			name = link.Attrs().Name
		}
		return err
	})
	return name
}

func TestFastPath(t *testing.T) {
	t.Parallel()
	for _, c := range []struct {
		backend, path string
		stack         lab.Stack
	}{{"vxlan", "vxlan", lab.Dual}, {"vxlan", "vxlan", lab.DualOnIPv4}, {"host-gw", "direct", lab.Dual}} {
		t.Run(fmt.Sprint(c.backend, "-", c.stack), func(t *testing.T) {
			t.Parallel()
			l, a, b := fastLab(t, lab.Options{Nodes: 3, Stack: c.stack, Args: []string{"--backend=" + c.backend}})
			n1, n2, plain := l.Nodes[0], l.Nodes[1], l.Nodes[2].Pod()
			neighbour := n1.AddPod("neighbour")
			n1.WaitFastPath(2)
			// With offloads on, nothing in a lab ever computes or checks a checksum.
			for _, n := range l.Nodes {
				n.Sh("ethtool -K eth0 tx off rx off")
				l.Router.Sh("ethtool -K %s rx off", n.SwitchPort())
				for _, p := range n.Pods() {
					p.Sh("ethtool -K eth0 rx off")
				}
			}
			b.Sh("ethtool -K eth0 tx off")

			remote := []string{fastPackets(c.path)}
			if c.path == "vxlan" {
				remote = append(remote, "encapsulated_total")
			}
			for i, to := range []*lab.Pod{b, plain, neighbour, a} {
				fastService(n1, 80+i, to)
				series := remote
				if to.Node == n1 {
					series = []string{fastPackets("local")}
				}
				for _, f := range l.Families() {
					for dst, port := range map[netip.Addr]int{to.IP(f): lab.Port, fastServices[f]: 80 + i} {
						if dst == a.IP(f) {
							continue
						}
						conn, flow := fastConnect(a, dst, port), newUDPFlow(a, dst, port)
						fastCarries(n1, 40, fastTrips(func() error { return conn.Echo(101) }), series...)
						fastCarries(n1, 40, fastTrips(flow.trip), series...)
						l.Must(errors.Join(conn.Echo(1<<19), conn.Close()))
					}
				}
			}
			flow := newUDPFlow(a, b.IP(lab.V4), lab.Port)
			if c.path == "vxlan" {
				remote = append(remote, "decapsulated_total")
			}
			fastCarries(n2, 40, fastTrips(flow.trip), remote...)

			// Every packet has made two hops, whichever way it went.
			capture := b.Capture("eth0")
			l.Must(fastTrips(flow.trip)())
			for _, frame := range capture.Stop().UDP(lab.Port) {
				if from, _ := netip.AddrFromSlice(frame[26:30]); from == a.IP(lab.V4) && frame[22] != 62 {
					t.Fatalf("a packet arrived with TTL %d, want 62", frame[22])
				}
			}

			for _, n := range l.Nodes {
				n.Sh("ethtool -K eth0 tx on rx on")
			}
			l.CheckTraffic()
		})
	}
}

// wantRevoked keeps a flow running, and wants no answer to what it sends after
// the last permit must have ended.
func wantRevoked(l *lab.Lab, flow *udpFlow, what string) {
	l.T.Helper()
	for end := time.Now().Add(1100 * time.Millisecond); time.Now().Before(end); time.Sleep(5 * time.Millisecond) {
		_ = flow.tripWithin(20 * time.Millisecond)
	}
	if flow.tripWithin(300*time.Millisecond) == nil {
		l.T.Errorf("a second after %s, the flow still runs", what)
	}
}

func TestFastPathObeysNetfilter(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	neighbour := n1.AddPod("neighbour")
	n1.WaitFastPath(2)

	for _, c := range []struct {
		on         *lab.Node
		to         *lab.Pod
		path, rule string
	}{
		{n1, b, "vxlan", "forward udp dport 7000 drop"},
		{n2, b, "vxlan", "forward udp dport 7000 drop"},
		{n1, neighbour, "local", "forward udp sport 7000 drop"},
		{n1, b, "vxlan", "output udp dport 8472 drop"},
		{n2, b, "vxlan", "input udp dport 8472 drop"},
	} {
		flow := newUDPFlow(a, c.to.IP(lab.V4), lab.Port)
		fastCarries(c.on, 80, fastTrips(flow.trip), fastPackets(c.path))
		c.on.NFT("add rule inet test %s", c.rule)
		wantRevoked(l, flow, c.on.Name+" got the rule "+c.rule)
		c.on.NFT("flush chain inet test %s", strings.Fields(c.rule)[0])
	}

	// As a NetworkPolicy does it: open flows go on, until conntrack forgets them.
	flow := newUDPFlow(a, b.IP(lab.V4), lab.Port)
	l.Must(flow.trip())
	n2.NFT("add rule inet test forward ct state new reject with icmpx admin-prohibited")
	fastCarries(n2, 80, fastTrips(flow.trip), fastPackets("vxlan"))
	if _, err := a.TCP(b.IP(lab.V4), lab.Port); err == nil {
		t.Error("a new connection got past a rule that denies it")
	}
	if newUDPFlow(a, b.IP(lab.V4), lab.Port).trip() == nil {
		t.Error("a new UDP flow got past a rule that denies it")
	}
	n2.Run("conntrack", "-F")
	wantRevoked(l, flow, "conntrack was flushed")
}

// A permit serves the flow that earned it, not whoever copies its addresses.
func TestFastPathLeaseCannotBeBorrowed(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	flow := newUDPFlow(a, b.IP(lab.V4), lab.Port)

	stranger := l.AddHost("stranger")
	stranger.Plug(l.LAN, "eth0", "192.168.77.99/24")
	stranger.Sh(`ip link add vx address %s up type vxlan id 1 dstport 8472 remote %s
		ip neigh add %[3]s dev vx lladdr %[4]s; ip route add %[3]s dev vx`,
		n1.Link("k3snet.1").Attrs().HardwareAddr, n2.IP(lab.V4), b.IP(lab.V4), n2.Link("k3snet.1").Attrs().HardwareAddr)
	neighbour := n1.AddPod("neighbour")
	n1.WaitFastPath(2)
	l.Must(neighbour.Ping(b.IP(lab.V4)))
	n1.NFT(`table bridge test { chain in { type filter hook prerouting priority -300; iifname %q ip saddr != %s drop; }; }`,
		fastPort(neighbour), neighbour.IP(lab.V4))

	arrive := func(from *lab.Host) bool {
		capture := b.Capture("eth0")
		from.Must(func() error {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
			if err != nil {
				return err
			}
			defer func() { _ = unix.Close(fd) }()
			return errors.Join(unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_TRANSPARENT, 1),
				unix.Bind(fd, &unix.SockaddrInet4{Addr: a.IP(lab.V4).As4(), Port: flow.LocalAddr().(*net.UDPAddr).Port}),
				fastTrips(func() error {
					return errors.Join(flow.trip(), unix.Sendto(fd, []byte("borrowed"), 0, &unix.SockaddrInet4{Addr: b.IP(lab.V4).As4(), Port: lab.Port}))
				})())
		})
		return len(capture.Stop().Containing("borrowed")) > 0
	}
	fastCarries(n2, 40, fastTrips(flow.trip), "decapsulated_total")
	for _, from := range []*lab.Host{stranger, neighbour.Host} {
		if arrive(from) {
			t.Errorf("the packets of %s passed on another's permit", from.Name)
		}
	}

	// Only the filters stopped them.
	n1.NFT("delete table bridge test")
	n2.RestartDaemon(append(n2.Args, "--vxlan-peer-filter=false")...)
	for _, from := range []*lab.Host{stranger, neighbour.Host} {
		if !arrive(from) {
			t.Errorf("the packets of %s do not arrive even unfiltered", from.Name)
		}
	}
}

func TestFastPathLeavesShapedPodsAlone(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n2 := l.Nodes[1]
	limited := func(p *lab.Pod, direction string) {
		t.Helper()
		// At 8 Mbit/s, 1 MB less the burst cannot take under half a second.
		before, start := fastMetric(n2, fastPackets("vxlan")), time.Now()
		l.Must(a.Bulk(p.IP(lab.V4), 1<<20))
		if took, fast := time.Since(start), fastMetric(n2, fastPackets("vxlan"))-before; took < 500*time.Millisecond || fast > 0 {
			t.Errorf("with a limit on %s, 1 MB took %v and %v packets took the fast path", direction, took, fast)
		}
	}
	var pods []*lab.Pod
	directions := []string{"ingress", "egress"}
	for _, direction := range directions {
		p := n2.NewPod(direction)
		p.Runtime.CapabilityArgs["bandwidth"] = map[string]int{direction + "Rate": 8e6, direction + "Burst": 8e5}
		l.Must(p.Add())
		pods = append(pods, p)
	}
	// Once a younger pod is on the fast path, those would be too.
	n2.AddPod("younger")
	n2.WaitFastPath(2)
	for i, p := range pods {
		limited(p, directions[i])
	}

	n2.Sh("tc qdisc add dev %s root tbf rate 8mbit burst 100k latency 50ms", fastPort(b))
	n2.WaitFastPath(1)
	limited(b, "a running pod")
	if shaped := fastMetric(n2, "shaped_pods"); shaped != 3 {
		t.Errorf("%v pods count as shaped, want 3", shaped)
	}
}

func TestFastPathKeepsWireGuardsPromise(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{API: true, Args: []string{"--backend=wireguard", "--cluster-cidr=" + lab.IPv4.ClusterCIDR()}})
	n1 := l.Nodes[0]
	neighbour := n1.AddPod("neighbour")
	capture := l.Router.Capture(n1.SwitchPort())
	fastCarries(n1, 80, fastTrips(newUDPFlow(a, neighbour.IP(lab.V4), lab.Port).trip), fastPackets("local"))
	l.Must(errors.Join(fastTrips(newUDPFlow(a, b.IP(lab.V4), lab.Port).trip)(), a.Bulk(b.IP(lab.V4), 1<<18)))
	if frames := capture.Stop(); len(frames.UDP(51820)) < 100 || len(frames.Containing(lab.Marker)) > 0 {
		t.Errorf("the underlay had %d encrypted packets and %d in clear", len(frames.UDP(51820)), len(frames.Containing(lab.Marker)))
	}
	if fast := fastMetric(n1, fastPackets("vxlan")) + fastMetric(n1, fastPackets("direct")); fast > 0 {
		t.Errorf("%v packets to a WireGuard peer took the fast path", fast)
	}
}
