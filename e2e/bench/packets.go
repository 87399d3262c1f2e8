package main

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

var clusterIP = netip.MustParseAddr("10.43.0.100")

// A pair is two nodes on a cable of their own, so that no switch is measured.
type pair struct {
	nodes    []*lab.Node
	from, to *lab.Host
	dst      netip.Addr
}

func (b *bench) newPair(o lab.Options) *pair {
	o.Nodes, o.NoDaemon, o.Unlisted = 2, true, true
	l := lab.New(b, o)
	l.Nodes[0].Sh("ip link add eth1 type veth peer name eth1 netns %s", l.Nodes[1].NamespacePath("net"))
	for i, n := range l.Nodes {
		n.Addrs = []netip.Prefix{netip.PrefixFrom(netip.AddrFrom4([4]byte{192, 168, 90, byte(i + 1)}), 24)}
		n.Sh("ip addr add %s dev eth1; ip link set eth1 up", n.Addrs[0])
	}
	for _, n := range l.Nodes {
		n.Register()
	}
	return &pair{l.Nodes, l.Nodes[0].Host, l.Nodes[1].Host, l.Nodes[1].IP(lab.V4)}
}

// withPods moves the pair's traffic into pods, and gives the second a Service.
func (p *pair) withPods() *pair {
	a, z := p.nodes[0], p.nodes[1]
	p.from, p.to, p.dst = a.Pod().Host, z.Pod().Host, z.Pod().IP(lab.V4)
	for _, n := range p.nodes {
		_, err := n.Exec(lab.Cmd{Args: []string{"iptables-restore", "--noflush"}, Stdin: proxyRules(p.dst)})
		a.Lab.Must(err)
	}
	a.Lab.WaitMesh()
	return p
}

func (b *bench) k3snetPair(args ...string) *pair {
	p := b.newPair(lab.Options{Args: args})
	for _, n := range p.nodes {
		n.Caps = nil
		// As k3s sets it, for flannel too.
		n.SetSysctl("net/bridge/bridge-nf-call-iptables", "1")
	}
	p.nodes[0].Lab.StartDaemons()
	p.withPods()
	if len(args) > 0 {
		for _, n := range p.nodes {
			n.WaitFastPath(1)
		}
	}
	return p
}

func (b *bench) flannelPair() *pair {
	p, flannel := b.newPair(lab.Options{API: true}), b.flannel
	flannel.Args = []string{"--iface=eth1"}
	for _, n := range p.nodes {
		n.StartFlannel(flannel)
	}
	return p.withPods()
}

// proxyRules have the shape of kube-proxy's in iptables mode, for 23 Service
// ports and a NodePort. The one that is used is in the middle.
func proxyRules(backend netip.Addr) string {
	var rules strings.Builder
	rules.WriteString(`*filter
:KUBE-FORWARD -
:KUBE-SERVICES -
:KUBE-EXTERNAL-SERVICES -
:KUBE-NODEPORTS -
:KUBE-FIREWALL -
-I INPUT -j KUBE-FIREWALL
-I INPUT -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-I INPUT -j KUBE-NODEPORTS
-I OUTPUT -j KUBE-FIREWALL
-I OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
-I FORWARD -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-I FORWARD -m conntrack --ctstate NEW -j KUBE-SERVICES
-I FORWARD -j KUBE-FORWARD
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
COMMIT
*nat
:KUBE-SERVICES -
:KUBE-NODEPORTS -
:KUBE-POSTROUTING -
:KUBE-MARK-MASQ -
-I PREROUTING -j KUBE-SERVICES
-I OUTPUT -j KUBE-SERVICES
-I POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
`)
	for i := range 23 {
		ip, protocol := netip.AddrFrom4([4]byte{10, 43, 1, byte(i)}), []string{"tcp", "udp"}[i%2]
		if i/2 == 5 {
			ip = clusterIP
		}
		fmt.Fprintf(&rules, `:KUBE-SVC-%[1]d -
:KUBE-SEP-%[1]d -
-A KUBE-SERVICES -d %[2]s -p %[3]s --dport %[5]d:%[6]d -j KUBE-SVC-%[1]d
-A KUBE-SVC-%[1]d ! -s 10.42.0.0/16 -d %[2]s -j KUBE-MARK-MASQ
-A KUBE-SVC-%[1]d -j KUBE-SEP-%[1]d
-A KUBE-SEP-%[1]d -s %[4]s -j KUBE-MARK-MASQ
-A KUBE-SEP-%[1]d -p %[3]s -j DNAT --to-destination %[4]s
`, i, ip, protocol, backend, firstPort, lastPort)
	}
	rules.WriteString("-A KUBE-NODEPORTS -p tcp --dport 30080 -j KUBE-SVC-0\n" +
		"-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS\nCOMMIT\n")
	return rules.String()
}

// A trial is one load on one pair.
type trial struct {
	pair    *pair
	load    *load
	service bool
}

// A race is rows whose trials take turns. Rows share the samples of a trial.
type race struct {
	*bench
	bare, flannel *pair
	cells         map[trial][]*[]float64
}

func (r *race) enter(prefix string, t trial, target float64) *row {
	name := prefix + t.load.name
	if t.service {
		name += " to a ClusterIP"
	}
	row := r.row(name, t.load.unit, t.load.scale, target)
	row.paired = true
	for c, t := range []trial{ours: t, theirs: {r.flannel, t.load, t.service}, limit: {r.bare, t.load, false}} {
		r.cells[t] = append(r.cells[t], &row.samples[c])
	}
	return row
}

func (r *race) run(what string) {
	var trials []trial
	for t := range r.cells {
		trials = append(trials, t)
	}
	length := time.Duration(r.size(80, 20)) * time.Millisecond
	for round := range r.size(41, 1) {
		// The trials of one load stay together, since they are compared.
		trials = shuffled(trials)
		slices.SortStableFunc(trials, func(a, b trial) int { return strings.Compare(a.load.name, b.load.name) })
		for _, t := range trials {
			r.progress("%s, round %d", what, round+1)
			dst := t.pair.dst
			if t.service {
				dst = clusterIP
			}
			v := t.load.measure(t.pair.from, t.pair.to, dst, length)
			for _, cell := range r.cells[t] {
				*cell = append(*cell, v)
			}
		}
	}
	clear(r.cells)
}

// level is the ratio at which the kernel's path counts as equal to flannel's.
const level = 0.99

func benchPackets(b *bench) {
	b.progress("building the nodes")
	r := &race{bench: b, bare: b.newPair(lab.Options{}), flannel: b.flannelPair(), cells: map[trial][]*[]float64{}}
	plain, fast, big := b.k3snetPair(), b.k3snetPair("--fast-path"), b.k3snetPair("--fast-path", "--big-tcp")
	loads := []*load{stream, trips, udp, udpWoken, conns}
	for _, ld := range loads {
		r.enter("Default: ", trial{plain, ld, false}, level)
		r.enter("Default: ", trial{plain, ld, true}, level)
	}
	for i, ld := range loads {
		target := []float64{0, 0, 2.5, 0, 1.5}[i]
		r.enter("Fast path: ", trial{fast, ld, false}, target).charted("Fast path: " + ld.name)
		r.enter("Fast path: ", trial{fast, ld, true}, target)
	}
	r.againstBare(trial{fast, stream, false}, higher, 0.9)
	r.againstBare(trial{fast, trips, false}, share, 1.2)
	r.enter("Fast path and BIG TCP: ", trial{big, stream, false}, 0)
	r.run("with offloads")

	for _, p := range []*pair{r.bare, r.flannel, plain, fast} {
		for _, n := range p.nodes {
			n.Sh("ethtool -K eth1 tso off tx-udp_tnl-segmentation off tx-udp_tnl-csum-segmentation off gro on")
		}
	}
	r.enter("Default, segmenting: ", trial{plain, stream, false}, level)
	r.enter("Fast path, segmenting: ", trial{fast, stream, false}, 1.2).charted("Fast path: stream, segmenting underlay")
	r.enter("Fast path, segmenting: ", trial{fast, stream, true}, 1.2)
	r.run("segmenting")
	b.note("A ratio is the median of the rounds' ratios.")
	b.note("The limit is node to node on the bare underlay, with no rules and no BIG TCP.")
	b.note("The underlay is a veth: these are the CPU costs of packets, not the speeds of a NIC.")
}
