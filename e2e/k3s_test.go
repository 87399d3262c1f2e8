package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// k3sArgs are the settings that the manual gives for k3s.
var k3sArgs = []string{"--cluster-cidr=" + lab.Dual.ClusterCIDR(), "--ipv6-masq", "--host-port-loopback"}

func k3sNodes(t *testing.T, api bool) (*lab.Lab, []*lab.K3s) {
	t.Helper()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: api, NoDaemon: true, Args: k3sArgs})
	return l, []*lab.K3s{{Node: l.Nodes[0], IPTables: l.OldIPTables()}, {Node: l.Nodes[1]}}
}

// wantK3sServes checks svclb on the first node, which leads to the second's pod, and the NetworkPolicy.
func wantK3sServes(l *lab.Lab, nodes []*lab.K3s) {
	l.T.Helper()
	for _, k := range nodes {
		k.SyncPolicy()
	}
	checkMixedTraffic(l)
	n, backend := nodes[0], nodes[1].Pod()
	answers := func(from *lab.Host, to netip.Addr, port int) {
		l.T.Helper()
		if reply, err := from.TCP(to, port); err != nil || reply.Server != backend.Name {
			l.T.Errorf("svclb at %s port %d: %+v, %v", to, port, reply, err)
		}
	}
	answers(n.Host, netip.MustParseAddr("127.0.0.1"), 80)
	for _, f := range l.Families() {
		answers(l.Outside, n.IP(f), 443)
		if _, err := n.Pod().TCP(backend.IP(f), lab.PolicyPort); err == nil {
			l.T.Errorf("%s: a flow passes that the policy denies", f)
		}
	}
}

// The steps are those of docs/migration.md. The nodes' InternalIPs are not on
// the default route's NIC, as with --node-ip, which k3s's flannel ignores.
func TestK3sMigrationAndRollback(t *testing.T) {
	t.Parallel()
	l, nodes := k3sNodes(t, true)
	n, far, flannel := nodes[0], l.AddFarNetwork(), &lab.Flannel{}
	for i, k := range nodes {
		internal := pair{"192.168.78.1#", "fd00:78::1#"}.on(i+1, lab.V4, lab.V6)
		k.Plug(far, "eth1", internal[0]+"/24", internal[1]+"/64")
		l.API.PatchNode(k.Name+"/status", map[string]any{"status": map[string]any{"addresses": []map[string]string{
			{"type": "InternalIP", "address": internal[0]}, {"type": "InternalIP", "address": internal[1]},
		}}})
		k.Start(flannel)
	}
	nodes[1].Pod().Serve(lab.PolicyPort)
	svclb := n.AddServiceLB(nodes[1].Pod())
	wantK3sServes(l, nodes)
	published := l.API.GetNode(n.Name).Annotations
	live := newLiveTraffic(l)
	for _, f := range l.Families() {
		live.ping(n.Pod().Host, nodes[1].Pod().IP(f))
		live.connect(n.Pod().Host, l.Outside.IP(f), lab.Port)
	}

	t.Log("the check finds what would drop out with k3s's directory")
	l.StartDaemons()
	for _, c := range []struct{ spoil, mend, want string }{
		{`echo '{"type": "multus"}' >00-multus.conf`, "rm 00-multus.conf", "pods start through " + lab.K3sConfDir + "/00-multus.conf"},
		{"sed -i s/portmap/linkerd-cni/ 10-*", "sed -i s/linkerd-cni/portmap/ 10-*",
			lab.K3sConfDir + `/10-flannel.conflist chains the plugin "linkerd-cni"`},
	} {
		n.Sh("cd %s; %s", lab.K3sConfDir, c.spoil)
		ask(n.Node, "check", "check/refused: "+c.want)
		n.Sh("cd %s; %s", lab.K3sConfDir, c.mend)
		ask(n.Node, "", "")
	}

	t.Log("takeover")
	for _, k := range nodes {
		ask(k.Node, "check", "check/done")
		k.Start(nil)
		ask(k.Node, "true", "true/done")
	}
	n.RestartDaemon()
	wantK3sServes(l, nodes)
	wantSameIdentity(n.Node, published)
	svclb.Remove()
	svclb = n.AddServiceLB(nodes[1].Pod())
	wantK3sServes(l, nodes)

	t.Log("rollback")
	for _, k := range nodes {
		k.Sh("cp /opt/cni/bin/k3snet %s/", lab.K3sBinDir)
		ask(k.Node, "rollback", "rollback/released")
		k.Start(flannel)
		ask(k.Node, "rollback", "rollback/done")
		// As when the policy controller restores a table that it saved before.
		k.Sh("iptables-nft -N K3SNET-FORWARD || true; iptables-nft -A FORWARD -j K3SNET-FORWARD || true")
		l.Eventually("our chain is gone for good", func() error {
			if left := k.Snapshot().Matching("K3SNET-FORWARD"); len(left) > 0 {
				return fmt.Errorf("%s", left)
			}
			return nil
		})
		ask(k.Node, "", "")
	}
	wantK3sServes(l, nodes)
	svclb.Remove()
	n.AddServiceLB(nodes[1].Pod())
	wantK3sServes(l, nodes)
	live.finish(false)
	wantNone(n.Node, "our state", ourState)
}

func TestK3sFreshInstallAndKillAll(t *testing.T) {
	t.Parallel()
	manual, err := os.ReadFile(filepath.Join(lab.Root(), "docs", "install.md"))
	cleanUp := regexp.MustCompile(`(?m)^sudo sh -c '(.*k3snet.*)'$`).FindSubmatch(manual)
	if cleanUp == nil {
		t.Fatalf("the manual has no clean-up: %v", err)
	}
	for _, mode := range []string{"nftables", "iptables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			l, nodes := k3sNodes(t, false)
			n := nodes[0]
			for _, k := range nodes {
				k.Args = append(k.Args, "--firewall-mode="+mode)
				k.Start(nil)
			}
			l.StartDaemons()
			nodes[1].Pod().Serve(lab.PolicyPort)
			n.AddServiceLB(nodes[1].Pod())
			wantK3sServes(l, nodes)

			t.Log("k3s starts again after its kill script")
			n.KillAll()
			n.Start(nil)
			n.StartDaemon()
			n.AddServiceLB(nodes[1].Pod())
			wantK3sServes(l, nodes)

			t.Log("the manual's line frees the ports, and the VNI for flannel")
			n.KillAll()
			n.Run("sh", "-c", string(cleanUp[1]))
			if left := n.Snapshot().Without(`^ipset|^file /opt/cni/bin/`).Matching(`(?i)k3snet|proto 107`); len(left) > 0 {
				t.Errorf("this is left:\n%s", left)
			}
			n.Serve(80)
			n.Sh("ip link add flannel.1 type vxlan id 1 dstport 8472")
			for _, f := range l.Families() {
				if reply, err := l.Outside.TCP(n.IP(f), 80); err != nil || reply.Server != n.Name {
					t.Errorf("port 80: %+v, %v", reply, err)
				}
			}
		})
	}
}
