package hostport

import (
	"encoding/binary"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/pods/nft"
)

const (
	// The library silently truncates a message of more than 64 KiB.
	elementsPerMessage = 400
	// statusDNAT is IPS_DST_NAT.
	statusDNAT    = 1 << 5
	counterPrefix = ", counted as "
	guardChain    = "guard"
)

var (
	nftTable = &nftables.Table{Family: nftables.TableFamilyINet, Name: "k3snet-hostports"}
	natChain = nftables.Chain{Name: "hostports"}
)

// sets are one family's. Each element has its pod's veth as its comment.
type sets struct {
	anyAddress *nftables.Set // protocol . port -> pod . port
	oneAddress *nftables.Set // address . protocol . port -> pod . port
	hairpin    *nftables.Set // pod . pod
}

func newSets(like netip.Addr) sets {
	address, suffix, id := nftables.TypeIPAddr, "4", uint32(40)
	if like.Is6() {
		address, suffix, id = nftables.TypeIP6Addr, "6", 60
	}
	concat, protocol, port := nftables.MustConcatSetType, nftables.TypeInetProto, nftables.TypeInetService
	// With IDs given, the library keeps off its unguarded global counter.
	return sets{
		&nftables.Set{Table: nftTable, ID: id, Name: "any" + suffix, KeyType: concat(protocol, port), IsMap: true, DataType: concat(address, port)},
		&nftables.Set{Table: nftTable, ID: id + 1, Name: "bound" + suffix, KeyType: concat(address, protocol, port), IsMap: true, DataType: concat(address, port)},
		&nftables.Set{Table: nftTable, ID: id + 2, Name: "hairpin" + suffix, KeyType: concat(address, address)},
	}
}

func (s sets) all() []*nftables.Set { return []*nftables.Set{s.anyAddress, s.oneAddress, s.hairpin} }

// layout returns the table without its elements. The NAT chains come just after
// kube-proxy's, so that a Service on the node's address wins, as with portmap.
func layout(a applied) nft.Table {
	hook := func(name string, kind nftables.ChainType, hook *nftables.ChainHook, priority nftables.ChainPriority) nft.Chain {
		return nft.Chain{Chain: nftables.Chain{Name: name, Type: kind, Hooknum: hook, Priority: &priority}}
	}
	table := nft.Table{Table: nftTable}
	ports := nft.Chain{Chain: natChain}
	prerouting := hook("prerouting", nftables.ChainTypeNAT, nftables.ChainHookPrerouting, -99)
	output := hook("output", nftables.ChainTypeNAT, nftables.ChainHookOutput, -99)
	postrouting := hook("postrouting", nftables.ChainTypeNAT, nftables.ChainHookPostrouting, 101)
	guard := hook(guardChain, nftables.ChainTypeFilter, nftables.ChainHookPrerouting, -150)

	for _, loopback := range families {
		like := loopback.Addr()
		s := newSets(like)
		table.Sets = append(table.Sets, s.all()...)
		family, words := byte(unix.NFPROTO_IPV4), uint32(like.BitLen()/32)
		if like.Is6() {
			family = unix.NFPROTO_IPV6
		}
		isFamily := nft.Meta(expr.MetaKeyNFPROTO, family)
		// A concatenation fills consecutive 32-bit registers.
		const first = unix.NFT_REG32_00
		translate := func(set *nftables.Set, where scope) {
			var key []expr.Any
			next := uint32(first)
			if set == s.oneAddress {
				key, next = append(key, nft.Destination.Load(like, first)), first+words
			}
			key = append(key, &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: next},
				&expr.Payload{DestRegister: next + 1, Base: expr.PayloadBaseTransportHeader, Offset: 2, Len: 2},
				&expr.Lookup{SourceRegister: first, DestRegister: first, IsDestRegSet: true, SetName: set.Name, SetID: set.ID})
			comment := set.Name + " on " + where.prefix.String()
			if where.counter != "" {
				key, comment = append(key, &expr.Counter{}), comment+counterPrefix+where.counter
			}
			ports.Rules = append(ports.Rules, nft.NewRule(comment, isFamily, nft.Destination.In(where.prefix), key,
				[]expr.Any{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(family), RegAddrMin: first, RegProtoMin: first + words}}))
		}
		masquerade := func(comment string, match []expr.Any, field nft.Field) {
			postrouting.Rules = append(postrouting.Rules, nft.NewRule(comment, isFamily, match, []expr.Any{
				&expr.Ct{Key: expr.CtKeySTATUS, Register: 1},
				&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: binary.NativeEndian.AppendUint32(nil, statusDNAT), Xor: make([]byte, 4)},
				&expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: make([]byte, 4)},
				field.Load(like, first), nft.Destination.Load(like, first+words),
				&expr.Lookup{SourceRegister: first, SetName: s.hairpin.Name, SetID: s.hairpin.ID},
				&expr.Masq{},
			}))
		}

		skip := nft.NewRule("not on "+loopback.String(), isFamily, nft.Destination.In(loopback), nft.Verdict(expr.VerdictReturn))
		prerouting.Rules = append(prerouting.Rules, skip)
		masquerade("from a pod to itself, "+s.hairpin.Name, nil, nft.Source)
		if a.answersOn(loopback) {
			translate(s.oneAddress, scope{loopback, countLoopback})
			masquerade("from loopback", nft.Source.In(loopback), nft.Destination)
			// Replies get their loopback address back later than this, so no
			// packet that arrives with one is honest.
			for _, bridge := range a.Bridges {
				for _, field := range []nft.Field{nft.Source, nft.Destination} {
					guard.Rules = append(guard.Rules, nft.NewRule("no loopback address on "+bridge,
						nft.Meta(expr.MetaKeyIIFNAME, append([]byte(bridge), 0)...), isFamily, field.In(loopback), nft.Verdict(expr.VerdictDrop)))
				}
			}
		} else {
			output.Rules = append(output.Rules, skip)
		}
		translate(s.oneAddress, scope{prefix: netip.PrefixFrom(like, 0).Masked()})
		for _, where := range a.scopes(loopback) {
			translate(s.anyAddress, where)
		}
	}
	toNode := nft.NewRule("to a local address", []expr.Any{
		&expr.Fib{Register: 1, FlagDADDR: true, ResultADDRTYPE: true},
		&expr.Cmp{Register: 1, Data: binary.NativeEndian.AppendUint32(nil, unix.RTN_LOCAL)},
		&expr.Verdict{Kind: expr.VerdictJump, Chain: ports.Name},
	})
	prerouting.Rules, output.Rules = append(prerouting.Rules, toNode), append(output.Rules, toNode)
	table.Chains = []nft.Chain{ports, prerouting, output, postrouting}
	if len(guard.Rules) > 0 {
		table.Chains = append(table.Chains, guard)
	}
	return table
}

// element is a set's element in a form that can be compared.
type element struct {
	set, key, value, owner string
}

func elementsOf(entries []Entry) map[element]bool {
	port := func(p netip.AddrPort) string { return string([]byte{byte(p.Port() >> 8), byte(p.Port()), 0, 0}) }
	byFamily := map[bool]sets{true: newSets(loopback4.Addr()), false: newSets(loopback6.Addr())}
	elements := map[element]bool{}
	for _, e := range entries {
		s, pod := byFamily[e.Pod.Addr().Is4()], string(e.Pod.Addr().AsSlice())
		el := element{s.anyAddress.Name, string([]byte{Protocols[e.Protocol], 0, 0, 0}) + port(e.Host), pod + port(e.Pod), e.Owner}
		if !e.anyAddress() {
			el.set, el.key = s.oneAddress.Name, string(e.Host.Addr().AsSlice())+el.key
		}
		elements[el] = true
		elements[element{set: s.hairpin.Name, key: pod + pod, owner: e.Owner}] = true
	}
	return elements
}

// entry is the inverse of elementsOf, for the elements of maps.
func (el element) entry() (Entry, bool) {
	size := len(el.value) - 4
	if size <= 0 || len(el.key) != 8 && len(el.key) != size+8 {
		return Entry{}, false
	}
	key, value := []byte(el.key), []byte(el.value)
	pod, _ := netip.AddrFromSlice(value[:size])
	host := netip.PrefixFrom(pod, 0).Masked().Addr()
	if len(key) > 8 {
		host, _ = netip.AddrFromSlice(key[:size])
		key = key[size:]
	}
	e := Entry{Owner: el.owner, Host: netip.AddrPortFrom(host, binary.BigEndian.Uint16(key[4:])),
		Pod: netip.AddrPortFrom(pod, binary.BigEndian.Uint16(value[size:]))}
	for name, number := range Protocols {
		if number == key[0] {
			e.Protocol = name
		}
	}
	return e, e.valid()
}

type nftBackend struct{ conn *nft.Conn }

func allSets() []*nftables.Set {
	return append(newSets(loopback4.Addr()).all(), newSets(loopback6.Addr()).all()...)
}

// commit queues the elements' addition or deletion, and ends the transaction.
func (b nftBackend) commit(elements map[element]bool, add bool) error {
	tables, err := b.conn.Tables()
	if err != nil {
		return err
	}
	queue, bySet := tables.SetDeleteElements, map[string][]nftables.SetElement{}
	for el := range elements {
		e := nftables.SetElement{Key: []byte(el.key)}
		if add {
			queue, e.Val, e.Comment = tables.SetAddElements, []byte(el.value), el.owner
		}
		bySet[el.set] = append(bySet[el.set], e)
	}
	for _, set := range allSets() {
		for chunk := range slices.Chunk(bySet[set.Name], elementsPerMessage) {
			if err := queue(set, chunk); err != nil {
				b.conn.Close()
				return err
			}
		}
	}
	if err := b.conn.Commit(); err != nil {
		return fmt.Errorf("write nftables table %s: %w", nftTable.Name, err)
	}
	return nil
}

func (b nftBackend) elements() (map[element]bool, error) {
	if found, err := b.conn.Find(nftTable); found == nil {
		return nil, err
	}
	elements := map[element]bool{}
	for _, set := range allSets() {
		tables, err := b.conn.Tables()
		if err != nil {
			return nil, err
		}
		list, err := tables.GetSetElements(set)
		// The library keeps only the text of the kernel's error.
		if err != nil && !strings.Contains(err.Error(), unix.ENOENT.Error()) {
			b.conn.Close()
			return nil, fmt.Errorf("read set %s of nftables table %s: %w", set.Name, nftTable.Name, err)
		}
		for _, e := range list {
			elements[element{set.Name, string(e.Key), string(e.Val), e.Comment}] = true
		}
	}
	return elements, nil
}

func (b nftBackend) entries() ([]Entry, error) {
	elements, err := b.elements()
	var entries []Entry
	for el := range elements {
		if e, ok := el.entry(); ok {
			entries = append(entries, e)
		}
	}
	return entries, err
}

func (b nftBackend) holds(a applied, entries []Entry) (bool, error) {
	if ok, err := b.conn.Matches(layout(a)); !ok {
		return false, err
	}
	elements, err := b.elements()
	return err == nil && maps.Equal(elements, elementsOf(entries)), nil
}

// add adds entries to a sound table. It reports false if it could not.
func (b nftBackend) add(a applied, entries []Entry) bool {
	ok, _ := b.conn.Matches(layout(a))
	return ok && b.commit(elementsOf(entries), true) == nil
}

func (b nftBackend) replace(a applied, entries []Entry) error {
	if err := b.conn.Replace(layout(a)); err != nil {
		return err
	}
	return b.commit(elementsOf(entries), true)
}

func (b nftBackend) drop(entries []Entry) error {
	if b.commit(elementsOf(entries), false) == nil {
		return nil
	}
	// One missing element fails the transaction, so go by what is there.
	elements, err := b.elements()
	if err != nil {
		return err
	}
	maps.DeleteFunc(elements, func(el element, _ bool) bool { return el.owner != entries[0].Owner })
	return b.commit(elements, false)
}

func (b nftBackend) clear(dryRun bool) ([]string, error) {
	if found, err := b.conn.Delete(nftTable, dryRun); !found || err != nil {
		return nil, err
	}
	return []string{"nftables table inet " + nftTable.Name}, nil
}

func (b nftBackend) packets() (map[string]uint64, error) {
	if found, err := b.conn.Find(nftTable); found == nil {
		return nil, err
	}
	tables, err := b.conn.Tables()
	if err != nil {
		return nil, err
	}
	rules, err := tables.GetRules(nftTable, &natChain)
	counts := map[string]uint64{}
	for _, rule := range rules {
		_, name, _ := strings.Cut(nft.Comment(rule.UserData), counterPrefix)
		for _, e := range rule.Exprs {
			if counter, ok := e.(*expr.Counter); ok {
				counts[name] += counter.Packets
			}
		}
	}
	return counts, err
}

func (t Table) hasChain(family nftables.TableFamily, chosen func(*nftables.Chain) bool) bool {
	tables, err := t.NFT.Tables()
	if err != nil {
		return false
	}
	chains, _ := tables.ListChainsOfTableFamily(family)
	return slices.ContainsFunc(chains, chosen)
}
