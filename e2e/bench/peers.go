package main

import (
	"fmt"
	"strings"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// benchPeers starts a daemon on ever longer nodes files. The first and the last
// peer in them, by name and by range, are real.
func benchPeers(b *bench) {
	l := lab.New(b, lab.Options{NoDaemon: true})
	n := l.AddNode(lab.NodeOptions{})
	ends := []*lab.Node{
		l.AddNode(lab.NodeOptions{Name: "first"}),
		l.AddNode(lab.NodeOptions{Name: "the-last", PodCIDRs: []string{"100.64.0.0/24"}}),
	}
	for _, end := range ends {
		end.StartDaemon()
	}
	entry := func(name string, addr, pods any) string {
		return fmt.Sprintf("  - name: %s\n    addresses: [%v]\n    podCIDRs: [%v]\n", name, addr, pods)
	}
	listed := func(m *lab.Node) string { return entry(m.Name, m.IP(lab.V4), m.PodCIDR(lab.V4)) }
	n.Bare, n.Args = true, []string{"--nodes-file=/etc/k3snet/nodes.yaml"}

	sizes := []int{b.size(5000, 20), b.size(20000, 50), b.size(50000, 200)}
	var speed, rss []*row
	for _, peers := range sizes {
		speed = append(speed, b.row(fmt.Sprintf("Start to all routes, %d peers", peers), "ms", bound, 0))
	}
	for _, peers := range sizes {
		rss = append(rss, b.row(fmt.Sprintf("RSS, %d peers", peers), "MiB", bound, 0))
	}
	for round := range b.size(3, 1) {
		for i, peers := range sizes {
			b.progress("%d peers, round %d", peers, round+1)
			var file strings.Builder
			file.WriteString("nodes:\n" + listed(ends[0]) + listed(n))
			for j := range peers {
				file.WriteString(entry(madeUpPeer(j)))
			}
			n.WriteFile("/etc/k3snet/nodes.yaml", file.String()+listed(ends[1]))
			p, took := b.coldStart(contender{n, ours}, peers)
			speed[i].add(ours, ms(took))
			n.WaitReady()
			time.Sleep(atRest)
			rss[i].add(ours, b.rss(p))
			pod := n.Pod()
			for _, end := range ends {
				l.Must(pod.SeenAs(end.Pod().IP(lab.V4), pod.IP(lab.V4)))
			}
			pod.Remove()
			p.Kill()
		}
	}
	for i, rows := range [][]*row{speed, rss} {
		perPeer := func(i int) float64 { return median(rows[i].samples[ours]) / float64(sizes[i]) }
		name := fmt.Sprintf("%s per peer at %d over that at %d", []string{"Time", "RSS"}[i], sizes[2], sizes[0])
		b.row(name, "", bound, 1.5).add(ours, perPeer(2)/perPeer(0))
	}
	b.note("No two ranges are adjacent. After each start, the first and the last peer answered a pod by TCP and UDP.")
}
