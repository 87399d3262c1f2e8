package e2e

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func wantConntrackSettings(n *lab.Node, want string) {
	n.Lab.T.Helper()
	n.Lab.Eventually("conntrack's settings on "+n.Name+" are "+want, func() error {
		if have := n.Sysctl(beLiberal) + " " + n.Sysctl(ignoreRST); have != want {
			return errors.New("they are " + have)
		}
		return nil
	})
}

func TestFastPathRestartAndRemoval(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	wantConntrackSettings(n1, "0 0")
	fastService(n1, 80, b)
	conn, flow := fastConnect(a, fastServices[lab.V4], 80), newUDPFlow(a, fastServices[lab.V4], 80)

	var stop atomic.Bool
	lost := make(chan error, 1)
	go func() {
		var err error
		for ; err == nil && !stop.Load(); time.Sleep(lab.Timeout / 2000) {
			err = flow.trip()
		}
		lost <- err
	}()
	for _, end := range []func(){n1.StopDaemon, n1.KillDaemon} {
		end()
		l.Must(conn.Echo(1 << 16))
		n1.StartDaemon()
		n1.WaitFastPath(1)
		fastCarries(n1, 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets("vxlan"))
	}
	stop.Store(true)
	if err := <-lost; err != nil {
		t.Errorf("datagram %d was lost: %v", flow.sent, err)
	}

	// After each of these, conntrack has missed more than a window of the connection.
	l.Must(conn.Echo(4 << 20))
	n1.KillDaemon()
	n1.StartWithoutFastPath()
	l.Must(conn.Echo(4 << 20))
	n2.KillDaemon()
	_, err := n2.Command("uninstall", "--force", l.SourceFlag())
	l.Must(err)
	n2.WaitNoFastPath()
}

func TestFastPathRefusedCostsOnlySpeed(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Args: []string{"--fast-path"}}) // with no right to BPF
	l.CheckTraffic()
	wantFastPathStatus(l.Nodes[0], "BPF and PERFMON, or SYS_ADMIN")
	l.Must(l.Nodes[0].Ready())
	wantConntrackSettings(l.Nodes[0], "0 0")
}

func wantFastPathStatus(n *lab.Node, text string) {
	n.Lab.T.Helper()
	n.Lab.Eventually("the status says "+text, func() error {
		r, _ := n.Command("status")
		if !strings.Contains(r.Stdout, text) {
			return errors.New(r.Stdout + r.Stderr)
		}
		return nil
	})
}

func conntrackTimeout(n *lab.Node, conn *lab.Conn) (seconds uint32) {
	n.Must(func() error {
		flows, err := netlink.ConntrackTableList(netlink.ConntrackTable, unix.AF_INET)
		if i := slices.IndexFunc(flows, func(f *netlink.ConntrackFlow) bool { return int(f.Forward.SrcPort) == conn.SourcePort }); i >= 0 {
			seconds = flows[i].TimeOut
		}
		return err
	})
	return seconds
}

// wantLongTimeout waits for the last ACK, which may be delayed.
func wantLongTimeout(n *lab.Node, conn *lab.Conn) {
	n.Lab.T.Helper()
	n.Lab.Eventually("conntrack keeps the idle connection", func() error {
		if left := conntrackTimeout(n, conn); left < 3600 {
			return fmt.Errorf("it would forget it in %d s", left)
		}
		return nil
	})
}

func TestFastPathKeepsConntrackRight(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1 := l.Nodes[0]
	conn := fastConnect(a, b.IP(lab.V4), lab.Port)
	timeout := func() uint32 { return conntrackTimeout(n1, conn) }
	fastCarries(n1, 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets("vxlan"))
	// The larger packet goes through conntrack, and its ACK does not.
	l.Must(conn.Echo(1000))
	wantLongTimeout(n1, conn)
	l.Must(errors.Join(conn.Echo(4<<20), conn.Conn.(*net.TCPConn).SetLinger(0), conn.Close()))
	l.Eventually("the RST ends the connection at both ends", func() error {
		if left, open := timeout(), b.Run("ss", "-Htn", "state", "established"); left > 10 || open != "" {
			return fmt.Errorf("conntrack keeps it for %d s, and the server has: %s", left, open)
		}
		return nil
	})
}

func TestFastPathFollowsTheNode(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	bystander := n2.AddPod("bystander")
	n2.WaitFastPath(2)

	// A frame that the bridge floods teaches nothing about where its pod is.
	for _, to := range []*lab.Pod{b, bystander} {
		n2.Sh("bridge link set dev %s learning off", fastPort(to))
		_, _ = n2.Try("bridge", "fdb", "del", to.Link("eth0").Attrs().HardwareAddr.String(), "dev", fastPort(to), "master")
		fastCarries(n2, 80, fastTrips(newUDPFlow(a, to.IP(lab.V4), lab.Port).trip), fastPackets("vxlan"))
	}
	bystander.Remove()
	n2.WaitFastPath(1)

	// With the qdisc, a restart gives the uplink filters on any kernel.
	for _, n := range l.Nodes {
		n.Sh("tc qdisc replace dev eth0 clsact")
		n.RestartDaemon()
		n.WaitFastPath(1)
	}
	conn := fastConnect(a, b.IP(lab.V4), lab.Port)
	trips := fastTrips(func() error { return conn.Echo(3000) })
	for _, change := range []string{"ip link del k3snet.1", "ip link set eth0 mtu 1400", "tc qdisc del dev eth0 clsact"} {
		fastCarries(n1, 40, trips, fastPackets("vxlan"), "encapsulated_total")
		n1.Sh("%s", change)
		n2.Sh("%s", change)
		l.Must(conn.Echo(1 << 20))
	}

	n1.Sh("ip xfrm policy add src 192.0.2.1 dst 192.0.2.2 dir out action block")
	wantFastPathStatus(n1, "IPsec")
	before := fastMetric(n1, "decapsulated_total")
	fastCarries(n1, 40, trips, fastPackets("vxlan"))
	if opened := fastMetric(n1, "decapsulated_total") - before; opened > 0 {
		t.Errorf("beside an IPsec policy, %v packets skipped the VXLAN device", opened)
	}
}

func TestBigTCP(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{Stack: lab.Dual, Nodes: 3, Args: []string{"--big-tcp"}})
	n1 := l.Nodes[0]
	if n1.Link("k3snet.1").Attrs().TSOMaxSize <= 1<<16 {
		lab.KernelLacks(t, "BIG TCP in tunnels")
	}
	for _, f := range l.Families() {
		for _, to := range []*lab.Pod{b, l.Nodes[2].Pod()} {
			l.Must(a.Bulk(to.IP(f), 8<<20))
		}
	}
	wantSize := func(want uint32) {
		t.Helper()
		for _, name := range []string{"eth0", "k3snet.1", "k3snet6.1"} {
			l.Eventually(name+" has its GSO limits", func() error {
				if link := n1.Link(name).Attrs(); link.GSOMaxSize != want || link.GROIPv4MaxSize != want {
					return fmt.Errorf("they are %d and %d, want %d", link.GSOMaxSize, link.GROIPv4MaxSize, want)
				}
				return nil
			})
		}
	}
	wantSize(192 << 10)
	n1.RestartDaemon("--big-tcp=false")
	wantSize(64 << 10)
	l.CheckTraffic()
}
