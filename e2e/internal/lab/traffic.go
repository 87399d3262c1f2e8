package lab

import (
	"fmt"
	"slices"
	"strings"
)

// Pod returns a pod on the node that is made at the first call and then kept.
func (n *Node) Pod() *Pod {
	n.Lab.T.Helper()
	return n.probe(0)
}

func (n *Node) probe(i int) *Pod {
	n.Lab.T.Helper()
	for len(n.probes) <= i {
		n.probes = append(n.probes, n.AddPod(fmt.Sprintf("%s-%c", n.Name, 'a'+len(n.probes))))
	}
	return n.probes[i]
}

// WaitMesh waits until each node's Pod reaches every other's, in every family.
// With no nodes given it takes them all.
func (l *Lab) WaitMesh(nodes ...*Node) {
	l.T.Helper()
	if nodes == nil {
		nodes = l.Nodes
	}
	for _, f := range l.Families() {
		for _, a := range nodes {
			for _, b := range nodes {
				if a != b {
					a.Pod().WaitReach(b.Pod().IP(f))
				}
			}
		}
	}
}

// CheckTraffic is WaitMesh and then the whole matrix, in every family, each
// step at the first try: pod to pod on one node and across nodes with the
// source kept, node to pod, full-sized packets, a bulk transfer, and egress
// with the node's address (for IPv6, where the node's Args ask for ipv6-masq).
func (l *Lab) CheckTraffic(nodes ...*Node) {
	l.T.Helper()
	if nodes == nil {
		nodes = l.Nodes
	}
	l.WaitMesh(nodes...)
	for _, f := range l.Families() {
		for i, a := range nodes {
			from := a.Pod()
			for j, b := range nodes {
				to := b.Pod()
				if a == b {
					to = a.probe(1)
				}
				dst := to.IP(f)
				l.Must(from.SeenAs(dst, from.IP(f)))
				_, err := a.TCP(dst, Port)
				l.Must(err)
				l.Must(from.PingSize(dst, min(from.MTU(), to.MTU())))
				// The data comes back, so one transfer covers both directions.
				if i <= j {
					l.Must(from.Bulk(dst, 1<<20))
				}
			}
			masqueraded := f == V4 || slices.ContainsFunc(a.Args, func(s string) bool { return strings.Contains(s, "ipv6-masq") })
			// The last address is the node's own or that of a NAT in front of it.
			edge := a.Host
			if router := a.nics[0].network.Router; router != l.Router {
				edge = router
			}
			if masqueraded && a.IP(f).IsValid() {
				l.Must(from.SeenAs(l.Outside.IP(f), edge.IP(f)))
			}
		}
	}
}
