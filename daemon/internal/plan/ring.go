package plan

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
)

// MaxProbed bounds the peers whose direct path is probed, and so the rate of
// probes, each of which must be repeated every second.
const MaxProbed = 256

// candidate reports whether a hop on VXLAN could be direct.
func (h Hop) candidate() bool { return h.Path == VXLAN && h.Gateway.IsValid() }

// Remark returns the peer's Note, or else why it is still on VXLAN.
func (p *Peer) Remark() string {
	i := slices.IndexFunc(p.Hops, Hop.candidate)
	switch {
	case i < 0:
		return p.Note
	case p.Hops[i].Probe:
		return cmp.Or(p.Note, "on VXLAN: probes with pod addresses do not cross the underlay both ways")
	}
	return fmt.Sprintf("on VXLAN: only %d peers are probed for a direct path", MaxProbed)
}

// withProbes has the candidates probed that are nearest to this node, in a ring
// ordered by name. Nearness is mutual, so both ends of a pair keep or drop it.
func (t *peerTable) withProbes() (all, probed []*Peer) {
	if t.count.candidates == 0 {
		return t.judged, nil
	}
	all = slices.Clone(t.judged)
	self, _ := search(all, t.from.name, peerName)
	// The two directions share the steps, so they stop where they meet.
	steps := len(all)
	for _, direction := range [][2]int{{self, 1}, {self - 1, -1}} {
		for i, found := direction[0], 0; steps > 0 && found < MaxProbed/2; i, steps = i+direction[1], steps-1 {
			at := (i + len(all)) % len(all)
			if slices.ContainsFunc(all[at].Hops, Hop.candidate) {
				all[at] = t.probe(all[at])
				probed, found = append(probed, all[at]), found+1
			}
		}
	}
	slices.SortFunc(probed, byName)
	return all, probed
}

// probe returns peer with its candidate hops probed, and direct where proven.
func (t *peerTable) probe(peer *Peer) *Peer {
	probed := *peer
	probed.Hops = slices.Clone(peer.Hops)
	for i := range probed.Hops {
		h := &probed.Hops[i]
		h.Probe = h.candidate()
		if h.Probe && t.proven[h.CIDR] {
			h.Path = Direct
		}
	}
	if last := find(t.probed, peerName(peer), peerName); last != nil && reflect.DeepEqual(last, &probed) {
		return last
	}
	return &probed
}
