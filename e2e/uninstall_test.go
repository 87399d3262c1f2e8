package e2e

import (
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestUninstallNeedsNoState(t *testing.T) {
	t.Parallel()
	cidr := "--cluster-cidr=" + lab.Dual.ClusterCIDR()
	for name, args := range map[string][]string{
		"vxlan":     {cidr, "--ip-blackhole-route", "--hairpin-mode=promiscuous-bridge"},
		"host-gw":   {"--backend=host-gw", "--firewall-mode=iptables"},
		"wireguard": {cidr, "--backend=wireguard"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.DualOnIPv4, API: true, Args: args, NoDaemon: true, NoPlugin: true})
			n1 := l.Nodes[0]
			n1.Sh(`iptables-legacy -P FORWARD DROP; ip route add 172.31.0.0/16 via 192.168.77.1
				for t in raw mangle nat filter; do for c in iptables-nft ip6tables-nft; do
					$c -t $t -P OUTPUT ACCEPT; for h in PREROUTING INPUT FORWARD POSTROUTING; do $c -t $t -P $h ACCEPT 2>/dev/null || true; done
				done; done`)
			// Forwarding stays on, and with it the setting that goes with it.
			state := func() lab.Snapshot { return n1.Snapshot().Without(`^sysctl .*(forward|accept_ra)|^route multicast`) }
			before := state()
			for _, n := range l.Nodes {
				n.InstallPlugin(lab.Binary(t, "k3snet"))
			}
			l.StartDaemons()
			l.WaitMesh()
			pod := n1.NewPod("ports")
			pod.Runtime.CapabilityArgs = map[string]any{
				"portMappings": []map[string]any{{"hostPort": 8080, "containerPort": lab.Port, "protocol": "tcp"}},
				"bandwidth":    map[string]any{"egressRate": 1e7, "ingressRate": 1e7},
			}
			l.Must(pod.Add())

			uninstall := func(flags ...string) (lab.Result, error) {
				return n1.Command(append([]string{"uninstall", l.SourceFlag()}, flags...)...)
			}
			_, err := uninstall("--force")
			l.Must(failsWith(err, "stop it first"))
			n1.KillDaemon()
			installed := state()
			_, err = uninstall()
			l.Must(failsWith(err, "2 pods are running"))
			n1.WriteFile("/etc/cni/net.d/00-other.conf", `{"type": "other"}`)
			_, err = uninstall()
			l.Must(failsWith(err, "2 pods are running"))
			n1.Sh("rm /etc/cni/net.d/00-other.conf")
			dry, err := uninstall("--dry-run")
			l.Must(err)
			l.Must(state().Equal(installed))

			n1.Sh("rm -r /run/k3snet")
			done, err := uninstall("--force")
			l.Must(err)
			l.Eventually("the node is as before", func() error { return state().Equal(before) })
			if object := l.API.GetNode(n1.Name); len(object.Annotations) > 0 || networkAvailable(object) {
				t.Errorf("the Node keeps %v and %v", object.Annotations, object.Status.Conditions)
			}
			if !strings.Contains(dry.Stdout, "would remove file /etc/cni/net.d/05-k3snet.conflist") || !strings.Contains(done.Stdout, "forwarding stays on") {
				t.Errorf("dry run:\n%s\nreal run:\n%s", dry.Stdout, done.Stdout)
			}
			if again, err := uninstall(); err != nil || !strings.Contains(again.Stdout, "Nothing of k3snet's") {
				t.Errorf("a second run: %s, %v", again.Stdout, err)
			}
		})
	}
}
