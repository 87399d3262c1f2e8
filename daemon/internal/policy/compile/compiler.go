package compile

import (
	"cmp"
	"maps"
	"net/netip"
	"reflect"
	"slices"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/daemon/internal/policy/verdict"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Input is all that the entries depend on, but for the remote Pods. It is not changed afterwards.
type Input struct {
	Policies []*spec.Policy
	World    *verdict.World
	PodCIDRs []netip.Prefix
	// Local has this node's pods by the addresses that they really have.
	Local map[netip.Addr]*spec.LocalPod
	// Expected are the Pods that are bound to this node. What their rules need is made ready before they start.
	Expected []*spec.LocalPod
}

// Compiler is for one goroutine at a time.
type Compiler struct {
	in Input

	groupCache map[*spec.Rule][]group
	subjects   []*subject
	subjectOf  map[*spec.Identity]*subject
	interest   interest
	// selectors are the groups of interest that select pods.
	selectors []group

	segments []segment
	profiles map[*spec.Identity]*profile
	peers    map[netip.Addr]peer
	rivals   map[netip.Addr][]*spec.Pod
	podCount int
	// local has the class of each local address whose pod's namespace is known.
	local map[netip.Addr]*class

	classes map[digest]*class
	tables  map[string]*table
	numbers numbers

	// entries are all but those of Pods, as of the last Changes. stale says that they are to be worked out again.
	entries []Entry
	stale   bool
	// moved has the class that addresses had at the last Changes.
	moved map[netip.Addr]*class
	// narrowed is set if something may have lost a permission since then.
	narrowed bool
}

// New returns a compiler that knows nothing.
func New() *Compiler {
	return &Compiler{
		in: Input{World: &verdict.World{}}, groupCache: map[*spec.Rule][]group{}, profiles: map[*spec.Identity]*profile{},
		peers: map[netip.Addr]peer{}, rivals: map[netip.Addr][]*spec.Pod{}, moved: map[netip.Addr]*class{},
		classes: map[digest]*class{}, tables: map[string]*table{}, numbers: numbers{},
	}
}

// Set returns what must be watched for the input, and takes it up only if all of that has been listed.
func (c *Compiler) Set(in Input, have spec.Scope) (need spec.Scope, taken bool) {
	if !have.Local {
		return spec.Scope{Local: true}, false
	}
	subjectOf, subjects := c.subjectsOf(in)
	interest := interestOf(subjects)
	need = interest.scope(in.World.Namespaces)
	if !have.Covers(need) {
		return need, false
	}

	last, lastInterest, lastSubjects := c.in, c.interest, c.subjectOf
	c.in, c.subjectOf, c.subjects, c.interest, c.stale = in, subjectOf, subjects, interest, true
	if c.segments == nil || !interest.equal(lastInterest) || in.World != last.World || !slices.Equal(in.PodCIDRs, last.PodCIDRs) {
		c.reclassify(lastInterest, last)
	}

	lastLocal := c.local
	c.local = map[netip.Addr]*class{}
	for a, pod := range in.Local {
		if _, known := subjectOf[pod.Identity]; known {
			c.local[a], _ = c.classOf(a, pod.Identity)
		}
	}
	for a, class := range lastLocal {
		if pod := in.Local[a]; pod == nil || c.local[a] != class || subjectOf[pod.Identity] != lastSubjects[last.Local[a].Identity] {
			c.narrowed = true
		}
	}
	return need, true
}

// reclassify follows a change in what tells peers apart.
func (c *Compiler) reclassify(lastInterest interest, last Input) {
	var added []group
	c.selectors = nil
	for key, g := range c.interest.groups {
		if g.Pods == nil {
			continue
		}
		c.selectors = append(c.selectors, g)
		if _, known := lastInterest.groups[key]; !known {
			added = append(added, g)
		}
	}
	segments := c.segmentsOf()
	changed := !slices.Equal(segments, c.segments) || !slices.Equal(c.in.PodCIDRs, last.PodCIDRs)
	c.segments, c.narrowed = segments, c.narrowed || changed

	// A node that joins mostly ends here.
	sameNamespaces := reflect.ValueOf(c.in.World.Namespaces).UnsafePointer() == reflect.ValueOf(last.World.Namespaces).UnsafePointer()
	if !changed && sameNamespaces && c.interest.equal(lastInterest) {
		return
	}
	sameNames := maps.Equal(c.interest.names, lastInterest.names)
	for pod, p := range c.profiles {
		if c.match(pod, p, added); !sameNames {
			p.class = nil
		}
	}
	for a, p := range c.peers {
		c.classify(a, p, false)
	}
}

// Changes returns how the entries differ from those at the last call, and whether a connection may have lost its permission.
func (c *Compiler) Changes() (added, removed []Entry, narrowed bool) {
	if c.segments == nil {
		return nil, nil, false
	}
	for a, from := range c.moved {
		to := c.peers[a].class
		if from == to {
			continue
		}
		if from != nil {
			removed = append(removed, Entry{Map: Pods, Addr: a, Value: from.number})
		}
		if to != nil {
			added = append(added, Entry{Map: Pods, Addr: a, Value: to.number})
		}
		vacant := c.segmentOf(a).vacant
		c.narrowed = c.narrowed || c.mayNarrow(cmp.Or(from, vacant), cmp.Or(to, vacant))
	}
	if c.stale {
		entries := c.build()
		more, fewer := kernel.Difference(c.entries, entries)
		c.entries, added, removed = entries, append(added, more...), append(removed, fewer...)
	}
	narrowed = c.narrowed
	c.moved, c.stale, c.narrowed = map[netip.Addr]*class{}, false, false
	return added, removed, narrowed
}

func (c *Compiler) mayNarrow(from, to *class) bool {
	for _, s := range c.subjects {
		for _, d := range []spec.Direction{spec.Ingress, spec.Egress} {
			if was, is := c.table(s, d, from), c.table(s, d, to); was != is && was.number != Deny && is.number != Allow {
				return true
			}
		}
	}
	return false
}

// build works out all entries but those of Pods, and forgets what they do not use.
func (c *Compiler) build() []Entry {
	stranger := c.class(nil, nil, false)
	live := map[*class]bool{stranger: true}
	for _, s := range c.segments {
		live[s.vacant], live[s.base] = true, true
	}
	for _, class := range c.local {
		live[class] = true
	}
	for _, class := range c.classes {
		if class.built = live[class] || class.users > 0; class.built {
			live[class] = true
		}
	}

	entries, used := c.netEntries(nil), map[*table]bool{}
	for a := range c.local {
		s := c.subjectOf[c.in.Local[a].Identity]
		for d := spec.Ingress; s != nil && d <= spec.Egress; d++ {
			rest := c.table(s, d, stranger)
			entries, used[rest] = append(entries, Entry{Map: Rest, Direction: d, Addr: a, Value: rest.number}), true
			for class := range live {
				if t := c.table(s, d, class); t != rest {
					entries, used[t] = append(entries, Entry{Map: Rows, Direction: d, Addr: a, Number: class.number, Value: t.number}), true
				}
			}
		}
	}
	for t := range used {
		entries = t.entries(entries)
	}
	c.collect(live)
	return entries
}

func (c *Compiler) collect(live map[*class]bool) {
	for key, class := range c.classes {
		if !live[class] {
			delete(c.classes, key)
			delete(c.numbers, class.number)
		}
	}
	for pod, p := range c.profiles {
		if _, local := c.subjectOf[pod]; p.users == 0 && !local {
			delete(c.profiles, pod)
		} else if !live[p.class] {
			p.class = nil
		}
	}
	tables, rules := map[*table]bool{}, map[*spec.Rule]bool{}
	for _, s := range c.subjects {
		for _, side := range s.sides {
			maps.DeleteFunc(side.tables, func(class *class, _ *table) bool { return !live[class] })
			for _, t := range side.tables {
				tables[t] = true
			}
			for _, step := range side.steps {
				rules[step.Rule] = true
			}
		}
	}
	for key, t := range c.tables {
		if !tables[t] {
			delete(c.tables, key)
			delete(c.numbers, t.number)
		}
	}
	maps.DeleteFunc(c.groupCache, func(r *spec.Rule, _ []group) bool { return !rules[r] })
}

// Entries yields all entries, as of the last Changes if nothing has happened since.
func (c *Compiler) Entries(yield func(Entry) bool) {
	for _, e := range c.entries {
		if !yield(e) {
			return
		}
	}
	for a, p := range c.peers {
		if p.class != nil && !yield(Entry{Map: Pods, Addr: a, Value: p.class.number}) {
			return
		}
	}
}

// Input returns what was last taken up.
func (c *Compiler) Input() Input { return c.in }

// Local is what has been decided for a local address.
type Local struct {
	Pod   *spec.LocalPod
	Class uint32
	// Free says that no policy selects the pod.
	Free bool
}

// Local reports false for an address that has not been judged.
func (c *Compiler) Local(a netip.Addr) (Local, bool) {
	class := c.local[a]
	if class == nil {
		return Local{}, false
	}
	pod := c.in.Local[a]
	return Local{pod, class.number, c.subjectOf[pod.Identity] == nil}, true
}

// Allows reports whether the pod at a local address may have a connection with a peer. It is true if that has not been judged.
func (c *Compiler) Allows(own netip.Addr, d spec.Direction, peer netip.Addr, port verdict.Port) bool {
	if c.local[own] == nil {
		return true
	}
	s := c.subjectOf[c.in.Local[own].Identity]
	if s == nil {
		return true
	}
	class := c.peers[peer].class
	if inet.Contains(c.in.PodCIDRs, peer) {
		class = c.local[peer]
	}
	return c.table(s, d, cmp.Or(class, c.segmentOf(peer).vacant)).allows(port)
}
