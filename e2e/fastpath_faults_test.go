package e2e

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// busyConn has conntrack see data whose ACK it then misses, and much more.
func busyConn(a *lab.Pod) *lab.Conn {
	conn := fastConnect(a, fastServices[lab.V4], 80)
	fastCarries(a.Node, 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets("vxlan"))
	a.Lab.Must(errors.Join(conn.Echo(600), conn.Echo(1<<20)))
	return conn
}

func TestFastPathLeavesIdleConnectionsTheirTime(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1 := l.Nodes[0]
	fastService(n1, 80, b)
	for _, c := range []struct{ end, start func() }{
		{n1.StopDaemon, n1.StartDaemon}, {n1.KillDaemon, n1.StartDaemon}, {n1.KillDaemon, n1.StartWithoutFastPath},
	} {
		n1.WaitFastPath(1)
		silent, talking := busyConn(a), busyConn(a)
		c.end()
		l.Must(talking.Echo(100))
		// No daemon is needed for this.
		wantLongTimeout(n1, silent)
		wantLongTimeout(n1, talking)
		c.start()
		l.Must(errors.Join(silent.Echo(100), talking.Echo(100)))
		wantLongTimeout(n1, silent)
	}
}

func onSocketOf(l *lab.Lab, conn *lab.Conn, f func(fd int) error) {
	raw, err := conn.Conn.(*net.TCPConn).SyscallConn()
	l.Must(err)
	l.Must(raw.Control(func(fd uintptr) { err = f(int(fd)) }))
	l.Must(err)
}

func tcpInfo(l *lab.Lab, conn *lab.Conn) (info *unix.TCPInfo) {
	onSocketOf(l, conn, func(fd int) (err error) {
		info, err = unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		return err
	})
	return info
}

// The kernel's path tells the sender at once, so it need not wait for a timeout.
// A busy machine may cause one now and then.
func TestFastPathHeedsPacketTooBig(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.IPv6, NoDaemon: true})
	n1, n2 := l.Nodes[0], l.AddNode(lab.NodeOptions{Network: l.AddFarNetwork()})
	n1.EnableFastPath()
	n2.EnableFastPath()
	l.StartDaemons()
	l.WaitMesh()
	n1.WaitFastPath(1)
	n2.WaitFastPath(1)
	conn := fastConnect(n1.Pod(), n2.Pod().IP(lab.V6), lab.Port)
	var timeouts []uint16
	for _, mtu := range []uint32{1480, 1440, 1400} {
		fastCarries(n1, 40, fastTrips(func() error { return conn.Echo(3000) }), fastPackets("vxlan"), "encapsulated_total")
		l.Router.Sh("ip link set far mtu %d; ip link set lan mtu %[1]d", mtu)
		before := tcpInfo(l, conn)
		l.Must(conn.Echo(1 << 18))
		after := tcpInfo(l, conn)
		if timeouts = append(timeouts, after.Total_rto-before.Total_rto); after.Pmtu != mtu-70 {
			t.Fatalf("the pod's path MTU is %d, want %d", after.Pmtu, mtu-70)
		}
	}
	if slices.Min(timeouts) > 0 {
		t.Errorf("after each smaller MTU, TCP had these numbers of timeouts: %v", timeouts)
	}
}

// Each change comes just after the permits were renewed, so waiting for their end
// would lose twenty datagrams each time. A busy machine may delay some.
func TestFastPathFollowsANeighboursMAC(t *testing.T) {
	t.Parallel()
	for backend, path := range map[string]string{"vxlan": "vxlan", "host-gw": "direct"} {
		l, a, b := fastLab(t, lab.Options{Args: []string{"--backend=" + backend}})
		flow := newUDPFlow(a, b.IP(lab.V4), lab.Port)
		l.Must(flow.trip())
		time.Sleep(2 * time.Second) // until then, a UDP connection's permits are cut short
		var lost []int
		for round := range 5 {
			fastCarries(l.Nodes[0], 80, fastTrips(flow.trip), fastPackets(path))
			l.Nodes[1].ChangeMAC("eth0")
			for lost = append(lost, 0); flow.tripWithin(50*time.Millisecond) != nil && lost[round] < 1000; {
				lost[round]++
			}
		}
		if slices.Min(lost[1:]) > 3 {
			t.Errorf("%s: the changes lost these numbers of datagrams: %v", backend, lost)
		}
	}
}

// Whatever the daemon holds for each pod it has to let go of, one by one, at exit and at DEL.
func TestFastPathHoldsNothingForAPod(t *testing.T) {
	t.Parallel()
	l, _, _ := fastLab(t, lab.Options{})
	n := l.Nodes[0]
	held := func() (count int) {
		dir := fmt.Sprintf("/proc/%d/fd/", n.Daemon.Pid)
		files, err := os.ReadDir(dir)
		l.Must(err)
		for _, file := range files {
			if target, _ := os.Readlink(dir + file.Name()); strings.Contains(target, "bpf") {
				count++
			}
		}
		return count
	}
	before := held()
	for i := range 10 {
		n.AddPod(fmt.Sprint("pod", i))
	}
	n.WaitFastPath(11)
	if after := held(); before == 0 || after != before {
		t.Errorf("the daemon holds %d BPF objects with one pod, and %d with eleven", before, after)
	}
}

func TestFastPathChecksItself(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1 := l.Nodes[0]
	n1.WaitLog("passed its self-check")
	conn := fastConnect(a, b.IP(lab.V4), lab.Port)
	trips := fastTrips(func() error { return conn.Echo(3000) })

	// The VXLAN device sends a checksum, and the programs do not.
	l.Router.NFT(`table bridge test { chain f { type filter hook forward priority 0; udp dport 8472 udp checksum 0 drop; }; }`)
	for _, n := range l.Nodes {
		n.Sh("ethtool -K eth0 gso off")
	}
	for _, change := range []func(){func() {}, func() { n1.RestartDaemon() }} {
		change()
		for _, n := range l.Nodes {
			wantFastPathStatus(n, "answers the VXLAN device, but not a full-sized packet from the fast path")
		}
		fastCarries(n1, 40, trips, fastPackets("vxlan"))
		l.Must(errors.Join(n1.Ready(), fastTrips(newUDPFlow(a, b.IP(lab.V4), lab.Port).trip)()))
	}

	l.Router.NFT("delete table bridge test")
	n1.Sh("ethtool -K eth0 gso on")
	fastCarries(n1, 40, trips, "encapsulated_total", "decapsulated_total")
}

func TestFastPathStepsAsideIfConntrackIsDeaf(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1 := l.Nodes[0]
	fastService(n1, 80, b)
	n1.NFT("table inet deaf { chain raw { type filter hook prerouting priority raw; meta pkttype broadcast drop; }; }")
	conn := busyConn(a)
	wantFastPathStatus(n1, "conntrack does not get the fast path's notes")
	l.Must(errors.Join(conn.Echo(1<<20), a.Bulk(b.IP(lab.V4), 1<<20), n1.Ready()))
}

// Packets that the programs do not forward must not find conntrack behind either.
func TestFastPathReadiesConntrackForOddPackets(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{Stack: lab.Dual})
	for _, n := range l.Nodes {
		n.NFT("add counter inet test invalid; insert rule inet test forward ct state invalid counter name invalid")
	}
	for f, option := range map[lab.Family]struct {
		level, name int
		padding     string
	}{
		lab.V4: {unix.IPPROTO_IP, unix.IP_OPTIONS, "\x01\x01\x01\x01"},
		lab.V6: {unix.IPPROTO_IPV6, unix.IPV6_DSTOPTS, "\x00\x00\x01\x04\x00\x00\x00\x00"},
	} {
		conn := fastConnect(a, b.IP(f), lab.Port)
		fastCarries(l.Nodes[0], 80, fastTrips(func() error { return conn.Echo(100) }), fastPackets("vxlan"))
		onSocketOf(l, conn, func(fd int) error { return unix.SetsockoptString(fd, option.level, option.name, option.padding) })
		l.Must(fastTrips(func() error { return conn.Echo(100) })())
	}
	for _, n := range l.Nodes {
		if count := n.Run("nft", "list", "counter", "inet", "test", "invalid"); !strings.Contains(count, "packets 0 ") {
			t.Errorf("%s found packets invalid: %s", n.Name, count)
		}
	}
}

// The first release relaxed conntrack for the whole node, and let it lose its place.
func TestFastPathFromReleaseRestoresConntrack(t *testing.T) {
	t.Parallel()
	l, a, b := fastLab(t, lab.Options{})
	n1 := l.Nodes[0]
	fastService(n1, 80, b)
	n1.SetSysctl(ignoreRST, "1")
	n1.Release, n1.Caps = lab.Releases(t)[0], append(n1.Caps, unix.CAP_SYS_ADMIN)
	n1.RestartDaemon()
	n1.WaitFastPath(1)
	wantConntrackSettings(n1, "1 1")
	conn := busyConn(a)

	n1.Release = nil
	n1.RestartDaemon()
	wantConntrackSettings(n1, "0 1")
	l.Must(conn.Echo(1 << 20))
	wantLongTimeout(n1, conn)
}

// Adding the qdisc stops a device, so a pod should have it before it starts. But
// the reference bandwidth plugin fails beside it.
func TestFastPathPreparesANewPod(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true})
	n := l.Nodes[0]
	n.EnableFastPath()
	n.StartDaemon()
	settingsSay := func(clsact bool) {
		l.Eventually("the plugin is told", func() error {
			if text := n.ReadFile("/run/k3snet/node.json"); strings.Contains(text, "clsact") != clsact {
				return errors.New(text)
			}
			return nil
		})
	}
	settingsSay(true)
	n.StopDaemon()
	if qdiscs := n.Run("tc", "qdisc", "show", "dev", fastPort(n.AddPod("alone"))); !strings.Contains(qdiscs, "clsact") {
		t.Errorf("the new pod has only: %s", qdiscs)
	}

	n.InstallPlugin(lab.ReferencePlugin(t, "bandwidth"))
	n.WriteFile("/etc/cni/net.d/01-chained.conflist", `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
		{"type": "k3snet"}, {"type": "bandwidth", "egressRate": 8000000, "egressBurst": 800000}]}`)
	n.StartDaemon()
	settingsSay(false)
	n.AddPod("chained")
}
