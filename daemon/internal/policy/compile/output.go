package compile

import (
	"cmp"
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/daemon/internal/policy/spec"
	"k3snet.io/k3snet/internal/kernel"
)

// output stands for all entries but those of Pods. What has not changed keeps its pointer, and is passed over in a comparison.
type output struct {
	segments []segment
	rows     map[place]*rows
	tables   map[*table]bool
}

// place is a local address, in one direction.
type place struct {
	addr      netip.Addr
	direction spec.Direction
}

// rows are a side's port tables: by the class's number, where they differ from a stranger's.
type rows struct {
	rest    *table
	byClass map[uint32]*table
}

// lacking appends the entries that r has and other has not. Either may be nil.
func (r *rows) lacking(to []Entry, other *rows, at place) []Entry {
	if r == nil || r == other {
		return to
	}
	other = cmp.Or(other, &rows{})
	if r.rest != other.rest {
		to = append(to, Entry{Map: Rest, Direction: at.direction, Addr: at.addr, Value: r.rest.number})
	}
	for class, t := range r.byClass {
		if other.byClass[class] != t {
			to = append(to, Entry{Map: Rows, Direction: at.direction, Addr: at.addr, Number: class, Value: t.number})
		}
	}
	return to
}

// lacking appends the entries that o has and other has not.
func (o output) lacking(to []Entry, other output) []Entry {
	if !slices.Equal(o.segments, other.segments) {
		nets, _ := kernel.Difference(netEntries(other.segments), netEntries(o.segments))
		to = append(to, nets...)
	}
	for at, r := range o.rows {
		to = r.lacking(to, other.rows[at], at)
	}
	for t := range o.tables {
		if !other.tables[t] {
			to = t.entries(to)
		}
	}
	return to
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
		last := c.output
		c.output = c.build()
		added, removed = c.output.lacking(added, last), last.lacking(removed, c.output)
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

// Entries yields all entries, as of the last Changes if nothing has happened since.
func (c *Compiler) Entries(yield func(Entry) bool) {
	for _, e := range c.output.lacking(nil, output{}) {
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

// build works out the rows of the classes that are in use, and forgets all else.
func (c *Compiler) build() output {
	stranger := c.class(nil, nil, false)
	live := map[*class]bool{stranger: true}
	for _, s := range c.segments {
		live[s.vacant], live[s.base] = true, true
	}
	for _, class := range c.local {
		live[class] = true
	}
	sameClasses := true
	for _, class := range c.classes {
		if class.users > 0 {
			live[class] = true
		}
		sameClasses, class.built = sameClasses && class.built == live[class], live[class]
	}

	out := output{segments: c.segments, rows: map[place]*rows{}, tables: map[*table]bool{}}
	for _, s := range c.subjects {
		for d := range s.sides {
			if side := &s.sides[d]; side.rows == nil || !sameClasses {
				side.rows = c.rowsOf(s, spec.Direction(d), stranger, live)
			}
		}
	}
	counted := map[*rows]bool{}
	for a := range c.local {
		s := c.subjectOf[c.in.Local[a].Identity]
		for d := spec.Ingress; s != nil && d <= spec.Egress; d++ {
			r := s.sides[d].rows
			if out.rows[place{a, d}] = r; !counted[r] {
				counted[r] = true
				r.addTables(out.tables)
			}
		}
	}
	c.collect(live)
	return out
}

func (r *rows) addTables(to map[*table]bool) {
	to[r.rest] = true
	for _, t := range r.byClass {
		to[t] = true
	}
}

func (c *Compiler) rowsOf(s *subject, d spec.Direction, stranger *class, live map[*class]bool) *rows {
	r := &rows{rest: c.table(s, d, stranger), byClass: map[uint32]*table{}}
	if len(s.sides[d].byGroup) == 0 && d == spec.Ingress || len(s.sides[d].steps) == 0 {
		return r // no rule tells peers apart
	}
	for class := range live {
		if t := c.table(s, d, class); t != r.rest {
			r.byClass[class.number] = t
		}
	}
	return r
}

func (c *Compiler) collect(live map[*class]bool) {
	dead := map[*class]bool{}
	for key, class := range c.classes {
		if !live[class] {
			dead[class] = true
			delete(c.classes, key)
			delete(c.numbers, class.number)
		}
	}
	for pod, p := range c.profiles {
		if _, local := c.subjectOf[pod]; p.users == 0 && !local {
			delete(c.profiles, pod)
		} else if dead[p.class] {
			p.class = nil
		}
	}
	tables, rules := map[*table]bool{}, map[*spec.Rule]bool{}
	for _, s := range c.subjects {
		for _, side := range s.sides {
			for class := range dead {
				delete(side.tables, class)
			}
			side.rows.addTables(tables)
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
