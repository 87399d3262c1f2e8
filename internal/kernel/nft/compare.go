package nft

import (
	"bytes"
	"slices"

	"github.com/google/nftables/expr"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// sameRules reports whether the kernel's rules match and do what the wanted ones would.
func sameRules(f Family, have []ListedRule, want []Rule) bool {
	return slices.EqualFunc(have, want, func(have ListedRule, want Rule) bool {
		rest := want.Exprs
		for _, listed := range kernel.Attributes(have.exprs, 0) {
			if len(rest) == 0 {
				return false
			}
			wanted, err := expr.Marshal(byte(f), rest[0])
			if err != nil || !sameExpression(listed, wanted) {
				return false
			}
			rest = rest[1:]
		}
		return len(rest) == 0
	})
}

// expression is an encoded expression without what kernels vary in their answers.
type expression struct {
	name    []byte
	verdict Verdict
	// attributes are by type, with trailing zeros cut off. So a zero is the
	// same as no attribute, and a name the same with or without its terminator.
	attributes [16][]byte
	// unknown is set by an attribute of a type beyond those, which we never write.
	unknown bool
}

func sameExpression(encodedA, encodedB []byte) bool {
	a, b := parseExpression(encodedA), parseExpression(encodedB)
	sameKind := bytes.Equal(a.name, b.name) && a.unknown == b.unknown
	return sameKind && a.verdict == b.verdict && slices.EqualFunc(a.attributes[:], b.attributes[:], bytes.Equal)
}

func trimZeros(b []byte) []byte { return bytes.TrimRight(b, "\x00") }

func parseExpression(encoded []byte) (e expression) {
	e.name = trimZeros(attribute(encoded, unix.NFTA_EXPR_NAME))
	data, a := attribute(encoded, unix.NFTA_EXPR_DATA), &e.attributes
	for kind, value := range kernel.Attributes(data, 0) {
		if int(kind) < len(a) {
			a[kind] = trimZeros(value)
		} else if len(trimZeros(value)) > 0 {
			e.unknown = true
		}
	}
	switch string(e.name) {
	case "counter":
		clear(a[:])
	case "immediate":
		if len(a[unix.NFTA_IMMEDIATE_DREG]) == 0 { // the verdict's register is zero
			_, e.verdict = parseData(attribute(data, unix.NFTA_IMMEDIATE_DATA))
			a[unix.NFTA_IMMEDIATE_DATA] = nil
		}
	case "lookup":
		// Here the verdict's register differs from none at all.
		a[unix.NFTA_LOOKUP_DREG] = attribute(data, unix.NFTA_LOOKUP_DREG)
	case "nat":
		// The kernel completes a range that has only a start, and flags what is given.
		if a[unix.NFTA_NAT_REG_ADDR_MAX] == nil {
			a[unix.NFTA_NAT_REG_ADDR_MAX] = a[unix.NFTA_NAT_REG_ADDR_MIN]
		}
		if a[unix.NFTA_NAT_REG_PROTO_MAX] == nil {
			a[unix.NFTA_NAT_REG_PROTO_MAX] = a[unix.NFTA_NAT_REG_PROTO_MIN]
		}
		const implied = unix.NF_NAT_RANGE_MAP_IPS | unix.NF_NAT_RANGE_PROTO_SPECIFIED
		a[unix.NFTA_NAT_FLAGS] = Word(number(attribute(data, unix.NFTA_NAT_FLAGS)) &^ implied)
	}
	return e
}
