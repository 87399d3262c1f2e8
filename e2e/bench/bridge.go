package main

import (
	"fmt"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// benchBridge runs one conflist through both plugins.
func benchBridge(b *bench) {
	l := lab.New(b, lab.Options{NoDaemon: true, Unlisted: true})
	for _, c := range []struct {
		name   string
		ipMasq bool
		count  int
	}{{"with host-local", false, b.size(60, 3)}, {"with host-local and ipMasq", true, b.size(15, 2)}} {
		var pods [][]*lab.Pod
		for _, kind := range []string{"k3snet", "bridge"} {
			n := l.AddNode(lab.NodeOptions{NoDaemon: true, Unlisted: true})
			n.InstallPlugin(lab.ReferencePlugin(l.T, "bridge"), lab.ReferencePlugin(l.T, "host-local"))
			n.WriteFile("/etc/cni/net.d/10-bridge.conflist", fmt.Sprintf(`{"name": "net", "cniVersion": "1.0.0", "plugins": [
				{"type": %q, "isGateway": true, "hairpinMode": true, "ipMasq": %t,
				"ipam": {"type": "host-local", "subnet": "10.88.0.0/16", "routes": [{"dst": "0.0.0.0/0"}]}}]}`, kind, c.ipMasq))
			n.Pod() // the first one makes the bridge
			pods = append(pods, newPods(n, c.count))
		}
		add, del := b.inTurn(c.name, pods)
		b.row("ADD "+c.name, "ms", faster, 2).samples = [columns][]float64{add[ours], add[theirs]}
		b.row("DEL "+c.name, "ms", faster, 0).samples = [columns][]float64{del[ours], del[theirs]}
	}
}
