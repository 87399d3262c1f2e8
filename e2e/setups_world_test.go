package e2e

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// pair is a text for IPv4 and one for IPv6. A # in it stands for the node's number.
type pair [2]string

func (p pair) of(f lab.Family) string {
	if f == lab.V4 {
		return p[0]
	}
	return p[1]
}

func (p pair) on(node int, families ...lab.Family) (texts []string) {
	for _, f := range families {
		texts = append(texts, strings.ReplaceAll(p.of(f), "#", fmt.Sprint(node)))
	}
	return texts
}

// partner is a second address of the outside.
var partner = pair{"198.51.100.9", "2001:db8:100::9"}

// shape is what a set-up's traits add up to.
type shape struct {
	stack   lab.Stack
	mtu     int
	flannel lab.Flannel
	// flags are for both daemons, and ourFlags for k3snet's. They may name a script's variables.
	flags, ourFlags             []string
	network, podCIDR, service   pair
	gateway, address, spare     pair
	nodeIP                      pair // if it is not address
	secondNIC                   pair
	legacy, late, onlyFirst     bool
	exempts                     bool
	takeover, withoutNetwork    bool
	host, router, rules, denied []string
}

func (s setUp) shape() (*shape, error) {
	sh := &shape{
		network: pair{"10.42.0.0/16", "fd00:42::/56"}, podCIDR: pair{"10.42.#.0/24", "fd00:42:0:#::/64"},
		service: pair{"10.43.0.10", "fd00:43::a"}, gateway: pair{"192.168.70.1/24", "fd00:70::1/64"},
		address: pair{"192.168.70.1#/24", "fd00:70::1#/64"}, spare: pair{"192.168.70.10#", "fd00:70::10#"},
		flannel: lab.Flannel{Backend: map[string]any{"Type": "vxlan"}},
	}
	found := 0
	for _, g := range traitGroups {
		for _, t := range g.traits {
			if slices.Contains(s, g.name+":"+t.name) {
				t.apply(sh)
				found++
			}
		}
	}
	if found != len(s) {
		return nil, fmt.Errorf("a trait of %q is unknown", s)
	}
	sh.flannel.Networks = sh.network
	return sh, nil
}

// world is a set-up that stands: two nodes, two pods on the first and one on the second.
type world struct {
	*lab.Lab
	shape                     *shape
	client, neighbour, server *lab.Pod
}

// variables are those that a trait's scripts and flags may use.
func (sh *shape) variables(node int, f lab.Family) map[string]string {
	text := func(p pair) string { return p.on(node, f)[0] }
	bare := func(p pair) string { return strings.Split(text(p), "/")[0] }
	iptables := pair{"iptables", "ip6tables"}.of(f)
	return map[string]string{
		"N": fmt.Sprint(node), "V": fmt.Sprint(int(f)), "ip": fmt.Sprint("ip -", int(f)), "iptables": iptables,
		"IP": pair{"ip", "ip6"}.of(f), "ADDR": bare(sh.address), "PREFIX": text(sh.address), "GW": bare(sh.gateway),
		"LEN": strings.Split(text(sh.address), "/")[1], "SPARE": text(sh.spare), "NET": text(sh.network), "SUB": text(sh.podCIDR),
		"PARTNER": partner.of(f), "NODAD": pair{"", "nodad"}.of(f), "GW2": bare(secondGateway),
		"SERVICE": text(sh.service), "SERVER": netip.MustParsePrefix(sh.podCIDR.on(2, f)[0]).Addr().Next().Next().String(),
	}
}

// run runs scripts on a host, once for each family. "by A B" prints A for IPv4 and B for IPv6.
func (w *world) run(h *lab.Host, node int, scripts ...string) {
	if len(scripts) == 0 {
		return
	}
	for _, f := range w.Families() {
		var env []string
		for key, value := range w.shape.variables(node, f) {
			env = append(env, key+"="+value)
		}
		script := `by() { if [ $V = 4 ]; then echo "$1"; else echo "$2"; fi; }` + "\n" + strings.Join(scripts, "\n")
		_, err := h.Exec(lab.Cmd{Args: []string{"sh", "-ec", script}, Env: env})
		w.Must(err)
	}
}

func (w *world) flags(node int, flags []string) (out []string) {
	for _, flag := range flags {
		out = append(out, strings.ReplaceAll(flag, "$ADDR", w.shape.variables(node, w.Families()[0])["ADDR"]))
	}
	return out
}

// kubeProxy is the gist of its rules, for one Service with a node port.
const kubeProxy = `$iptables-restore --noflush <<END
*nat
:KUBE-SERVICES - [0:0]
:KUBE-SVC - [0:0]
:KUBE-POSTROUTING - [0:0]
-I PREROUTING -j KUBE-SERVICES
-I OUTPUT -j KUBE-SERVICES
-I POSTROUTING -j KUBE-POSTROUTING
-A KUBE-SERVICES -d $SERVICE -p tcp --dport 80 -j KUBE-SVC
-A KUBE-SERVICES -p tcp --dport 30080 -j MARK --or-mark 0x4000
-A KUBE-SERVICES -p tcp --dport 30080 -j KUBE-SVC
-A KUBE-SVC ! -s $NET -j MARK --or-mark 0x4000
-A KUBE-SVC -s $SERVER -j MARK --or-mark 0x4000
-A KUBE-SVC -p tcp -j DNAT --to-destination $(by $SERVER [$SERVER]):7000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
COMMIT
*filter
:KUBE-FORWARD - [0:0]
-I FORWARD -j KUBE-FORWARD
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
END`

// routeToPods leads to the pods of both nodes through the first.
const routeToPods = "[ $N = 2 ] || for to in $SUB $SERVER; do $ip route add $to via $ADDR table 9; done"

const useLegacy = `for name in $iptables $iptables-save $iptables-restore; do
	ln -sf "$(command -v $iptables-legacy)" /etc/alternatives/$name
done`

var secondGateway = pair{"192.168.71.1/24", "fd00:71::1/64"}

// build makes the hosts, with no pod network yet.
func (sh *shape) build(t lab.T, forFlannel bool) *world {
	l := lab.New(t, lab.Options{Stack: sh.stack, MTU: max(sh.mtu, 1500), API: true, NoDaemon: true, NoPlugin: true, Unlisted: true})
	w := &world{Lab: l, shape: sh}
	families := l.Families()
	first := l.AddNetwork("first", sh.gateway.on(0, families...)...)
	second := l.AddNetwork("second", secondGateway[:]...)
	l.Outside.Serve(guardedPort)
	w.run(l.Outside, 0, "$ip addr add $PARTNER dev eth0 $NODAD $(by '' 'preferred_lft 0')")
	// Only the outside has routes to the pods, so that the router cannot stand in for a tunnel.
	w.run(l.Router, 0, "$ip rule add iif wan lookup 9")
	for i := 1; i <= 2; i++ {
		n := l.AddNode(lab.NodeOptions{Network: first, Addrs: sh.address.on(i, families...), PodCIDRs: sh.podCIDR.on(i, families...)})
		n.Serve(guardedPort)
		l.Must(os.Symlink(lab.Binary(t, "k3snet"), n.Path(n.BinDir+"/k3snet")))
		// Duplicate address detection would only make each set-up wait.
		n.SetSysctl("net/ipv6/conf/default/accept_dad", "0")
		if forFlannel {
			n.PrepareForFlannel(sh.flannel)
		}
		if sh.secondNIC != (pair{}) {
			n.Plug(second, "eth1", sh.secondNIC.on(i, families...)...)
		}
		if sh.legacy {
			w.run(n.Host, i, useLegacy)
		}
		w.run(l.Router, i, append([]string{routeToPods}, sh.router...)...)
		w.run(n.Host, i, append([]string{kubeProxy}, sh.host...)...)
		if sh.nodeIP != (pair{}) {
			n.Addrs = nil
			for _, text := range sh.nodeIP.on(i, families...) {
				n.Addrs = append(n.Addrs, netip.MustParsePrefix(text))
			}
		}
		n.Register()
	}
	if !sh.late {
		w.addRules()
	}
	return w
}

func (w *world) addRules() {
	for i, n := range w.Nodes {
		if i == 0 || !w.shape.onlyFirst {
			w.run(n.Host, i+1, w.shape.rules...)
		}
	}
}

// addPods replaces the first node's pods. The server stays, as the Service names it.
func (w *world) addPods() {
	add := func(n *lab.Node, name string, ports ...map[string]any) *lab.Pod {
		p := n.NewPod(name)
		p.Serve(guardedPort)
		if ports != nil {
			p.Runtime.CapabilityArgs["portMappings"] = ports
		}
		w.Must(p.Add())
		return p
	}
	w.client = add(w.Nodes[0], "client")
	if w.server == nil {
		w.neighbour = add(w.Nodes[0], "neighbour")
		w.server = add(w.Nodes[1], "server", map[string]any{"hostPort": setUpHostPort, "containerPort": lab.Port, "protocol": "tcp"})
	}
}

// startLimit is for a daemon that neither ends nor gets ready.
const startLimit = time.Minute

func (w *world) launchFlannel() (flannelds []*lab.Process) {
	for i, n := range w.Nodes {
		f := w.shape.flannel
		f.Args = w.flags(i+1, w.shape.flags)
		if f.Real() {
			f.Args = append(f.Args, "--iptables-resync=3600") // each costs dozens of programs
		}
		flannelds = append(flannelds, n.LaunchFlannel(f))
	}
	for i, n := range w.Nodes {
		n.WaitFlannel(flannelds[i], startLimit)
	}
	return flannelds
}

func (w *world) startFlannel() []*lab.Process {
	flannelds := w.launchFlannel()
	w.addPods()
	if w.shape.late {
		// Rules below flannel's do nothing, but only until it starts again and moves its own to the end.
		w.addRules()
		for _, p := range flannelds {
			p.Kill()
		}
		flannelds = w.launchFlannel()
	}
	// flanneld is ready before it has looked at its peers.
	for i, n := range w.Nodes {
		for _, cidr := range w.Nodes[1-i].PodCIDRs {
			w.Within(patient.all/2, "flannel's route to "+cidr.String(), func() error {
				if n.Run("ip", fmt.Sprint("-", int(lab.FamilyOf(cidr.Addr()))), "route", "show", cidr.String()) == "" {
					return fmt.Errorf("%s has none", n.Name)
				}
				return nil
			})
		}
	}
	return flannelds
}

// startK3snet gives the daemons flanneld's own flags and file.
func (w *world) startK3snet() {
	f := w.shape.flannel
	if w.shape.withoutNetwork {
		f.Networks = pair{"0.0.0.0/0", "::/0"}
	}
	const netConf = "/etc/net-conf.json"
	for i, n := range w.Nodes {
		n.WriteFile(netConf, f.NetConf(w.shape.stack))
		n.Args = w.flags(i+1, slices.Concat([]string{"--ip-masq", "--net-config-path=" + netConf}, w.shape.flags, w.shape.ourFlags))
		n.LaunchDaemon()
	}
	for _, n := range w.Nodes {
		w.Within(startLimit, n.Name+" is ready", func() error {
			if !n.Daemon.Running() {
				w.T.Fatalf("the daemon on %s ended: %s", n.Name, n.Daemon.Log())
			}
			return n.Ready()
		})
	}
}

// check returns the takeover check's refusal, if a node has one.
func (w *world) check() (refusal string) {
	w.startK3snet()
	for _, n := range w.Nodes {
		ask(n, "check", "check/")
		if answer := w.API.GetNode(n.Name).Annotations[takeoverKey]; strings.HasPrefix(answer, "check/refused") {
			return answer
		}
	}
	return ""
}

func (w *world) takeOver(flannelds []*lab.Process) {
	for i, n := range w.Nodes {
		flannelds[i].Kill()
		request(n, "true")
	}
	for _, n := range w.Nodes {
		w.Within(startLimit, n.Name+" is taken over", func() error { return answered(n, "true/done") })
	}
	w.addPods()
}

func (w *world) install() {
	w.startK3snet()
	w.addPods()
	if w.shape.late {
		w.addRules()
		// A start is a pass whose end can be waited for.
		for _, n := range w.Nodes {
			n.RestartDaemon()
		}
	}
}

// compare runs a set-up under flannel, and then under k3snet: on the same nodes
// if it is a takeover, and else on new ones.
func compare(t *testing.T, s setUp, p pace) (v verdict) {
	t.Helper()
	sh, err := s.shape()
	if err != nil {
		t.Fatal(err)
	}
	var flannel map[string]outcome
	var built bool
	measure := func(w *world) {
		got := w.send(p, flannel)
		v.weigh(w.flows(), flannel, got)
		v.consultDoctor(w, got)
	}
	err = lab.Attempt(t.Name(), func(lt lab.T) {
		w := sh.build(lt, true)
		built = true
		flannelds := w.startFlannel()
		flannel = w.send(p, nil)
		if !sh.takeover {
			return
		}
		v.refusal = w.check()
		if v.refusal != "" {
			return
		}
		w.takeOver(flannelds)
		measure(w)
	})
	if err == nil && !sh.takeover {
		err = lab.Attempt(t.Name(), func(lt lab.T) {
			w := sh.build(lt, false)
			w.install()
			measure(w)
		})
	}
	switch {
	case err == nil:
	case !built:
		v.excuse = "the traits do not fit together: " + err.Error()
	case flannel == nil:
		v.excuse = "flannel fails: " + err.Error()
	default:
		v.losses = append(v.losses, err.Error())
	}
	return v
}
