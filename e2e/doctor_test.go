package e2e

import (
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// diagnosis is the output of "doctor -o json".
type diagnosis struct {
	OK     bool
	Notes  []string
	Checks []struct {
		Name, Result, Reason string
		Findings             []struct{ Cause, Fix string }
	}
}

// with returns the names of the checks with a result.
func (d diagnosis) with(result string) (names []string) {
	for _, c := range d.Checks {
		if c.Result == result {
			names = append(names, c.Name)
		}
	}
	return names
}

// says returns a check's findings, or all checks' if name is empty.
func (d diagnosis) says(name string) (text string) {
	for _, c := range d.Checks {
		for _, f := range c.Findings {
			if name == "" || c.Name == name {
				text += fmt.Sprintf("%s: %s => %s\n", c.Name, f.Cause, f.Fix)
			}
		}
	}
	return text
}

// diagnose runs doctor, by default with the DaemonSet's capabilities.
func diagnose(n *lab.Node, cmd lab.Cmd) (d diagnosis) {
	t := n.Lab.T
	t.Helper()
	if cmd.Caps == nil && cmd.Prepare == nil {
		cmd.Caps = []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW}
	}
	cmd.Args = append([]string{lab.Binary(t, "k3snet-daemon"), "doctor", "-o", "json"}, cmd.Args...)
	got, _ := n.Exec(cmd)
	if err := json.Unmarshal([]byte(got.Stdout), &d); err != nil || got.Code != map[bool]int{true: 0, false: 1}[d.OK] {
		t.Fatalf("doctor gave %+v, %v", got, err)
	}
	return d
}

// wantFinding waits until a check's findings match a pattern.
func wantFinding(n *lab.Node, check, pattern string, args ...string) (d diagnosis) {
	n.Lab.T.Helper()
	n.Lab.Eventually(fmt.Sprintf("doctor's %s says %q", check, pattern), func() error {
		if d = diagnose(n, lab.Cmd{Args: args}); d.OK || !regexp.MustCompile(pattern).MatchString(d.says(check)) {
			return fmt.Errorf("it says:\n%s", d.says(""))
		}
		return nil
	})
	return d
}

// wantOnly is wantFinding with no other check failing.
func wantOnly(n *lab.Node, check, pattern string, args ...string) {
	n.Lab.T.Helper()
	if d := wantFinding(n, check, pattern, args...); len(d.with("failed")) > 1 {
		n.Lab.T.Errorf("one fault, but doctor says:\n%s", d.says(""))
	}
}

func wantNoFinding(n *lab.Node, args ...string) (d diagnosis) {
	n.Lab.T.Helper()
	n.Lab.Eventually("doctor finds nothing on "+n.Name, func() error {
		if d = diagnose(n, lab.Cmd{Args: args}); !d.OK {
			return fmt.Errorf("it says:\n%s", d.says(""))
		}
		return nil
	})
	return d
}

// checkDoctorInPods runs doctor as the manual says, beside kube-proxy's rules.
func checkDoctorInPods(c *lab.Cluster) {
	for _, n := range c.Nodes {
		pod := c.Kubectl("-n", "kube-system", "get", "pod", "-l", "app.kubernetes.io/name=k3snet", "--field-selector", "spec.nodeName="+n.Name, "-o", "name")
		out, err := c.TryKubectl("", "-n", "kube-system", "exec", strings.TrimSpace(pod), "-c", "k3snet", "--", "k3snet-daemon", "doctor")
		if err != nil || !strings.HasPrefix(out, "No problems found.") || !strings.Contains(out, "not run: 0.") {
			c.T.Errorf("doctor on %s: %v\n%s", n.Name, err, out)
		}
	}
}

func TestDoctorOnHealthyClusters(t *testing.T) {
	t.Parallel()
	for _, args := range []string{"--backend=vxlan", "--backend=host-gw --firewall-mode=iptables", "--backend=auto", "--backend=wireguard"} {
		t.Run(strings.Fields(args)[0][len("--backend="):], func(t *testing.T) {
			t.Parallel()
			l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual, API: true, Args: append(strings.Fields(args), "--cluster-cidr="+lab.Dual.ClusterCIDR())})
			l.WaitMesh()
			n := l.Nodes[0]
			before := n.Snapshot().Without("^route") // auto may switch meanwhile
			d := diagnose(n, lab.Cmd{})
			// The daemon may not list NetworkPolicies.
			if !d.OK || !slices.Equal(d.with("not-run"), []string{"network-policies"}) {
				t.Errorf("not run: %v; doctor says:\n%s", d.with("not-run"), d.says(""))
			}
			l.Must(n.Snapshot().Without("^route").Equal(before))
		})
	}
}

func TestDoctorOnTheNode(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{})
	n := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.42.1.0/29"}})
	n2 := l.AddNode(lab.NodeOptions{})
	l.WaitMesh()
	got, err := n.Command("doctor")
	if err != nil || !regexp.MustCompile(`^No problems found\. Checks passed: \d+, not run: 0\.\n$`).MatchString(got.Stdout) {
		t.Errorf("a healthy node gave %+v, %v", got, err)
	}

	n.WriteFile("/etc/cni/net.d/00-other.conflist", `{"name": "other", "plugins": [{"type": "other"}]}`)
	wantOnly(n, "conflist", "00-other.conflist sorts before")
	got, _ = n.Command("doctor")
	if !regexp.MustCompile(`^FAILED conflist\n  cause: .*00-other.*\n  fix: .*\nChecks failed: 1,`).MatchString(got.Stdout) || got.Stderr != "" || got.Code != 1 {
		t.Errorf("a fault gave %+v", got)
	}
	n.Sh("rm /etc/cni/net.d/00-other.conflist; mv /opt/cni/bin/k3snet /opt/cni/bin/away")
	wantOnly(n, "plugin-binary", "/opt/cni/bin/k3snet is missing")
	n.Sh("mv /opt/cni/bin/away /opt/cni/bin/k3snet")

	var pods []*lab.Pod
	for i := range 3 {
		pods = append(pods, n.AddPod(fmt.Sprint("p", i)))
	}
	wantOnly(n, "pod-addresses", "10.42.1.0/29 are nearly exhausted: 4 used, 1 free")
	for _, p := range pods {
		p.Remove()
	}

	n.Sh("ip route add 10.42.2.128/25 via 192.168.77.1")
	wantOnly(n, "conditions", "ForeignRoutes: .*10.42.2.128/25")
	n.Sh("ip route del 10.42.2.128/25")

	// A module cannot be unloaded for one namespace, so its signs are hidden.
	hide := func(dirs ...string) func() error {
		return func() (err error) {
			err = unix.Unshare(unix.CLONE_NEWNS)
			for i := 0; i < len(dirs) && err == nil; i++ {
				err = unix.Mount("tmpfs", dirs[i], "tmpfs", 0, "")
			}
			return err
		}
	}
	if d := diagnose(n, lab.Cmd{Prepare: hide("/proc/sys/net/bridge")}); !strings.Contains(d.says("kernel-features"), "modprobe br_netfilter") {
		t.Errorf("without br_netfilter, doctor says:\n%s", d.says(""))
	}

	if d := diagnose(n, lab.Cmd{Caps: []int{}}); !d.OK || !slices.Contains(d.with("not-run"), "foreign-firewall") || !slices.Contains(d.with("not-run"), "path-mtu") {
		t.Errorf("without rights, doctor does not run %v, and says:\n%s", d.with("not-run"), d.says(""))
	}

	n.Sh("chmod 0 /run/k3snet/daemon.sock") // as for a user who is not root
	if d := diagnose(n, lab.Cmd{Caps: []int{}}); !d.OK || !slices.Contains(d.with("not-run"), "daemon") {
		t.Errorf("shut out of the socket, doctor does not run %v, and says:\n%s", d.with("not-run"), d.says(""))
	}
	n.Sh("chmod 600 /run/k3snet/daemon.sock")

	n.StopDaemon()
	wantOnly(n, "daemon", "not running")
	wantOnly(n, "daemon", "not running", l.SourceFlag())
	wantFinding(n, "conditions", `no node named "nobody"`, l.SourceFlag(), "--hostname-override=nobody")
	if d := diagnose(n, lab.Cmd{Args: []string{"--firewall-mode=iptables"}, Env: []string{"PATH=/nowhere"}}); !strings.Contains(d.says("kernel-features"), "iptables") {
		t.Errorf("without iptables, doctor says:\n%s", d.says(""))
	}
	n2.NFT("table inet block { chain in { type filter hook input priority 0; udp dport 8472 drop; }; }")
	wantFinding(n, "tunnel-port", "node n2 .* UDP port 8472 is blocked", l.SourceFlag())
	n.SetSysctl("net/ipv4/ip_forward", "0")
	wantFinding(n, "ip-forwarding", "net/ipv4/ip_forward is 0")
	if got, _ := n.Command("status"); got.Code != 1 || !strings.Contains(got.Stderr, "doctor works without it") {
		t.Errorf("status with no daemon gave %+v", got)
	}
}

func TestDoctorOnTheUnderlay(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1})
	n := l.Nodes[0]
	far := l.AddFarNetwork()
	var peers []*lab.Node
	for range 5 {
		peers = append(peers, l.AddNode(lab.NodeOptions{Network: far}))
	}
	l.WaitMesh()
	// Each peer has another fault, and the last has none.
	ip := func(i int) string { return peers[i].IP(lab.V4).String() }
	l.Router.NFT(`table ip faults {
		chain forward { type filter hook forward priority 0;
			ip daddr %s udp dport 8472 drop
			ip daddr %s ip length > 1400 drop
			ip daddr %s drop
		}
		chain disguise { type filter hook postrouting priority 0; ip saddr %s udp dport 8472 ip saddr set 192.168.78.99; }
	}`, ip(0), ip(1), ip(2), ip(3))

	d := wantFinding(n, "peer-filter", "dropped VXLAN from 192.168.78.99 .* add 192.168.78.99/32 to vxlan.extraPeerCIDRs")
	for check, pattern := range map[string]string{
		"tunnel-port": "node n2 answers .* UDP port 8472 is blocked",
		"path-mtu":    "^[^\n]*on node n3 are lost; the path's MTU for pods is 1350 => set underlayMTU to 1400[^\n]*\n$",
		"peers-up":    "^[^\n]*node n4 is down[^\n]*\n$",
	} {
		if !regexp.MustCompile(pattern).MatchString(d.says(check)) || strings.Contains(d.says(""), "n6") {
			t.Errorf("want %q of %s, and nothing on n6; doctor says:\n%s", pattern, check, d.says(""))
		}
	}

	// The advice works.
	l.Router.Sh("nft flush chain ip faults forward; nft add rule ip faults forward ip length '>' 1400 drop")
	n.RestartDaemon("--underlay-mtu=1400", "--vxlan-extra-peer-cidr=192.168.78.99/32")
	wantNoFinding(n)
}

func TestDoctorOnExternalRoutes(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 3, Args: []string{"--backend=external"}})
	route := func(n *lab.Node) { l.Router.Sh("ip route add %s via %s", n.PodCIDRs[0], n.IP(lab.V4)) }
	route(l.Nodes[0])
	route(l.Nodes[1])
	wantOnly(l.Nodes[0], "pod-routes", "^[^\n]*node n3 .* route to 10.42.3.0/24 is missing => route 10.42.3.0/24 via 192.168.77.13[^\n]*\n$")
	route(l.Nodes[2])
	wantNoFinding(l.Nodes[0])
}

// TestDoctorOnForeignRules holds doctor's reading of each rule set against what
// the kernel does with real packets.
func TestDoctorOnForeignRules(t *testing.T) {
	t.Parallel()
	lab.Need(t, "iptables-legacy")
	const zones = `nft -f - <<END
table inet firewalld {
	set trusted { type ipv4_addr; flags interval; elements = { 10.1.0.0/16, %s }; }
	chain filter_FORWARD {
		type filter hook forward priority 10;
		ct state vmap { established : accept, related : accept, invalid : drop }
		ct status dnat accept
		iifname "lo" accept
		jump zones
		reject with icmpx admin-prohibited
	}
	chain zones { ip saddr @trusted goto allow; iifname vmap { "eth0" : goto public, "eth7" : goto allow }; goto public; }
	chain public { tcp dport { 22, 80-90 } accept; meta l4proto { icmp, ipv6-icmp } accept; }
	chain allow { accept; }
}
END`
	const ufw = `%[1]s -A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; %[1]s -A INPUT -i lo -j ACCEPT
		%[1]s -N ufw-user-input; %[1]s -A INPUT -j ufw-user-input; %[1]s -A ufw-user-input -p udp %[2]s -j ACCEPT; %[1]s -P INPUT DROP`
	const docker = `%[1]s -A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; %[1]s -A FORWARD -i docker0 -j ACCEPT
		%[1]s -A FORWARD -m comment --comment "kube forwarding" -m mark --mark 0x4000/0x4000 -j ACCEPT; %[1]s -P FORWARD DROP`
	type rules struct{ name, script, arg, check, want string }
	cases := []rules{
		{"zones", fmt.Sprintf(zones, "10.43.0.0/16"), "", "foreign-firewall", "rule 5 of chain filter_FORWARD of table inet firewalld .* rejects traffic .* --zone=trusted"},
		{"zones that trust pods", fmt.Sprintf(zones, "10.42.0.0/16"), "", "", ""},
		{"nft policy", `nft 'table ip own { chain pass { type filter hook forward priority 0; policy drop; iifname "cni0" accept; }; }'`, "",
			"foreign-firewall", `policy of chain pass of table ip own \(nft\) drops traffic from other nodes' pods =>`},
	}
	for _, tool := range []string{"iptables-legacy", "iptables-nft"} {
		cases = append(cases, []rules{
			{tool + " closed", fmt.Sprintf(ufw, tool, "--dport 53"), "", "foreign-firewall", `policy of chain INPUT .* drops incoming vxlan \(UDP port 8472\)`},
			{tool + " open", fmt.Sprintf(ufw, tool, "--dport 8472"), "", "", ""},
			{tool + " open to NEW", fmt.Sprintf(ufw, tool, "--dport 8472 -m conntrack --ctstate NEW"), "", "", ""},
			{tool + " docker", fmt.Sprintf(docker, tool), "", "", ""},
			{tool + " no accept", fmt.Sprintf(docker, tool), "--iptables-forward-rules=false", "forward-accept", "FORWARD accept is off, and the policy of chain FORWARD"},
			{tool + " reject", fmt.Sprintf("%[1]s -N SITE; %[1]s -A SITE -d 10.42.0.0/16 -j REJECT; %[1]s -A FORWARD -j SITE", tool), "", "foreign-firewall", "rule 1 of chain SITE .* rejects"},
		}...)
	}
	// One node for each rule set, and one with none to talk to.
	l := lab.New(t, lab.Options{Nodes: 1})
	for _, tc := range cases {
		l.AddNode(lab.NodeOptions{NoDaemon: true, Args: strings.Fields(tc.arg)}).Sh("%s", tc.script)
	}
	l.StartDaemons()
	from, daemon := l.Nodes[0].Pod(), lab.Binary(t, "k3snet-daemon")
	var all sync.WaitGroup
	defer all.Wait()
	for i, tc := range cases {
		n := l.Nodes[i+1]
		to, healthy := n.Pod(), tc.check == ""
		if healthy {
			from.WaitReach(to.IP(lab.V4))
		}
		all.Go(func() {
			if _, err := from.TCP(to.IP(lab.V4), lab.Port); (err == nil) != healthy {
				t.Errorf("%s: a connection gave %v", tc.name, err)
			}
		})
		all.Go(func() {
			var d diagnosis
			got, _ := n.Exec(lab.Cmd{Args: []string{daemon, "doctor", "-o", "json"}})
			err := json.Unmarshal([]byte(got.Stdout), &d)
			said := d.says("foreign-firewall") + d.says("forward-accept")
			if err != nil || healthy && said != "" || !healthy && said != d.says(tc.check) || !regexp.MustCompile(tc.want).MatchString(said) {
				t.Errorf("%s: want %q of %s; doctor gave %v and says:\n%s", tc.name, tc.want, tc.check, err, said)
			}
		})
	}
}

func TestDoctorOnTheCluster(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, API: true})
	n, n2 := l.Nodes[0], l.Nodes[1]
	admin := "--kubeconfig=" + l.API.Kubeconfig("admin")
	if d := wantNoFinding(n, admin); len(d.with("not-run")) > 0 {
		t.Errorf("not run: %v", d.with("not-run"))
	}

	for args, want := range map[string]string{
		"--vxlan-vni=2":     "node n2: its VNI 2 disagrees with this node's 1",
		"--vxlan-port=4789": "node n2: its VXLAN port 4789 disagrees with this node's 8472",
		"--backend=host-gw": "node n2: its backend host-gw disagrees with this node's vxlan",
		"--backend=wireguard --cluster-cidr=10.42.0.0/16": "node n2: its backend disagrees",
	} {
		n2.RestartDaemon(strings.Fields(args)...)
		wantFinding(n, "backend-agreement", want)
	}
	n2.RestartDaemon("--backend=vxlan")

	// A renamed node leaves its old Node behind.
	stale := n2.Object()
	stale.Name, stale.Spec.PodCIDR, stale.Spec.PodCIDRs = "old", "10.42.9.0/24", []string{"10.42.9.0/24"}
	l.API.CreateNode(stale)
	wantFinding(n, "skipped-peers", "node old have no route: it has published nothing")
	l.API.PatchNode("old", `{"metadata": {"annotations": {
		"flannel.alpha.coreos.com/kube-subnet-manager": "true", "flannel.alpha.coreos.com/backend-type": "vxlan",
		"flannel.alpha.coreos.com/public-ip": "192.168.77.12",
		"flannel.alpha.coreos.com/backend-data": "{\"VNI\":1,\"VtepMAC\":\"02:00:00:00:00:09\"}"}}}`)
	wantFinding(n2, "duplicate-addresses", "^[^\n]*nodes old and n2 have the same address[^\n]*\n$")
	l.API.DeleteNode("old")

	l.API.Request("POST", "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", `{"metadata": {"name": "deny"}, "spec": {"podSelector": {}}}`, nil)
	wantFinding(n, "network-policies", "such as default/deny, and nothing on this node seems to enforce them", admin)
	n.Sh("iptables-nft -N KUBE-ROUTER-FORWARD")
	wantNoFinding(n, admin)

	l.API.Request("PATCH", "/apis/rbac.authorization.k8s.io/v1/clusterroles/lab-k3snet", `{"rules": [{"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]}]}`, nil)
	wantOnly(n, "rbac", "lack these RBAC rights: patch nodes/status, create events")
}

func TestStatusCommand(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2, Stack: lab.Dual})
	l.AddNode(lab.NodeOptions{NoDaemon: true, PodCIDRs: []string{"192.168.77.0/25"}})
	n := l.Nodes[0]
	p := n.NewPod("web")
	p.Runtime.CapabilityArgs = map[string]any{"portMappings": []map[string]any{{"hostPort": 8080, "containerPort": 80, "protocol": "tcp"}}}
	l.Must(p.Add())
	l.Eventually("status shows the node, its peers and its pod", func() error {
		got, err := n.Command("status")
		for _, pattern := range []string{
			`Node +n1, ready`, `Uplink +eth0 192.168.77.11, fd00:77::11`, `Pod range +10.42.1.0/24, 1 used, 252 free`, `FAULT +Peers: node n3`,
			`n2 +10.42.2.0/24 +vxlan +192.168.77.12 +ok`, `n3 +- +- +- +skipped +podCIDR 192.168.77.0/25 overlaps`,
			fmt.Sprintf(`web +%s, %s +veth\S+ +.*8080`, p.IP(lab.V4), p.IP(lab.V6)),
		} {
			if err == nil && !regexp.MustCompile(pattern).MatchString(got.Stdout) {
				err = fmt.Errorf("no %q in\n%s", pattern, got.Stdout)
			}
		}
		return err
	})
	got, err := n.Command("status", "-o", "json")
	var status struct{ Peers, Pods []struct{ Name string } }
	if err != nil || json.Unmarshal([]byte(got.Stdout), &status) != nil || fmt.Sprint(status) != "{[{n2} {n3}] [{web}]}" {
		t.Errorf("got %+v, %v", got, err)
	}
	if got, _ := n.Command("status", "-o", "xml"); got.Code != 2 {
		t.Errorf("a wrong format gave %+v", got)
	}
}
