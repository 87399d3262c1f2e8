package hostport

import (
	"encoding/binary"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
)

// The first release knows these rules by their comments, and runs beside later ones
// during an upgrade. Changing a comment, a chain or a set would make the two fight.
const (
	counterPrefix = ", counted as "
	guardChain    = "guard"
	portsChain    = "hostports"
)

var tableID = nft.TableID{Family: nft.Inet, Name: layout.HostPortTable}

// The sets, by family. Each element has its pod's veth as its comment.
var (
	anySets     = [2]string{"any4", "any6"}         // protocol . port -> pod . port
	boundSets   = [2]string{"bound4", "bound6"}     // address . protocol . port -> pod . port
	hairpinSets = [2]string{"hairpin4", "hairpin6"} // pod . pod
)

// sets returns the sets with the entries' elements.
func sets(entries []Entry) (all []nft.Set) {
	elements := elementsOf(entries)
	for _, f := range inet.Families {
		address := nft.AddressType(f)
		endpoint := nft.ConcatType(address, nft.PortType)
		all = append(all,
			nft.Set{Name: anySets[f], Key: nft.ConcatType(nft.ProtocolType, nft.PortType), Value: endpoint},
			nft.Set{Name: boundSets[f], Key: nft.ConcatType(address, nft.ProtocolType, nft.PortType), Value: endpoint},
			nft.Set{Name: hairpinSets[f], Key: nft.ConcatType(address, address)})
	}
	for i, s := range all {
		all[i].Elements = elements[s.Name]
	}
	return all
}

// chains returns all rules. The NAT chains come just after kube-proxy's, so that
// a Service on the node's address wins, as with portmap.
func chains(a applied) []nft.Chain {
	ports := nft.Chain{Name: portsChain}
	prerouting := nft.Chain{Name: "prerouting", Base: nft.Base{Type: nft.NAT, Hook: nft.Prerouting, Priority: nft.PriorityDNAT + 1}}
	output := nft.Chain{Name: "output", Base: nft.Base{Type: nft.NAT, Hook: nft.Output, Priority: nft.PriorityDNAT + 1}}
	postrouting := nft.Chain{Name: "postrouting", Base: nft.Base{Type: nft.NAT, Hook: nft.Postrouting, Priority: nft.PrioritySNAT + 1}}
	for _, f := range inet.Families {
		loopback := loopbacks[f]
		skip := nft.NewRule("not on "+loopback.String(), nft.IsFamily(f), nft.Destination(f).In(loopback), nft.Then(nft.Return))
		prerouting.Rules = append(prerouting.Rules, skip)
		postrouting.Rules = append(postrouting.Rules, masquerade(f, "from a pod to itself, "+hairpinSets[f], nil, nft.Source(f)))
		if a.answersOnLoopback(f) {
			ports.Rules = append(ports.Rules, translate(boundSets[f], scope{loopback, countLoopback}, nft.Destination(f)))
			postrouting.Rules = append(postrouting.Rules, masquerade(f, "from loopback", nft.Source(f).In(loopback), nft.Destination(f)))
		} else {
			output.Rules = append(output.Rules, skip)
		}
		everywhere := scope{prefix: netip.PrefixFrom(loopback.Addr(), 0).Masked()}
		ports.Rules = append(ports.Rules, translate(boundSets[f], everywhere, nft.Destination(f)))
		for _, where := range a.scopes(f) {
			ports.Rules = append(ports.Rules, translate(anySets[f], where))
		}
	}
	toNode := nft.NewRule("to a local address", nft.IsToLocal(), nft.Then(nft.Jump(portsChain)))
	prerouting.Rules, output.Rules = append(prerouting.Rules, toNode), append(output.Rules, toNode)
	all := []nft.Chain{ports, prerouting, output, postrouting}
	if a.answersOnLoopback(inet.IPv4) {
		all = append(all, guard(a.Bridges))
	}
	return all
}

// Sample returns a table with every kind of rule that host ports need in nftables.
func Sample() nft.Table {
	a := applied{Settings: Settings{Loopback: true}}
	return nft.Table{ID: tableID, Sets: sets(nil), Chains: chains(a)}
}

// translate looks the port up in a map, whose keys start with the given fields.
func translate(set string, where scope, key ...nft.Field) nft.Rule {
	f, comment := inet.FamilyOf(where.prefix.Addr()), set+" on "+where.prefix.String()
	var count nft.Exprs
	if where.counter != "" {
		count, comment = nft.Count(), comment+counterPrefix+where.counter
	}
	lookup := nft.Lookup(set, append(key, nft.Protocol, nft.DestinationPort)...)
	return nft.NewRule(comment, nft.IsFamily(f), nft.Destination(f).In(where.prefix), lookup, count, nft.DNAT(f))
}

// masquerade is for a translated packet to a pod, if the field too holds that pod's address.
func masquerade(f inet.Family, comment string, match nft.Exprs, field nft.Field) nft.Rule {
	return nft.NewRule(comment, nft.IsFamily(f), match, nft.IsTranslated(),
		nft.InSet(hairpinSets[f], field, nft.Destination(f)), nft.Masquerade(false))
}

// guard drops what route_localnet would let in. Replies get their loopback address
// back later than this, so no packet that arrives with one is honest.
func guard(bridges []string) nft.Chain {
	chain := nft.Chain{Name: guardChain, Base: nft.Base{Type: nft.Filter, Hook: nft.Prerouting, Priority: nft.PriorityMangle}}
	for _, bridge := range bridges {
		for _, field := range []nft.Field{nft.Source(inet.IPv4), nft.Destination(inet.IPv4)} {
			chain.Rules = append(chain.Rules, nft.NewRule("no loopback address on "+bridge,
				nft.InLink.Is([]byte(bridge+"\x00")...), nft.IsFamily(inet.IPv4), field.In(loopbacks[inet.IPv4]), nft.Then(nft.Drop)))
		}
	}
	return chain
}

// elementsOf returns the entries' elements, by set.
func elementsOf(entries []Entry) map[string][]nft.Element {
	elements, hasHairpin := map[string][]nft.Element{}, map[nft.Element]bool{}
	for _, e := range entries {
		f, pod := e.family(), e.Pod.Addr().AsSlice()
		set, key := anySets[f], nft.Concat([]byte{Protocols[e.Protocol]}, nft.Port(e.Host.Port()))
		if !e.anyAddress() {
			set, key = boundSets[f], nft.Concat(e.Host.Addr().AsSlice())+key
		}
		elements[set] = append(elements[set], nft.Element{Key: key, Value: nft.Concat(pod, nft.Port(e.Pod.Port())), Comment: e.Owner})
		if hairpin := (nft.Element{Key: nft.Concat(pod, pod), Comment: e.Owner}); !hasHairpin[hairpin] {
			hasHairpin[hairpin] = true
			elements[hairpinSets[f]] = append(elements[hairpinSets[f]], hairpin)
		}
	}
	return elements
}

// entryOf is the inverse of elementsOf, for the elements of maps.
func entryOf(el nft.Element) (Entry, bool) {
	const word, protocolAndPort = 4, 8
	size := len(el.Value) - word
	isBound := len(el.Key) == size+protocolAndPort
	if size <= 0 || !isBound && len(el.Key) != protocolAndPort {
		return Entry{}, false
	}
	key, value := []byte(el.Key), []byte(el.Value)
	pod, _ := netip.AddrFromSlice(value[:size])
	host := netip.PrefixFrom(pod, 0).Masked().Addr()
	if isBound {
		host, _ = netip.AddrFromSlice(key[:size])
		key = key[size:]
	}
	e := Entry{
		Owner: el.Comment,
		Host:  netip.AddrPortFrom(host, binary.BigEndian.Uint16(key[word:])),
		Pod:   netip.AddrPortFrom(pod, binary.BigEndian.Uint16(value[size:])),
	}
	for name, number := range Protocols {
		if number == key[0] {
			e.Protocol = name
		}
	}
	return e, e.valid()
}

type nftBackend struct{ conn *nft.Conn }

// elements reads the kernel's, by set.
func (b nftBackend) elements() (map[string][]nft.Element, error) {
	exists, err := b.conn.Exists(tableID)
	if !exists {
		return nil, err
	}
	elements := map[string][]nft.Element{}
	for _, set := range slices.Concat(anySets[:], boundSets[:], hairpinSets[:]) {
		elements[set], err = b.conn.Elements(tableID, nft.Set{Name: set})
		if err != nil {
			return nil, err
		}
	}
	return elements, nil
}

func (b nftBackend) entries() (entries []Entry, err error) {
	elements, err := b.elements()
	for _, inSet := range elements {
		for _, el := range inSet {
			if e, ok := entryOf(el); ok {
				entries = append(entries, e)
			}
		}
	}
	return entries, err
}

func (b nftBackend) holds(a applied, entries []Entry) (bool, error) {
	if ok, err := b.conn.HasRules(nft.Table{ID: tableID, Chains: chains(a)}); !ok {
		return false, err
	}
	have, err := b.elements()
	return err == nil && !slices.ContainsFunc(sets(entries), func(want nft.Set) bool {
		missing, extra := kernel.Difference(have[want.Name], want.Elements)
		return len(missing)+len(extra) > 0
	}), err
}

func (b nftBackend) ensure(a applied, entries []Entry) (changed bool, err error) {
	changes, err := b.conn.Ensure(nft.Table{ID: tableID, Sets: sets(entries), Chains: chains(a)})
	return changes.Any(), err
}

// add adds entries to a sound table, and reads no set. It reports false if it could not.
func (b nftBackend) add(a applied, entries []Entry) bool {
	if ok, _ := b.conn.HasRules(nft.Table{ID: tableID, Chains: chains(a)}); !ok {
		return false
	}
	var changes []nft.SetChange
	for set, elements := range elementsOf(entries) {
		changes = append(changes, nft.SetChange{Set: set, Added: elements})
	}
	return b.conn.Update(tableID, changes...) == nil
}

func (b nftBackend) drop(entries []Entry) error {
	remove := func(bySet map[string][]nft.Element) error {
		var changes []nft.SetChange
		for set, elements := range bySet {
			owned := slices.DeleteFunc(elements, func(el nft.Element) bool { return el.Comment != entries[0].Owner })
			changes = append(changes, nft.SetChange{Set: set, Removed: owned})
		}
		return b.conn.Update(tableID, changes...)
	}
	if remove(elementsOf(entries)) == nil {
		return nil
	}
	// One missing element fails the transaction, so go by what is there.
	inKernel, err := b.elements()
	if err != nil {
		return err
	}
	return remove(inKernel)
}

func (b nftBackend) owned() ([]kernel.Item, error) { return b.conn.Owned(tableID) }

func (b nftBackend) packets() (map[string]uint64, error) {
	byComment, err := b.conn.Packets(tableID)
	counts := map[string]uint64{}
	for comment, packets := range byComment {
		_, counter, _ := strings.Cut(comment, counterPrefix)
		counts[counter] += packets
	}
	return counts, err
}
