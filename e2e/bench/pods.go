package main

import (
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A contender is a node on which pods are made.
type contender struct {
	*lab.Node
	column column
}

// floorNode has a bridge and the plugin in floor/plugin.
func (b *bench) floorNode(l *lab.Lab) *lab.Node {
	n := l.AddNode(lab.NodeOptions{NoDaemon: true, Unlisted: true})
	n.InstallPlugin(b.floor("plugin"))
	n.Sh("ip link add cni0 address 02:00:00:00:00:01 up type bridge; ip addr add 10.250.0.1/16 dev cni0")
	n.WriteConflist(fmt.Sprintf(`{"type": "plugin", "bridge": %d, "dual": %t}`, n.Link("cni0").Attrs().Index, l.Options.Stack == lab.Dual))
	return n
}

func (b *bench) flannelNode(l *lab.Lab) *lab.Node {
	n := l.AddNode(lab.NodeOptions{NoDaemon: true})
	// The plugins need only the file that it has written.
	n.StartFlannel(b.flannel).Kill()
	return n
}

func referenceNode(l *lab.Lab) *lab.Node {
	n := l.AddNode(lab.NodeOptions{NoDaemon: true, Unlisted: true})
	n.InstallPlugin(lab.ReferencePlugin(l.T, "bridge"), lab.ReferencePlugin(l.T, "host-local"))
	n.WriteFile("/etc/cni/net.d/10-bridge.conflist", fmt.Sprintf(`{"name": "cbr0", "cniVersion": "1.0.0", "plugins": [
		{"type": "bridge", "hairpinMode": true, "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": %q}}]}`,
		n.PodCIDR(lab.V4)))
	return n
}

func newPods(n *lab.Node, count int) []*lab.Pod {
	pods := make([]*lab.Pod, count)
	for i := range pods {
		pods[i] = n.NewPod(fmt.Sprintf("pod%d", i))
	}
	return pods
}

// settle lets the work that one call leaves behind, such as a daemon's reaction
// or a child's exit, end before the next is timed.
func settle() { time.Sleep(10 * time.Millisecond) }

// inTurn runs ADD for each contender's first pod, then for each one's second,
// and so on; then DEL likewise. It returns the times by contender.
func (b *bench) inTurn(what string, pods [][]*lab.Pod) (add, del [][]float64) {
	order := make([]int, len(pods))
	for i := range order {
		order[i] = i
	}
	each := func(verb string, call func(*lab.Pod) error) [][]float64 {
		took := make([][]float64, len(pods))
		for i := range pods[0] {
			b.progress("%s %s, pod %d", verb, what, i+1)
			for _, c := range shuffled(order) {
				p := pods[c][i]
				p.Lab.Must(call(p))
				took[c] = append(took[c], ms(p.Took))
				settle()
			}
		}
		return took
	}
	return each("ADD", (*lab.Pod).Add), each("DEL", (*lab.Pod).Del)
}

func burst(pods []*lab.Pod, call func(*lab.Pod) error) float64 {
	var g errgroup.Group
	g.SetLimit(16)
	start := time.Now()
	for _, p := range pods {
		g.Go(func() error { return call(p) })
	}
	pods[0].Lab.Must(g.Wait())
	return ms(time.Since(start))
}

func benchPods(b *bench) {
	l := lab.New(b, lab.Options{Nodes: 1, API: true})
	count := b.size(110, 4)
	var pods [][]*lab.Pod // by column, then the reference's
	for _, n := range []*lab.Node{l.Nodes[0], b.flannelNode(l), b.floorNode(l), referenceNode(l)} {
		n.Pod() // the first one makes the bridge
		pods = append(pods, newPods(n, count))
	}

	add, del := b.inTurn("in turn", pods)
	b.row("ADD", "ms", faster, 5).charted("ADD").samples = [columns][]float64(add)
	b.row("DEL", "ms", faster, 5).charted("DEL").samples = [columns][]float64(del)
	b.row("ADD, against bridge + host-local", "ms", faster, 2).samples = [columns][]float64{add[ours], add[columns], add[limit]}
	b.row("DEL, against bridge + host-local", "ms", faster, 0).samples = [columns][]float64{del[ours], del[columns], del[limit]}

	adds := b.row(fmt.Sprintf("%d ADDs, 16 at a time", count), "ms", faster, 5).charted(fmt.Sprintf("%d ADDs, 16 at a time", count))
	dels := b.row(fmt.Sprintf("%d DELs, 16 at a time", count), "ms", faster, 0)
	for round := range b.size(3, 1) {
		for _, c := range shuffled([]column{ours, theirs, limit}) {
			b.progress("bursts, round %d", round+1)
			adds.add(c, burst(pods[c], (*lab.Pod).Add))
			dels.add(c, burst(pods[c], (*lab.Pod).Del))
			time.Sleep(200 * time.Millisecond)
		}
	}

	withPorts := [][]*lab.Pod{withHostPort(pods[ours][:b.size(40, 2)], "tcp"), withHostPort(pods[theirs][:b.size(40, 2)], "tcp")}
	add, del = b.inTurn("with a host port", withPorts)
	b.row("ADD with a host port", "ms", faster, 10).charted("ADD with a host port").samples = [columns][]float64{add[ours], add[theirs]}
	b.row("DEL with a host port", "ms", faster, 10).charted("DEL with a host port").samples = [columns][]float64{del[ours], del[theirs]}
	b.note("The limit is a plugin that only makes a veth with an address and a route, and deletes it from a child.")
}

// firstPing returns how long the first answer from the gateway takes, in the
// slower family.
func firstPing(p *lab.Pod) (worst float64) {
	for _, f := range p.Lab.Families() {
		worst = max(worst, waitFor(time.Now(), 10*time.Second, func() bool { return p.PingWithin(p.Node.Gateway(f), 50*time.Millisecond) == nil }))
	}
	return worst
}

func benchFullNode(b *bench) {
	l := lab.New(b, lab.Options{Stack: lab.Dual, API: true})
	count, part := b.size(1000, 10), b.size(100, 3)
	contenders := []contender{
		{l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.42.128.0/21", "fd00:42:0:80::/64"}}), ours},
		{b.floorNode(l), limit},
	}
	var pods [columns][]*lab.Pod
	var add, del, waits [columns][]float64
	for _, p := range newPods(b.flannelNode(l), part) {
		b.progress("flannel's %s", p.Name)
		l.Must(p.Add())
		waits[theirs] = append(waits[theirs], firstPing(p))
	}
	// Only the first and the last pods are timed, each on a node at rest: a new
	// pod's IPv6 multicasts keep a full bridge busy for a while.
	timed := func(i int) bool { return i < part || i >= count-part }
	call := func(p *lab.Pod, i int, verb func(*lab.Pod) error) float64 {
		if timed(i) {
			time.Sleep(10*time.Millisecond + time.Duration(i)*50*time.Microsecond)
		}
		l.Must(verb(p))
		return ms(p.Took)
	}
	for i := range count {
		b.progress("ADD, pod %d", i+1)
		for _, c := range shuffled(contenders) {
			p := c.NewPod(fmt.Sprintf("pod%d", i))
			pods[c.column], add[c.column] = append(pods[c.column], p), append(add[c.column], call(p, i, (*lab.Pod).Add))
			if c.column == ours {
				waits[ours] = append(waits[ours], firstPing(p))
			}
		}
	}
	del[ours], del[limit] = make([]float64, count), make([]float64, count)
	for i := count - 1; i >= 0; i-- {
		b.progress("DEL, pod %d", i+1)
		for _, c := range shuffled(contenders) {
			if timed(i) {
				del[c.column][i] = call(pods[c.column][i], i, (*lab.Pod).Del)
			} else if i == part {
				burst(pods[c.column][part:count-part], (*lab.Pod).Del)
			}
		}
	}

	b.row("First ping after ADD", "ms", bound, 0).samples = waits
	b.row("First ping after ADD, the slowest", "ms", bound, 100).samples = [columns][]float64{{slices.Max(waits[ours])}, {slices.Max(waits[theirs])}}
	for i, took := range [][columns][]float64{add, del} {
		verb := []string{"ADD", "DEL"}[i]
		var own []float64
		for _, from := range []int{0, count - part} {
			r := b.row(fmt.Sprintf("%s, pods %d-%d", verb, from+1, from+part), "ms", bound, 0)
			r.samples[ours], r.samples[limit] = took[ours][from:from+part], took[limit][from:from+part]
			own = append(own, median(r.samples[ours])-median(r.samples[limit]))
		}
		b.row(verb+", growth of the time above the limit", "ms", bound, 1).add(ours, own[1]-own[0])
	}
	b.note("flannel has %d pods, the others %d.", part, count)
}
