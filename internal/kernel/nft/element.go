package nft

import (
	"cmp"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
)

// Element is a member of a set. Its keys and value are bytes, held in strings so
// that elements can be compared.
type Element struct {
	Key string
	// Last is the last key of an interval, and is empty in other sets.
	Last string
	// Value is a map's, and Verdict a verdict map's.
	Value   string
	Verdict Verdict
	// Comment is compared like the rest, so it can carry data.
	Comment string
}

// Concat joins the fields of a key or value. Each fills whole 32-bit words.
func Concat(fields ...[]byte) string {
	var joined []byte
	for _, field := range fields {
		joined = append(append(joined, field...), make([]byte, -len(field)&3)...)
	}
	return string(joined)
}

// ElementsOf returns an element of s for each prefix. Unless s has intervals,
// the prefixes must be single addresses.
func (s Set) ElementsOf(prefixes []netip.Prefix) []Element {
	elements := make([]Element, len(prefixes))
	for i, p := range prefixes {
		elements[i].Key = string(p.Masked().Addr().AsSlice())
		if s.Interval {
			elements[i].Last = string(netipx.PrefixLastIP(p).AsSlice())
		}
	}
	return elements
}

// Ranges returns the addresses in elements whose keys are addresses.
func Ranges(elements []Element) (ranges []netipx.IPRange) {
	for _, e := range elements {
		first, ok := netip.AddrFromSlice([]byte(e.Key))
		last, _ := netip.AddrFromSlice([]byte(cmp.Or(e.Last, e.Key)))
		if ok {
			ranges = append(ranges, netipx.IPRangeFrom(first, last))
		}
	}
	return ranges
}

func byKey(a, b Element) int { return strings.Compare(a.Key, b.Key) }

// step returns the next key or, by -1, the one before. It returns "" if there is none.
func step(key string, by int8) string {
	digits, overflow := []byte(key), byte(0xff)
	if by < 0 {
		overflow = 0
	}
	for i, digit := range slices.Backward(digits) {
		digits[i] += byte(by)
		if digit != overflow {
			return string(digits)
		}
	}
	return ""
}

// encode appends e in the kernel's form. There an interval is two elements: its
// first key and, unless it runs to the very end, the key after its last.
func (e Element) encode(to []nftables.SetElement) []nftables.SetElement {
	first := nftables.SetElement{Key: []byte(e.Key), Val: []byte(e.Value), Comment: e.Comment}
	if e.Verdict.given {
		first.VerdictData = &expr.Verdict{Kind: e.Verdict.Kind, Chain: e.Verdict.Chain}
	}
	to = append(to, first)
	if after := step(e.Last, 1); after != "" {
		to = append(to, nftables.SetElement{Key: []byte(after), IntervalEnd: true})
	}
	return to
}

// messages splits elements so that each part fits the 64 KiB of one netlink
// attribute. The library silently loses what goes beyond.
func messages(elements []Element) (parts [][]nftables.SetElement) {
	const limit, headers = 60 << 10, 80
	used := limit
	for _, e := range elements {
		size := headers + len(e.Key) + len(e.Last) + len(e.Value) + len(e.Verdict.Chain) + len(e.Comment)
		if used+size > limit {
			parts, used = append(parts, nil), 0
		}
		used += size
		parts[len(parts)-1] = e.encode(parts[len(parts)-1])
	}
	return parts
}

// parseElement reads an element of the kernel's, which may be the end of an interval.
func parseElement(data []byte) (e Element, isEnd bool) {
	for kind, value := range kernel.Attributes(data, 0) {
		switch kind {
		case unix.NFTA_SET_ELEM_KEY:
			e.Key, _ = parseData(value)
		case unix.NFTA_SET_ELEM_DATA:
			e.Value, e.Verdict = parseData(value)
		case unix.NFTA_SET_ELEM_FLAGS:
			isEnd = number(value)&unix.NFT_SET_ELEM_INTERVAL_END != 0
		case unix.NFTA_SET_ELEM_USERDATA:
			e.Comment = Comment(value)
		}
	}
	return e, isEnd
}

// parseData reads what is either a value or a verdict.
func parseData(data []byte) (string, Verdict) {
	if verdict := attribute(data, unix.NFTA_DATA_VERDICT); verdict != nil {
		code := int32(number(attribute(verdict, unix.NFTA_VERDICT_CODE)))
		return "", Verdict{expr.VerdictKind(code), text(attribute(verdict, unix.NFTA_VERDICT_CHAIN)), true}
	}
	return string(attribute(data, unix.NFTA_DATA_VALUE)), Verdict{}
}

// closeIntervals gives each of the sorted elements the first end that follows its key.
func closeIntervals(elements []Element, ends []string) {
	slices.Sort(ends)
	for i, e := range elements {
		for len(ends) > 0 && ends[0] <= e.Key {
			ends = ends[1:]
		}
		elements[i].Last = strings.Repeat("\xff", len(e.Key))
		if len(ends) > 0 {
			elements[i].Last = step(ends[0], -1)
		}
	}
}
