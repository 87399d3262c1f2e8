package e2e

import (
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func wantUninstallRefused(n *lab.Node) {
	n.Lab.T.Helper()
	_, err := n.Command("uninstall", "--force", n.Lab.SourceFlag())
	n.Lab.Must(failsWith(err, "stop it first"))
}

func TestDaemonHoldsTheNodeWithoutItsRunDirectory(t *testing.T) {
	t.Parallel()
	for name, wantRefused := range map[string]func(*lab.Node){
		"daemon":    func(n *lab.Node) { wantSecondDaemonRefused(n, today) },
		"uninstall": wantUninstallRefused,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2})
			n1 := l.Nodes[0]
			l.WaitMesh()
			// The rival comes before the daemon has had a chance to notice.
			n1.Daemon.Paused(func() {
				n1.Sh("rm -r /run/k3snet")
				wantRefused(n1)
			})
			n1.WaitStatus(`"ready":true`)
			wantRefused(n1)
			l.CheckTraffic()
		})
	}
}

func TestRunDirectoryComesBack(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, Args: []string{"--firewall-mode=" + mode}})
			n1 := l.Nodes[0]
			l.WaitMesh()
			web := addLoadedPod(n1, 8080)
			traffic := newLiveTraffic(l)
			traffic.ping(l.Nodes[1].Pod().Host, web.IP(lab.V4))
			traffic.connect(l.Outside, n1.IP(lab.V4), web.port)
			nodeFile := func() lab.Snapshot { return n1.Files().Matching(`^file /run/k3snet/node\.json `) }
			before := nodeFile()

			n1.Daemon.Paused(func() { n1.Sh("rm -r /run/k3snet") })
			l.Eventually("node.json is back", func() error { return nodeFile().Equal(before) })
			l.Must(web.answersOutside())
			l.Eventually("status answers", func() error {
				_, err := n1.Command("status")
				return err
			})

			fresh := addLoadedPod(n1, 8081)
			waitAtRest(n1)
			fresh.wantWhole()
			l.Must(web.answersOutside())
			l.Must(web.shaping().Equal(web.qdiscs))
			traffic.finish(false)
			web.removeCleanly()
			l.CheckTraffic()
		})
	}
}
