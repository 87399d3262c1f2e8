package main

import (
	"fmt"
	"math"
	"net/netip"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A fault is a script, in which $dev is the tunnel.
type fault struct {
	name   string
	script string
	// before runs first, and is not timed.
	before string
	// egress means that it cuts pods off from the outside, not from each other.
	egress bool
	target float64
}

const (
	newAddress = "Change the underlay address"
	dropPolicy = "iptables -P FORWARD DROP"
)

var tunnels = map[column]string{ours: "k3snet.1", theirs: "flannel.1"}

var faults = []fault{
	{name: "Delete the tunnel", script: "ip link del $dev"},
	{name: "Flush its routes", script: "ip route flush dev $dev"},
	{name: "Flush its FDB", script: `bridge fdb show dev $dev | while read -r mac _; do bridge fdb del "$mac" dev $dev; done`},
	{name: "Flush its neighbours", script: "ip neigh flush dev $dev nud permanent"},
	{name: "Tunnel down and up", script: "ip link set $dev down; ip link set $dev up"},
	{name: newAddress, script: "ip addr del $old dev eth0; ip addr add $new dev eth0; ip route replace default via 192.168.77.1"},
	{name: "ip_forward=0", script: "echo 0 >/proc/sys/net/ipv4/ip_forward"},
	{name: "Underlay back after 1 s down", before: "ip link set eth0 down; sleep 1", script: "ip link set eth0 up; ip route replace default via 192.168.77.1"},
	{name: "Flush the NAT rules", script: "nft flush table inet k3snet 2>/dev/null || iptables -t nat -F", egress: true},
	{name: "nft flush ruleset", script: "nft flush ruleset", egress: true},
	{name: "Flush filter, with FORWARD policy DROP", script: "iptables -F", target: 5000},
}

// A patient is a node that suffers one fault again and again.
type patient struct {
	contender
	fault   fault
	row     *row
	process *lab.Process
	peer    netip.Addr
}

func benchHeal(b *bench) {
	l := lab.New(b, lab.Options{API: true, NoDaemon: true})
	idle := b.row("Idle CPU", "% of a core", bound, 0.2)
	kinds := []column{ours}
	if b.flannel.Real() {
		kinds = append(kinds, theirs)
	}
	start := func(n *lab.Node, c column) *lab.Process {
		b.progress("starting %s", n.Name)
		if c == theirs {
			return n.StartFlannel(b.flannel)
		}
		n.StartDaemon()
		return n.Daemon
	}
	var healthy []contender
	peers := map[column]netip.Addr{}
	for _, c := range kinds {
		n := l.AddNode(lab.NodeOptions{})
		start(n, c)
		healthy, peers[c] = append(healthy, contender{n, c}), n.Pod().IP(lab.V4)
	}
	var patients []patient
	for _, f := range faults {
		r := b.row(f.name, "ms", bound, max(f.target, 1000))
		for _, c := range kinds {
			n := l.AddNode(lab.NodeOptions{})
			if f.target != 0 {
				n.Sh(dropPolicy)
			}
			patients = append(patients, patient{contender{n, c}, f, r, start(n, c), peers[c]})
		}
	}
	for _, p := range patients {
		p.Pod().WaitReach(p.peer, l.Outside.IP(lab.V4))
	}

	b.progress("idling")
	time.Sleep(time.Duration(b.size(3, 0)) * time.Second)
	var before []time.Duration
	for _, p := range patients {
		before = append(before, b.cpu(p.process))
	}
	window := time.Duration(b.size(20, 1)) * time.Second
	time.Sleep(window)
	for i, p := range patients {
		idle.add(p.column, 100*(b.cpu(p.process)-before[i]).Seconds()/window.Seconds())
	}

	giveUp := time.Duration(b.size(10, 6)) * time.Second
	for round := range b.size(5, 1) {
		var healing sync.WaitGroup
		for _, p := range shuffled(patients) {
			// What flannel has not healed once stays broken.
			if p.column == ours || round == 0 {
				b.progress("round %d: %s", round+1, strings.ToLower(p.fault.name))
				p.suffer(&healing, giveUp)
				time.Sleep(200 * time.Millisecond)
			}
		}
		healing.Wait()
	}
	b.apiOutage(l, healthy, giveUp)
	b.note("Times run from the start of the command that does the damage to the first answered ping after it has ended.")
	b.note("Each fault has its own node, which has %d peers. flannel gets each fault once; never means not in %v.", len(l.Nodes)-1, giveUp)
	b.obstructed(l, peers[ours])
}

// An obstacle is something that the daemon could wait for.
type obstacle struct {
	name string
	put  func(*lab.Node)
}

var obstacles = []obstacle{
	{"the host ports' lock held", func(n *lab.Node) {
		n.HoldLock("/run/k3snet/hostports.lock")
		n.NFT("delete table inet k3snet-hostports")
	}},
	{"the xtables lock held", func(n *lab.Node) {
		n.HoldLock("/run/xtables.lock")
		n.Sh("XTABLES_LOCKFILE=/run/other.lock iptables-legacy -F FORWARD")
	}},
	{"a FIFO among the conflists", func(n *lab.Node) { n.PutFIFO("/etc/cni/net.d/00-x.conflist") }},
}

// obstructed times a join and a repair on nodes that each have an obstacle.
func (b *bench) obstructed(l *lab.Lab, peer netip.Addr) {
	// A daemon that waits for its obstacle takes 10 s or for ever.
	const giveUp = 3 * time.Second
	for i, o := range obstacles {
		b.progress("with %s", o.name)
		join, repair := b.row("A join, with "+o.name, "ms", bound, 1000), b.row("Delete the tunnel, with "+o.name, "ms", bound, 1000)
		n := l.AddNode(lab.NodeOptions{})
		n.Sh("iptables-legacy -P FORWARD ACCEPT")
		n.StartDaemon()
		pod := n.NewPod("web")
		pod.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": 8080, "containerPort": lab.Port, "protocol": "tcp"}}
		l.Must(pod.Add())
		pod.WaitReach(peer)
		o.put(n)
		// The daemon polls files and iptables-legacy every 2 s.
		time.Sleep(2500 * time.Millisecond)

		for round := range b.size(5, 1) {
			joiner, start := madeUpNode(100+10*i+round), time.Now()
			l.API.CreateNode(joiner)
			join.add(ours, waitFor(start, giveUp, func() bool { return routes(contender{n, ours}, joiner) }))

			start = time.Now()
			n.Sh("ip link del %s", tunnels[ours])
			took := waitFor(start, giveUp, func() bool { return pod.PingWithin(peer, 5*time.Millisecond+time.Since(start)/50) == nil })
			repair.add(ours, took)
			if math.IsInf(took, 1) {
				break // there is no tunnel to delete again
			}
			time.Sleep(500 * time.Millisecond)
		}
	}
	b.note("With a lock held or a FIFO, only k3snet is measured, and never means not in %v.", giveUp)
}

// routes reports whether n sends to a Node's pods through its tunnel.
func routes(n contender, peer *corev1.Node) bool {
	dev, _ := n.RouteDevice(netip.MustParsePrefix(peer.Spec.PodCIDR).Addr().Next())
	return dev == tunnels[n.column]
}

// apiOutage times the route of a Node that is created as the API server returns.
func (b *bench) apiOutage(l *lab.Lab, nodes []contender, giveUp time.Duration) {
	outage := time.Duration(b.size(15, 1)) * time.Second
	r := b.row(fmt.Sprintf("A join after the API server was away for %v", outage), "ms", bound, 5000)
	for round := range b.size(3, 1) {
		b.progress("API outage %d", round+1)
		l.API.StopServer()
		time.Sleep(outage)
		l.API.StartServer()
		joiner, start := madeUpNode(round), time.Now()
		l.API.CreateNode(joiner)
		var routing sync.WaitGroup
		for _, n := range nodes {
			routing.Go(func() {
				r.add(n.column, waitFor(start, giveUp, func() bool { return routes(n, joiner) }))
			})
		}
		routing.Wait()
	}
}

// waitFor returns the milliseconds from start until done holds, or infinity.
func waitFor(start time.Time, giveUp time.Duration, done func() bool) float64 {
	for ; time.Since(start) < giveUp; time.Sleep(time.Millisecond) {
		if done() {
			return ms(time.Since(start))
		}
	}
	return math.Inf(1)
}

// suffer does the damage, and records the time to heal in the background.
func (p patient) suffer(healing *sync.WaitGroup, giveUp time.Duration) {
	l, pod, dst := p.Lab, p.Pod(), p.peer
	if p.fault.egress {
		dst = l.Outside.IP(lab.V4)
	}
	old := p.Addrs[0]
	other := old.Addr().As4()
	other[3] ^= 0x80
	next := netip.PrefixFrom(netip.AddrFrom4(other), old.Bits())
	vars := fmt.Sprintf("dev=%s old=%s new=%s; ", tunnels[p.column], old, next)

	p.Sh("%s", vars+p.fault.before)
	start := time.Now()
	p.Sh("%s", vars+p.fault.script)
	if p.fault.name == newAddress {
		p.Addrs = []netip.Prefix{next}
		// As its kubelet would.
		l.API.PatchNode(p.Name+"/status", map[string]any{"status": map[string]any{"addresses": p.Object().Status.Addresses}})
	}
	healing.Go(func() {
		p.row.add(p.column, waitFor(start, giveUp, func() bool { return pod.PingWithin(dst, 5*time.Millisecond+time.Since(start)/50) == nil }))
	})
}
