package e2e

import (
	"fmt"
	"net/http"
	"net/netip"
	"testing"
	"time"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/types"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// separateUplinkLab has nodes that reach each other over vpn0, so that one can
// lose its uplink and keep the API. The Node "elder" is older than they are, and
// has no range yet.
func separateUplinkLab(t *testing.T) *lab.Lab {
	l := lab.New(t, lab.Options{API: true, NoDaemon: true, Args: []string{"--iface=vpn0"}})
	elder := phantom("elder", "", "172.20.0.150")
	elder.Spec.PodCIDRs = nil
	l.API.CreateNode(elder)
	// A Node's age is kept in whole seconds.
	time.Sleep(time.Until(l.API.GetNode(elder.Name).CreationTimestamp.Add(time.Second)))
	vpn := l.AddNetwork("vpn", "172.20.0.1/24")
	for _, address := range []string{"172.20.0.11/24", "172.20.0.12/24"} {
		l.AddNode(lab.NodeOptions{}).Plug(vpn, "vpn0", address)
	}
	l.StartDaemons()
	l.WaitMesh()
	return l
}

func loseUplink(n *lab.Node) (restore func()) {
	address := n.Sh("ip -o -4 addr show dev vpn0 | awk '{ printf $4 }'")
	n.Sh("ip addr flush dev vpn0")
	return func() { n.Sh("ip addr add %s dev vpn0", address) }
}

// refusePatches gives the daemon, from its next start, only the right to read Nodes.
func refusePatches(n *lab.Node) (allow func()) {
	const rbac = "/apis/rbac.authorization.k8s.io/v1/"
	api := n.Lab.API
	bind := func(role string) {
		api.Request(http.MethodPost, rbac+"clusterrolebindings", fmt.Sprintf(`{"metadata": {"name": "nobody-%s"},
			"roleRef": {"kind": "ClusterRole", "name": %[1]q}, "subjects": [{"kind": "User", "name": "nobody"}]}`, role), nil)
	}
	api.Request(http.MethodPost, rbac+"clusterroles", `{"metadata": {"name": "reader"},
		"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]}]}`, nil)
	bind("reader")
	n.Bare, n.Args = true, append(n.Args, "--kubeconfig="+api.Kubeconfig("nobody"))
	return func() { bind("lab-k3snet") }
}

func waitUnready(n *lab.Node, condition string) {
	n.Lab.T.Helper()
	n.Lab.Eventually(n.Name+" fails "+condition, func() error { return failsWith(n.Ready(), condition+": ") })
}

// wantNoPodStarts wants ADD refused for longer than the daemon takes to poll.
func wantNoPodStarts(t *testing.T, n *lab.Node) {
	t.Helper()
	l := n.Lab
	l.Eventually("node.json holds pods back", func() error { return wantPodsHeld(n) })
	l.Consistently(3*time.Second, "node.json holds pods back", func() error { return wantPodsHeld(n) })
	impatient, err := libcni.NetworkConfFromBytes([]byte(
		`{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [{"type": "k3snet", "daemonWaitSeconds": 0}]}`))
	l.Must(err)
	gateways := func() lab.Snapshot { return n.Kernel().Matching(`^addr cni0 `) }
	before, pod := gateways(), n.NewPod("refused")
	pod.Conf = impatient
	wantCNIError(t, pod.Add(), types.ErrTryAgainLater, "not ready")
	l.Must(gateways().Equal(before))
	pod.Remove()
}

// wantPodStarts wants a new pod in the node's present range, which the peer reaches.
func wantPodStarts(n, peer *lab.Node) {
	l := n.Lab
	l.T.Helper()
	n.WaitReady()
	pod := n.AddPod("fresh")
	if !n.PodCIDR(lab.V4).Contains(pod.IP(lab.V4)) {
		l.T.Fatalf("the pod has %s, and the node %s", pod.Addrs, n.PodCIDRs)
	}
	peer.Pod().WaitReach(pod.IP(lab.V4))
	l.Must(pod.SeenAs(peer.Pod().IP(lab.V4), pod.IP(lab.V4)))
}

func TestNoPodStartsInARangeThatWentWhileTheDaemonWasDown(t *testing.T) {
	t.Parallel()
	for condition, hinder := range map[string]func(*lab.Node) func(){"Published": refusePatches, "Uplink": loseUplink} {
		t.Run("without"+condition, func(t *testing.T) {
			t.Parallel()
			l := separateUplinkLab(t)
			n1, n2 := l.Nodes[0], l.Nodes[1]
			n1.StopDaemon()
			n1.Unregister()
			n1.PodCIDRs = []netip.Prefix{netip.MustParsePrefix("10.42.7.0/24")}
			n1.Register()
			mend := hinder(n1)

			n1.LaunchDaemon()
			waitUnready(n1, condition)
			wantNoPodStarts(t, n1)

			mend()
			wantPodStarts(n1, n2)
			l.Must(n1.Kernel().Matching(`^addr cni0 inet 10\.42\.1\.`).Equal(nil))
		})
	}
}

func giveRangeToElder(n *lab.Node) {
	n.Lab.API.PatchNode("elder", keys{"spec": keys{"podCIDR": n.PodCIDRs[0], "podCIDRs": n.PodCIDRs}})
}

func TestNoPodStartsInAContestedRangeWithNoUplink(t *testing.T) {
	t.Parallel()
	for name, loseBoth := range map[string]func(*testing.T, *lab.Node) (restoreUplink func()){
		"running": func(t *testing.T, n *lab.Node) func() {
			giveRangeToElder(n)
			wantNoPodStarts(t, n)
			return loseUplink(n)
		},
		"starting": func(_ *testing.T, n *lab.Node) func() {
			n.StopDaemon()
			giveRangeToElder(n)
			restore := loseUplink(n)
			n.LaunchDaemon()
			return restore
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := separateUplinkLab(t)
			n1, n2 := l.Nodes[0], l.Nodes[1]
			restoreUplink := loseBoth(t, n1)
			waitUnready(n1, "Uplink")
			wantNoPodStarts(t, n1)
			l.Must(failsWith(n1.Ready(), "node elder"))

			restoreUplink()
			wantNoPodStarts(t, n1)
			l.API.DeleteNode("elder")
			wantPodStarts(n1, n2)
		})
	}
}
