package e2e

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// relaunch starts the daemon anew with other arguments, and does not wait for it.
func relaunch(n *lab.Node, args ...string) {
	n.StopDaemon()
	n.Args = args
	n.LaunchDaemon()
}

func waitHeld(n *lab.Node, why string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" holds the rollout up", func() error {
		err := n.Ready()
		if err == nil {
			n.Lab.T.Fatalf("%s is ready with %v", n.Name, n.Args)
		}
		return errors.Join(failsWith(err, "Rollout: since the settings or the version changed"), failsWith(err, why))
	})
}

func waitNoted(n *lab.Node, text string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" has noted "+text, func() error {
		_, err := n.Try("grep", "-rF", text, "/var/lib/k3snet")
		return err
	})
}

func TestRolloutStopsItself(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 4, API: true, CheckRollouts: true})
	n1, n2, n3, dead := l.Nodes[0], l.Nodes[1], l.Nodes[2], l.Nodes[3]
	l.WaitMesh()
	waitNoted(n1, `","reached":true`) // and no peer as failing
	dead.KillDaemon()
	l.Router.Sh("ip link set %s nomaster", dead.SwitchPort())

	relaunch(n1, "--vxlan-port=4789")
	waitHeld(n1, "2 of the 2 peers that answer; node n2: its VXLAN port 8472 disagrees")
	if said := fmt.Sprint(healthz(n1)); strings.Contains(said, "delete") || !strings.Contains(said, "has not been updated yet") {
		t.Errorf("the advice on peers that are not updated yet: %s", said)
	}
	l.Must(n1.AddPod("new").Ping(n1.Pod().IP(lab.V4)))
	relaunch(n1, n1.Args...)
	waitHeld(n1, "disagrees") // a restart is no way through
	n1.RestartDaemon("--vxlan-port=8472")

	// With this, all peers seem to run no daemon.
	relaunch(n1, "--kube-annotation-prefix=example.org")
	waitHeld(n1, "reaches the pods of no peer; node n2 answers at 192.168.77.12")
	n1.RestartDaemon("--vxlan-port=8472")

	n1.Sh("iptables-nft -P FORWARD DROP")
	relaunch(n1, "--iptables-forward-rules=false")
	waitHeld(n1, "the policy of chain FORWARD of table ip filter (nft) drops")
	n1.RestartDaemon("--iptables-forward-rules=false", "--skip-rollout-check")

	// All at once. The dead node keeps the old port.
	for _, n := range []*lab.Node{n1, n2, n3} {
		relaunch(n, "--vxlan-port=4789")
	}
	for _, n := range []*lab.Node{n1, n2, n3} {
		n.WaitReady()
	}
	l.WaitMesh(n1, n2, n3)

	// A peer that failed before the change is not its fault.
	n3.NFT("table inet wall { chain in { type filter hook input priority 0; udp dport 4789 drop; }; }")
	waitPeer(n1, n3.Name, "blocked", "UDP port 4789")
	waitNoted(n1, "n3")
	n1.RestartDaemon("--vxlan-port=4789", "--vxlan-conntrack")
}

// A host may come back from a reboot with no daemon, while the others come back with a new version.
func TestRolloutGoesOnAfterAReboot(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3, API: true, CheckRollouts: true})
	n1, idle := l.Nodes[0], l.Nodes[2]
	l.WaitMesh()
	waitNoted(n1, `","reached":true`)
	n1.Reboot()
	idle.Reboot()
	n1.Args = []string{"--vxlan-conntrack"}
	n1.StartDaemon()
	waitPeer(n1, idle.Name, "blocked", "")
}

func TestRolloutGoesOnBesideAStaleNodeFromRelease(t *testing.T) {
	t.Parallel()
	for _, release := range lab.Releases(t) {
		l := lab.New(t, lab.Options{Nodes: 1, API: true, NoDaemon: true, CheckRollouts: true})
		n1 := l.Nodes[0]
		n1.Release = release
		n1.StartDaemon()
		l.API.CreateNode(phantom("old-name", "10.42.101.0/24", n1.IP(lab.V4).String()))
		n1.Release = nil
		n1.RestartDaemon()
		waitPeer(n1, "old-name", "skipped", "this node's address")
	}
}

func TestRolloutStopsItselfFromRelease(t *testing.T) {
	t.Parallel()
	for _, release := range lab.Releases(t) {
		l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, CheckRollouts: true})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		n1.Release, n2.Release = release, release
		l.StartDaemons()
		l.WaitMesh()
		n1.Release = nil
		relaunch(n1, "--vxlan-port=4789")
		waitHeld(n1, "node n2: the node answers, but its vxlan tunnel does not")
		n1.RestartDaemon("--vxlan-port=8472")
		l.WaitMesh()
	}
}

const blockWireGuard = "table inet wall { chain in { type filter hook input priority 0; udp dport 51820 drop; }; }"

func TestPairMovesToWireGuardAfterAHandshake(t *testing.T) {
	t.Parallel()
	l := changeLab(t, caseVXLAN)
	n1, n2 := l.Nodes[0], l.Nodes[1]
	l.WaitMesh()
	n2.NFT(blockWireGuard)
	args := append(casePreferred.args(lab.Dual), "--wireguard-keepalive=0s")
	for _, n := range l.Nodes {
		n.RestartDaemon(args...)
	}
	waitUnhealthy(n1, "Encryption: WireGuard's handshake fails with 1 of 1 peers, such as node n2")
	l.Must(bothRouteBy(n1, n2, byVXLAN)())
	l.WaitMesh()

	n2.Sh("nft delete table inet wall")
	l.Eventually("both have moved", bothRouteBy(n1, n2, byWireGuard))
	l.WaitMesh()
	waitHolds(n1, "Encryption")

	// A fault does not put the pair back in clear.
	n2.NFT(blockWireGuard)
	waitPeer(n1, n2.Name, "blocked", "UDP port 51820")
	l.Must(bothRouteBy(n1, n2, byWireGuard)())

	// Nor does the loss of the device, as at a reboot.
	waitNoted(n1, `"keys":["`)
	n1.StopDaemon()
	n1.Sh("ip link del k3snet-wg || true")
	n1.StartDaemon()
	l.Must(bothRouteBy(n1, n2, byWireGuard)())
}

// The release moves at once, so its peer must too.
func TestPairMovesToWireGuardWithPeerOfRelease(t *testing.T) {
	t.Parallel()
	for _, release := range lab.Releases(t) {
		l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true, Args: casePreferred.args(lab.IPv4)})
		n1, n2 := l.Nodes[0], l.Nodes[1]
		n2.Release = release
		n2.NFT(blockWireGuard)
		l.StartDaemons()
		l.Eventually("both agree", bothRouteBy(n1, n2, byWireGuard))
		n2.Sh("nft delete table inet wall")
		l.WaitMesh()
	}
}

// checkBadUpgradeStops takes the preshared key away from a release that has one, with a pod on each of three nodes.
func checkBadUpgradeStops(c *lab.Cluster, namespace, release string, pods ...*lab.KubePod) {
	helm := func(args ...string) error {
		_, err := c.Helm(namespace, args...)
		return err
	}
	daemons := func() []string {
		return strings.Fields(c.Kubectl("get", "pods", "-n", namespace, "-l", "app.kubernetes.io/name=k3snet", "-o", "name"))
	}
	for _, p := range pods {
		p.Wait()
		c.Eventually(p.Node.Name+" has noted that all peers answer", func() error {
			_, err := p.Node.Try("sh", "-c", "grep -v failing /var/lib/k3snet/proven.json")
			return errors.Join(err, healthz(p.Node))
		})
	}
	before := daemons()
	upgrade := []string{"upgrade", release, lab.Root() + "/conf/chart", "--reuse-values", "--set=wireguard.pskSecret="}
	c.Must(failsWith(helm(append(upgrade, "--wait", "--timeout=15s")...), "UPGRADE FAILED"))
	var first int
	c.Eventually("a daemon holds the rollout up", func() error {
		first = slices.IndexFunc(pods, func(p *lab.KubePod) bool {
			why, _ := p.Node.Get("http://127.0.0.1:9477/readyz")
			return strings.Contains(why, "cannot reach the pods of 2 of the 2 peers")
		})
		if first < 0 {
			return errors.New("none does")
		}
		return nil
	})
	others := slices.Delete(slices.Clone(pods), first, first+1)
	others[0].WaitReach(others[1].IP(lab.V4))
	c.Must(pods[first].Unreachable(others[0].IP(lab.V4)))
	if kept := slices.DeleteFunc(daemons(), func(name string) bool { return !slices.Contains(before, name) }); len(kept) != len(others) {
		c.T.Errorf("of the daemons %v, the upgrade has left %v", before, kept)
	}

	c.Must(helm("rollback", release))
	c.WaitRollout(namespace, "k3snet")
	pods[first].WaitReach(others[0].IP(lab.V4), others[1].IP(lab.V4))
}
