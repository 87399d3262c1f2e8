package document

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// Int parses a decimal number within bounds.
func Int(text string, low, high int) (int, error) {
	// Tools that hold every number as a float write 8472.0.
	n, err := strconv.Atoi(strings.TrimSuffix(text, ".0"))
	if err != nil || n < low || n > high {
		return 0, fmt.Errorf("%q is not a whole number from %d to %d", Shorten(text), low, high)
	}
	// Go's flags and YAML 1.1 read 010 as 8, and people as 10.
	if digits := strings.TrimLeft(text, "+-"); n != 0 && digits[0] == '0' {
		return 0, fmt.Errorf("%q could be octal or decimal; drop the leading zero", Shorten(text))
	}
	return n, nil
}

// Addr parses the address of one host.
func Addr(text string) (netip.Addr, error) {
	a, err := netip.ParseAddr(text)
	if err != nil {
		if p, err := netip.ParsePrefix(text); err == nil {
			return netip.Addr{}, fmt.Errorf("%q is a range; give only the address, %s", text, p.Addr())
		}
		return netip.Addr{}, fmt.Errorf("%q is not an IP address", Shorten(text))
	}
	if a.Zone() != "" {
		return netip.Addr{}, fmt.Errorf("%q has a zone; give an address that needs none", Shorten(text))
	}
	a = a.Unmap()
	if a.IsUnspecified() || a.IsMulticast() {
		return netip.Addr{}, fmt.Errorf("%s is not the address of one host", a)
	}
	return a, nil
}

// Prefix parses a CIDR. Host bits are refused: they are often the sign of a
// mistyped length.
func Prefix(text string) (netip.Prefix, error) {
	p, err := netip.ParsePrefix(text)
	switch {
	case err != nil:
		return netip.Prefix{}, fmt.Errorf("%q is not a CIDR such as 10.42.0.0/16 or fd00:42::/56", Shorten(text))
	case p.Addr().Is4In6():
		return netip.Prefix{}, fmt.Errorf("%q is an IPv4 range in IPv6 form; write it as IPv4", text)
	case p != p.Masked():
		return netip.Prefix{}, fmt.Errorf("%q has host bits set; did you mean %s?", text, p.Masked())
	}
	return p, nil
}

// NodeName parses a node's name, which the kubelet too puts in lower case.
func NodeName(text string) (string, error) {
	name := strings.ToLower(text)
	otherCharacters := strings.Trim(name, "abcdefghijklmnopqrstuvwxyz0123456789-._") != ""
	onlyDots := strings.Trim(name, ".") == ""
	if len(name) > 253 || otherCharacters || onlyDots {
		return "", fmt.Errorf("%q is not a node name: 1 to 253 letters, digits, '-', '.' and '_'", Shorten(text))
	}
	return name, nil
}

// Each calls parse for each word of a list divided by commas or spaces.
func Each(text string, parse func(string) error) error {
	for word := range strings.FieldsSeq(strings.ReplaceAll(text, ",", " ")) {
		if err := parse(word); err != nil {
			return err
		}
	}
	return nil
}
