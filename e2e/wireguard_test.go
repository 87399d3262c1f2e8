package e2e

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const wireGuardKeyFile = "/var/lib/k3snet/wireguard.key"

func needKernelWireGuard(l *lab.Lab) {
	l.T.Helper()
	if _, err := l.Outside.Try("ip", "link", "add", "wg0", "type", "wireguard"); err != nil {
		lab.KernelLacks(l.T, "WireGuard, so the VM runs this")
	}
}

// wireGuardLab uses a nodes file, so that it also runs in the VM.
func wireGuardLab(t *testing.T, nodes int, stack lab.Stack, args ...string) *lab.Lab {
	l := lab.New(t, lab.Options{Nodes: nodes, Stack: stack, NoDaemon: true, Args: append(caseWireGuard.args(stack), args...)})
	for _, n := range l.Nodes {
		n.GiveWireGuardKey()
	}
	l.WriteNodesFile()
	return l
}

func TestWireGuardFailsClosed(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		for name, story := range map[string]func(*testing.T, *lab.Lab){"out": neverSendsInClear, "in": keepsClearPodTrafficOut} {
			t.Run(mode+"-"+name, func(t *testing.T) {
				t.Parallel()
				story(t, wireGuardLab(t, 2, lab.Dual, "--firewall-mode="+mode))
			})
		}
	}
}

func neverSendsInClear(t *testing.T, l *lab.Lab) {
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.RoutePodsOnRouter() // a leak would even arrive
	captures := []*lab.Capture{n1.Capture("eth0"), n2.Capture("eth0")}
	l.StartDaemons()
	var pingers []*lab.Pinger
	for _, f := range l.Families() {
		pingers = append(pingers, n1.Pod().StartPinger(n2.Pod().IP(f)), n2.Pod().StartPinger(n1.Pod().IP(f)), n1.StartPinger(n2.Pod().IP(f)))
	}
	// With no daemon a userspace device is gone already.
	deleteDevice := func() { _, _ = n1.Try("ip", "link", "del", byWireGuard) }
	cutOff := func() {
		t.Helper()
		for _, f := range l.Families() {
			l.Must(n1.Pod().Unreachable(n2.Pod().IP(f)))
		}
	}
	for _, fault := range []struct {
		name string
		do   func()
	}{
		{"none", func() {}},
		{"restart", func() { n1.RestartDaemon() }},
		{"device deleted", deleteDevice},
		{"device down", func() { n1.Sh("ip link set %s down", byWireGuard) }},
		{"firewall flushed", func() { n1.NFT("flush ruleset") }},
		{"daemon killed, device deleted", func() { n1.KillDaemon(); deleteDevice(); cutOff() }},
		{"the same, firewall flushed", func() { n1.KillDaemon(); deleteDevice(); n1.NFT("flush ruleset"); cutOff() }},
		{"the same, routes flushed", func() {
			n1.KillDaemon()
			deleteDevice()
			n1.Sh("ip -4 route flush proto 107; ip -6 route flush proto 107")
			cutOff()
		}},
		{"a clear route to the peer", func() {
			n1.KillDaemon()
			for _, f := range l.Families() {
				n1.Sh("ip route add %s via %s", n2.Pod().IP(f), n2.IP(f))
			}
			cutOff()
			for _, f := range l.Families() {
				n1.Sh("ip route del %s", n2.Pod().IP(f))
			}
		}},
		{"peer unlisted", func() {
			n2.Unregister()
			l.Eventually("n1 drops n2", func() error { return n1.Pod().Unreachable(n2.Pod().IP(lab.V4)) })
			n2.Register()
		}},
	} {
		t.Log("fault:", fault.name)
		fault.do()
		l.StartDaemons()
		l.WaitMesh()
	}
	for _, p := range pingers {
		p.Stop()
	}
	for _, capture := range captures {
		frames := capture.Stop()
		if leaked := frames.Containing(lab.Marker); len(leaked) > 0 {
			t.Errorf("%d frames hold pod payload; the first:\n%x", len(leaked), leaked[0])
		}
		if len(frames.UDP(51820)) == 0 {
			t.Error("the capture holds no WireGuard traffic")
		}
	}
}

func keepsClearPodTrafficOut(t *testing.T, l *lab.Lab) {
	l.StartDaemons()
	l.WaitMesh()
	n1, n2 := l.Nodes[0], l.Nodes[1]
	stranger := l.AddHost("stranger")
	stranger.Plug(l.LAN, "eth0", "192.168.77.50/24", "fd00:77::50/64")
	for _, daemon := range []string{"running", "dead"} {
		for _, f := range l.Families() {
			target := n1.Pod()
			// arrives sends a datagram from source, and reports whether the pod got it.
			arrives := func(source netip.Addr) bool {
				stranger.Sh("ip route replace %s via %s src %s", target.IP(f), n1.IP(f), source)
				capture := target.Capture("eth0")
				conn, err := stranger.Dial("udp", netip.AddrPortFrom(target.IP(f), lab.Port).String())
				l.Must(err)
				defer conn.Close()
				// The pod's answer to an earlier datagram may fall into this capture.
				payload := fmt.Sprintf("<%s, %s>", source, daemon)
				_, err = conn.Write([]byte(payload))
				l.Must(err)
				// This takes the same way, later.
				l.Must(stranger.Ping(n1.IP(f)))
				l.Must(n1.Ping(target.IP(f)))
				return len(capture.Stop().Containing(payload)) > 0
			}
			if !arrives(stranger.IP(f)) {
				t.Fatalf("%s, daemon %s: the stranger's own address does not get through, so this proves nothing", f, daemon)
			}
			stranger.Sh("ip addr replace %s dev lo", n2.Pod().IP(f))
			if arrives(n2.Pod().IP(f)) {
				t.Errorf("%s, daemon %s: a clear packet with a pod's address was let in", f, daemon)
			}
		}
		n1.KillDaemon()
	}
}

func TestWireGuardKeySurvivesAndStaysSecret(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, Args: append(caseWireGuard.args(lab.IPv4), "-v=9")})
	n1 := l.Nodes[0]
	l.WaitMesh()
	key, published := strings.TrimSpace(n1.ReadFile(wireGuardKeyFile)), l.API.GetNode("n1").Annotations
	if info, err := os.Stat(n1.Path(wireGuardKeyFile)); err != nil || info.Mode() != 0o600 || len(key) != 44 {
		t.Fatalf("the key file: %v, %v", info, err)
	}
	shown := n1.Daemon.Log()

	n1.Reboot()
	n1.StartDaemon()
	l.CheckTraffic()
	const data = "flannel.alpha.coreos.com/backend-data"
	if got := l.API.GetNode("n1").Annotations[data]; got != published[data] || strings.TrimSpace(n1.ReadFile(wireGuardKeyFile)) != key {
		t.Errorf("the key changed: %s, then %s", published[data], got)
	}
	status, err := n1.Status()
	l.Must(err)
	metrics, err := n1.Get("http://127.0.0.1:9477/metrics")
	l.Must(err)
	// The first bytes differ where WireGuard has clamped the key.
	if strings.Contains(fmt.Sprint(shown, n1.Daemon.Log(), status, metrics, published, l.API.Events()), key[4:36]) {
		t.Error("the private key is shown")
	}

	// A node that has lost its key is taken back with a new one.
	n1.StopDaemon()
	l.Must(os.Remove(n1.Path(wireGuardKeyFile)))
	_, _ = n1.Try("ip", "link", "del", byWireGuard) // a kernel device holds the key too
	n1.StartDaemon()
	l.CheckTraffic()
	if l.API.GetNode("n1").Annotations[data] == published[data] {
		t.Error("the old public key is still published")
	}
}

func TestWireGuardPresharedKey(t *testing.T) {
	t.Parallel()
	l := wireGuardLab(t, 3, lab.IPv4)
	n1, n2, other := l.Nodes[0], l.Nodes[1], l.Nodes[2]
	right, wrong := strings.Repeat("A1b2", 10)+"c3Q=", strings.Repeat("Z9y8", 10)+"c3Q="
	for n, psk := range map[*lab.Node]string{n1: right, n2: right + "\r\n", other: wrong} {
		n.WriteFile("/etc/k3snet/psk", psk)
		n.Args = append(n.Args, "--wireguard-psk-file=/etc/k3snet/psk", "-v=9")
	}
	l.StartDaemons()
	l.CheckTraffic(n1, n2)
	l.Must(n1.Pod().Unreachable(other.Pod().IP(lab.V4)))
	other.WriteFile("/etc/k3snet/psk", right)
	other.RestartDaemon()
	l.CheckTraffic()
	if status, _ := n1.Status(); strings.Contains(n1.Daemon.Log()+status, right) {
		t.Error("the preshared key is shown")
	}
}

func TestWireGuardPortsMayDiffer(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true, Args: caseWireGuard.args(lab.IPv4)})
	n2 := l.AddNode(lab.NodeOptions{Args: []string{"--wireguard-port=4500"}, NoDaemon: true})
	capture := n2.Capture("eth0")
	n2.StartDaemon()
	l.CheckTraffic()
	if frames := capture.Stop(); len(frames.UDP(4500).UDP(51820)) == 0 || len(frames.UDP(4500)) != len(frames.UDP(51820)) {
		t.Error("the traffic is not all between ports 4500 and 51820")
	}
}

// Two nodes share a NAT that forwards no port and forgets a flow after 3 s.
func TestWireGuardBehindNAT(t *testing.T) {
	t.Parallel()
	for name, api := range map[string]bool{"api": true, "file": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			behindNAT(lab.New(t, lab.Options{Stack: lab.DualOnIPv4, API: api, NoDaemon: true, Unlisted: true,
				Args: append(caseWireGuard.args(lab.DualOnIPv4), "--wireguard-keepalive=1s")}))
		})
	}
}

func behindNAT(l *lab.Lab) {
	add := func(o lab.NodeOptions) *lab.Node {
		n := l.AddNode(o)
		n.GiveWireGuardKey()
		n.Register()
		n.StartDaemon()
		return n
	}
	public, nat := add(lab.NodeOptions{}), l.AddNAT()
	nat.Router.SetSysctl("net/netfilter/nf_conntrack_udp_timeout", "3")
	nat.Router.SetSysctl("net/netfilter/nf_conntrack_udp_timeout_stream", "3")
	behind := lab.NodeOptions{Network: nat, Args: []string{"--iface=eth0", "--public-ip=" + nat.Router.IP(lab.V4).String()}}
	if l.API == nil {
		behind.Args, behind.Entry = nil, map[string]any{"publicAddresses": []netip.Addr{nat.Router.IP(lab.V4)}}
	}
	hidden := []*lab.Node{add(behind), add(behind)}
	l.CheckTraffic()

	// The public node must keep the ports that it has learned, and keepalives must keep them open.
	idle := time.Now().Add(4 * time.Second)
	l.WaitMesh(public, add(lab.NodeOptions{}))
	time.Sleep(time.Until(idle))
	for _, n := range hidden {
		for _, f := range l.Families() {
			l.Must(public.Pod().Ping(n.Pod().IP(f)))
		}
	}
}

func TestWireGuardRequiredRefusesAClearPeer(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, Args: caseWireGuard.args(lab.IPv4)})
	n1, plain := l.Nodes[0], l.AddNode(lab.NodeOptions{NoDaemon: true})
	l.RoutePodsOnRouter()
	plain.Args = caseVXLAN.flags
	plain.LaunchDaemon()
	n1.WaitStatus("this node requires WireGuard")
	l.CheckTraffic(l.Nodes[:2]...)
	capture := n1.Capture("eth0")
	l.Must(n1.Pod().Unreachable(plain.Pod().IP(lab.V4)))
	if len(capture.Stop().Containing(lab.Marker)) > 0 {
		t.Error("pod traffic left in clear")
	}
}

// TestOlderKernel runs this where the machine's own kernel has no WireGuard.
func TestKernelWireGuard(t *testing.T) {
	t.Parallel()
	l := wireGuardLab(t, 2, lab.Dual)
	n1, n2 := l.Nodes[0], l.Nodes[1]
	needKernelWireGuard(l)
	for _, n := range l.Nodes {
		n.WriteFile("/etc/k3snet/psk", strings.Repeat("A1b2", 10)+"c3Q=")
		n.Args = append(n.Args, "--wireguard-psk-file=/etc/k3snet/psk")
	}
	l.StartDaemons()
	checkBackend(l, caseWireGuard)
	if kind := n1.Link(byWireGuard).Type(); kind != "wireguard" {
		t.Fatalf("the device is of type %s", kind)
	}

	// Unlike userspace, the kernel carries on without the daemon.
	capture := n1.Capture("eth0")
	pinger := n1.Pod().StartPinger(n2.Pod().IP(lab.V4))
	n1.KillDaemon()
	l.WaitMesh()
	n1.StartDaemon()
	pinger.WantNoLoss()

	n1.KillDaemon()
	n1.Sh("ip link del %s", byWireGuard)
	for _, f := range l.Families() {
		l.Must(n1.Pod().Unreachable(n2.Pod().IP(f)))
	}
	n1.StartDaemon()
	l.WaitMesh()
	if len(capture.Stop().Containing(lab.Marker)) > 0 {
		t.Error("pod traffic left in clear")
	}
}

// A relay delays packets, as a long link does, so that the handshakes of two nodes
// which start together cross. Left alone, they would go on crossing.
func TestWireGuardHandshakesThatCross(t *testing.T) {
	t.Parallel()
	l := wireGuardLab(t, 2, lab.IPv4)
	relay := l.AddHost("relay")
	relay.Plug(l.LAN, "eth0", "192.168.77.50/24")
	var sockets [2]*net.UDPConn
	for i, n := range l.Nodes {
		// Each node's peer knows it by a port of the relay.
		relay.Must(func() (err error) {
			sockets[i], err = net.ListenUDP("udp4", &net.UDPAddr{Port: 6000 + i})
			return err
		})
		t.Cleanup(func() { _ = sockets[i].Close() })
		l.Nodes[1-i].NFT(`table ip relay { chain out { type nat hook output priority -100;
			ip daddr %s udp dport 51820 dnat to 192.168.77.50:%d; }; }`, n.IP(lab.V4), 6000+i)
	}
	var started sync.WaitGroup
	started.Add(2)
	for i, n := range l.Nodes {
		to := netip.AddrPortFrom(n.IP(lab.V4), 51820)
		go func() {
			for first := true; ; first = false {
				data := make([]byte, 2000)
				size, err := sockets[i].Read(data)
				if err != nil {
					return
				}
				// The first from each node, an initiation, waits for the other's.
				if first {
					started.Done()
					started.Wait()
				}
				time.AfterFunc(80*time.Millisecond, func() { _, _ = sockets[1-i].WriteToUDPAddrPort(data[:size], to) })
			}
		}()
	}
	l.StartDaemons()
	a, b := l.Nodes[0].Pod(), l.Nodes[1].Pod()
	a.StartPinger(b.IP(lab.V4))
	b.StartPinger(a.IP(lab.V4))
	// The fresh start can cross too, and is then repeated a minute later.
	t.Log("connected after", l.Within(3*lab.Patience, "they get out of step", func() error { return a.Ping(b.IP(lab.V4)) }))
}
