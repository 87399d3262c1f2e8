package main

import (
	"fmt"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// benchOthers measures what large tables cost that are not k3snet's.
func benchOthers(b *bench) {
	// The routes come first, and are left to change while the rest is measured.
	measureRoutes := b.besideRoutes(lab.New(b, lab.Options{NoDaemon: true}))
	l := lab.New(b, lab.Options{API: true, NoDaemon: true})
	b.besideFlows(l)
	b.besideServices(l)
	b.note("The kernel has one table of connections for all nodes, so each walk passes over both contenders' entries.")
	measureRoutes()
}

// besideRoutes starts the churn, and returns the function that ends and reports it.
func (b *bench) besideRoutes(l *lab.Lab) (report func()) {
	count := b.size(500_000, 100)
	b.progress("adding %d routes", count)
	cpu := b.row(fmt.Sprintf("%d routes, one change a second: CPU", count), "% of a core", bound, 1)
	rss := b.row("The same: RSS above that with none", "MiB", bound, 10)
	crowded, empty := l.AddNode(lab.NodeOptions{}), l.AddNode(lab.NodeOptions{})
	crowded.AddRoutes(count)
	crowded.StartDaemon()
	empty.StartDaemon()
	time.Sleep(2 * time.Second)
	churn := crowded.Start(lab.Cmd{Args: []string{"sh", "-ec",
		"while sleep 1; do ip route del 32.0.0.0/24; sleep 1; ip route add 32.0.0.0/24 dev eth0 proto bgp; done"}})
	start, before := time.Now(), b.cpu(crowded.Daemon)
	return func() {
		// A whole minute takes in the daemon's periodic audit.
		for time.Since(start) < time.Duration(b.size(60, 2))*time.Second {
			b.progress("changing routes")
			time.Sleep(time.Second)
		}
		if !churn.Running() {
			b.Fatalf("the routes have stopped changing: %s", churn.Log())
		}
		cpu.add(ours, 100*(b.cpu(crowded.Daemon)-before).Seconds()/time.Since(start).Seconds())
		rss.add(ours, b.rss(crowded.Daemon)-b.rss(empty.Daemon))
	}
}

// withHostPort returns pods that have a host port each.
func withHostPort(pods []*lab.Pod, protocol string) []*lab.Pod {
	for i, p := range pods {
		p.Runtime.CapabilityArgs["portMappings"] = []map[string]any{{"hostPort": 8000 + i, "containerPort": lab.Port, "protocol": protocol}}
	}
	return pods
}

// portRows times ADD and DEL with a host port on our node and on flannel's.
func (b *bench) portRows(what, protocol string, nodes [2]*lab.Node, s scale, target float64) {
	var pods [][]*lab.Pod
	for _, n := range nodes {
		n.Pod() // the first one makes the bridge
		pods = append(pods, withHostPort(newPods(n, b.size(5, 1)), protocol))
	}
	add, del := b.inTurn(what, pods)
	b.row("ADD "+what, "ms", s, target).samples = [columns][]float64{add[ours], add[theirs]}
	b.row("DEL "+what, "ms", s, target).samples = [columns][]float64{del[ours], del[theirs]}
}

func (b *bench) besideServices(l *lab.Lab) {
	count := b.size(10_000, 10)
	b.progress("adding %d Services", count)
	nodes := [2]*lab.Node{l.AddNode(lab.NodeOptions{Args: []string{"--firewall-mode=iptables"}}), b.flannelNode(l)}
	nodes[ours].StartDaemon()
	for _, n := range nodes {
		n.AddServices(count)
	}
	b.portRows(fmt.Sprintf("with a host port in iptables, beside %d Services", count), "tcp", nodes, faster, 1)
}

func (b *bench) besideFlows(l *lab.Lab) {
	count := b.size(200_000, 100)
	b.progress("adding %d connections", count)
	n := l.AddNode(lab.NodeOptions{Args: []string{"--backend=host-gw"}})
	n.StartDaemon()
	nodes := [2]*lab.Node{n, b.flannelNode(l)}
	withFew := b.peakOfADD(n)
	for _, n := range nodes {
		n.AddFlows(count)
	}
	b.portRows(fmt.Sprintf("with a UDP host port, beside %d connections", count), "udp", nodes, bound, 300)
	b.row("The same ADD: peak RSS above that with none", "MiB", bound, 2).add(ours, b.peakOfADD(n)-withFew)

	cpu := b.row("A host-gw join there: CPU", "ms", bound, 0)
	for i := range b.size(5, 1) {
		b.progress("join %d", i+1)
		before, node := b.cpu(n.Daemon), madeUpNode(i)
		node.Annotations["flannel.alpha.coreos.com/backend-type"] = "host-gw"
		node.Annotations["flannel.alpha.coreos.com/public-ip"] = fmt.Sprint("192.168.77.", 200+i)
		l.API.CreateNode(node)
		b.waitRoutes(n, n.Daemon, i+1)
		time.Sleep(time.Second)
		cpu.add(ours, ms(b.cpu(n.Daemon)-before))
	}
}

// peakOfADD returns the plugin's peak RSS in an ADD with a UDP host port, in MiB.
func (b *bench) peakOfADD(n *lab.Node) float64 {
	const file = "/run/peak"
	n.Pod() // the first one makes the bridge
	n.InstallPlugin(b.floor("peak"))
	pod := withHostPort(newPods(n, 1), "udp")[0]
	n.WithPluginUnder(n.BinDir+"/peak "+file, func() { n.Lab.Must(pod.Add()) })
	pod.Remove()
	return field(n.ReadFile(file), "") / 1024
}
