package kernel

// Difference returns what turns have into want. Each keeps its order, without repeats.
func Difference[E comparable](have, want []E) (added, removed []E) {
	settled := make(map[E]bool, len(have))
	for _, e := range have {
		settled[e] = false
	}
	for _, e := range want {
		if _, known := settled[e]; !known {
			added = append(added, e)
		}
		settled[e] = true
	}
	for _, e := range have {
		if !settled[e] {
			removed, settled[e] = append(removed, e), true
		}
	}
	return added, removed
}
