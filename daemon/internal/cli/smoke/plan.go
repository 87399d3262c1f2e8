package smoke

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
)

// apiName is in every cluster's DNS, under whichever domain a pod searches.
const apiName = "kubernetes.default.svc"

// plan gives node i its checks: against itself and the next nodes round the
// ring, so that every node is both caller and callee at a bounded cost.
func (t *test) plan(rows []*row, i int) (job task) {
	self := rows[i]
	add := func(c check) {
		switch {
		case t.skipped[c.Kind] != "":
		case slices.Contains(firstKinds, c.Kind):
			job.Checks = append(job.Checks, c)
		default:
			job.Later = append(job.Later, c)
		}
	}
	call := func(k kind, to *row, pod string, addrs []netip.Addr, port uint16) {
		for _, addr := range sharing(sharing(addrs, self.podIPs), to.podIPs) {
			add(check{Kind: k, Node: to.node, Pod: pod, Addr: netip.AddrPortFrom(addr, port)})
		}
	}
	for step := range min(len(rows), 1+maxPeers) {
		peer := rows[(i+step)%len(rows)]
		call(podToPod, peer, peer.server, peer.podIPs, agentPort)
		call(fullMTU, peer, peer.server, peer.podIPs, agentPort)
		if step < 2 {
			call(service, peer, peer.server, peer.serviceIPs, serverPort)
			call(hostPort, peer, peer.server, t.withHostPorts(peer.nodeIPs), t.HostPort)
			call(policy, peer, peer.server, peer.podIPs, agentPort)
		}
	}
	// The next node's NodePort, on the node with the pod and on one without.
	next := rows[(i+1)%len(rows)]
	for _, entry := range slices.Compact([]*row{next, self}) {
		call(nodePort, next, next.server, sharing(entry.nodeIPs, next.serviceIPs), next.nodePort)
	}
	call(hairpin, self, self.client, self.serviceIPs, clientPort)
	add(check{Kind: dns, Name: apiName})
	add(check{Kind: api, Name: "the Service kubernetes"})
	for _, target := range t.Egress {
		add(check{Kind: egress, Name: target})
	}
	job.Patience = t.Patience
	return job
}

// sharing returns those of addrs that have the family of one of others.
func sharing(addrs, others []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool {
		return !slices.ContainsFunc(others, func(b netip.Addr) bool { return a.Is4() == b.Is4() })
	})
}

// withHostPorts returns those of a node's primary addresses on which host ports answer.
func (t *test) withHostPorts(addrs []netip.Addr) []netip.Addr {
	return slices.DeleteFunc(slices.Clone(addrs), func(a netip.Addr) bool {
		return !t.hostPorts.Primary && !inet.Covers(t.hostPorts.CIDRs, inet.Single(a))
	})
}
