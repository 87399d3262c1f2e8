package routing

import (
	"flag"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestMain(m *testing.M) {
	_ = flag.Set("rapid.seed", "1")
	_ = flag.Set("rapid.nofailfile", "true")
	m.Run()
}

// An entry's key is its tens, so 11 and 12 replace each other in the kernel.
func TestLedgerKeepsTheKernelAsWanted(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		key := func(e int) int { return e / 10 }
		entries := rapid.SampledFrom([]int{11, 12, 21, 22, 31, 41})
		l, kernel := newLedger(func(e int) slot { return slotOf(key(e)) }), map[int]int{}
		var needs []int
		written := map[int]int{}
		damaged, first := false, true
		t.Repeat(map[string]func(*rapid.T){
			"need": func(t *rapid.T) {
				e := entries.Draw(t, "entry")
				if i := slices.IndexFunc(needs, func(other int) bool { return key(other) == key(e) }); i >= 0 {
					e = needs[i]
				}
				needs = append(needs, e)
				l.count(e, 1)
			},
			"drop": func(*rapid.T) {
				if len(needs) > 0 {
					l.count(needs[0], -1)
					needs = needs[1:]
				}
			},
			"damage": func(t *rapid.T) {
				e := entries.Draw(t, "entry")
				kernel[key(e)], damaged = e, true
				if rapid.Bool().Draw(t, "delete") {
					delete(kernel, key(e))
				}
			},
			"settle": func(t *rapid.T) {
				want := map[int]int{}
				for _, e := range needs {
					want[key(e)] = e
				}
				audit := damaged || first || rapid.Bool().Draw(t, "audit")
				intact := maps.Equal(kernel, written)
				var ed edit[int]
				if audit {
					ed = l.settle(slices.Collect(maps.Values(kernel)), slices.Values(needs))
				} else {
					ed = l.advance()
				}
				for _, e := range ed.write {
					if kernel[key(e)] == e {
						t.Fatalf("%d is written again", e)
					}
					kernel[key(e)] = e
				}
				for _, e := range ed.remove {
					delete(kernel, key(e))
				}
				if !maps.Equal(kernel, want) {
					t.Fatalf("the kernel has %v, want %v", kernel, want)
				}
				if planned := intact || first; planned && ed.repair || !planned && maps.Equal(want, written) && !ed.repair {
					t.Fatalf("counted as a repair: %t", ed.repair)
				}
				written, damaged, first = want, false, false
			},
		})
	})
}
