package rulewalk

import (
	"encoding/binary"
	"fmt"

	"github.com/google/nftables/expr"
	"github.com/google/nftables/xt"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/nft"
)

// ReadNFTables returns the tables that filter IP, those of iptables-nft among
// them. Rules and sets are read through conn when a packet first reaches them.
func ReadNFTables(conn *nft.Conn) ([]*Table, error) {
	chains, err := conn.Chains(nft.AnyFamily)
	if err != nil {
		return nil, fmt.Errorf("listing nftables chains: %w", err)
	}
	var tables []*Table
	byID := map[nft.TableID]*Table{}
	for _, c := range chains {
		family := c.Table.Family
		ipv4, ipv6 := family == nft.IP || family == nft.Inet, family == nft.IP6 || family == nft.Inet
		if !ipv4 && !ipv6 || c.Base.Type != nft.Filter {
			continue
		}
		t := byID[c.Table]
		if t == nil {
			source := &nftTable{conn: conn, id: c.Table, chains: map[string][]rule{}, sets: map[string]*nftSet{}}
			t = &Table{Tool: NFT, Name: c.Table.String(), ipv4: ipv4, ipv6: ipv6, rules: source.rules}
			byID[c.Table], tables = t, append(tables, t)
		}
		t.bases = append(t.bases, base{c.Name, c.Base.Hook, c.Base.Drops})
	}
	return tables, nil
}

type nftTable struct {
	conn   *nft.Conn
	id     nft.TableID
	chains map[string][]rule
	sets   map[string]*nftSet
}

func (t *nftTable) rules(chain string) ([]rule, error) {
	if rules, ok := t.chains[chain]; ok {
		return rules, nil
	}
	list, err := t.conn.Decode(t.id, chain)
	if err != nil {
		return nil, err
	}
	var rules []rule
	for _, exprs := range list {
		rules = append(rules, func(p *Packet) (answer, verdict) { return t.judge(exprs, p) })
	}
	t.chains[chain] = rules
	return rules, nil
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
			found, element := t.set(e.SetName).lookup(&regs, e.SourceRegister)
			if e.IsDestRegSet && e.DestRegister == unix.NFT_REG_VERDICT && found != no {
				return min(matches, found), mappedVerdict(element)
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

// mappedVerdict reads an element of a verdict map. If it is not known which
// element the packet finds, that element might accept it.
func mappedVerdict(found *nft.Element) verdict {
	if found == nil {
		return verdict{action: accept}
	}
	return nftVerdict(found.Verdict.Kind, found.Verdict.Chain)
}

// xtMatch judges the matches that iptables-nft does not translate.
func xtMatch(m *expr.Match, p *Packet) answer {
	if p.vague {
		return maybe
	}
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
	nft.ListedSet
	readable bool
}

func (t *nftTable) set(name string) *nftSet {
	if t.sets[name] == nil {
		set, exists, err := t.conn.ReadSet(t.id, name)
		// Ranges within a concatenation are compared field by field, which lookup does not do.
		t.sets[name] = &nftSet{set, exists && err == nil && !set.RangesByField}
	}
	return t.sets[name]
}

// lookup also returns the element, if the key is sure to find it.
func (s *nftSet) lookup(regs *registers, register uint32) (answer, *nft.Element) {
	if !s.readable {
		return maybe, nil
	}
	if len(s.Elements) == 0 {
		return no, nil
	}
	key, best := regs.take(register, len(s.Elements[0].Key)), no
	for i, e := range s.Elements {
		found := key.compare(expr.CmpOpEq, []byte(e.Key))
		if s.Interval {
			found = min(key.compare(expr.CmpOpGte, []byte(e.Key)), key.compare(expr.CmpOpLte, []byte(e.Last)))
		}
		if found == yes {
			return yes, &s.Elements[i]
		}
		best = max(best, found)
	}
	return best, nil
}
