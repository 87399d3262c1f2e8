package e2e

import (
	"errors"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestTakeoverRefusesPodsThatItCannotAdopt(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, API: true, NoDaemon: true})
	n := l.Nodes[0]
	n.StartFlannel(lab.Flannel{})
	n.Pod()
	n.StartDaemon()
	const dir = "/etc/cni/net.d"
	for _, c := range []struct{ spoil, mend, want string }{
		{"ip link add cali1 up type veth peer far; ip route add 10.42.1.77 dev cali1", "ip link del cali1", "10.42.1.77/32 is reached over cali1"},
		{"ip link add br7 up type bridge; ip route add 10.42.1.0/25 dev br7", "ip link del br7", "the pods are on bridge br7"},
		{"cd /var/lib/cni/networks; mkdir k8s; touch k8s/10.42.1.77", "rm -r /var/lib/cni/networks/k8s", "10.42.1.77 is leased in"},
		{`echo '{"type": "multus"}' >` + dir + "/00-multus.conf", "rm " + dir + "/00-multus.conf", "the runtime would go on using " + dir + "/00-multus.conf"},
		{"sed -i s/portmap/istio-cni/ " + lab.FlannelConflist, "sed -i s/istio-cni/portmap/ " + lab.FlannelConflist, lab.FlannelConflist + ` chains the plugin "istio-cni"`},
		{"chown 1000 " + dir, "chown 0 " + dir, "the daemon cannot write to " + dir},
	} {
		n.Sh("%s", c.spoil)
		ask(n, "check", "check/refused: "+c.want)
		n.Sh("%s", c.mend)
		ask(n, "", "")
	}
	ask(n, "check", "check/done")
}

// On a new node our pod may start before flannel's.
func TestNewNodeInAFlannelCluster(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true})
	peer, n := l.Nodes[0], l.Nodes[1]
	peer.StartFlannel(lab.Flannel{Backend: hostGW})
	before := n.Snapshot()
	n.StartDaemon()
	n.WaitLog("set backend: host-gw")
	l.Must(n.Snapshot().Equal(before))

	n.RestartDaemon("--backend=host-gw")
	checkMixedTraffic(l)
}

func TestSavedRulesOfFlannelDoNotHoldANode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, API: true})
	n := l.Nodes[0]
	n.Reboot()
	n.Sh("iptables -N FLANNEL-FWD")
	n.StartDaemon()
	n.AddPod("a")

	// Its device does, and then the kubelet has to hear why no pod starts.
	n.Reboot()
	n.Sh("ip link add flannel.1 type vxlan id 1 dstport 8472")
	n.LaunchDaemon()
	l.Eventually("the plugin knows why", func() error {
		if text, _ := n.Try("cat", "/run/k3snet/node.json"); !strings.Contains(text, "this node is flannel's") {
			return errors.New(text)
		}
		return nil
	})
	if n.Ready() == nil {
		t.Error("the daemon is ready")
	}
}
