package routing

import (
	"maps"
	"slices"
)

// ledger holds the wanted entries of one kernel table, keyed as the kernel keys
// them, and how they have changed since they were last written.
type ledger[K, E comparable] struct {
	key     func(E) K
	entries map[K]wanted[E]
	// before has what was wanted under each key that has changed: the zero E if
	// nothing. It is nil until the first write.
	before map[K]E
}

// wanted counts the hops that need an entry. Two may share one.
type wanted[E comparable] struct {
	entry E
	hops  int32
}

func newLedger[K, E comparable](key func(E) K) ledger[K, E] {
	return ledger[K, E]{key: key, entries: map[K]wanted[E]{}}
}

// count adds a hop's need of e, or with -1 takes it away.
func (l *ledger[K, E]) count(e E, by int32) {
	key := l.key(e)
	was := l.entries[key]
	if _, noted := l.before[key]; !noted && l.before != nil {
		l.before[key] = was.entry
	}
	if was.hops+by == 0 {
		delete(l.entries, key)
	} else {
		l.entries[key] = wanted[E]{e, was.hops + by}
	}
}

// agrees reports whether the kernel's notification of e is as wanted, and whether
// e is ours. marked says that it bears our mark.
func (l *ledger[K, E]) agrees(e E, deleted, marked bool) (expected, ours bool) {
	if w, ok := l.entries[l.key(e)]; ok {
		return !deleted && w.entry == e, true
	}
	return deleted || !marked, marked
}

// edit is what to write and what to delete. An entry that a write replaces is
// not deleted.
type edit[E comparable] struct {
	write, remove []E
	// repair is set if some of that is not explained by a change of the plan.
	repair bool
}

// settle returns the edit that makes the kernel hold the ledger. With audit set
// it goes by inKernel, and otherwise by what was wanted before.
func (l *ledger[K, E]) settle(audit bool, inKernel []E) (ed edit[E]) {
	var none E
	before, keys := l.before, maps.Keys(l.entries)
	l.before = map[K]E{}
	if !audit {
		inKernel = slices.DeleteFunc(slices.Collect(maps.Values(before)), func(e E) bool { return e == none })
		keys = maps.Keys(before)
	}
	wasWanted := func(e E) bool {
		if old, changed := before[l.key(e)]; changed {
			return old == e
		}
		return l.entries[l.key(e)].entry == e
	}

	present := make(map[K]bool, len(inKernel))
	for _, e := range inKernel {
		if key := l.key(e); l.entries[key].entry == e {
			present[key] = true
		}
	}
	for key := range keys {
		if w, ok := l.entries[key]; ok && !present[key] {
			ed.write, ed.repair = append(ed.write, w.entry), ed.repair || wasWanted(w.entry)
		}
	}
	for _, e := range inKernel {
		w, planned := l.entries[l.key(e)]
		if replaced := planned && !present[l.key(e)]; w.entry != e && !replaced {
			ed.remove, ed.repair = append(ed.remove, e), ed.repair || !wasWanted(e)
		}
	}
	ed.repair = ed.repair && before != nil
	return ed
}
