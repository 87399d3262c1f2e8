package nft

import (
	"encoding/binary"
	"net"
	"net/netip"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
)

// Exprs is a part of a rule. One that is not made here must name its registers
// by Register, and needs a test that the kernel gives it back as it was written.
type Exprs = []expr.Any

// Register returns the register that starts at a 32-bit word. Every fourth has
// two numbers, and this is the one that the kernel reports.
func Register(word uint32) uint32 {
	if word%4 == 0 {
		return unix.NFT_REG_1 + word/4
	}
	return unix.NFT_REG32_00 + word
}

// first is the register of a single value, and the start of a concatenation.
const first = unix.NFT_REG_1

// Field is something that a rule can read of a packet.
type Field struct {
	size uint32
	load func(register uint32) Exprs
}

// The usual fields. EtherType and SourceMAC serve the bridge family.
var (
	Protocol        = Meta(expr.MetaKeyL4PROTO, 1)
	DestinationPort = Transport(2, 2)
	InLink          = Meta(expr.MetaKeyIIFNAME, unix.IFNAMSIZ)
	OutLink         = Meta(expr.MetaKeyOIFNAME, unix.IFNAMSIZ)
	EtherType       = Meta(expr.MetaKeyPROTOCOL, 2)
	SourceMAC       = payload(expr.PayloadBaseLLHeader, 6, 6)
	// FrameType differs from EtherType in that it does not look past a VLAN tag.
	FrameType = payload(expr.PayloadBaseLLHeader, 12, 2)
	Priority  = Meta(expr.MetaKeyPRIORITY, 4)
)

// Meta is a property of a packet, of that many bytes.
func Meta(key expr.MetaKey, size uint32) Field {
	return Field{size, func(register uint32) Exprs { return Exprs{&expr.Meta{Key: key, Register: register}} }}
}

func payload(base expr.PayloadBase, offset, size uint32) Field {
	return Field{size, func(register uint32) Exprs {
		return Exprs{&expr.Payload{DestRegister: register, Base: base, Offset: offset, Len: size}}
	}}
}

// Transport is some bytes from the start of the transport header.
func Transport(offset, size uint32) Field {
	return payload(expr.PayloadBaseTransportHeader, offset, size)
}

// Network is some bytes from the start of the network header.
func Network(offset, size uint32) Field { return payload(expr.PayloadBaseNetworkHeader, offset, size) }

func addressSize(f inet.Family) uint32 { return [2]uint32{4, 16}[f] }

// Source is the source address. The rule must have matched the family before.
func Source(f inet.Family) Field {
	return payload(expr.PayloadBaseNetworkHeader, [2]uint32{12, 8}[f], addressSize(f))
}

// Destination is the destination address. The rule must have matched the family before.
func Destination(f inet.Family) Field {
	return payload(expr.PayloadBaseNetworkHeader, [2]uint32{16, 24}[f], addressSize(f))
}

// Masked keeps only some bits of the field.
func (f Field) Masked(mask []byte) Field { return f.bitwise(mask, make([]byte, len(mask))) }

func (f Field) bitwise(mask, xor []byte) Field {
	return Field{f.size, func(register uint32) Exprs {
		return append(f.load(register), &expr.Bitwise{SourceRegister: register, DestRegister: register, Len: f.size, Mask: mask, Xor: xor})
	}}
}

// Is matches if the field starts with value.
func (f Field) Is(value ...byte) Exprs {
	return append(f.load(first), &expr.Cmp{Op: expr.CmpOpEq, Register: first, Data: value})
}

// IsNot is the opposite of Is.
func (f Field) IsNot(value ...byte) Exprs {
	return append(f.load(first), &expr.Cmp{Op: expr.CmpOpNeq, Register: first, Data: value})
}

// In matches an address in p.
func (f Field) In(p netip.Prefix) Exprs {
	switch {
	case p.Bits() == 0:
		return nil
	case p.IsSingleIP():
		return f.Is(p.Addr().AsSlice()...)
	}
	return f.Masked(net.CIDRMask(p.Bits(), p.Addr().BitLen())).Is(p.Masked().Addr().AsSlice()...)
}

// NotIn is the opposite of In.
func (f Field) NotIn(p netip.Prefix) Exprs {
	return f.Masked(net.CIDRMask(p.Bits(), p.Addr().BitLen())).IsNot(p.Masked().Addr().AsSlice()...)
}

// LinkName returns a name as InLink and OutLink hold it.
func LinkName(name string) []byte {
	padded := make([]byte, unix.IFNAMSIZ)
	copy(padded, name)
	return padded
}

// Port returns a port, or an EtherType, as packets hold it.
func Port(port uint16) []byte { return binary.BigEndian.AppendUint16(nil, port) }

// Word returns a number as marks and priorities are held.
func Word(n uint32) []byte { return binary.NativeEndian.AppendUint32(nil, n) }

// IsFamily matches the packets of one family in an Inet table.
func IsFamily(f inet.Family) Exprs { return Meta(expr.MetaKeyNFPROTO, 1).Is(byte(FamilyOf(f))) }

func connection(key expr.CtKey) Field {
	return Field{4, func(register uint32) Exprs { return Exprs{&expr.Ct{Key: key, Register: register}} }}
}

func connectionHas(key expr.CtKey, bits uint32) Exprs {
	return connection(key).Masked(Word(bits)).IsNot(Word(0)...)
}

// IsInvalid matches a packet that conntrack cannot place.
func IsInvalid() Exprs { return connectionHas(expr.CtKeySTATE, expr.CtStateBitINVALID) }

// IsAnswered matches the packets of a connection that has seen both directions.
func IsAnswered() Exprs { return connection(expr.CtKeySTATE).Is(Word(expr.CtStateBitESTABLISHED)...) }

// IsNew matches the packets of a connection that has not been answered.
func IsNew() Exprs { return connectionHas(expr.CtKeySTATE, expr.CtStateBitNEW) }

// IsEstablished matches the packets of established and related connections.
func IsEstablished() Exprs {
	return connectionHas(expr.CtKeySTATE, expr.CtStateBitESTABLISHED|expr.CtStateBitRELATED)
}

// IsTranslated matches a connection whose destination was changed by NAT.
func IsTranslated() Exprs {
	const destinationNAT = 1 << 5 // IPS_DST_NAT
	return connectionHas(expr.CtKeySTATUS, destinationNAT)
}

// IsToLocal matches a packet for an address of this host.
func IsToLocal() Exprs {
	load := func(register uint32) Exprs {
		return Exprs{&expr.Fib{Register: register, FlagDADDR: true, ResultADDRTYPE: true}}
	}
	return Field{4, load}.Is(Word(unix.RTN_LOCAL)...)
}

// withKey loads the concatenation of some fields for an expression that reads it.
func withKey(key []Field, use expr.Any) (exprs Exprs) {
	var words uint32
	for _, f := range key {
		exprs = append(exprs, f.load(Register(words))...)
		words += (f.size + 3) / 4
	}
	return append(exprs, use)
}

// InSet matches if a set holds the key.
func InSet(set string, key ...Field) Exprs {
	return withKey(key, &expr.Lookup{SourceRegister: first, SetName: set})
}

// NotInSet is the opposite of InSet.
func NotInSet(set string, key ...Field) Exprs {
	return withKey(key, &expr.Lookup{SourceRegister: first, SetName: set, Invert: true})
}

// Lookup matches if a map holds the key, and leaves its value for DNAT or SetMeta.
func Lookup(set string, key ...Field) Exprs {
	return withKey(key, &expr.Lookup{SourceRegister: first, SetName: set, IsDestRegSet: true, DestRegister: first})
}

// Dispatch takes the verdict that a verdict map has for the key, if any.
func Dispatch(set string, key ...Field) Exprs {
	return withKey(key, &expr.Lookup{SourceRegister: first, SetName: set, IsDestRegSet: true, DestRegister: unix.NFT_REG_VERDICT})
}

// Record adds the key to a dynamic set, or restarts its timeout.
func Record(set string, key ...Field) Exprs {
	return withKey(key, &expr.Dynset{SrcRegKey: first, SetName: set, Operation: unix.NFT_DYNSET_OP_UPDATE})
}

// DNAT sends a connection to the address and port that Lookup found.
func DNAT(f inet.Family) Exprs {
	port := Register(addressSize(f) / 4)
	return Exprs{&expr.NAT{Type: expr.NATTypeDestNAT, Family: uint32(FamilyOf(f)), RegAddrMin: first, RegProtoMin: port}}
}

// SetMeta gives a property of the packet the value that Lookup found.
func SetMeta(key expr.MetaKey) Exprs {
	return Exprs{&expr.Meta{Key: key, SourceRegister: true, Register: first}}
}

// SetPriority gives the packet a priority.
func SetPriority(priority uint32) Exprs {
	return append(Exprs{&expr.Immediate{Register: first, Data: Word(priority)}}, SetMeta(expr.MetaKeyPRIORITY)...)
}

// MarkConnection sets bits of the connection's mark.
func MarkConnection(bits uint32) Exprs {
	marked := connection(expr.CtKeyMARK).bitwise(Word(^bits), Word(bits))
	return append(marked.load(first), &expr.Ct{Key: expr.CtKeyMARK, SourceRegister: true, Register: first})
}

// LacksMark matches unless the packet's mark has all of the bits.
func LacksMark(bits uint32) Exprs {
	return Meta(expr.MetaKeyMARK, 4).Masked(Word(bits)).IsNot(Word(bits)...)
}

// Unmark clears bits of the packet's mark.
func Unmark(bits uint32) Exprs {
	return append(Meta(expr.MetaKeyMARK, 4).Masked(Word(^bits)).load(first), SetMeta(expr.MetaKeyMARK)...)
}

// SNAT gives a connection a source address.
func SNAT(source netip.Addr, randomPorts bool) Exprs {
	family := uint32(FamilyOf(inet.FamilyOf(source)))
	return Exprs{
		&expr.Immediate{Register: first, Data: source.AsSlice()},
		&expr.NAT{Type: expr.NATTypeSourceNAT, Family: family, RegAddrMin: first, FullyRandom: randomPorts},
	}
}

// Masquerade gives a connection the address of the link that it leaves by.
func Masquerade(randomPorts bool) Exprs { return Exprs{&expr.Masq{FullyRandom: randomPorts}} }

// NoTrack keeps a packet out of conntrack.
func NoTrack() Exprs { return Exprs{&expr.Notrack{}} }

// Count counts in the rule itself.
func Count() Exprs { return Exprs{&expr.Counter{}} }

// Limit matches that many packets a second, after a burst.
func Limit(perSecond uint64, burst uint32) Exprs {
	return Exprs{&expr.Limit{Type: expr.LimitTypePkts, Rate: perSecond, Unit: expr.LimitTimeSecond, Burst: burst}}
}

// Log sends the packet to whoever listens to an NFLOG group.
func Log(group uint16, prefix string) Exprs {
	return Exprs{&expr.Log{Key: 1<<unix.NFTA_LOG_GROUP | 1<<unix.NFTA_LOG_PREFIX, Group: group, Data: []byte(prefix)}}
}

// CopyTo sends a copy of the frame out of a link, in the family Netdev.
func CopyTo(link int) Exprs {
	return Exprs{&expr.Immediate{Register: first, Data: Word(uint32(link))}, &expr.Dup{RegDev: first, IsRegDevSet: true}}
}

// Reset drops a TCP packet, and answers it with a reset.
func Reset() Exprs { return Exprs{&expr.Reject{Type: unix.NFT_REJECT_TCP_RST}} }

// Verdict says where a packet goes next. The zero Verdict is none.
type Verdict struct {
	Kind  expr.VerdictKind
	Chain string
	given bool
}

// The verdicts that name no chain.
var (
	Accept = Verdict{Kind: expr.VerdictAccept, given: true}
	Drop   = Verdict{Kind: expr.VerdictDrop, given: true}
	Return = Verdict{Kind: expr.VerdictReturn, given: true}
)

// Jump runs a chain and comes back.
func Jump(chain string) Verdict { return Verdict{expr.VerdictJump, chain, true} }

// Goto runs a chain in place of the rest of this one.
func Goto(chain string) Verdict { return Verdict{expr.VerdictGoto, chain, true} }

// Then ends a rule with a verdict.
func Then(v Verdict) Exprs { return Exprs{&expr.Verdict{Kind: v.Kind, Chain: v.Chain}} }
