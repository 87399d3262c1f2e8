package firewall

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// statusDNAT is IPS_DST_NAT of a connection's status.
const statusDNAT = 1 << 5

// setMatch is a test of an address against a set.
type setMatch struct {
	set         setName
	dst, invert bool
}

func (r rule) setMatches() (matches []setMatch) {
	for _, m := range []setMatch{{r.dst, true, false}, {r.notDst, true, true}, {r.alsoNotDst, true, true}, {r.src, false, false}, {r.notSrc, false, true}} {
		if m.set != "" {
			matches = append(matches, m)
		}
	}
	return matches
}

// expressions renders r for nftables. Every packet meets these rules, so the
// cheap tests that most packets fail come first.
func (r rule) expressions() (out []expr.Any) {
	add := func(e ...expr.Any) { out = append(out, e...) }
	word := func(v uint32) []byte { return binary.NativeEndian.AppendUint32(nil, v) }
	equals := func(data ...byte) expr.Any { return &expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: data} }
	meta := func(key expr.MetaKey) expr.Any { return &expr.Meta{Key: key, Register: 1} }
	link := func(key expr.MetaKey, op expr.CmpOp, name string) {
		if name != "" {
			add(meta(key), &expr.Cmp{Op: op, Register: 1, Data: append([]byte(name), make([]byte, unix.IFNAMSIZ-len(name))...)})
		}
	}
	transport := func(offset, size uint32) expr.Any {
		return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseTransportHeader, Offset: offset, Len: size}
	}
	mask := func(bits []byte) expr.Any {
		return &expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: bits, Xor: word(0)}
	}
	address := func(dst bool) expr.Any {
		offset, size := [2]uint32{12, 8}[r.family], [2]uint32{4, 16}[r.family]
		if dst {
			offset += size
		}
		return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: size}
	}
	conntrack := func(key expr.CtKey, bits uint32) {
		add(&expr.Ct{Key: key, Register: 1}, mask(word(bits)), &expr.Cmp{Op: expr.CmpOpNeq, Register: 1, Data: word(0)})
	}

	if r.port != 0 {
		add(transport(2, 2), equals(binary.BigEndian.AppendUint16(nil, uint16(r.port))...))
	}
	switch r.connection {
	case invalid:
		conntrack(expr.CtKeySTATE, expr.CtStateBitINVALID)
	case established:
		conntrack(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
	case translated:
		conntrack(expr.CtKeySTATUS, statusDNAT)
	}
	link(expr.MetaKeyIIFNAME, expr.CmpOpEq, r.in)
	link(expr.MetaKeyOIFNAME, expr.CmpOpEq, r.out)
	add(meta(expr.MetaKeyNFPROTO), equals([2]byte{unix.NFPROTO_IPV4, unix.NFPROTO_IPV6}[r.family]))
	if r.protocol != 0 {
		add(meta(expr.MetaKeyL4PROTO), equals(r.protocol))
	}
	link(expr.MetaKeyIIFNAME, expr.CmpOpNeq, r.notIn)
	link(expr.MetaKeyOIFNAME, expr.CmpOpNeq, r.notOut)
	if r.port != 0 {
		// The kernel loads a whole word inline, but calls out for three bytes.
		add(transport(12, 4), mask([]byte{0xff, 0xff, 0xff, 0}), equals(binary.BigEndian.AppendUint32(nil, uint32(r.vni)<<8)...))
	}
	if r.to.IsValid() {
		add(address(true), equals(r.to.AsSlice()...))
	}
	for _, m := range r.setMatches() {
		add(address(m.dst), &expr.Lookup{SourceRegister: 1, SetName: setID{m.set, r.family}.String(), Invert: m.invert})
	}
	if r.counter != "" {
		add(&expr.Counter{})
	}

	switch r.action {
	case mark:
		add(meta(expr.MetaKeyMARK),
			&expr.Bitwise{SourceRegister: 1, DestRegister: 1, Len: 4, Mask: word(^uint32(ForwardMark)), Xor: word(ForwardMark)},
			&expr.Meta{Key: expr.MetaKeyMARK, SourceRegister: true, Register: 1})
		fallthrough
	case pass:
		add(&expr.Verdict{Kind: expr.VerdictReturn})
	case drop:
		add(&expr.Verdict{Kind: expr.VerdictDrop})
	case untrack:
		add(&expr.Notrack{})
	case record:
		add(address(false), &expr.Dynset{SrcRegKey: 1, SetName: setID{refusedSet, r.family}.String(), Operation: unix.NFT_DYNSET_OP_UPDATE})
	case masquerade, masqueradeRandom:
		add(&expr.Masq{FullyRandom: r.action == masqueradeRandom})
	}
	return out
}

// arguments renders r for iptables.
func (r rule) arguments() string {
	var b strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&b, format+" ", args...) }
	for _, link := range [][2]string{{"-i", r.in}, {"! -i", r.notIn}, {"-o", r.out}, {"! -o", r.notOut}} {
		if link[1] != "" {
			add("%s %q", link[0], link[1])
		}
	}
	if r.to.IsValid() {
		add("-d %s", r.to)
	}
	switch {
	case r.port != 0 && r.family == inet.IPv4:
		add(`-p udp --dport %d -m u32 --u32 "0>>22&0x3C@12>>8=%d"`, r.port, r.vni)
	case r.port != 0:
		// u32 cannot step over extension headers, so it may only rule out a
		// packet that has none and plainly carries another VNI.
		others := fmt.Sprintf("%d:0x1000000", r.vni+1)
		if r.vni > 0 {
			others = fmt.Sprintf("0:%d,%s", r.vni-1, others)
		}
		add(`-p udp --dport %d -m u32 ! --u32 "4>>8&0xFF=17&&52>>8=%s"`, r.port, others)
	case r.protocol != 0:
		add("-p %d", r.protocol)
	}
	if r.connection != anyConnection {
		add("-m conntrack --ctstate %s", map[connection]string{invalid: "INVALID", established: "ESTABLISHED,RELATED", translated: "DNAT"}[r.connection])
	}
	for _, m := range r.setMatches() {
		not, side := "", "src"
		if m.invert {
			not = "! "
		}
		if m.dst {
			side = "dst"
		}
		add("-m set %s--match-set %s %s", not, ipsetName(setID{m.set, r.family}), side)
	}
	b.WriteString(map[action]string{
		pass:             "-j RETURN",
		drop:             "-j DROP",
		untrack:          "-j CT --notrack",
		mark:             fmt.Sprintf("-j MARK --or-mark %#x", ForwardMark),
		record:           "-j SET --add-set " + ipsetName(setID{refusedSet, r.family}) + " src --exist",
		masquerade:       "-j MASQUERADE",
		masqueradeRandom: "-j MASQUERADE --random-fully",
	}[r.action])
	return b.String()
}
