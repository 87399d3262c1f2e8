package compile

import (
	"fmt"
	"maps"
	"slices"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
)

// A group is known by the digest of what it matches, so equal ones in many rules are one.
type group struct {
	verdict.Group
	key digest
}

func groupsOf(r *spec.Rule) (groups []group) {
	for _, g := range verdict.Groups(r) {
		var description []byte
		switch {
		case g.Pods != nil:
			description = fmt.Appendf(nil, "pods %#v", *g.Pods)
		case g.Nodes != nil:
			description = fmt.Appendf(nil, "nodes %#v", *g.Nodes)
		case g.Addresses != nil:
			description = fmt.Appendf(nil, "addresses %v", g.Addresses.Ranges())
		}
		groups = append(groups, group{g, digestOf(description)})
	}
	return groups
}

// A subject is all that applies to a local pod. Pods with the same policies and named ports share one.
type subject struct {
	policies []*spec.Policy
	ports    []spec.NamedPort
	sides    [2]side
}

// side is a subject in one direction.
type side struct {
	steps  []verdict.Step
	groups [][]group
	// anyone has the steps that match every peer, and byGroup the others.
	anyone  []int
	byGroup map[digest][]int
	tables  map[*class]*table
	rows    *rows
}

func (c *Compiler) newSubject(policies []*spec.Policy, ports []spec.NamedPort) *subject {
	s := &subject{policies: policies, ports: ports}
	for d := range s.sides {
		side := side{steps: verdict.Steps(policies, spec.Direction(d)), byGroup: map[digest][]int{}, tables: map[*class]*table{}}
		for i, step := range side.steps {
			groups, known := c.groupCache[step.Rule]
			if !known {
				groups = groupsOf(step.Rule)
				c.groupCache[step.Rule] = groups
			}
			side.groups = append(side.groups, groups)
			if step.AllPeers {
				side.anyone = append(side.anyone, i)
			}
			for _, g := range groups {
				side.byGroup[g.key] = append(side.byGroup[g.key], i)
			}
		}
		s.sides[d] = side
	}
	return s
}

// subjectsOf returns the subject of each pod whose namespace is known: nil if no policy selects it.
func (c *Compiler) subjectsOf(in Input) (byPod map[*spec.Identity]*subject, all []*subject) {
	byPod = map[*spec.Identity]*subject{}
	unchanged := in.World == c.in.World && slices.Equal(in.Policies, c.in.Policies)
	add := func(pod *spec.Identity) {
		namespace, known := in.World.Namespaces[pod.Namespace]
		if _, done := byPod[pod]; done || !known {
			return
		}
		var policies []*spec.Policy
		if last, seen := c.subjectOf[pod]; !seen || !unchanged {
			policies = verdict.Selecting(in.Policies, pod, namespace)
		} else if last != nil {
			policies = last.policies
		}
		if len(policies) == 0 {
			byPod[pod] = nil
			return
		}
		same := func(s *subject) bool { return slices.Equal(s.policies, policies) && slices.Equal(s.ports, pod.Ports) }
		if i := slices.IndexFunc(all, same); i >= 0 {
			byPod[pod] = all[i]
			return
		}
		if i := slices.IndexFunc(c.subjects, same); i >= 0 {
			byPod[pod] = c.subjects[i]
		} else {
			byPod[pod] = c.newSubject(policies, pod.Ports)
		}
		all = append(all, byPod[pod])
	}
	for _, pod := range in.Expected {
		add(pod.Identity)
	}
	for _, pod := range in.Local {
		add(pod.Identity)
	}
	return byPod, all
}

// interest is what the local pods' rules can tell of a peer.
type interest struct {
	groups map[digest]group
	// names are the port names in egress rules.
	names map[string]bool
	// wary is set if a pod that is not known yet may be denied what a stranger is allowed.
	wary bool
	// everyPod is set if any pod at all may be told from one that is not known.
	everyPod bool
}

func interestOf(subjects []*subject) interest {
	in := interest{groups: map[digest]group{}, names: map[string]bool{}}
	for _, s := range subjects {
		for d, side := range s.sides {
			for i, step := range side.steps {
				in.add(step, side.groups[i], spec.Direction(d))
			}
		}
	}
	return in
}

func (in *interest) add(step verdict.Step, groups []group, d spec.Direction) {
	var named, bySelector, byAddress bool
	for _, p := range step.Ports {
		if p.Name != "" && d == spec.Egress {
			in.names[p.Name], named = true, true
		}
	}
	for _, g := range groups {
		in.groups[g.key] = g
		bySelector = bySelector || g.Pods != nil && !g.IsEveryPod()
		byAddress = byAddress || g.Addresses != nil || g.IsEveryPod()
	}
	in.wary = in.wary || step.Action != spec.Accept && (bySelector || named)
	in.everyPod = in.everyPod || in.wary || named && (step.AllPeers || byAddress)
}

func (in interest) equal(other interest) bool {
	sameGroups := maps.EqualFunc(in.groups, other.groups, func(group, group) bool { return true })
	return sameGroups && in.wary == other.wary && maps.Equal(in.names, other.names)
}

// fewNamespaces is how many are watched one by one, before one watch of all Pods takes their place.
const fewNamespaces = 8

// scope returns what must be watched.
func (in interest) scope(namespaces map[string]spec.Labels) spec.Scope {
	scope, reached := spec.Scope{Local: true, AllPods: in.everyPod}, map[string]bool{}
	for _, g := range in.groups {
		scope.Nodes = scope.Nodes || g.Nodes != nil
		switch {
		case g.Pods == nil || g.IsEveryPod() || scope.AllPods:
		case g.Pods.Namespace != "":
			reached[g.Pods.Namespace] = true
		default:
			for name, labels := range namespaces {
				if verdict.Reaches(g.Pods, name, labels) {
					reached[name] = true
				}
			}
		}
		scope.AllPods = scope.AllPods || len(reached) > fewNamespaces
	}
	if !scope.AllPods {
		scope.PodsOf = slices.Sorted(maps.Keys(reached))
	}
	return scope
}

// table returns the verdicts for connections between the subject and a class.
func (c *Compiler) table(s *subject, d spec.Direction, peer *class) *table {
	side := &s.sides[d]
	if t := side.tables[peer]; t != nil {
		return t
	}
	matches := map[int]verdict.Match{}
	if peer.unclaimed {
		for i, groups := range side.groups {
			if slices.ContainsFunc(groups, func(g group) bool { return g.Pods != nil }) {
				matches[i] = verdict.Maybe
			}
		}
	}
	for _, i := range side.anyone {
		matches[i] = verdict.Yes
	}
	for _, key := range peer.groups {
		for _, i := range side.byGroup[key] {
			matches[i] = verdict.Yes
		}
	}
	names := verdict.Names{Ports: s.ports}
	if d == spec.Egress {
		names = verdict.Names{Ports: peer.ports, Unknown: peer.unclaimed}
	}
	var steps []verdict.Step
	var peerMatches []verdict.Match
	for _, i := range slices.Sorted(maps.Keys(matches)) {
		steps, peerMatches = append(steps, side.steps[i]), append(peerMatches, matches[i])
	}
	side.tables[peer] = c.intern(makeTable(steps, peerMatches, names))
	return side.tables[peer]
}
