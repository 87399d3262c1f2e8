package main

import (
	"fmt"
	"time"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// againstBare adds a row that has the bare underlay in flannel's column.
func (r *race) againstBare(t trial, s scale, target float64) {
	row := r.row("Fast path: "+t.load.name+", against the bare underlay", t.load.unit, s, target)
	row.paired = true
	for c, t := range []trial{ours: t, theirs: {r.bare, t.load, false}} {
		r.cells[t] = append(r.cells[t], &row.samples[c])
	}
}

// benchFastPods compares a node that has the fast path with one that has not.
func benchFastPods(b *bench) {
	l := lab.New(b, lab.Options{NoDaemon: true})
	fast := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.42.128.0/22"}})
	plain := l.AddNode(lab.NodeOptions{PodCIDRs: []string{"10.42.132.0/22"}})
	fast.EnableFastPath()
	l.StartDaemons()
	nodes := []*lab.Node{ours: fast, theirs: plain}
	fill := func(count int) {
		for _, n := range nodes {
			b.progress("adding %d pods", count)
			burst(newPods(n, count), (*lab.Pod).Add)
		}
		fast.WaitFastPath(count)
	}

	count := b.size(110, 4)
	fill(count)
	del := b.row("DEL, against no fast path", "ms", share, 1.25)
	for i := range count {
		b.progress("DEL, pod %d", i+1)
		for _, c := range shuffled([]column{ours, theirs}) {
			p := nodes[c].Pods()[0]
			p.Remove()
			del.add(c, ms(p.Took))
			settle()
		}
	}

	count = b.size(500, 4)
	fill(count)
	stop := b.row(fmt.Sprintf("Stopping with %d pods, against no fast path", count), "ms", bound, 1000)
	for round := range b.size(3, 1) {
		b.progress("stopping, round %d", round+1)
		for _, c := range shuffled([]column{ours, theirs}) {
			start := time.Now()
			nodes[c].StopDaemon()
			stop.add(c, ms(time.Since(start)))
			nodes[c].StartDaemon()
			fast.WaitFastPath(count)
		}
	}
	b.note("The second column is k3snet without the fast path.")
}
