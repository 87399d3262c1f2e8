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

	// output is as of the last Changes. stale says that it is to be worked out again.
	output output
	stale  bool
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

// Set returns what must be watched for the input. It takes the input up if all of that has been listed, or if told to anyway.
func (c *Compiler) Set(in Input, have spec.Scope, anyway bool) (need spec.Scope) {
	subjectOf, subjects := c.subjectsOf(in)
	interest := interestOf(subjects)
	need = interest.scope(in.World.Namespaces)
	if !anyway && !have.Covers(need) {
		return need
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
	return need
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
		if c.match(pod, p, added) || !sameNames {
			p.class, changed = nil, true
		}
	}
	if !changed {
		return
	}
	for a, p := range c.peers {
		c.classify(a, p, false)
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
