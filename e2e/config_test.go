package e2e

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const configHeader = "apiVersion: k3snet.io/v1alpha1\nkind: DaemonConfiguration\n"

func renameHost(n *lab.Node) {
	n.Must(func() error { return unix.Sethostname([]byte("not-" + n.Name)) })
}

// wantRefusal runs a daemon that must end with one of its messages holding
// text, and must leave the node as it was.
func wantRefusal(n *lab.Node, code int, text string, args ...string) {
	l := n.Lab
	l.T.Helper()
	before := n.Snapshot()
	got, _ := n.Command(args...)
	if got.Code != code || !strings.Contains(got.Stderr, text) {
		l.T.Errorf("%q: exit %d, want %d and %q in:\n%s", args, got.Code, code, text, got.Stderr)
	}
	if err := n.Snapshot().Equal(before); err != nil {
		l.T.Errorf("%q changed the node: %v", args, err)
	}
}

func TestConfigOfFlannelsDaemonSet(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{API: true})
	// As in flannel's manifest, the Node is found through the daemon's Pod.
	l.API.Request("POST", "/api/v1/namespaces", `{"metadata": {"name": "kube-flannel"}}`, nil)
	l.API.Request("POST", "/api/v1/namespaces/kube-flannel/serviceaccounts", `{"metadata": {"name": "default"}}`, nil)
	l.API.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterroles", `{"metadata": {"name": "flannel"}, "rules": [
		{"apiGroups": [""], "resources": ["pods"], "verbs": ["get"]},
		{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},
		{"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["patch"]}]}`, nil)
	l.API.Request("POST", "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings", `{"metadata": {"name": "flannel"},
		"subjects": [{"kind": "User", "name": "flannel"}], "roleRef": {"kind": "ClusterRole", "name": "flannel"}}`, nil)
	ca, err := os.ReadFile(l.API.CertFile)
	l.Must(err)

	for i := range 2 {
		n := l.AddNode(lab.NodeOptions{NoDaemon: true, PodCIDRs: []string{fmt.Sprintf("10.244.%d.0/24", i)}})
		renameHost(n)
		pod := "kube-flannel-ds-" + n.Name
		l.Eventually("the Pod is admitted", func() error {
			return l.API.TryRequest("POST", "/api/v1/namespaces/kube-flannel/pods", fmt.Sprintf(
				`{"metadata": {"name": %q}, "spec": {"nodeName": %q, "containers": [{"name": "c", "image": "i"}]}}`, pod, n.Name), nil)
		})
		n.WriteFile("/run/secrets/kubernetes.io/serviceaccount/token", "flannel")
		n.WriteFile("/run/secrets/kubernetes.io/serviceaccount/ca.crt", string(ca))
		n.WriteFile("/etc/kube-flannel/net-conf.json", `{"Network": "10.244.0.0/16", "EnableNFTables": false, "Backend": {"Type": "vxlan"}}`)
		n.Bare, n.Args = true, []string{"--ip-masq", "--kube-subnet-mgr", "--healthz-port=8081"}
		n.Env = []string{
			"POD_NAME=" + pod, "POD_NAMESPACE=kube-flannel", "EVENT_QUEUE_DEPTH=5000", "CONT_WHEN_CACHE_NOT_READY=false",
			"KUBERNETES_SERVICE_HOST=" + l.API.IP(lab.V4).String(), "KUBERNETES_SERVICE_PORT=6443",
		}
		n.LaunchDaemon()
	}
	for _, n := range l.Nodes {
		// The kubelet probes the node's address, not loopback.
		for _, path := range []string{"/healthz", "/readyz"} {
			l.Eventually(n.Name+path, func() error {
				_, err := l.Router.Get(fmt.Sprintf("http://%s:8081%s", n.IP(lab.V4), path))
				return err
			})
		}
	}
	l.CheckTraffic()

	n := l.Nodes[1]
	n.WaitLog("EVENT_QUEUE_DEPTH has no effect")
	const want = "FLANNEL_NETWORK=10.244.0.0/16\nFLANNEL_SUBNET=10.244.1.1/24\nFLANNEL_MTU=1450\nFLANNEL_IPMASQ=true\n"
	if got := n.ReadFile("/run/flannel/subnet.env"); !strings.HasPrefix(got, want) {
		t.Errorf("subnet.env is\n%swant\n%s", got, want)
	}
}

func TestConfigOfK3s(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, NoDaemon: true})
	const netConf = "/var/lib/rancher/k3s/agent/etc/flannel/net-conf.json"
	const conflist = `{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [{"type": "k3snet", "capabilities": {"ips": true}}]}` + "\n"
	v4, v6, _ := strings.Cut(lab.Dual.ClusterCIDR(), ",")
	for _, n := range l.Nodes {
		renameHost(n)
		n.WriteFile(netConf, fmt.Sprintf("{\n\t\"Network\": %q,\n\t\"EnableIPv6\": true,\n\t\"EnableIPv4\": true,\n\t\"IPv6Network\": %q,\n\t\"Backend\": {\n\t\"Type\": \"vxlan\"\n}\n}\n", v4, v6))
		n.WriteFile("/etc/own.conflist", "\ufeff"+strings.ReplaceAll(conflist, "\n", "\r\n"))
		n.Args = []string{"--flannel-conf", netConf, "--flannel-iface", "eth0", "--flannel-opt=ipv6-masq", "--flannel-cni-conf=/etc/own.conflist"}
		n.Env = []string{"NODE_NAME=" + n.Name}
	}
	// The second node runs from the converted file.
	n2 := l.Nodes[1]
	_, err := n2.Command(append(n2.Args, "--write-config-to=/etc/k3snet.yaml")...)
	l.Must(err)
	n2.Args = []string{"--config=/etc/k3snet.yaml", "-v", "5"}

	l.StartDaemons()
	l.CheckTraffic()
	l.Must(n2.Pod().SeenAs(l.Outside.IP(lab.V6), n2.IP(lab.V6)))
	n2.WaitLog("masquerade.ipv6=true")
	if got := n2.ReadFile("/etc/cni/net.d/05-k3snet.conflist"); got != conflist {
		t.Errorf("the conflist is %q", got)
	}
}

func TestConfigOfPublicAddresses(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n1, n2 := l.Nodes[0], l.Nodes[1]
	n1.Sh("for last in 101 102 103; do ip address add 192.168.77.$last/24 dev eth0; done")
	l.WaitMesh()
	annotate := func(name string, value any) {
		l.API.PatchNode(n1.Name, map[string]any{"metadata": map[string]any{"annotations": map[string]any{"flannel.alpha.coreos.com/" + name: value}}})
	}
	wantEndpoint := func(addr string) {
		t.Helper()
		l.Eventually("n2 sends to "+addr, func() error {
			if fdb := n2.Kernel().Matching(`^fdb .*k3snet`); len(fdb) == 0 || len(fdb.Without(addr+`\b`)) > 0 {
				return errors.New(fdb.String())
			}
			return nil
		})
		l.WaitMesh()
	}

	annotate("node-public-ip", "192.168.77.101")
	wantEndpoint("192.168.77.101")
	annotate("public-ip-overwrite", "192.168.77.102")
	wantEndpoint("192.168.77.102")
	annotate("node-public-ip", nil)
	annotate("public-ip-overwrite", nil)
	wantEndpoint("192.168.77.11")

	setExternal := func(addr string) {
		l.API.PatchNode(n1.Name+"/status", fmt.Sprintf(`{"status": {"addresses": [
			{"type": "InternalIP", "address": "192.168.77.11"}, {"type": "ExternalIP", "address": %q}]}}`, addr))
	}
	setExternal("192.168.77.103")
	n1.RestartDaemon("--flannel-opt=external-ip")
	wantEndpoint("192.168.77.103")
	setExternal("192.168.77.101")
	wantEndpoint("192.168.77.101")
}

func TestConfigOfKubenet(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{API: true, Args: []string{"--bridge=cbr0", "--mtu=1300", "--hairpin-mode=promiscuous-bridge", "--subnet-file="}})
	// The cluster allocates nothing, and the ranges are far apart.
	for _, cidr := range []string{"10.201.1.0/24", "172.20.0.0/26"} {
		n := l.AddNode(lab.NodeOptions{NoPodCIDR: true, Args: []string{"--pod-cidr", cidr}})
		n.PodCIDRs = []netip.Prefix{netip.MustParsePrefix(cidr)}
	}
	l.CheckTraffic()
	n1 := l.Nodes[0]
	if bridge := n1.Link("cbr0"); bridge == nil || bridge.Attrs().Promisc == 0 || n1.Link("cni0") != nil || n1.Pod().MTU() != 1300 || n1.Exists("/run/flannel/subnet.env") {
		t.Errorf("the pods' MTU is %d, and the node has\n%s", n1.Pod().MTU(), n1.Snapshot().Matching("^link|subnet.env"))
	}

	l.Router.Sh("ip route add %s via %s", n1.PodCIDRs[0], n1.IP(lab.V4))
	n1.RestartDaemon(append(n1.Args, "--non-masquerade-cidr=203.0.113.0/24", "--non-masquerade-cidr=198.51.100.0/24")...)
	l.Must(n1.Pod().SeenAs(l.Outside.IP(lab.V4), n1.Pod().IP(lab.V4)))

	n3 := l.AddNode(lab.NodeOptions{NoDaemon: true})
	wantRefusal(n3, 2, "--pod-cidr is [10.99.0.0/24] but node n3 has", l.SourceFlag(), "--pod-cidr=10.99.0.0/24")
}

func TestConfigOfFirewallModes(t *testing.T) {
	t.Parallel()
	lab.Need(t, "ipset")
	args := func(mode string) []string { return []string{"--flannel-opt=ipv6-masq", "--firewall-mode=" + mode} }
	l := lab.New(t, lab.Options{Stack: lab.Dual})
	n1, n2 := l.AddNode(lab.NodeOptions{Args: args("nftables")}), l.AddNode(lab.NodeOptions{Args: args("iptables")})
	var served []*lab.Pod
	serve := func(port int) {
		for _, n := range l.Nodes {
			p := n.NewPod(fmt.Sprint(n.Name, "-", port))
			p.Runtime.CapabilityArgs = map[string]any{"portMappings": []map[string]any{
				{"hostPort": port, "containerPort": lab.Port, "protocol": "tcp"},
			}}
			l.Must(p.Add())
			served = append(served, p)
		}
	}
	check := func() {
		t.Helper()
		l.CheckTraffic()
		for i, p := range served {
			for _, f := range l.Families() {
				if got, err := l.Outside.TCP(p.Node.IP(f), 8080+i/2); err != nil || got.Server != p.Name || got.Source != l.Outside.IP(f) {
					t.Fatalf("the %s host port of %s gave %+v, %v", f, p.Name, got, err)
				}
			}
		}
	}
	// iptables cannot delete a table once it has made one, and the order of the
	// plugin's and the daemon's jumps does not matter.
	position := regexp.MustCompile(`(nat chain POSTROUTING) \d+:`)
	rules := func(n *lab.Node) (lines lab.Snapshot) {
		for _, line := range n.Kernel().Matching(`(?i)^(nft|iptables|ipset) .*k3snet`) {
			lines = append(lines, position.ReplaceAllString(line, "$1:"))
		}
		slices.Sort(lines)
		return lines
	}
	serve(8080)
	check()
	before1, before2 := rules(n1), rules(n2)
	if len(before1.Matching("^ipset")) > 0 || len(before2.Matching("^nft .*inet k3snet")) > 0 || len(before2.Matching("^ipset")) == 0 {
		t.Fatalf("mode nftables gave\n%s\nand mode iptables\n%s", before1, before2)
	}

	n1.RestartDaemon(args("iptables")...)
	n2.RestartDaemon(args("nftables")...)
	serve(8081)
	check()
	if left := append(rules(n1).Matching("^nft .*inet k3snet"), rules(n2).Matching(`^ipset|K3SNET-`).Without("K3SNET-FORWARD")...); len(left) > 0 {
		t.Errorf("the switch left\n%s", left)
	}

	for _, p := range served[2:] {
		p.Remove()
	}
	served = served[:2]
	n1.RestartDaemon(args("nftables")...)
	n2.RestartDaemon(args("iptables")...)
	check()
	l.Must(errors.Join(rules(n1).Equal(before1), rules(n2).Equal(before2)))
}

func TestConfigOfNAT(t *testing.T) {
	t.Parallel()
	for _, mode := range []string{"nftables", "iptables"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true})
			n, outside := l.Nodes[0], l.Outside.IP(lab.V4)
			primary, floating, other := n.IP(lab.V4), netip.MustParseAddr("192.168.77.101"), netip.MustParseAddr("192.168.77.102")
			loopback := netip.MustParseAddr("127.0.0.1")
			n.Sh("ip address add %s/24 dev eth0; ip address add %s/24 dev eth0", floating, other)
			n.Args = []string{"--config=/etc/k3snet.yaml"}
			var pod *lab.Pod
			for _, tc := range []struct {
				file      string
				answers   map[netip.Addr]bool
				keepsPort bool
			}{
				{"", map[netip.Addr]bool{primary: true}, false},
				{"hostPortAddresses: [192.168.77.101/32]\nmasquerade: {randomPorts: none}", map[netip.Addr]bool{floating: true}, true},
				{"hostPortAddresses: all\nhostPortLoopback: true", map[netip.Addr]bool{primary: true, floating: true, other: true, loopback: true}, false},
			} {
				n.KillDaemon()
				n.WriteFile("/etc/k3snet.yaml", configHeader+"firewall: {mode: "+mode+"}\n"+tc.file)
				n.StartDaemon()
				if pod == nil {
					pod = n.NewPod("web")
					pod.Runtime.CapabilityArgs = map[string]any{"portMappings": []map[string]any{{"hostPort": 8080, "containerPort": lab.Port, "protocol": "tcp"}}}
					l.Must(pod.Add())
				}
				for _, addr := range []netip.Addr{primary, floating, other, loopback} {
					client := l.Outside
					if addr == loopback {
						client = n.Host
					}
					if _, err := client.TCP(addr, 8080); (err == nil) != tc.answers[addr] {
						t.Errorf("with %q, the host port on %s gave %v", tc.file, addr, err)
					}
				}
				kept := 0
				for range 4 {
					conn, err := pod.Connect(outside, lab.Port)
					l.Must(err)
					if strings.HasSuffix(conn.LocalAddr().String(), fmt.Sprint(":", conn.SourcePort)) {
						kept++
					}
				}
				if (kept == 4) != tc.keepsPort {
					t.Errorf("with %q, %d of 4 connections kept their port", tc.file, kept)
				}
			}
		})
	}
}

func TestConfigOfListeners(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual, NoDaemon: true})
	n := l.Nodes[0]
	n.Plug(l.AddFarNetwork(), "eth1", "192.168.78.11/24", "fd00:78::11/64")
	hosts := []string{"127.0.0.1", "[::1]", "192.168.77.11", "[fd00:77::11]", "192.168.78.11", "[fd00:78::11]"}
	// An x marks each of hosts that answers.
	for _, tc := range []struct {
		args            string
		port            int
		health, metrics string
	}{
		{"", 9477, "xx----", "xx----"},
		{"--metrics-bind=all", 9477, "xx----", "xxxxxx"},
		{"--health-bind=eth1 --metrics-bind=192.168.77.0/24,fd00:78::11", 9477, "----xx", "--x--x"},
		{"--healthz-port=9477", 9477, "xxxxxx", "xx----"},
		{"--healthz-port=8081 --healthz-ip=192.168.77.11", 8081, "--x---", "------"},
	} {
		n.KillDaemon()
		n.Args = strings.Fields(tc.args)
		n.LaunchDaemon()
		for path, want := range map[string]string{"livez": tc.health, "metrics": tc.metrics} {
			l.Eventually(fmt.Sprintf("with %q, /%s answers at %s", tc.args, path, want), func() error {
				if _, err := n.Status(); err != nil {
					return err
				}
				got := ""
				for _, host := range hosts {
					_, err := n.Get(fmt.Sprintf("http://%s:%d/%s", host, tc.port, path))
					got += map[bool]string{true: "x", false: "-"}[err == nil]
				}
				if got != want {
					return errors.New(got)
				}
				return nil
			})
		}
	}
}

func TestConfigRefusals(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true})
	n, source := l.Nodes[0], l.SourceFlag()
	n.WriteFile("/etc/typo.yaml", configHeader+"vxlan:\n  prot: 1\n")
	n.WriteFile("/etc/broken.conflist", `{"name": `)
	wantRefusal(n, 2, "write --ip-masq=false", source, "--ip-masq", "false")
	wantRefusal(n, 2, "did you mean --backend?", source, "-bakend=vxlan")
	wantRefusal(n, 2, "etcd is not offered", "--etcd-endpoints=http://192.168.79.2:2379")
	wantRefusal(n, 2, `line 4: vxlan: unknown key "prot"`, source, "--config=/etc/typo.yaml")
	wantRefusal(n, 2, "overlaps the node's own network 192.168.77.0/24", source, "--backend=wireguard", "--cluster-cidr=10.42.0.0/16,192.168.0.0/16")
	wantRefusal(n, 2, "give --kubeconfig, or --nodes-file")
	// Another program may yet write these files, so systemd must try again.
	wantRefusal(n, 1, "/etc/broken.conflist", source, "--flannel-cni-conf=/etc/broken.conflist")
	wantRefusal(n, 1, "/etc/no.conflist", source, "--flannel-cni-conf=/etc/no.conflist")
	wantRefusal(n, 1, "/etc/no.kubeconfig", "--kubeconfig=/etc/no.kubeconfig")
	wantRefusal(n, 1, "/etc/no.yaml", "--nodes-file=/etc/no.yaml")
	wantRefusal(n, 1, "/etc/no.psk", source, "--backend=wireguard", "--cluster-cidr=10.42.0.0/16", "--wireguard-psk-file=/etc/no.psk")
	before := n.Snapshot()
	got, _ := n.Exec(lab.Cmd{Args: []string{lab.Binary(t, "k3snet-daemon"), source, "--firewall-mode=iptables"}, Env: []string{"PATH=/nowhere"}})
	if got.Code == 0 || !strings.Contains(got.Stderr, "firewall mode iptables cannot work here") {
		t.Errorf("mode iptables with no iptables gave %+v", got)
	}
	l.Must(n.Snapshot().Equal(before))

	daemon := lab.Binary(t, "k3snet-daemon")
	got, _ = n.Exec(lab.Cmd{Args: []string{daemon, "--mtu=1"}})
	if got.Stdout != "" || strings.Count(got.Stderr, "\n") != 1 {
		t.Errorf("one fault gave %+v", got)
	}
	got, err := n.Exec(lab.Cmd{Args: []string{daemon, "--ip-masq", "--write-config-to", "-"}, Caps: []int{}})
	if err != nil || !strings.HasPrefix(got.Stdout, configHeader) {
		t.Errorf("--write-config-to with no rights and no cluster gave %+v, %v", got, err)
	}
}
