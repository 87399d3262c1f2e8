package compile

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/internal/inet"
)

// peer is an address that a Pod claims.
type peer struct {
	pod *spec.Pod
	// class is nil if the address needs no entry.
	class *class
}

// ChangePods takes in what has happened to the cluster's Pods.
func (c *Compiler) ChangePods(changes []spec.PodChange) {
	for _, change := range changes {
		if pod := change.New; pod != nil {
			c.podCount++
			c.profileOf(pod.Identity).users++
			for _, a := range pod.Addrs {
				c.claim(a, append(c.claimants(a), pod))
			}
		}
		if pod := change.Old; pod != nil {
			c.podCount--
			for _, a := range pod.Addrs {
				c.claim(a, slices.DeleteFunc(c.claimants(a), func(p *spec.Pod) bool { return p == pod }))
			}
			p := c.profileOf(pod.Identity)
			if p.users--; p.users <= 0 {
				delete(c.profiles, pod.Identity)
			}
		}
	}
}

func (c *Compiler) claimants(a netip.Addr) []*spec.Pod {
	if p, claimed := c.peers[a]; claimed {
		return append([]*spec.Pod{p.pod}, c.rivals[a]...)
	}
	return nil
}

// claim gives an address to the newest Pod. An older one has lost it, and its status has not caught up.
func (c *Compiler) claim(a netip.Addr, pods []*spec.Pod) {
	slices.SortFunc(pods, func(p, q *spec.Pod) int {
		return cmp.Or(cmp.Compare(q.Created, p.Created), strings.Compare(p.Namespace, q.Namespace), strings.Compare(p.Name, q.Name))
	})
	delete(c.rivals, a)
	if len(pods) > 1 {
		c.rivals[a] = pods[1:]
	}
	if len(pods) == 0 {
		c.move(a, c.peers[a].class, nil)
		delete(c.peers, a)
		return
	}
	c.classify(a, peer{pods[0], c.peers[a].class}, true)
}

func (c *Compiler) classify(a netip.Addr, p peer, store bool) {
	var now *class
	// On this node, only the kernel knows who has an address.
	if c.segments != nil && !inet.Contains(c.in.PodCIDRs, a) {
		if class, own := c.classOf(a, p.pod.Identity); own {
			now = class
		}
	}
	if now != p.class || store {
		c.move(a, p.class, now)
		c.peers[a] = peer{p.pod, now}
	}
}

func (c *Compiler) move(a netip.Addr, from, to *class) {
	if from == to {
		return
	}
	if _, noted := c.moved[a]; !noted {
		c.moved[a] = from
	}
	if from != nil {
		from.users--
	}
	if to != nil {
		to.users++
		c.stale = c.stale || !to.built
	}
}

// PodAt returns the remote Pod that has an address, if it is watched.
func (c *Compiler) PodAt(a netip.Addr) *spec.Pod { return c.peers[a].pod }

// PodCount returns how many Pods are watched.
func (c *Compiler) PodCount() int { return c.podCount }
