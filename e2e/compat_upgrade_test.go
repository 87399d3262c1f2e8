package e2e

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// today stands for the code under test, where a release could stand.
var today *lab.Release

func eachRelease(t *testing.T, f func(*testing.T, *lab.Release)) {
	t.Parallel()
	for _, release := range lab.Releases(t) {
		t.Run(release.Name, func(t *testing.T) { f(t, release) })
	}
}

// versionCase is a set-up that the tests run on both a release and today's code.
type versionCase struct {
	name     string
	args     []string
	fastPath bool
}

var versionCases = []versionCase{
	{name: "nftables", args: []string{"--firewall-mode=nftables", "--ip-blackhole-route", "--hairpin-mode=promiscuous-bridge"}},
	{name: "iptables", args: []string{"--firewall-mode=iptables"}},
	{name: "wireguard", args: []string{"--backend=wireguard"}},
	{name: "fast-path", args: []string{"--big-tcp"}, fastPath: true},
}

// lab has two dual-stack nodes with nothing of k3snet's on them yet.
func (c versionCase) lab(t *testing.T) *lab.Lab {
	args := slices.Concat(c.args, []string{"--cluster-cidr=" + lab.Dual.ClusterCIDR(), "--ipv6-masq"})
	return lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, Args: args, NoDaemon: true, NoPlugin: true})
}

func (c versionCase) install(l *lab.Lab, version *lab.Release) {
	l.T.Helper()
	for _, n := range l.Nodes {
		n.Release = version
		n.InstallPlugin(version.Binary(l.T, "k3snet"))
		if c.fastPath {
			n.EnableFastPath()
			n.Caps = append(n.Caps, unix.CAP_SYS_ADMIN) // as the first release's chart does
		}
	}
	l.StartDaemons()
	l.WaitMesh()
}

func TestUpgradeFromRelease(t *testing.T) {
	eachRelease(t, func(t *testing.T, release *lab.Release) {
		for _, c := range versionCases {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				upgradeUnderPods(t, c, release)
			})
		}
	})
}

// upgradeUnderPods takes n1 through every mix of versions. n2 stays on the release.
func upgradeUnderPods(t *testing.T, c versionCase, release *lab.Release) {
	l := c.lab(t)
	n1, n2 := l.Nodes[0], l.Nodes[1]
	bare := map[*lab.Node]lab.Snapshot{}
	for _, n := range l.Nodes {
		// The built-in chains are not k3snet's to remove, so they exist beforehand.
		n.Sh(`for c in iptables-nft ip6tables-nft; do
			for t in raw mangle nat filter; do for h in PREROUTING INPUT FORWARD OUTPUT POSTROUTING; do
				$c -t $t -P $h ACCEPT 2>/dev/null || true
			done; done
			$c -P FORWARD DROP
		done; iptables-legacy -P FORWARD DROP`)
		bare[n] = stateToUninstall(n)
	}
	c.install(l, release)
	addLoadedPod(n2, 8080)
	resident, passing := addLoadedPod(n1, 8080), addLoadedPod(n1, 8081)
	published, key := l.API.GetNode(n1.Name).Annotations, n1.Files().Matching(wireGuardKeyFile)

	traffic := newLiveTraffic(l)
	for _, f := range l.Families() {
		traffic.ping(n2.Pod().Host, resident.IP(f))
		traffic.ping(resident.Host, l.Outside.IP(f))
		traffic.connect(n2.Pod().Host, resident.IP(f), lab.Port)
		traffic.connect(resident.Host, l.Outside.IP(f), lab.Port)
		traffic.connect(l.Outside, n1.IP(f), resident.port)
	}

	// The plugin changes at each step, so the other version deletes each passing pod.
	for i, step := range []struct {
		name           string
		daemon, plugin *lab.Release
	}{
		{"the new plugin beside the released daemon", release, today},
		{"the released plugin beside the new daemon", today, release},
		{"the new plugin beside the new daemon", today, today},
		{"back to the release", release, release},
	} {
		t.Log(step.name)
		n1.InstallPlugin(step.plugin.Binary(t, "k3snet"))
		if n1.Release != step.daemon {
			n1.Release = step.daemon
			n1.RestartDaemon()
		}
		wantSecondDaemonRefused(n1, release)
		wantSecondDaemonRefused(n1, today)
		l.WaitMesh()
		added := addLoadedPod(n1, 8082+i)
		passing.wantWhole()
		passing.removeCleanly()
		passing = added
		waitAtRest(n1)
		resident.wantWhole()
		passing.wantWhole()
		l.CheckTraffic()
		wantSameIdentity(n1, flannelAnnotations(published))
		l.Must(n1.Files().Matching(wireGuardKeyFile).Equal(key))
		if c.fastPath {
			n1.WaitFastPath(2) // CheckTraffic's; the others are shaped
		}
	}
	// WireGuard in userspace stops with the daemon.
	status, err := n1.Status()
	l.Must(err)
	traffic.finish(strings.Contains(status, `"userspace":true`))

	// One daemon ends in good order, and the other leaves all that it had.
	n1.StopDaemon()
	n2.KillDaemon()
	for _, n := range l.Nodes {
		n.Release = today
		_, err := n.Command("uninstall", "--force", l.SourceFlag())
		l.Must(err)
		l.Eventually(n.Name+" is as before the release", func() error { return stateToUninstall(n).Equal(bare[n]) })
		if left := l.API.GetNode(n.Name).Annotations; len(left) > 0 {
			t.Errorf("the Node %s keeps %v", n.Name, left)
		}
	}
}

// wantSecondDaemonRefused starts one with no ports, so that only the node's lock can stop it.
func wantSecondDaemonRefused(n *lab.Node, version *lab.Release) {
	l := n.Lab
	l.T.Helper()
	args := []string{version.Binary(l.T, "k3snet-daemon"), l.SourceFlag(), "--health-port=0", "--metrics-port=0"}
	second := n.Start(lab.Cmd{Args: append(args, n.Args...)})
	if err := second.Wait(); err == nil || !strings.Contains(second.Log(), "a k3snet daemon is running") {
		l.T.Fatalf("a second daemon was not refused: %v\n%s", err, second.Log())
	}
}

// stateToUninstall leaves out forwarding, which stays on, and what goes with it.
func stateToUninstall(n *lab.Node) lab.Snapshot {
	n.Lab.T.Helper()
	state := n.Snapshot().Without(`^sysctl .*(forward|accept_ra)|^route multicast`)
	return append(state, "conntrack "+n.Sysctl(beLiberal)+" "+n.Sysctl(ignoreRST))
}

// flannelAnnotations leaves out k3snet's own, to which a later version may add.
func flannelAnnotations(all map[string]string) map[string]string {
	some := map[string]string{}
	for key, value := range all {
		if strings.HasPrefix(key, flannelPrefix) {
			some[key] = value
		}
	}
	return some
}

// loadedPod has a TCP and a UDP host port, and shaping in both directions.
type loadedPod struct {
	*lab.Pod
	port   int
	qdiscs lab.Snapshot
}

func addLoadedPod(n *lab.Node, port int) loadedPod {
	n.Lab.T.Helper()
	p := loadedPod{Pod: n.NewPod(fmt.Sprint("port", port)), port: port}
	p.Runtime.CapabilityArgs = loaded(port)
	n.Lab.Must(p.Add())
	if p.qdiscs = p.shaping(); len(p.qdiscs) < 2 {
		n.Lab.T.Fatalf("%s is not shaped in both directions:\n%s", p.Name, p.qdiscs)
	}
	return p
}

// linkHash is what the names of the pod's veth and ifb have in common.
func (p loadedPod) linkHash() string { return strings.TrimPrefix(hostVeth(p.Pod), "veth") }

func (p loadedPod) shaping() lab.Snapshot {
	return p.Node.Kernel().Matching(`^qdisc .*` + p.linkHash())
}

// answersOutside returns nil if the host ports work in every family.
func (p loadedPod) answersOutside() error {
	l := p.Lab
	for _, f := range l.Families() {
		if err := answers(l.Outside, p.Node.IP(f), p.port, p.Pod, l.Outside.IP(f)); err != nil {
			return err
		}
	}
	return nil
}

func (p loadedPod) wantWhole() {
	l := p.Lab
	l.T.Helper()
	l.Must(p.Check())
	l.Must(p.answersOutside())
	l.Must(p.shaping().Equal(p.qdiscs))
}

// removeCleanly wants no trace of the pod by the time that DEL returns.
func (p loadedPod) removeCleanly() {
	l, n := p.Lab, p.Node
	l.T.Helper()
	traces := []string{p.linkHash(), p.Runtime.ContainerID}
	for _, a := range p.Addrs {
		traces = append(traces, regexp.QuoteMeta(a.Addr().String())+`\b`)
	}
	l.Must(p.Del())
	l.Must(n.Snapshot().Matching(strings.Join(traces, "|")).Without(`last_reserved_ip`).Equal(nil))
	p.Destroy()
}

// waitAtRest waits until the daemon repairs nothing and the node stays the
// same, for longer than the daemon takes to poll. A rule that is written again
// gets a new handle.
func waitAtRest(n *lab.Node) {
	n.Lab.T.Helper()
	state := func() lab.Snapshot {
		return append(n.Snapshot(), fmt.Sprint("repairs ", metricSum(n, "k3snet_repairs_total")),
			"handles "+n.Sh("nft -a list ruleset 2>/dev/null | grep -o 'handle [0-9]*' | xargs"))
	}
	n.Lab.Eventually(n.Name+" comes to rest", func() error {
		before := state()
		time.Sleep(2500 * time.Millisecond)
		return state().Equal(before)
	})
}
