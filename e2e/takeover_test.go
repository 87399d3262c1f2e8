package e2e

import (
	"context"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// The stand-in's WireGuard runs in user space, so it needs no kernel module.
var wireGuardCases = []flannelCase{
	{"wireguard-ipv4", lab.IPv4, lab.Flannel{Backend: map[string]any{"Type": "wireguard"}, StandIn: true}, []string{"--backend=wireguard"}},
	{"wireguard-dual", lab.Dual, lab.Flannel{Backend: map[string]any{"Type": "wireguard"}, StandIn: true}, []string{"--backend=wireguard"}},
}

func TestTakeoverAndRollback(t *testing.T) {
	t.Parallel()
	for _, c := range append(flannelCases, wireGuardCases...) {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			l := c.lab(t)
			n, peer, late := l.Nodes[0], l.Nodes[1], l.Nodes[2]
			if !c.flannel.NFTables { // in that mode flannel itself cannot get past the policy
				n.Sh("iptables -P FORWARD DROP; ip6tables -P FORWARD DROP")
			}
			flanneld := n.StartFlannel(c.flannel)
			peer.StartFlannel(c.flannel)
			l.WaitMesh(n, peer)
			old := addServedPod(n, "old", 8080)
			published := l.API.GetNode(n.Name).Annotations

			t.Log("beside a running flannel the daemon is ready and changes nothing")
			before := n.Snapshot()
			n.StartDaemon()
			n.WaitLog(takeoverKey + "=true")
			ask(n, "check", "check/done")
			if r, _ := n.Command("doctor"); !strings.Contains(r.Stdout, "this node is flannel's") {
				t.Errorf("doctor says:\n%s%s", r.Stdout, r.Stderr)
			}
			ask(n, "", "")
			l.Must(n.Snapshot().Equal(before))
			if now := l.API.GetNode(n.Name).Annotations; !maps.Equal(now, published) {
				t.Errorf("the annotations changed to %v", now)
			}

			live := newLiveTraffic(l)
			for _, f := range l.Families() {
				live.ping(n.Pod().Host, peer.Pod().IP(f))
				live.ping(n.Pod().Host, l.Outside.IP(f))
				live.connect(peer.Pod().Host, n.Pod().IP(f), lab.Port)
				live.connect(n.Pod().Host, l.Outside.IP(f), lab.Port)
			}

			t.Log("takeover")
			l.Must(flanneld.Stop())
			ask(n, "true", "true/done")
			wantNone(n, "flannel's state", flannelsState)
			wantSameIdentity(n, published)
			wantServed(old, 8080)
			if fresh := n.AddPod("fresh"); fresh.MTU() != old.MTU() {
				t.Errorf("a new pod's MTU is %d and an old one's %d", fresh.MTU(), old.MTU())
			}
			l.Must(old.Check())
			if shaping := before.Matching(`^qdisc qdisc tbf`); len(shaping) != 2 || n.Kernel().Matching(`^qdisc qdisc tbf`).Equal(shaping) != nil {
				t.Errorf("the old pod's shaping was %q and is %q", shaping, n.Kernel().Matching(`^qdisc`))
			}
			late.StartFlannel(c.flannel)
			checkMixedTraffic(l)
			old.Remove()
			wantNone(n, "what flannel made for a deleted pod", `CNI-DN-|^link bwp|`+old.Runtime.ContainerID)
			ours := addServedPod(n, "ours", 8082)
			for _, f := range l.Families() {
				live.connect(l.Outside, n.IP(f), 8082)
			}

			t.Log("rollback")
			ask(n, "rollback", "rollback/released")
			between := n.AddPod("between")
			n.StartFlannel(c.flannel)
			ask(n, "rollback", "rollback/done")
			ask(n, "", "")
			wantNone(n, "our state", ourState)
			wantSameIdentity(n, published)
			wantServed(ours, 8082)
			checkMixedTraffic(l)
			for _, f := range l.Families() {
				between.WaitReach(late.Pod().IP(f))
			}
			n.StopDaemon()
			_, err := n.Command("uninstall", l.SourceFlag()) // it must leave flannel, and the plugin for our pods
			l.Must(err)
			n.AddPod("new").WaitReach(late.Pod().IP(lab.V4))
			live.finish(c.flannel.Backend["Type"] == "wireguard")

			for _, p := range n.Pods() {
				p.Remove()
			}
			wantNone(n, "state of deleted pods", anyPods)
		})
	}
}

// The gaps are logged beside that of flanneld's own restart, which deletes its
// device just the same.
func TestTakeoverOfKernelWireGuard(t *testing.T) {
	t.Parallel()
	lab.Peer(t, "flanneld")
	flannel := lab.Flannel{Backend: map[string]any{"Type": "wireguard"}}
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true, Args: []string{"--backend=wireguard", "--cluster-cidr=" + lab.IPv4.ClusterCIDR()}})
	needKernelWireGuard(l)
	n, peer := l.Nodes[0], l.Nodes[1]
	flanneld := n.StartFlannel(flannel)
	peer.StartFlannel(flannel)
	l.WaitMesh()
	published := l.API.GetNode(n.Name).Annotations
	n.StartDaemon()
	conn, err := peer.Pod().Connect(n.Pod().IP(lab.V4), lab.Port)
	l.Must(err)

	step := func(name string, change func()) {
		pinger := n.Pod().StartPinger(peer.Pod().IP(lab.V4))
		change()
		l.WaitMesh()
		s := pinger.Stop()
		t.Logf("%s: %d of %d pings lost, longest gap %v", name, s.Lost, s.Sent, s.Outage)
		l.Must(conn.Echo(4000))
		wantSameIdentity(n, published)
	}
	step("flanneld's restart", func() {
		l.Must(flanneld.Stop())
		flanneld = n.StartFlannel(flannel)
	})
	step("takeover", func() {
		l.Must(flanneld.Stop())
		ask(n, "true", "true/done")
	})
	wantNone(n, "flannel's state", flannelsState)
	n.AddPod("fresh").WaitReach(peer.Pod().IP(lab.V4))
	step("rollback", func() {
		ask(n, "rollback", "rollback/released")
		n.StartFlannel(flannel)
		ask(n, "rollback", "rollback/done")
	})
	ask(n, "", "")
	wantNone(n, "our state", ourState)
}

// Each daemon lives a little longer than the last, so the kills land all
// through the job.
func TestTakeoverSurvivesKills(t *testing.T) {
	t.Parallel()
	c := flannelCases[3]
	l := c.lab(t)
	n := l.Nodes[0]
	flanneld := n.StartFlannel(c.flannel)
	for _, peer := range l.Nodes[1:] {
		peer.StartFlannel(c.flannel)
	}
	l.WaitMesh()
	live := newLiveTraffic(l)
	for _, f := range l.Families() {
		for _, peer := range l.Nodes[1:] {
			live.ping(n.Pod().Host, peer.Pod().IP(f))
		}
		live.connect(n.Pod().Host, l.Outside.IP(f), lab.Port)
	}
	killUntil := func(value, want string) {
		request(n, value)
		kills := 0
		for life := 10 * time.Millisecond; answered(n, want) != nil; life += life / 5 {
			if life > lab.Patience/8 {
				t.Fatalf("no %s: %v", want, answered(n, want))
			}
			n.LaunchDaemon()
			time.Sleep(life)
			n.KillDaemon()
			kills++
		}
		t.Logf("%s after %d kills", want, kills)
	}

	l.Must(flanneld.Stop())
	killUntil("true", "true/done")
	wantNone(n, "flannel's state", flannelsState)
	addServedPod(n, "ours", 8082)
	killUntil("rollback", "rollback/released")
	n.StartFlannel(c.flannel)
	killUntil("rollback", "rollback/done")
	wantNone(n, "our state", ourState)
	checkMixedTraffic(l)
	live.finish(false)
	for _, p := range n.Pods() {
		p.Remove()
	}
	wantNone(n, "state of deleted pods", anyPods)
}

func TestTakeoverNamesAMismatch(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, API: true, NoDaemon: true})
	n := l.Nodes[0]
	n.Plug(l.AddFarNetwork(), "eth1", "192.168.78.11/24", "fd00:78::11/64")
	l.Must(n.StartFlannel(lab.Flannel{Backend: oddVXLAN}).Stop())
	n.Pod()
	l.Eventually("the state settles", func() error { return n.Pod().Ping(n.Gateway(lab.V6)) })
	before := n.Snapshot()
	right := []string{"--vxlan-vni=7", "--vxlan-port=4789"}
	for _, c := range []struct {
		args []string
		want string
	}{
		{[]string{"--backend=host-gw"}, "backend: vxlan"},
		{[]string{"--vxlan-port=4789"}, "vxlan.vni: 7"},
		{[]string{"--vxlan-vni=7"}, "vxlan.port: 4789"},
		{append(right, "--iface=eth1"), "--iface=192.168.77.11"},
		{append(right, "--cluster-cidr=10.42.0.0/16"), "families.ipv6: true"},
	} {
		n.Args = c.args
		n.LaunchDaemon()
		request(n, "true")
		l.Eventually("the daemon names "+c.want, func() error {
			if got := l.API.GetNode(n.Name).Annotations[takeoverKey]; !strings.HasPrefix(got, "true/refused") || !strings.Contains(got, c.want) {
				return fmt.Errorf("the answer is %q", got)
			}
			return nil
		})
		n.WaitLog(c.want)
		if n.Ready() == nil {
			t.Errorf("%v: the daemon is ready", c.args)
		}
		n.StopDaemon()
		l.Must(n.Snapshot().Equal(before))
	}

	n.Args = right
	request(n, "rolback")
	n.LaunchDaemon()
	n.WaitLog("use true, check or rollback")
	n.StopDaemon()
	l.Must(n.Snapshot().Equal(before))

	request(n, "")
	n.Args = append(right, "--takeover")
	n.StartDaemon()
	l.Eventually("--takeover stands for the label", func() error { return n.Snapshot().Matching(flannelsState).Equal(nil) })
}

// After a reboot the tunnel is one that k3snet made, and flannel cannot make a
// second with the same VNI.
func TestRollbackOfANodeThatK3snetSetUp(t *testing.T) {
	t.Parallel()
	c := flannelCase{stack: lab.Dual}
	l := lab.New(t, lab.Options{Nodes: 2, Stack: c.stack, API: true, NoDaemon: true, Args: []string{"--flannel-opt=ipv6-masq"}})
	n, peer := l.Nodes[0], l.Nodes[1]
	peer.StartFlannel(c.flannel)
	l.Must(n.StartFlannel(c.flannel).Stop())
	published := l.API.GetNode(n.Name).Annotations
	n.Reboot()
	n.StartDaemon()
	n.WaitLog(takeoverKey + "=true")
	ask(n, "true", "true/done")
	checkMixedTraffic(l)
	if n.Link("k3snet.1") == nil {
		t.Fatal("there is no k3snet.1")
	}
	live := newLiveTraffic(l)
	for _, f := range l.Families() {
		live.connect(peer.Pod().Host, n.Pod().IP(f), lab.Port)
		live.ping(peer.Pod().Host, n.Pod().IP(f))
	}
	// Before Linux 6.2 a link has to go down to be renamed.
	peer.Sh("ip link add name old0 up type bridge")
	_, downToRename := peer.Try("ip", "link", "set", "dev", "old0", "name", "new0")
	t.Logf("renaming a link that is up: %v", downToRename)
	ask(n, "rollback", "rollback/released")
	l.WaitMesh()
	n.StartFlannel(c.flannel)
	ask(n, "rollback", "rollback/done")
	wantNone(n, "our state", ourState)
	wantSameIdentity(n, published)
	checkMixedTraffic(l)
	live.finish(downToRename != nil)
}

// flannel misses a Node that is deleted while it is down, and its route would
// beat ours once another node gets that podCIDR.
func TestTakeoverSweepsWhatFlannelForgot(t *testing.T) {
	t.Parallel()
	for _, c := range []flannelCase{flannelCases[0], flannelCases[4]} {
		t.Run(c.name, func(t *testing.T) {
			l := c.lab(t)
			n, gone := l.Nodes[0], l.Nodes[1]
			flanneld := n.StartFlannel(c.flannel)
			gone.StartFlannel(c.flannel)
			l.WaitMesh(n, gone)
			dead := addServedPod(n, "dead", 8080)
			dead.Destroy()
			l.Must(flanneld.Stop())
			gone.Remove()
			n.Sh("ip route add 10.99.0.0/24 via 192.168.77.1; ip route add 10.42.200.0/25 via 192.168.77.1")

			n.StartDaemon()
			ask(n, "true", "true/done")
			wantNone(n, "a way to a deleted node", `10\.42\.2\.0|192\.168\.77\.12`)
			if kept := n.Kernel().Matching(`^route (10.99.0.0/24|10.42.200.0/25) `); len(kept) != 2 {
				t.Errorf("of the operator's two routes there is only %v", kept)
			}
			l.Must(n.CNI(nil, func(ctx context.Context, cni *libcni.CNIConfig, conf *libcni.NetworkConfigList) error {
				return cni.GCNetworkList(ctx, conf, &libcni.GCArgs{})
			}))
			wantNone(n, "state of collected pods", flannelsPods+"|"+anyPods)
		})
	}
}

// migrate goes on to the next node only after this answer.
func TestTakeoverIsDoneOnlyOnceAPeerAnswers(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true})
	n, peer := l.Nodes[0], l.Nodes[1]
	peer.StartFlannel(lab.Flannel{})
	l.Must(n.StartFlannel(lab.Flannel{}).Stop())
	peer.Sh("iptables -A INPUT -p udp --dport 8472 -j DROP")
	n.StartDaemon()
	ask(n, "true", "true/working: no peer answers over IPv4; node n2: the node answers, but its vxlan tunnel does not")
	peer.Sh("iptables -F INPUT")
	ask(n, "true", "true/done")
}

// One daemon goes there and back and there again, and once changes its mind
// half-way. The fast path comes and goes with it.
func TestTakeoverAfterARollback(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true})
	n, peer := l.Nodes[0], l.Nodes[1]
	n.EnableFastPath()
	peer.StartFlannel(lab.Flannel{})
	flanneld := n.StartFlannel(lab.Flannel{})
	live := newLiveTraffic(l)
	live.ping(n.Pod().Host, peer.Pod().IP(lab.V4))
	live.connect(n.Pod().Host, peer.Pod().IP(lab.V4), lab.Port)
	n.StartDaemon()
	for round := range 2 {
		l.Must(flanneld.Stop())
		ask(n, "true", "true/done")
		if round == 0 {
			ask(n, "rollback", "rollback/released")
			ask(n, "true", "true/done")
			addServedPod(n, "ours", 8082)
		}
		wantNone(n, "flannel's state", flannelsState)
		checkMixedTraffic(l)
		l.Eventually("the fast path is on", func() error { _, err := n.FastPathMetric("pods"); return err })
		ask(n, "rollback", "rollback/released")
		flanneld = n.StartFlannel(lab.Flannel{})
		ask(n, "rollback", "rollback/done")
		wantNone(n, "our state", ourState)
		n.WaitNoFastPath()
	}
	live.finish(false)
	for _, p := range n.Pods() {
		p.Remove()
	}
	wantNone(n, "state of deleted pods", anyPods)
}
