package rulewalk

// Denial returns a rule that picks packets by a link, and drops some or sends
// them to a chain that does, unless a rule does so for the link's successor too.
func (t *Table) Denial(link, successor Link) (_ Drop, found bool) {
	drop, found := t.deniesOnly(link, successor)
	if !found {
		return drop, false
	}
	_, followed := t.deniesOnly(successor, link)
	return drop, !followed
}

// deniesOnly finds a rule that may deny a packet by one link, and none by the other.
func (t *Table) deniesOnly(one, other Link) (drop Drop, found bool) {
	sides := [][2]Packet{
		{{In: &one, vague: true}, {In: &other, vague: true}},
		{{Out: &one, vague: true}, {Out: &other, vague: true}},
	}
	picks := func(r rule) bool {
		for _, side := range sides {
			matches, v := r(&side[0])
			if alike, _ := r(&side[1]); matches != no && alike == no && t.mayDeny(v) {
				return true
			}
		}
		return false
	}
	seen := map[string]bool{}
	for _, b := range t.bases {
		if drop, found = t.search(b.chain, seen, picks); found {
			drop.Tool, drop.Table, drop.Base = t.Tool, t.Name, b.chain
			break
		}
	}
	return drop, found
}

func (t *Table) mayDeny(v verdict) bool {
	if v.action != jump && v.action != goTo {
		return v.denies()
	}
	_, found := t.search(v.chain, map[string]bool{}, func(r rule) bool {
		_, v := r(&Packet{vague: true})
		return v.denies()
	})
	return found
}

func (v verdict) denies() bool { return v.action == drop || v.action == reject }

// search returns the first chosen rule of a chain, or of those that it calls.
func (t *Table) search(chain string, seen map[string]bool, chosen func(rule) bool) (_ Drop, found bool) {
	if seen[chain] {
		return Drop{}, false
	}
	seen[chain] = true
	rules, _ := t.rules(chain) // what cannot be read is no evidence
	for i, r := range rules {
		_, v := r(&Packet{vague: true})
		if chosen(r) {
			return Drop{Chain: chain, Rule: i + 1, Reject: v.action == reject}, true
		}
		if v.action == jump || v.action == goTo {
			if drop, found := t.search(v.chain, seen, chosen); found {
				return drop, true
			}
		}
	}
	return Drop{}, false
}
