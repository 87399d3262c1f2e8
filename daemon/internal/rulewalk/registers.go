package rulewalk

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"
)

// bits is a value of which only a part may be known.
type bits []struct{ value, known byte }

func certain(data []byte) bits {
	b := make(bits, len(data))
	for i, v := range data {
		b[i].value, b[i].known = v, 0xff
	}
	return b
}

func word(n uint32) bits { return certain(binary.NativeEndian.AppendUint32(nil, n)) }

// slice returns a copy of a part of b. What lies past the end of b is unknown.
func (b bits) slice(offset, length int) bits {
	part := make(bits, max(0, min(length, 256)))
	if offset >= 0 && offset < len(b) {
		copy(part, b[offset:])
	}
	return part
}

func (b bits) bitwise(mask, xor []byte) bits {
	if len(mask) != len(b) || len(xor) != len(b) { // a shift
		return make(bits, len(b))
	}
	for i := range b {
		b[i].value, b[i].known = b[i].value&mask[i]^xor[i], b[i].known|^mask[i]
	}
	return b
}

func (b bits) compare(op expr.CmpOp, data []byte) answer {
	if len(b) != len(data) {
		return maybe
	}
	value, sure, differs := make([]byte, len(b)), true, false
	for i, x := range b {
		value[i] = x.value
		sure = sure && x.known == 0xff
		differs = differs || (x.value^data[i])&x.known != 0
	}
	order := bytes.Compare(value, data)
	switch {
	case (op == expr.CmpOpEq || op == expr.CmpOpNeq) && (sure || differs):
		return is(differs).unless(op == expr.CmpOpEq)
	case !sure:
		return maybe
	case op == expr.CmpOpLt || op == expr.CmpOpGte:
		return is(order < 0).unless(op == expr.CmpOpGte)
	}
	return is(order > 0).unless(op == expr.CmpOpLte)
}

// registers are nftables' 64 bytes of data, which have two sets of names.
type registers [64]struct{ value, known byte }

func offset(register uint32) int {
	if register >= unix.NFT_REG32_00 {
		return int(register-unix.NFT_REG32_00) * 4
	}
	return (int(register) - unix.NFT_REG_1) * 16
}

func (r *registers) store(register uint32, b bits) {
	if at := offset(register); at >= 0 && at < len(r) {
		// The kernel pads with zeros to a whole word.
		copy(r[at:], slices.Concat(b, certain(make([]byte, -len(b)&3))))
	}
}

func (r *registers) load(register uint32, length int) bits {
	return bits(r[:]).slice(offset(register), length)
}

// take loads a value and then forgets it. An expression that the library left out may
// overwrite the register before its next use.
func (r *registers) take(register uint32, length int) bits {
	b := r.load(register, length)
	r.store(register, make(bits, len(b)))
	return b
}

// unknown returns a value of which nothing is known, long enough for any field.
func unknown() bits { return make(bits, 16) }

func meta(key expr.MetaKey, p *Packet) bits {
	var given *Link
	switch key {
	case expr.MetaKeyIIF, expr.MetaKeyIIFNAME:
		given = p.In
	case expr.MetaKeyOIF, expr.MetaKeyOIFNAME:
		given = p.Out
	}
	if p.vague && given == nil {
		return unknown()
	}
	link := cmp.Or(given, &Link{})
	switch key {
	case expr.MetaKeyIIF, expr.MetaKeyOIF:
		return word(uint32(link.Index))
	case expr.MetaKeyIIFNAME, expr.MetaKeyOIFNAME:
		return certain(append([]byte(link.Name), make([]byte, unix.IFNAMSIZ)...)[:unix.IFNAMSIZ])
	case expr.MetaKeyL4PROTO:
		return certain([]byte{p.Protocol})
	case expr.MetaKeyNFPROTO:
		return certain([]byte{map[bool]byte{true: unix.NFPROTO_IPV4, false: unix.NFPROTO_IPV6}[p.Dst.Is4()]})
	case expr.MetaKeyPKTTYPE:
		return certain([]byte{unix.PACKET_HOST})
	case expr.MetaKeyMARK:
		mark := word(0)
		for i, b := range word(^p.MarkBits) {
			mark[i].known = b.value
		}
		return mark
	}
	return unknown()
}

func payload(base expr.PayloadBase, p *Packet) bits {
	addresses := certain(slices.Concat(p.Src.AsSlice(), p.Dst.AsSlice()))
	switch {
	case p.vague:
		return nil
	case base == expr.PayloadBaseTransportHeader:
		// The source port is 50001, which stands for any client's.
		return certain(binary.BigEndian.AppendUint16([]byte{0xc3, 0x51}, p.Port))
	case base != expr.PayloadBaseNetworkHeader:
		return nil
	case p.Dst.Is4():
		return slices.Concat(make(bits, 9), certain([]byte{p.Protocol}), make(bits, 2), addresses)
	}
	return slices.Concat(make(bits, 6), certain([]byte{p.Protocol}), make(bits, 1), addresses)
}

func conntrack(key expr.CtKey, p *Packet) bits {
	switch {
	case p.vague:
	case key == expr.CtKeySTATE && p.Untracked:
		return word(expr.CtStateBitUNTRACKED)
	case key == expr.CtKeySTATE:
		return word(expr.CtStateBitNEW)
	case key == expr.CtKeySTATUS:
		return word(0)
	}
	return unknown()
}

func fib(e *expr.Fib, p *Packet) bits {
	switch {
	case p.vague || !e.ResultADDRTYPE || !e.FlagDADDR:
		return unknown()
	case p.local:
		return word(unix.RTN_LOCAL)
	}
	return word(unix.RTN_UNICAST)
}
