package nft

import (
	"maps"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Changes tells what Ensure had to write.
type Changes struct {
	// Rules is set by any change but one to the elements of a set.
	Rules bool
	// Sets has those that are new or whose elements changed.
	Sets []SetChange
}

// Any reports whether anything was written.
func (c Changes) Any() bool { return c.Rules || len(c.Sets) > 0 }

// SetChange is a change to the elements of a set.
type SetChange struct {
	Set string
	// New means that the set had to be made.
	New            bool
	Added, Removed []Element
}

// contents is what the kernel has in a table, but for the elements.
type contents struct {
	exists bool
	// flags make a table dormant, or another program's.
	flags  uint32
	chains map[string]Base
	rules  map[string][]ListedRule
	sets   map[string]declaration
}

// readRules reads a table's chains and rules.
func (c *Conn) readRules(id TableID) (have contents, err error) {
	have.flags, have.exists, err = c.tableFlags(id)
	if !have.exists {
		return have, err
	}
	chains, err := c.Chains(id.Family)
	if err != nil {
		return have, err
	}
	have.chains, have.rules = map[string]Base{}, map[string][]ListedRule{}
	for _, chain := range chains {
		if chain.Table == id && !chain.anonymous {
			have.chains[chain.Name] = chain.Base
		}
	}
	rules, err := c.Rules(id, "")
	for _, r := range rules {
		have.rules[r.Chain] = append(have.rules[r.Chain], r)
	}
	return have, err
}

func (c *Conn) readContents(id TableID) (contents, error) {
	have, err := c.readRules(id)
	if err != nil {
		return have, err
	}
	if !have.exists {
		// Without nftables a write would wait for answers that never come.
		return have, c.Supported()
	}
	sets, err := list(c, question(unix.NFT_MSG_GETSET, netlink.Dump, id), parseSet)
	if err != nil {
		return have, err
	}
	have.sets = map[string]declaration{}
	for _, s := range sets {
		if s.flags&unix.NFT_SET_ANONYMOUS == 0 { // those go with their rules
			have.sets[s.name] = s.declaration
		}
	}
	return have, nil
}

// holds reports whether the kernel has a chain just as it is wanted.
func (have contents) holds(f Family, want Chain) bool {
	base, exists := have.chains[want.Name]
	return exists && base == want.Base && sameRules(f, have.rules[want.Name], want.Rules)
}

// conflicts reports whether something has a wanted name and another declaration.
// The kernel cannot change most of those in place.
func (have contents) conflicts(want Table) bool {
	chainDiffers := slices.ContainsFunc(want.Chains, func(c Chain) bool {
		base, exists := have.chains[c.Name]
		return exists && base != c.Base
	})
	setDiffers := slices.ContainsFunc(want.Sets, func(s Set) bool {
		declared, exists := have.sets[s.Name]
		return exists && declared != s.declaration()
	})
	return have.flags != 0 || chainDiffers || setDiffers
}

// HasRules reports whether the kernel has t's chains and rules, and no others.
// It reads no set, so its cost does not grow with the elements.
func (c *Conn) HasRules(t Table) (bool, error) {
	have, err := c.readRules(t.ID)
	if err != nil || !have.exists || have.flags != 0 || len(have.chains) != len(t.Chains) {
		return false, err
	}
	return !slices.ContainsFunc(t.Chains, func(want Chain) bool { return !have.holds(t.ID.Family, want) }), nil
}

// Ensure makes the kernel hold t, and no other chain or set in that table. It writes the
// difference, as one transaction. A chain whose rules differ is written anew, and
// the whole table if it is dormant or a chain's or set's declaration differs.
func (c *Conn) Ensure(t Table) (Changes, error) {
	e, err := c.compare(t)
	if err != nil || !e.changes().Any() {
		return Changes{}, err
	}
	if err := c.transact(t.ID, e.queue); err != nil {
		return Changes{}, err
	}
	return e.changes(), nil
}

// Update removes and then adds elements, as one transaction and without reading
// the kernel. It fails, and changes nothing, if one to be removed is not there.
func (c *Conn) Update(id TableID, changes ...SetChange) error {
	return c.transact(id, func(tx *transaction) { tx.changeElements(changes) })
}

// edit is the difference between the kernel's table and a wanted one.
type edit struct {
	deleteTable, addTable bool
	addSets               []Set
	// writeChains get their rules anew, and addChains are those of them that are missing.
	addChains, writeChains []Chain
	elements               []SetChange

	deleteChains []string
	deleteSets   map[string]declaration
}

func (e edit) changes() Changes {
	count := len(e.addSets) + len(e.writeChains) + len(e.deleteChains) + len(e.deleteSets)
	return Changes{Rules: e.addTable || count > 0, Sets: e.elements}
}

func (c *Conn) compare(want Table) (e edit, err error) {
	have, err := c.readContents(want.ID)
	if err != nil {
		return e, err
	}
	if have.conflicts(want) {
		e.deleteTable, have = true, contents{}
	}
	e.addTable = !have.exists

	// What is wanted is struck from have, which leaves what is foreign.
	for _, chain := range want.Chains {
		if _, exists := have.chains[chain.Name]; !exists {
			e.addChains = append(e.addChains, chain)
		}
		if !have.holds(want.ID.Family, chain) {
			e.writeChains = append(e.writeChains, chain)
		}
		delete(have.chains, chain.Name)
	}
	for _, set := range want.Sets {
		_, exists := have.sets[set.Name]
		change, err := c.compareElements(want.ID, set, exists)
		if err != nil {
			return e, err
		}
		if change.New {
			e.addSets = append(e.addSets, set)
		}
		if change.New || len(change.Added)+len(change.Removed) > 0 {
			e.elements = append(e.elements, change)
		}
		delete(have.sets, set.Name)
	}
	e.deleteChains, e.deleteSets = slices.Collect(maps.Keys(have.chains)), have.sets
	return e, nil
}

func (c *Conn) compareElements(id TableID, want Set, exists bool) (SetChange, error) {
	change := SetChange{Set: want.Name, New: !exists}
	if want.Dynamic || want.Seeded && exists {
		return change, nil
	}
	if !exists {
		change.Added = slices.Clone(want.Elements)
	} else if have, err := c.Elements(id, want); err != nil {
		return change, err
	} else if !slices.Equal(have, want.Elements) { // which spares a large set in order the map
		change.Added, change.Removed = kernel.Difference(have, want.Elements)
	}
	slices.SortFunc(change.Added, byKey)
	change.Added = slices.Compact(change.Added)
	return change, nil
}
