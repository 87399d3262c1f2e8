package lab

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

func TestMain(m *testing.M) { Main(m.Run) }

// The lab's own instruments are tried on the reference bridge plugin and static
// routes, so that they are known to tell good from bad without k3snet.
func TestInstruments(t *testing.T) {
	t.Parallel()
	l := New(t, Options{Nodes: 2, Stack: Dual, NoDaemon: true, NoPlugin: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	for i, n := range l.Nodes {
		peer := l.Nodes[1-i]
		n.InstallPlugin(ReferencePlugin(t, "bridge"), ReferencePlugin(t, "host-local"))
		n.WriteFile("/etc/cni/net.d/10-ref.conflist", fmt.Sprintf(`{"name": "ref", "cniVersion": "1.0.0", "plugins": [
			{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "ranges": [[{"subnet": %q}], [{"subnet": %q}]]}}]}`,
			n.PodCIDR(V4), n.PodCIDR(V6)))
		n.Sh("ip route add %s via %s; ip route add %s via %s", peer.PodCIDR(V4), peer.IP(V4), peer.PodCIDR(V6), peer.IP(V6))
		n.NFT("table ip t { chain c { type nat hook postrouting priority 100; ip daddr != 10.42.0.0/16 masquerade; }; }")
	}
	capture := n1.Capture("eth0")
	l.CheckTraffic()
	if frames := capture.Stop(); len(frames.Containing(Marker)) == 0 || len(frames.UDP(Port)) == 0 || len(frames.UDP(9)) != 0 {
		t.Error("the capture does not show the traffic")
	}
	a, dst := n1.Pod(), n2.Pod().IP(V4)
	if a.PingSize(dst, 1501) == nil || a.SeenAs(dst, n1.IP(V4)) == nil || a.Unreachable(dst) == nil {
		t.Error("a check passed that should fail")
	}

	before := n2.Snapshot()
	a.StartPinger(dst).WantNoLoss()
	l.Must(n2.Snapshot().Equal(before))
	pinger := a.StartPinger(dst)
	n2.Sh("ip route add blackhole %s", dst)
	l.Must(a.Unreachable(dst))
	if s := pinger.Stop(); s.Lost == 0 || s.Outage == 0 {
		t.Errorf("the pinger saw no outage: %+v", s)
	}
	if err := n2.Snapshot().Equal(before); err == nil || !strings.Contains(err.Error(), "+ route blackhole") {
		t.Errorf("the snapshot missed the new route: %v", err)
	}
	t.Log(before)
}

func TestNodesKeepToThemselves(t *testing.T) {
	t.Parallel()
	l := New(t, Options{Nodes: 1, Stack: Dual, NoDaemon: true, NoPlugin: true})
	n1, nat := l.Nodes[0], l.AddNAT()
	n2 := l.AddNode(NodeOptions{Network: nat})
	files := map[string]bool{"/run/lab-x": false, "/var/lib/lab-x": true, "/etc/lab-x": true, "/opt/cni/lab-x": true}
	for path := range files {
		n1.WriteFile(path, "x")
		if _, err := os.Stat(path); err == nil || n2.Exists(path) || !n1.Exists(path) {
			t.Errorf("%s is not n1's alone", path)
		}
	}
	n1.Reboot()
	for path, stays := range files {
		if n1.Exists(path) != stays {
			t.Errorf("after a reboot, %s exists: %t", path, !stays)
		}
	}
	r, err := n1.Exec(Cmd{Args: []string{"sh", "-c", "uname -n; grep CapEff /proc/self/status"}, Caps: []int{unix.CAP_NET_ADMIN}})
	if err != nil || r.Stdout != "n1\nCapEff:\t0000000000001000\n" {
		t.Errorf("got %q, %v", r.Stdout, err)
	}
	for _, f := range l.Families() {
		l.Must(n2.SeenAs(n1.IP(f), nat.Router.IP(f)))
	}
}

func TestAPIIsEmptiedAndGrantsLittle(t *testing.T) {
	t.Parallel()
	for _, stack := range []Stack{IPv4, IPv6} {
		t.Run(stack.String(), func(t *testing.T) {
			l := New(t, Options{Nodes: 1, Stack: stack, API: true, NoDaemon: true, NoPlugin: true})
			l.Must(l.Nodes[0].Ping(l.API.IP(stack.Underlay()[0])))
			if got := l.API.GetNode("n1").Status.Addresses; len(got) != 1 {
				t.Errorf("addresses: %v", got)
			}
			l.Must(l.API.send("k3snet", "PATCH", "/api/v1/nodes/n1/status", "{}", nil))
			if l.API.send("k3snet", "PATCH", "/api/v1/nodes/n1", "{}", nil) == nil {
				t.Error("the daemon may patch Nodes")
			}
		})
	}
}
