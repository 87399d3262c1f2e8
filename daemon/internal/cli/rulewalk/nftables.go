package rulewalk

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// ReadNFTables returns the tables that filter IP, those of iptables-nft among
// them. Rules and sets are read when a packet first reaches them.
func ReadNFTables(conn *nftables.Conn) ([]*Table, error) {
	chains, err := conn.ListChains()
	if err != nil {
		return nil, fmt.Errorf("listing nftables chains: %w", err)
	}
	families := map[nftables.TableFamily]string{nftables.TableFamilyIPv4: "ip", nftables.TableFamilyIPv6: "ip6", nftables.TableFamilyINet: "inet"}
	var tables []*Table
	for _, c := range chains {
		family, ok := families[c.Table.Family]
		if !ok || c.Hooknum == nil || c.Type != nftables.ChainTypeFilter {
			continue
		}
		name := family + " " + c.Table.Name
		i := slices.IndexFunc(tables, func(t *Table) bool { return t.Name == name })
		if i < 0 {
			source := &nftTable{conn: conn, table: c.Table, chains: map[string][]rule{}, sets: map[string]*nftSet{}}
			i, tables = len(tables), append(tables, &Table{Tool: "nft", Name: name, ipv4: family != "ip6", ipv6: family != "ip", rules: source.rules})
		}
		tables[i].bases = append(tables[i].bases, base{c.Name, Hook(*c.Hooknum), c.Policy != nil && *c.Policy == nftables.ChainPolicyDrop})
	}
	return tables, nil
}

type nftTable struct {
	conn   *nftables.Conn
	table  *nftables.Table
	chains map[string][]rule
	sets   map[string]*nftSet
}

func (t *nftTable) rules(chain string) ([]rule, bool) {
	if rules, ok := t.chains[chain]; ok {
		return rules, true
	}
	list, err := t.conn.GetRules(t.table, &nftables.Chain{Name: chain})
	if err != nil {
		return nil, false
	}
	var rules []rule
	for _, r := range list {
		rules = append(rules, func(p *Packet) (answer, verdict) { return t.judge(r.Exprs, p) })
	}
	t.chains[chain] = rules
	return rules, true
}

// judge runs a rule as the kernel would, but on registers that know which of
// their bits are certain. The library leaves out expressions that it does not
// know, and their registers then stay uncertain.
func (t *nftTable) judge(exprs []expr.Any, p *Packet) (answer, verdict) {
	var regs registers
	matches := yes
	for _, e := range exprs {
		switch e := e.(type) {
		case *expr.Meta:
			if !e.SourceRegister {
				regs.store(e.Register, meta(e.Key, p))
			} else if e.Key == expr.MetaKeyMARK {
				p.MarkBits = ^uint32(0)
			}
		case *expr.Payload:
			if e.OperationType == expr.PayloadLoad {
				regs.store(e.DestRegister, payload(e.Base, p).slice(int(e.Offset), int(e.Len)))
			}
		case *expr.Ct:
			regs.store(e.Register, conntrack(e.Key, p))
		case *expr.Fib:
			regs.store(e.Register, fib(e, p))
		case *expr.Immediate:
			regs.store(e.Register, certain(e.Data))
		case *expr.Bitwise:
			regs.store(e.DestRegister, regs.load(e.SourceRegister, int(e.Len)).bitwise(e.Mask, e.Xor))
		case *expr.Cmp:
			matches = min(matches, regs.take(e.Register, len(e.Data)).compare(e.Op, e.Data))
		case *expr.Range:
			v := regs.take(e.Register, len(e.FromData))
			inside := min(v.compare(expr.CmpOpGte, e.FromData), v.compare(expr.CmpOpLte, e.ToData))
			matches = min(matches, inside.unless(e.Op == expr.CmpOpNeq))
		case *expr.Lookup:
			found, data := t.set(e.SetName).lookup(&regs, e.SourceRegister)
			if e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT && found != no {
				return min(matches, found), mappedVerdict(data)
			}
			matches = min(matches, found.unless(e.Invert))
		case *expr.Match:
			matches = min(matches, xtMatch(e, p))
		case *expr.Target:
			if v := target(e.Name, p, matches); v.action != jump {
				return matches, v
			}
		case *expr.Verdict:
			return matches, nftVerdict(e.Kind, e.Chain)
		case *expr.Reject:
			return matches, verdict{action: reject}
		case *expr.Queue:
			return matches, verdict{action: accept}
		case *expr.Counter, *expr.Log, *expr.Notrack:
		default:
			matches = min(matches, maybe)
		}
		if matches == no {
			break
		}
	}
	return matches, verdict{}
}

func nftVerdict(kind expr.VerdictKind, chain string) verdict {
	switch kind {
	case expr.VerdictDrop:
		return verdict{action: drop}
	case expr.VerdictJump:
		return verdict{jump, chain}
	case expr.VerdictGoto:
		return verdict{goTo, chain}
	case expr.VerdictReturn:
		return verdict{action: leave}
	case expr.VerdictContinue, expr.VerdictBreak:
		return verdict{}
	}
	return verdict{action: accept}
}

// mappedVerdict decodes an element of a verdict map. None at all may be any.
func mappedVerdict(data []byte) verdict {
	kind, chain := expr.VerdictAccept, ""
	attrs, _ := netlink.UnmarshalAttributes(data)
	for _, a := range attrs {
		switch {
		case a.Type == unix.NFTA_VERDICT_CODE && len(a.Data) == 4:
			kind = expr.VerdictKind(int32(binary.BigEndian.Uint32(a.Data)))
		case a.Type == unix.NFTA_VERDICT_CHAIN:
			chain = string(bytes.TrimRight(a.Data, "\x00"))
		}
	}
	return nftVerdict(kind, chain)
}

// xtMatch judges the matches that iptables-nft does not translate.
func xtMatch(m *expr.Match, p *Packet) answer {
	ports := func(src, dst [2]uint16, invertDst bool) answer {
		matches := is(dst[0] <= p.Port && p.Port <= dst[1]).unless(invertDst)
		if src != [2]uint16{0, 65535} {
			return min(matches, is(src[0] != src[1]), maybe)
		}
		return matches
	}
	switch info := m.Info.(type) {
	case *xt.Comment:
		return yes
	case *xt.Udp:
		return ports(info.SrcPorts, info.DstPorts, info.InvFlags&xt.UdpInvDestPorts != 0)
	case *xt.Tcp:
		if info.FlagsMask == 0 && info.Option == 0 {
			return ports(info.SrcPorts, info.DstPorts, info.InvFlags&xt.TcpInvDestPorts != 0)
		}
	case *xt.ConntrackMtinfo3:
		// xt_conntrack has its own bit for untracked packets.
		state := map[bool]uint16{false: 1 << 3, true: 1 << 8}[p.Untracked]
		if info.MatchFlags&uint16(xt.ConntrackState) != 0 {
			matches := is(info.StateMask&state != 0).unless(info.InvertFlags&uint16(xt.ConntrackState) != 0)
			if info.MatchFlags&^uint16(xt.ConntrackState|xt.ConntrackStateAlias) != 0 {
				return min(matches, maybe)
			}
			return matches
		}
	case *xt.Unknown:
		if data := *info; m.Name == "mark" && m.Rev == 1 && len(data) >= 9 {
			return markIs(p, binary.NativeEndian.Uint32(data), binary.NativeEndian.Uint32(data[4:])).unless(data[8] != 0)
		}
	}
	return maybe
}

type nftSet struct {
	readable, interval bool
	// elements are sorted by key, the end of one interval before the start of
	// the next.
	elements []nftables.SetElement
}

func (t *nftTable) set(name string) *nftSet {
	if s, ok := t.sets[name]; ok {
		return s
	}
	s := &nftSet{}
	t.sets[name] = s
	set, err := t.conn.GetSetByName(t.table, name)
	if err != nil {
		return s
	}
	s.elements, err = t.conn.GetSetElements(set)
	// Ranges within concatenations are compared field by field, which we do not.
	s.readable = err == nil && !slices.ContainsFunc(s.elements, func(e nftables.SetElement) bool { return e.KeyEnd != nil })
	s.interval = set.Interval
	slices.SortFunc(s.elements, func(a, b nftables.SetElement) int {
		if c := bytes.Compare(a.Key, b.Key); c != 0 {
			return c
		}
		return int(is(b.IntervalEnd) - is(a.IntervalEnd))
	})
	return s
}

func (s *nftSet) lookup(regs *registers, register uint32) (answer, []byte) {
	if !s.readable {
		return maybe, nil
	}
	if len(s.elements) == 0 {
		return no, nil
	}
	key, best := regs.take(register, len(s.elements[0].Key)), no
	for _, e := range slices.Backward(s.elements) {
		op := expr.CmpOpEq
		if s.interval {
			op = expr.CmpOpGte
		}
		switch key.compare(op, e.Key) {
		case yes:
			return max(best, is(!e.IntervalEnd)), e.Val
		case maybe:
			best = maybe
		}
	}
	return best, nil
}
