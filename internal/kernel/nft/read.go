package nft

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

func name(kind uint16, value string) netlink.Attribute {
	return netlink.Attribute{Type: kind, Data: []byte(value + "\x00")}
}

// question asks about a table or, if id has no name, about a family.
func question(kind netlink.HeaderType, flags netlink.HeaderFlags, id TableID, more ...netlink.Attribute) Request {
	if id.Name != "" {
		more = append(more, name(tableAttribute, id.Name))
	}
	return Request{unix.NFNL_SUBSYS_NFTABLES<<8 | kind, flags, id.Family, more}
}

// list returns all the answers to a question. What does not exist has none.
func list[T any](c *Conn, r Request, parse func(netlink.Message) T) ([]T, error) {
	answers, err := kernel.Retry(func() (answers []T, err error) {
		interrupted, err := c.do(r, func(m netlink.Message) { answers = append(answers, parse(m)) })
		if interrupted && err == nil {
			err = kernel.ErrInterrupted
		}
		return answers, err
	})
	switch {
	case isAbsent(err):
		return nil, nil
	case err != nil:
		return nil, fmt.Errorf("reading nftables: %w", err)
	}
	return answers, nil
}

// tableFlags returns the table's flags, if it exists.
func (c *Conn) tableFlags(id TableID) (flags uint32, exists bool, err error) {
	found, err := list(c, question(unix.NFT_MSG_GETTABLE, 0, id), func(m netlink.Message) uint32 {
		return number(attribute(m.Data[headerSize:], unix.NFTA_TABLE_FLAGS))
	})
	if len(found) == 0 {
		return 0, false, err
	}
	return found[0], true, nil
}

// Exists reports whether the kernel has a table. A kernel without nftables has none.
func (c *Conn) Exists(id TableID) (bool, error) {
	_, exists, err := c.tableFlags(id)
	return exists, err
}

// Chains lists the chains of all tables of a family.
func (c *Conn) Chains(f Family) ([]ListedChain, error) {
	return list(c, question(unix.NFT_MSG_GETCHAIN, netlink.Dump, TableID{Family: f}), parseChain)
}

// Chain returns one chain, if it exists.
func (c *Conn) Chain(id TableID, chain string) (_ ListedChain, exists bool, _ error) {
	found, err := list(c, question(unix.NFT_MSG_GETCHAIN, 0, id, name(unix.NFTA_CHAIN_NAME, chain)), parseChain)
	if len(found) == 0 {
		return ListedChain{}, false, err
	}
	return found[0], true, nil
}

// Rules lists the rules of a chain or, given "", of the whole table.
func (c *Conn) Rules(id TableID, chain string) ([]ListedRule, error) {
	var only []netlink.Attribute
	if chain != "" {
		only = append(only, name(unix.NFTA_RULE_CHAIN, chain))
	}
	return list(c, question(unix.NFT_MSG_GETRULE, netlink.Dump, id, only...), parseRule)
}

// Verdicts returns the verdict of each rule of a chain, and keeps nothing else of it.
func (c *Conn) Verdicts(id TableID, chain string) ([]Verdict, error) {
	q := question(unix.NFT_MSG_GETRULE, netlink.Dump, id, name(unix.NFTA_RULE_CHAIN, chain))
	return list(c, q, func(m netlink.Message) Verdict { return parseRule(m).Verdict() })
}

// Decode returns the expressions of each rule of a chain, without those that the
// library does not know.
func (c *Conn) Decode(id TableID, chain string) ([]Exprs, error) {
	var rules []*nftables.Rule
	err := c.open()
	if err == nil {
		rules, err = c.library.GetRules(id.inLibrary(), &nftables.Chain{Name: chain})
	}
	if err != nil {
		c.Close() // answers may be left unread
		return nil, fmt.Errorf("reading chain %s of nftables table %s: %w", chain, id, err)
	}
	decoded := make([]Exprs, len(rules))
	for i, r := range rules {
		decoded[i] = r.Exprs
	}
	return decoded, nil
}

// Packets returns what a table's rules have counted, summed by their comments.
func (c *Conn) Packets(id TableID) (map[string]uint64, error) {
	rules, err := c.Rules(id, "")
	if err != nil {
		return nil, err
	}
	counts := map[string]uint64{}
	for _, r := range rules {
		if data, counted := r.last("counter"); counted {
			counts[r.Comment] += number64(attribute(data, unix.NFTA_COUNTER_PACKETS))
		}
	}
	return counts, nil
}

// ListedSet is a set that the kernel has.
type ListedSet struct {
	Interval bool
	// RangesByField means that the intervals are of a concatenation, with a range for each field.
	RangesByField bool
	Elements      []Element
}

// ReadSet returns a set whose declaration the caller does not know, if it exists.
func (c *Conn) ReadSet(id TableID, set string) (s ListedSet, exists bool, _ error) {
	found, err := list(c, question(unix.NFT_MSG_GETSET, 0, id, name(unix.NFTA_SET_NAME, set)), parseSet)
	if len(found) == 0 {
		return s, false, err
	}
	s.Interval = found[0].flags&unix.NFT_SET_INTERVAL != 0
	s.RangesByField = s.Interval && found[0].flags&nftables.NFT_SET_CONCAT != 0
	s.Elements, err = c.Elements(id, Set{Name: set, Interval: s.Interval && !s.RangesByField})
	return s, true, err
}

// Elements returns what the kernel has in a set, in the order of the keys. A set
// that does not exist is empty.
func (c *Conn) Elements(id TableID, s Set) ([]Element, error) {
	var elements []Element
	var ends []string
	// A change to any table flags this listing as interrupted, so on a busy node a
	// large set might never be read without that flag. Yet only a change to the
	// set itself can leave a gap, and adding an element twice does no harm.
	err := c.Do(question(unix.NFT_MSG_GETSETELEM, netlink.Dump, id, name(unix.NFTA_SET_ELEM_LIST_SET, s.Name)), func(m netlink.Message) {
		for _, data := range kernel.Attributes(attribute(m.Data[headerSize:], unix.NFTA_SET_ELEM_LIST_ELEMENTS), 0) {
			if e, isEnd := parseElement(data); isEnd {
				ends = append(ends, e.Key)
			} else {
				elements = append(elements, e)
			}
		}
	})
	if err != nil && !isAbsent(err) {
		return nil, fmt.Errorf("reading set %s of nftables table %s: %w", s.Name, id.Name, err)
	}
	slices.SortFunc(elements, byKey)
	elements = slices.Compact(elements) // a hash table that grows meanwhile repeats some
	if s.Interval {
		closeIntervals(elements, ends)
	}
	return elements, nil
}

// Element asks for one key of a set. Of an interval that holds the key, it returns the start.
func (c *Conn) Element(id TableID, set, key string) (e Element, exists bool, _ error) {
	keys := kernel.Nested(unix.NFTA_SET_ELEM_LIST_ELEMENTS, kernel.Nested(unix.NFTA_LIST_ELEM, kernel.Nested(unix.NFTA_SET_ELEM_KEY,
		netlink.Attribute{Type: unix.NFTA_DATA_VALUE, Data: []byte(key)})))
	q := question(unix.NFT_MSG_GETSETELEM, 0, id, name(unix.NFTA_SET_ELEM_LIST_SET, set), keys)
	found, err := list(c, q, func(m netlink.Message) Element {
		e, _ := parseElement(attribute(attribute(m.Data[headerSize:], unix.NFTA_SET_ELEM_LIST_ELEMENTS), unix.NFTA_LIST_ELEM))
		return e
	})
	if len(found) == 0 {
		return e, false, err
	}
	return found[0], true, nil
}

// Addresses returns what a set of single addresses holds, in order.
func (c *Conn) Addresses(id TableID, set string) (addrs []netip.Addr, err error) {
	elements, err := c.Elements(id, Set{Name: set})
	for _, r := range Ranges(elements) {
		addrs = append(addrs, r.From())
	}
	return addrs, err
}
