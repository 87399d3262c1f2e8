package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// traceScene has a client on n1, and on n2 a server with a Service of the same name.
type traceScene struct {
	*lab.Cluster
	family         lab.Family
	client, server *lab.KubePod
	service        lab.Service
}

func newTraceScene(c *lab.Cluster, f lab.Family) *traceScene {
	s := &traceScene{Cluster: c, family: f, client: c.CreatePod(c.Nodes[0], "web"), server: c.CreatePod(c.Nodes[1], "db")}
	s.service = c.AddService("db", s.server, false)
	c.Apply(`{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "empty"},
		"spec": {"selector": {"pod": "none"}, "ipFamilyPolicy": "PreferDualStack", "ports": [{"port": 80}]}}`)
	s.client.Wait()
	s.server.Wait()
	return s
}

func (s *traceScene) remove() {
	s.Kubectl("delete", "service", "db", "empty")
	s.DeletePods(s.client, s.server)
}

// until traces until the plugin's exit code and output are as wanted, since kube-proxy and the daemons take a moment to follow a change.
func (s *traceScene) until(code int, check func(stdout string) error, args ...string) {
	s.T.Helper()
	tries := 0
	s.Eventually("trace "+strings.Join(args, " "), func() error {
		start := time.Now()
		out, _ := s.Plugin(slices.Concat([]string{"trace", fmt.Sprintf("-%d", s.family)}, args)...)
		tries++
		if err := check(out.Stdout); err != nil || out.Code != code {
			return fmt.Errorf("exit code %d, %w:\n%s%s", out.Code, err, out.Stdout, out.Stderr)
		}
		s.T.Logf("trace %s took %.1f s, at try %d", strings.Join(args, " "), time.Since(start).Seconds(), tries)
		return nil
	})
}

// passes wants these lines in this order.
func (s *traceScene) passes(from, to string, lines ...string) {
	s.T.Helper()
	s.until(0, func(stdout string) error { return matching(`(?m)^`+strings.Join(lines, `(?s:.*)^`), stdout) }, from, to)
}

func matching(pattern, text string) error {
	if !regexp.MustCompile(pattern).MatchString(text) {
		return fmt.Errorf("nothing matches %q", pattern)
	}
	return nil
}

// stops wants a cause that reads "NAME at NODE[, reply]: TEXT. Fix: FIX".
func (s *traceScene) stops(to, pattern string) {
	s.T.Helper()
	s.until(1, func(stdout string) error {
		var report struct {
			Cause struct {
				Name, Node, Text, Fix string
				Reply                 bool
			}
		}
		if err := json.Unmarshal([]byte(stdout), &report); err != nil {
			return err
		}
		c := report.Cause
		return matching("^"+pattern, fmt.Sprintf("%s at %s%s: %s. Fix: %s", c.Name, c.Node, map[bool]string{true: ", reply"}[c.Reply],
			c.Text, c.Fix))
	}, "web", to, "-o", "json")
}

func (s *traceScene) at(h *lab.Host, port int) string {
	return netip.AddrPortFrom(h.IP(s.family), uint16(port)).String()
}

func (s *traceScene) checkHealthy() {
	s.T.Helper()
	s.passes("web", "db",
		`n1 +send +TCP SYN from \S+ \(pod default/web\) to \S+:7000 \(service default/db\)`,
		`n1 +dnat +to `+regexp.QuoteMeta(s.at(s.server.Host, lab.Port))+` \(pod default/db\), by chain`,
		`n1 +route +`+s.Nodes[1].PodCIDR(s.family).String()+` via \S+ dev k3snet`,
		`n1 +tunnel +VXLAN to \S+:8472`, `n2 +arrive +on \w+, in VXLAN`, `n2 +deliver +to pod default/db, on veth`,
		`n2 +reply +TCP SYN-ACK`, `n1 +nat +source \S+ is \S+ again`, `n1 +deliver +to pod default/web`,
		`n1 +size +a full-sized packet \(14\d0 bytes\) arrives too`, `OK: pod default/db answers`)
	s.passes("default/web", "svc/db:udp", `n1 +send +UDP datagram`, `n2 +reply +UDP datagram`, `n1 +size .* arrives`,
		`OK: pod default/db answers`)
	s.passes("web", "pod/db", `n1 +send +ICMP echo request`, `n2 +reply +ICMP echo reply`, `n1 +size .* arrives`, `OK: pod default/db answers`)
	s.passes("web", s.at(s.Outside, lab.Port), `n1 +route +default via`,
		`n1 +masquerade +as \[?`+s.Nodes[0].IP(s.family).String(), `n1 +arrive +on \w+: TCP SYN-ACK`, `n1 +deliver +to pod default/web`, `OK: `)
}

// under runs check while a host has a table of nftables.
func under(h *lab.Host, table, body string, check func()) {
	h.NFT("table %s {\n%s\n}", table, body)
	defer h.NFT("delete table %s", table)
	check()
}

func hooked(hook, rule string) string {
	return fmt.Sprintf("chain c { type filter hook %s priority -310; %s; }", hook, rule)
}

// between runs check between two scripts.
func between(h *lab.Host, do, undo string, check func()) {
	h.Sh("%s", do)
	defer h.Sh("%s", undo)
	check()
}

func (s *traceScene) iptables(flavour string) string {
	return map[lab.Family]string{lab.V4: "iptables-", lab.V6: "ip6tables-"}[s.family] + flavour
}

// traceFaults need no network policy, and work in either family.
var traceFaults = map[string]func(s *traceScene, n1, n2 *lab.Node){
	"iptables-nft": func(s *traceScene, _, n2 *lab.Node) {
		tool, rule := s.iptables("nft"), " FORWARD -p tcp --dport 7000 -j DROP"
		between(n2.Host, tool+" -I"+rule, tool+" -D"+rule, func() {
			s.stops("db", `firewall at n2: rule \d of chain FORWARD in table filter \(`+tool+`\) drops it: `+
				`-p tcp .*--dport 7000 -j DROP. Fix: delete that rule`)
		})
	},
	"iptables-legacy": func(s *traceScene, n1, _ *lab.Node) {
		tool := s.iptables("legacy") + " -w "
		do := tool + strings.Join([]string{"-N OWN", "-A OWN -p tcp -j DROP", "-A OWN -p udp -j REJECT",
			"-I FORWARD -p udp --dport 7000 -j OWN"}, "; "+tool)
		between(n1.Host, do, tool+"-D FORWARD -p udp --dport 7000 -j OWN; "+tool+"-F OWN; "+tool+"-X OWN", func() {
			s.stops("db:7000/udp", `firewall at n1: rule 2 of chain OWN in table filter \(`+s.iptables("legacy")+`\) rejects it: -p udp -j REJECT`)
		})
	},
	"firewalld": func(s *traceScene, _, n2 *lab.Node) {
		under(n2.Host, "inet firewalld", `chain filter_FORWARD_ZONES { }
			chain filter_FORWARD {
				type filter hook forward priority filter + 10
				ct state established,related accept; ct status dnat accept; jump filter_FORWARD_ZONES; reject with icmpx admin-prohibited
			}`, func() {
			s.stops("db", `firewall at n2: .* chain filter_FORWARD in table inet firewalld \(nft\) rejects it. `+
				`Fix: .*--zone=trusted --add-source=\S+/(22|62),`)
		})
	},
	"ufw": func(s *traceScene, n1, _ *lab.Node) {
		tool, jump := s.iptables("nft"), " INPUT -i cni0 -p tcp -j ufw-user-input"
		between(n1.Host, fmt.Sprintf("%[1]s -N ufw-user-input; %[1]s -A ufw-user-input -j DROP; %[1]s -I%[2]s", tool, jump),
			fmt.Sprintf("%[1]s -D%[2]s; %[1]s -F ufw-user-input; %[1]s -X ufw-user-input", tool, jump), func() {
				s.stops(s.at(n1.Host, lab.Port), `firewall at n1: rule 1 of chain ufw-user-input .* Fix: .*ufw allow from \S+/\d+`)
			})
	},
	"no endpoints": func(s *traceScene, _, _ *lab.Node) {
		s.stops("empty", `no-endpoints at n1: the Service default/empty has no ready endpoint`)
	},
	"no DNAT": func(s *traceScene, n1, _ *lab.Node) {
		under(n1.Host, "inet own", hooked("prerouting", "tcp dport 7000 notrack"), func() {
			s.stops("db", `kube-proxy at n1: .* no rule here leads to one`)
		})
	},
	"tunnel port closed on a node": func(s *traceScene, _, n2 *lab.Node) {
		under(n2.Host, "inet own", hooked("input", "udp dport 8472 drop"), func() {
			s.stops("db", `firewall at n2: .* table inet own \(nft\) drops the tunnel's packets \(UDP port 8472\). Fix: accept UDP port 8472`)
		})
	},
	"tunnel port closed between nodes": func(s *traceScene, _, _ *lab.Node) {
		under(s.Router, "bridge own", hooked("forward", "udp dport 8472 drop"), func() {
			s.stops("db", `tunnel at n1: .* leave n1, and do not arrive at n2. Fix: open UDP port 8472`)
		})
	},
	"MTU": func(s *traceScene, _, n2 *lab.Node) {
		set := "ip link set dev " + n2.SwitchPort() + " mtu "
		between(s.Router, set+"1400", set+"1500", func() { s.stops("db", `mtu at n1: .* \(14\d0 bytes\) is lost between n1 and`) })
	},
	"missing route": func(s *traceScene, n1, _ *lab.Node) {
		// The node keeps its way to the API.
		ip, gateway := fmt.Sprintf("ip -%d route ", s.family), map[lab.Family]string{lab.V4: "192.168.77.1", lab.V6: "fd00:77::1"}[s.family]
		api := fmt.Sprintf("%s via %s", s.API.IP(s.family), gateway)
		between(n1.Host, ip+"add "+api+"; "+ip+"del default", fmt.Sprintf("%sadd default via %s; %sdel %s", ip, gateway, ip, api), func() {
			s.stops(s.at(s.Outside, lab.Port), `route at n1: there is no route to `+s.Outside.IP(s.family).String())
		})
	},
	"blackhole": func(s *traceScene, n1, _ *lab.Node) {
		route := " blackhole " + s.server.IP(s.family).String()
		between(n1.Host, "ip route add"+route, "ip route del"+route, func() { s.stops("db", `route at n1: .* Fix: ip route del`+route) })
	},
	"lost reply": func(s *traceScene, n1, _ *lab.Node) {
		under(n1.Host, "inet own", hooked("forward", `udp sport 7000 drop comment "mine"`), func() {
			s.stops("db:7000/udp", `firewall at n1, reply: the rule with handle \d+ of chain c in table inet own \(nft\) drops it: mine`)
		})
	},
	"reply lost between nodes": func(s *traceScene, _, n2 *lab.Node) {
		under(s.Router, "bridge own", hooked("forward", fmt.Sprintf("iifname %q udp dport 8472 drop", n2.SwitchPort())), func() {
			s.stops("db", `tunnel at n2, reply: .* leave n2, and do not arrive at n1`)
		})
	},
	"dropped on a node that nothing points to": func(s *traceScene, n1, n2 *lab.Node) {
		ip := map[lab.Family]string{lab.V4: "ip", lab.V6: "ip6"}[s.family]
		dnat := fmt.Sprintf("chain c { type nat hook prerouting priority -110; tcp dport 7777 dnat %s to %s; }", ip, s.server.IP(s.family))
		under(n1.Host, "inet own", dnat, func() {
			under(n2.Host, "inet own", hooked("forward", "tcp dport 7777 drop"), func() { s.stops(s.at(s.Outside, 7777), `firewall at n2: `) })
		})
	},
	"no listener": func(s *traceScene, _, _ *lab.Node) {
		s.stops("pod/db:81", `no-listener at n2: nothing listens on port 81/tcp of pod default/db`)
		s.stops(s.at(s.server.Host, 81)+"/udp", `no-listener at n2: nothing listens on port 81/udp of pod default/db`)
	},
	"firewall in the pod": func(s *traceScene, _, _ *lab.Node) {
		under(s.server.Host, "inet own", hooked("input", "tcp dport 7000 drop"), func() {
			s.stops("db", `no-answer at n2: it reaches pod default/db`)
		})
	},
	"no route in the pod": func(s *traceScene, _, _ *lab.Node) {
		route := " unreachable " + s.Outside.IP(s.family).String()
		between(s.client.Host, "ip route add"+route, "ip route del"+route, func() {
			s.stops(s.at(s.Outside, lab.Port), `pod at n1: the pod answers its gateway, but sends nothing`)
		})
	},
}

func (s *traceScene) checkFaults(names ...string) {
	for _, name := range names {
		s.T.Logf("the fault: %s", name)
		traceFaults[name](s, s.Nodes[0], s.Nodes[1])
	}
}

func checkPluginTrace(t *testing.T, c *lab.Cluster) {
	s, n1 := newTraceScene(c, lab.V4), c.Nodes[0]
	defer s.remove()
	s.checkHealthy()
	// No endpoint is on n3, so it is watched only because it has the address.
	s.passes("web", s.at(c.Nodes[2].Host, s.service.NodePort), `n1 +masquerade`, `n3 +dnat .*\(pod default/db\)`,
		`n2 +deliver`, `n3 +nat`, `OK: `)
	s.passes("db", "db", `n2 +dnat`, `n2 +masquerade`, `n2 +deliver +to pod default/db`, `n2 +reply`, `OK: pod default/db answers`)
	daemon := c.Kubectl("get", "pods", "-n", "kube-system", "-l", "app.kubernetes.io/name=k3snet",
		"--field-selector=spec.nodeName=n1", "-o", "name")
	s.passes("kube-system/"+strings.TrimPrefix(strings.TrimSpace(daemon), "pod/"), "db", `n1 +dnat`, `n2 +deliver`,
		`n1 +deliver +to the node`, `OK: `)
	for to, want := range map[string]string{
		"nobody": "has no Service or pod nobody", "db:81": "serves only these ports.*7000/tcp", "pod/web": "own address",
	} {
		out, _ := c.Plugin("trace", "web", to)
		wantPrinted(t, out.Stderr, want)
	}
	checkPluginFlows(t, s)

	c.Apply(`{"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "db"},
		"spec": {"podSelector": {"matchLabels": {"pod": "db"}}, "ingress": [{"ports": [{"port": 7000, "protocol": "UDP"}]}]}}`)
	s.stops("db", `policy at n2: network policy denies the ingress: .*default/db.* `+
		`Fix: give pod default/db a policy that allows ingress from pod default/web`)
	s.passes("web", "db:udp", `n2 +policy +ingress allowed: .*default/db`, `OK: `)
	checkPluginDrops(t, s)
	c.Kubectl("delete", "networkpolicy", "db")
	s.passes("web", "db", `OK: `)

	s.checkFaults(slices.Sorted(maps.Keys(traceFaults))...)
	c.Eventually("the traces' tables are gone", func() error { return n1.Kernel().Matching("k3snet-trace").Equal(nil) })
	_, err := c.Plugin("status", "--wait")
	c.Must(err)
}

// checkTraceOverIPv6 is for a cluster that masquerades IPv6, and whose kube-proxy writes nftables.
func checkTraceOverIPv6(_ *testing.T, c *clusterScene) {
	s := newTraceScene(c.Cluster, lab.V6)
	defer s.remove()
	s.checkHealthy()
	// A table of ip6tables-legacy could not be removed again, and would pass for a leftover of the uninstall.
	s.checkFaults("no endpoints", "no listener", "lost reply")
}

// checkTraceOverWireGuard is for a cluster with the pod a on n1, and b on n2.
func checkTraceOverWireGuard(c *lab.Cluster) {
	s := &traceScene{Cluster: c, family: lab.V4}
	s.passes("a", "b:7000", `n1 +tunnel +WireGuard to \S+:51820`, `n2 +arrive +on k3snet-wg`, `n1 +size .* arrives`,
		`OK: pod default/b answers`)
	under(c.Nodes[1].Host, "inet own", hooked("input", "udp dport 51820 drop"), func() {
		s.until(1, func(stdout string) error {
			return matching(`STOPPED at n2: .* inet own .* the tunnel's packets \(UDP port 51820\)\nFix: accept UDP port 51820`, stdout)
		}, "a", "b")
	})
}
