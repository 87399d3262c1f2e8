package nft

import (
	"cmp"
	"encoding/binary"
	"slices"
	"time"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// tableAttribute names the table in every kind of message.
const tableAttribute = unix.NFTA_TABLE_NAME

// attribute returns the first attribute of a type, or nil.
func attribute(data []byte, wanted uint16) []byte {
	for kind, value := range kernel.Attributes(data, 0) {
		if kind == wanted {
			return value
		}
	}
	return nil
}

func text(value []byte) string { return unix.ByteSliceToString(value) }

// number64 reads an attribute of 32 or 64 bits. It returns zero for any other.
func number64(value []byte) uint64 {
	switch len(value) {
	case 4:
		return uint64(binary.BigEndian.Uint32(value))
	case 8:
		return binary.BigEndian.Uint64(value)
	}
	return 0
}

func number(value []byte) uint32 { return uint32(number64(value)) }

func tableOf(m netlink.Message) TableID {
	return TableID{Family(m.Data[0]), text(attribute(m.Data[headerSize:], tableAttribute))}
}

// Comment returns the comment in the user data of a rule or an element. The data
// may be anything, since the kernel does not look at it.
func Comment(userData []byte) string {
	const commentType = 0
	for len(userData) >= 2 && len(userData) >= 2+int(userData[1]) {
		kind, end := userData[0], 2+int(userData[1])
		if kind == commentType {
			return text(userData[2:end])
		}
		userData = userData[end:]
	}
	return ""
}

// ListedChain is a chain that the kernel has.
type ListedChain struct {
	Table TableID
	Name  string
	Base  Base
	// anonymous chains come and go with the rule that they are part of.
	anonymous bool
}

func parseChain(m netlink.Message) ListedChain {
	const flagsAttribute, bindingFlag, policyDrop = 10, 1 << 2, 0 // NFTA_CHAIN_FLAGS, NFT_CHAIN_BINDING, NF_DROP
	c := ListedChain{Table: tableOf(m)}
	for kind, value := range kernel.Attributes(m.Data, headerSize) {
		switch kind {
		case unix.NFTA_CHAIN_NAME:
			c.Name = text(value)
		case unix.NFTA_CHAIN_TYPE:
			c.Base.Type = ChainType(text(value))
		case unix.NFTA_CHAIN_HOOK:
			c.Base.Hook = Hook(number(attribute(value, unix.NFTA_HOOK_HOOKNUM)))
			c.Base.Priority = int32(number(attribute(value, unix.NFTA_HOOK_PRIORITY)))
			// Newer kernels have a list of links.
			const devices, deviceName = 4, 1 // NFTA_HOOK_DEVS, NFTA_DEVICE_NAME
			c.Base.Device = cmp.Or(text(attribute(value, unix.NFTA_HOOK_DEV)), text(attribute(attribute(value, devices), deviceName)))
		case unix.NFTA_CHAIN_POLICY:
			c.Base.Drops = number(value) == policyDrop
		case flagsAttribute:
			c.anonymous = number(value)&bindingFlag != 0
		}
	}
	return c
}

// ListedRule is a rule that the kernel has.
type ListedRule struct {
	Chain, Comment string
	handle         uint64
	exprs          []byte
}

func parseRule(m netlink.Message) (r ListedRule) {
	for kind, value := range kernel.Attributes(m.Data, headerSize) {
		switch kind {
		case unix.NFTA_RULE_CHAIN:
			r.Chain = text(value)
		case unix.NFTA_RULE_HANDLE:
			r.handle = number64(value)
		case unix.NFTA_RULE_EXPRESSIONS:
			r.exprs = slices.Clone(value)
		case unix.NFTA_RULE_USERDATA:
			r.Comment = Comment(value)
		}
	}
	return r
}

// last returns the data of the rule's last expression of a kind.
func (r ListedRule) last(name string) (data []byte, found bool) {
	for _, e := range kernel.Attributes(r.exprs, 0) {
		if text(attribute(e, unix.NFTA_EXPR_NAME)) == name {
			data, found = attribute(e, unix.NFTA_EXPR_DATA), true
		}
	}
	return data, found
}

// Verdict returns the rule's verdict, or the zero Verdict.
func (r ListedRule) Verdict() Verdict {
	data, _ := r.last("immediate")
	_, verdict := parseData(attribute(data, unix.NFTA_IMMEDIATE_DATA))
	return verdict
}

// Masquerades reports whether the rule does what Masquerade writes.
func (r ListedRule) Masquerades() bool {
	_, found := r.last("masq")
	return found
}

type namedDeclaration struct {
	name string
	declaration
}

func parseSet(m netlink.Message) (s namedDeclaration) {
	for kind, value := range kernel.Attributes(m.Data, headerSize) {
		switch kind {
		case unix.NFTA_SET_NAME:
			s.name = text(value)
		case unix.NFTA_SET_FLAGS:
			s.flags = number(value)
		case unix.NFTA_SET_KEY_TYPE:
			s.keyType = number(value)
		case unix.NFTA_SET_KEY_LEN:
			s.keySize = number(value)
		case unix.NFTA_SET_DATA_TYPE:
			s.valueType = number(value)
		case unix.NFTA_SET_DATA_LEN:
			s.valueSize = number(value)
		case unix.NFTA_SET_DESC:
			s.size = number(attribute(value, unix.NFTA_SET_DESC_SIZE))
		case unix.NFTA_SET_TIMEOUT:
			s.timeout = time.Duration(number64(value)) * time.Millisecond
		}
	}
	s.declaration = s.plain()
	return s
}
