package firewall

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/userdata"
	"github.com/mdlayher/netlink"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

var table = &nftables.Table{Name: "k3snet", Family: nftables.TableFamilyINet}

func chain(h hook) *nftables.Chain {
	c := [hooks]nftables.Chain{
		prerouting: {Name: "prerouting", Hooknum: nftables.ChainHookPrerouting, Priority: nftables.ChainPriorityRaw},
		output:     {Name: "output", Hooknum: nftables.ChainHookOutput, Priority: nftables.ChainPriorityRaw},
		input:      {Name: "input", Hooknum: nftables.ChainHookInput, Priority: nftables.ChainPriorityMangle},
		forward:    {Name: "forward", Hooknum: nftables.ChainHookForward, Priority: nftables.ChainPriorityMangle},
		egress:     {Name: "egress", Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityMangle},
		// After kube-proxy, whose choice of source stands.
		nat: {Name: "postrouting", Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityRef(110), Type: nftables.ChainTypeNAT},
	}[h]
	c.Table, c.Policy = table, new(nftables.ChainPolicyAccept)
	if c.Type == "" {
		c.Type = nftables.ChainTypeFilter
	}
	return &c
}

func nftSet(id setID) *nftables.Set {
	s := &nftables.Set{Table: table, Name: id.String(), KeyType: [2]nftables.SetDatatype{nftables.TypeIPAddr, nftables.TypeIP6Addr}[id.family]}
	switch id.name {
	case nodesSet:
	case refusedSet:
		s.Dynamic, s.HasTimeout, s.Timeout, s.Size = true, true, refusedSeconds*time.Second, refusedSize
	default:
		s.Interval = true
	}
	return s
}

func nftSupport() error {
	conn, err := nftables.New()
	if err == nil {
		_, err = conn.ListTablesOfFamily(table.Family)
	}
	if err != nil {
		return fmt.Errorf("the kernel does not answer for nftables: %w", err)
	}
	return nil
}

// nftTable keeps a ruleset in one table, changed in single transactions.
type nftTable struct {
	conn   *nftables.Conn
	socket *netlink.Conn
	// port is conn's netlink address, which tells our notifications apart.
	port atomic.Uint32
}

func (t *nftTable) connect() (err error) {
	if t.conn != nil {
		return nil
	}
	t.conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		t.socket = c
		raw, err := c.SyscallConn()
		if err != nil {
			return err
		}
		return raw.Control(func(fd uintptr) {
			// A transaction is one datagram, however many nodes there are. The
			// sizes are limits, not allocations.
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, 256<<20)
			_ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20)
			_ = unix.SetsockoptInt(int(fd), unix.SOL_NETLINK, unix.NETLINK_CAP_ACK, 1)
			if addr, err := unix.Getsockname(int(fd)); err == nil {
				t.port.Store(addr.(*unix.SockaddrNetlink).Pid)
			}
		})
	}))
	return err
}

func (t *nftTable) disconnect() {
	if t.conn != nil {
		_ = t.conn.CloseLasting()
		t.conn = nil
	}
}

func (t *nftTable) write(want, last *ruleset) (did written, err error) {
	if err := t.connect(); err != nil {
		return did, err
	}
	if last != nil {
		did, err = t.queueChanges(want, last)
	} else {
		did, err = t.queueRepairs(want)
	}
	if err == nil {
		// The library waits for an answer to each message, and the kernel gives
		// only one when it refuses a transaction as a whole.
		_ = t.socket.SetReadDeadline(time.Now().Add(time.Minute))
		err = t.conn.Flush()
		_ = t.socket.SetReadDeadline(time.Time{})
	}
	if err != nil {
		t.disconnect() // it may hold queued messages and unread answers
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EOPNOTSUPP) {
			return did, fmt.Errorf("writing nftables table %s (the kernel may lack nft_ct, nft_masq or nft_chain_nat; firewall mode iptables needs none of them): %w", table.Name, err)
		}
		return did, fmt.Errorf("writing nftables table %s: %w", table.Name, err)
	}
	return did, nil
}

func (rs *ruleset) setIDs() (ids []setID) {
	for _, f := range rs.families {
		for _, name := range setNames {
			ids = append(ids, setID{name, f})
		}
	}
	return ids
}

func (t *nftTable) queueChanges(want, last *ruleset) (did written, err error) {
	for _, id := range want.setIDs() {
		added, removed := changes(last.sets[id], want.sets[id])
		err = errors.Join(err, queueElements(t.conn.SetDeleteElements, id, removed), queueElements(t.conn.SetAddElements, id, added))
		did.notePods(id, ranges(added), ranges(removed))
	}
	return did, err
}

// queueRepairs reads the table and queues what differs: nothing at all after a
// restart.
func (t *nftTable) queueRepairs(want *ruleset) (did written, err error) {
	sound := t.hasShape(want)
	if !sound {
		t.conn.AddTable(table) // so that the deletion cannot fail
		t.conn.DelTable(table)
		t.conn.AddTable(table)
	}
	for _, id := range want.setIDs() {
		set, wanted := nftSet(id), want.sets[id]
		if !sound {
			err = errors.Join(err, t.conn.AddSet(set, nil), queueElements(t.conn.SetAddElements, id, wanted))
			continue
		}
		if id.name == refusedSet {
			continue
		}
		have, failed := t.conn.GetSetElements(set)
		if failed != nil {
			return did, failed
		}
		if held := readRanges(set, have); !slices.Equal(held, ranges(wanted)) {
			did.sets = true
			t.conn.FlushSet(set)
			err = errors.Join(err, queueElements(t.conn.SetAddElements, id, wanted))
			did.notePods(id, ranges(wanted), held)
		}
	}
	for h, rules := range want.chains {
		c := chain(hook(h))
		switch {
		case len(rules) == 0, sound && t.hasRules(c, rules):
			continue
		case sound:
			t.conn.FlushChain(c)
		default:
			t.conn.AddChain(c)
		}
		did.rules = true
		for _, r := range rules {
			comment := userdata.AppendString(nil, userdata.TypeComment, r.comment())
			t.conn.AddRule(&nftables.Rule{Table: table, Chain: c, Exprs: r.expressions(), UserData: comment})
		}
	}
	return did, err
}

// hasShape reports whether the table is awake and has just the wanted chains
// and sets.
func (t *nftTable) hasShape(want *ruleset) bool {
	tables, err := t.conn.ListTablesOfFamily(table.Family)
	if err != nil || !slices.ContainsFunc(tables, func(have *nftables.Table) bool { return have.Name == table.Name && have.Flags == 0 }) {
		return false
	}
	chains, err := t.conn.ListChainsOfTableFamily(table.Family)
	if err != nil {
		return false
	}
	chains = slices.DeleteFunc(chains, func(c *nftables.Chain) bool { return c.Table.Name != table.Name })
	for h, rules := range want.chains {
		if len(rules) == 0 {
			continue
		}
		c := chain(hook(h))
		i := slices.IndexFunc(chains, func(have *nftables.Chain) bool {
			return have.Name == c.Name && have.Type == c.Type && same(have.Hooknum, c.Hooknum) && same(have.Priority, c.Priority) && same(have.Policy, c.Policy)
		})
		if i < 0 {
			return false
		}
		chains = slices.Delete(chains, i, i+1)
	}
	sets, err := t.conn.GetSets(table)
	ids := want.setIDs()
	return err == nil && len(chains) == 0 && len(sets) == len(ids) && !slices.ContainsFunc(ids, func(id setID) bool {
		s := nftSet(id)
		return !slices.ContainsFunc(sets, func(have *nftables.Set) bool {
			return have.Name == s.Name && have.Interval == s.Interval && have.KeyType.Name == s.KeyType.Name
		})
	})
}

func same[T comparable](a, b *T) bool { return a != nil && *a == *b }

func (t *nftTable) hasRules(c *nftables.Chain, want []rule) bool {
	have, err := t.conn.GetRules(table, c)
	return err == nil && slices.EqualFunc(have, want, func(have *nftables.Rule, r rule) bool {
		comment, _ := userdata.GetString(have.UserData, userdata.TypeComment)
		return comment == r.comment()
	})
}

// bound is an element of a set: an address, or one end of an interval.
type bound struct {
	addr netip.Addr
	end  bool
}

func bounds(set *nftables.Set, p netip.Prefix) []bound {
	// An interval that runs to the last address has no end.
	if after := netipx.PrefixLastIP(p).Next(); set.Interval && after.IsValid() {
		return []bound{{addr: p.Addr()}, {addr: after, end: true}}
	}
	return []bound{{addr: p.Addr()}}
}

// readRanges returns what a set holds, in order.
func readRanges(set *nftables.Set, elements []nftables.SetElement) (held []netipx.IPRange) {
	// Where two intervals touch, the end of the first comes first.
	slices.SortFunc(elements, func(a, b nftables.SetElement) int {
		if c := bytes.Compare(a.Key, b.Key); c != 0 || a.IntervalEnd == b.IntervalEnd {
			return c
		}
		if a.IntervalEnd {
			return -1
		}
		return 1
	})
	for _, e := range elements {
		switch addr, _ := netip.AddrFromSlice(e.Key); {
		case !set.Interval:
			held = append(held, netipx.IPRangeFrom(addr, addr))
		case !e.IntervalEnd:
			held = append(held, netipx.IPRangeFrom(addr, netipx.PrefixLastIP(netip.PrefixFrom(addr, 0))))
		case len(held) > 0:
			held[len(held)-1] = netipx.IPRangeFrom(held[len(held)-1].From(), addr.Prev())
		}
	}
	return held
}

// prefixesPerMessage keeps a message's elements within the 64 KiB of one
// attribute. The library loses those beyond it without a word.
const prefixesPerMessage = 500

func queueElements(queue func(*nftables.Set, []nftables.SetElement) error, id setID, prefixes []netip.Prefix) error {
	set := nftSet(id)
	for some := range slices.Chunk(prefixes, prefixesPerMessage) {
		elements := make([]nftables.SetElement, 0, 2*len(some))
		for _, p := range some {
			for _, b := range bounds(set, p) {
				elements = append(elements, nftables.SetElement{Key: b.addr.AsSlice(), IntervalEnd: b.end})
			}
		}
		if err := queue(set, elements); err != nil {
			return err
		}
	}
	return nil
}

func (t *nftTable) remove(dryRun bool) ([]string, error) {
	if nftSupport() != nil {
		return nil, nil
	}
	if err := t.connect(); err != nil {
		return nil, err
	}
	defer t.disconnect()
	tables, err := t.conn.ListTablesOfFamily(table.Family)
	if err != nil || !slices.ContainsFunc(tables, func(have *nftables.Table) bool { return have.Name == table.Name }) {
		return nil, err
	}
	if !dryRun {
		t.conn.DelTable(table)
		err = t.conn.Flush()
	}
	return []string{"nftables table inet " + table.Name}, err
}

func (*nftTable) drops() (map[string]uint64, error) {
	counts := map[string]uint64{}
	for h := range hooks {
		rules, err := (&nftables.Conn{}).GetRules(table, chain(h))
		if err != nil && !errors.Is(err, unix.ENOENT) {
			return nil, err
		}
		for _, r := range rules {
			comment, _ := userdata.GetString(r.UserData, userdata.TypeComment)
			for _, e := range r.Exprs {
				if c, ok := e.(*expr.Counter); ok && countedAs(comment) != "" {
					counts[countedAs(comment)] += c.Packets
				}
			}
		}
	}
	return counts, nil
}

func (*nftTable) refused() (addrs []netip.Addr) {
	for _, f := range inet.Families {
		// The set of a family that is not in use does not exist.
		elements, _ := (&nftables.Conn{}).GetSetElements(nftSet(setID{refusedSet, f}))
		for _, e := range elements {
			if a, ok := netip.AddrFromSlice(e.Key); ok {
				addrs = append(addrs, a)
			}
		}
	}
	return addrs
}
