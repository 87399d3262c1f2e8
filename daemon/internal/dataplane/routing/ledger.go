package routing

import (
	"hash/maphash"
	"iter"
)

// ledger knows the wanted entries of one kernel table, keyed as the kernel keys
// them, and how they have changed since they were last written. The plan has the
// entries themselves, so it keeps only their hashes.
type ledger[E comparable] struct {
	key     func(E) slot
	entries map[slot]wanted
	// changed is nil until the first write.
	changed map[slot]change[E]
}

// slot stands for the fields by which the kernel tells entries apart. It is their
// hash, with a seed that nobody else knows.
type slot uint64

var slotSeed = maphash.MakeSeed()

func slotOf[K comparable](fields K) slot { return slot(maphash.Comparable(slotSeed, fields)) }

// wanted counts the hops that need an entry. Two may share one.
type wanted struct {
	digest uint32
	hops   int32
}

// change has what was wanted under a key, or the zero E, and the entry last counted there.
type change[E any] struct{ was, is E }

func newLedger[E comparable](key func(E) slot) ledger[E] {
	return ledger[E]{key: key, entries: map[slot]wanted{}}
}

// count adds a hop's need of e, or with -1 takes it away.
func (l *ledger[E]) count(e E, by int32) {
	key := l.key(e)
	was := l.entries[key]
	if l.changed != nil {
		c, noted := l.changed[key]
		if !noted && was.hops > 0 {
			c.was = e
		}
		l.changed[key] = change[E]{c.was, e}
	}
	if was.hops+by == 0 {
		delete(l.entries, key)
	} else {
		l.entries[key] = wanted{uint32(slotOf(e)), was.hops + by}
	}
}

// find reports whether anything is wanted under e's key, and whether that is e.
func (l *ledger[E]) find(e E) (key slot, planned, same bool) {
	key = l.key(e)
	w, planned := l.entries[key]
	return key, planned, planned && w.digest == uint32(slotOf(e))
}

// agrees reports whether the kernel's notification of e is as wanted, and whether
// e is ours. marked says that it bears our mark.
func (l *ledger[E]) agrees(e E, deleted, marked bool) (expected, ours bool) {
	if _, planned, same := l.find(e); planned {
		return !deleted && same, true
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

// advance returns the edit from what was wanted before to what is now.
func (l *ledger[E]) advance() (ed edit[E]) {
	var none E
	for key, c := range l.changed {
		_, planned := l.entries[key]
		switch {
		case planned && c.is != c.was:
			ed.write = append(ed.write, c.is)
		case !planned && c.was != none:
			ed.remove = append(ed.remove, c.was)
		}
	}
	l.changed = map[slot]change[E]{}
	return ed
}

// settle returns the edit from inKernel to all that was counted.
func (l *ledger[E]) settle(inKernel []E, all iter.Seq[E]) (ed edit[E]) {
	changed := l.changed
	l.changed = map[slot]change[E]{}
	wasWanted := func(e E, key slot, isWanted bool) bool {
		if c, ok := changed[key]; ok {
			return c.was == e
		}
		return isWanted
	}

	// settled is true for what the kernel has, and false for what is to be written.
	settled := make(map[slot]bool, len(l.entries))
	for _, e := range inKernel {
		if key, _, same := l.find(e); same {
			settled[key] = true
		}
	}
	ed.write = make([]E, 0, len(l.entries)-len(settled))
	for e := range all {
		key, _, same := l.find(e)
		if _, done := settled[key]; same && !done {
			ed.write, ed.repair, settled[key] = append(ed.write, e), ed.repair || wasWanted(e, key, true), false
		}
	}
	for _, e := range inKernel {
		key, planned, same := l.find(e)
		if replaced := planned && !settled[key]; !same && !replaced {
			ed.remove, ed.repair = append(ed.remove, e), ed.repair || !wasWanted(e, key, false)
		}
	}
	ed.repair = ed.repair && changed != nil
	return ed
}
