package trace

import (
	"cmp"
	"slices"
)

// Split sorts a node's sightings into visits. A packet may come twice, and a reply be repeated.
func Split(sightings []Sighting) (visits []Visit) {
	for _, reply := range []bool{false, true} {
		open := false
		for _, s := range sightings {
			if s.Reply != reply {
				continue
			}
			if !open || visits[len(visits)-1].endsBefore(s) {
				visits, open = append(visits, Visit{}), true
			}
			v := &visits[len(visits)-1]
			v.Sightings = append(v.Sightings, s)
		}
	}
	return visits
}

func (v Visit) endsBefore(next Sighting) bool {
	last := v.Last()
	returns := last.Hook == Postrouting && last.End && last.Out != "lo" && next.Hook == Prerouting
	_, repeats := v.At(next.Place)
	return returns || repeats
}

// Last returns the latest sighting.
func (v Visit) Last() Sighting { return v.Sightings[len(v.Sightings)-1] }

// At returns the sighting at a place, if there is one.
func (v Visit) At(p Place) (Sighting, bool) {
	return v.first(func(s Sighting) bool { return s.Place == p })
}

func (v Visit) first(wanted func(Sighting) bool) (Sighting, bool) {
	if i := slices.IndexFunc(v.Sightings, wanted); i >= 0 {
		return v.Sightings[i], true
	}
	return Sighting{}, false
}

// Stopped returns the sighting after which a rule dropped the packet, if one did.
func (v Visit) Stopped() (Sighting, bool) {
	return v.first(func(s Sighting) bool { return len(s.Stops) > 0 })
}

// Delivered reports whether the packet has reached a pod's port, or the node's sockets.
func (v Visit) Delivered() bool {
	_, toPod := v.At(Place{Hook: ToPod, End: true})
	_, toNode := v.At(Place{Hook: Input, End: true})
	_, stopped := v.Stopped()
	return (toPod || toNode) && v.Last().End && !stopped
}

// inner returns the packet as it was first and last seen outside VXLAN. Both are zero if it never was.
func (v Visit) inner() (first, last Packet) {
	for _, s := range v.Sightings {
		if !s.Wrapped {
			first, last = cmp.Or(first, s.Packet), s.Packet
		}
	}
	return first, last
}

// leg puts the visits of the packet, or of its reply, in order. The nodes' clocks differ, but each lowers the TTL.
func leg(all []Visit, reply bool) (visits []Visit) {
	ttl := func(v Visit) int {
		first, _ := v.inner()
		return int(first.TTL)
	}
	for _, v := range all {
		if len(v.Sightings) == 0 || v.Last().Reply != reply {
			continue
		}
		// A node may be no more than a router between the ends of a tunnel.
		if _, passes := v.At(Place{Hook: Postrouting, End: true, Wrapped: true}); passes && ttl(v) == 0 {
			continue
		}
		switch i := slices.IndexFunc(visits, func(other Visit) bool { return other.Node == v.Node && ttl(other) == ttl(v) }); {
		case i < 0:
			visits = append(visits, v)
		case v.Delivered() && !visits[i].Delivered():
			visits[i] = v
		}
	}
	// A node's own packet reaches the next with the TTL that it started with.
	comesIn := func(v Visit) int { return map[Hook]int{Prerouting: 1}[v.Sightings[0].Hook] }
	slices.SortStableFunc(visits, func(a, b Visit) int { return cmp.Or(ttl(b)-ttl(a), comesIn(a)-comesIn(b)) })
	return visits
}
