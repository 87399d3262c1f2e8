package routing

import (
	"hash/maphash"
	"maps"
	"slices"
)

// ledger holds the wanted entries of one kernel table, keyed as the kernel keys
// them, and how they have changed since they were last written.
type ledger[E comparable] struct {
	key     func(E) slot
	entries map[slot]wanted[E]
	// before has what was wanted under each key that has changed: the zero E if
	// nothing. It is nil until the first write.
	before map[slot]E
}

// slot stands for the fields by which the kernel tells entries apart. It is their
// hash, which takes a fifth of the memory, with a seed that nobody else knows.
type slot uint64

var slotSeed = maphash.MakeSeed()

func slotOf[K comparable](fields K) slot { return slot(maphash.Comparable(slotSeed, fields)) }

// wanted counts the hops that need an entry. Two may share one.
type wanted[E comparable] struct {
	entry E
	hops  int32
}

func newLedger[E comparable](key func(E) slot) ledger[E] {
	return ledger[E]{key: key, entries: map[slot]wanted[E]{}}
}

// count adds a hop's need of e, or with -1 takes it away.
func (l *ledger[E]) count(e E, by int32) {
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
func (l *ledger[E]) agrees(e E, deleted, marked bool) (expected, ours bool) {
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
func (l *ledger[E]) settle(audit bool, inKernel []E) (ed edit[E]) {
	var none E
	before, keys := l.before, maps.Keys(l.entries)
	l.before = map[slot]E{}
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

	present := make(map[slot]bool, len(inKernel))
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
