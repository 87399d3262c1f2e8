package xt

import (
	"cmp"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// Spec is a rule as iptables takes it, without "-A CHAIN".
type Spec string

// ToPort matches a destination port. iptables-nft 1.8.7 cannot read what later ones
// make of --dport, nor of -m mark, and leaves it out when it saves and restores a table.
func ToPort(protocol string, port int) string {
	return fmt.Sprintf("-p %s -m multiport --dports %d", protocol, port)
}

// Option is one option of a rule, with its values.
type Option struct {
	Name     string
	Values   []string
	Inverted bool
}

// Value returns the first value, or "".
func (o Option) Value() string {
	if len(o.Values) == 0 {
		return ""
	}
	return o.Values[0]
}

// Options splits a rule. Quoted text is one value, and is never taken for an option.
func (s Spec) Options() (options []Option) {
	inverted := false
	for rest := strings.TrimSpace(string(s)); rest != ""; rest = strings.TrimSpace(rest) {
		var word string
		quoted := rest[0] == '"'
		if quoted {
			word, rest = cutQuoted(rest[1:])
		} else {
			word, rest, _ = strings.Cut(rest, " ")
		}
		last := len(options) - 1
		isText := quoted || last >= 0 && options[last].Name == "--comment" && len(options[last].Values) == 0
		switch {
		case !isText && word == "!":
			inverted = true
		case !isText && word[0] == '-':
			options, inverted = append(options, Option{Name: word, Inverted: inverted}), false
		case last >= 0:
			options[last].Values = append(options[last].Values, word)
		}
	}
	return options
}

// cutQuoted returns the text up to the closing quote, and what follows that.
func cutQuoted(s string) (text, rest string) {
	var b strings.Builder
	for i := 0; i < len(s); i++ {
		if s[i] == '"' {
			return b.String(), s[i+1:]
		}
		if s[i] == '\\' && i+1 < len(s) {
			i++
		}
		b.WriteByte(s[i])
	}
	return b.String(), ""
}

// Value returns the first value of an option, or "".
func (s Spec) Value(option string) string {
	for _, o := range s.Options() {
		if o.Name == option {
			return o.Value()
		}
	}
	return ""
}

// Target returns the chain or target that the rule jumps to.
func (s Spec) Target() string { return s.Value("-j") }

// Comment returns the rule's comment.
func (s Spec) Comment() string { return s.Value("--comment") }

// Meaning is what a rule matches and does. It is the same for a rule of ours as
// we write it and as any iptables since 1.8.4 prints it, whatever the comment.
func (s Spec) Meaning() string {
	var terms []string
	for _, o := range s.Options() {
		name, value := plain(o.Name, strings.Join(o.Values, " "))
		if name == "" {
			continue
		}
		if o.Inverted {
			name = "! " + name
		}
		terms = append(terms, strings.TrimSpace(name+" "+value))
	}
	slices.Sort(terms) // iptables has an order of its own
	return strings.Join(terms, " ")
}

var protocolNumbers = map[string]string{"icmp": "1", "igmp": "2", "tcp": "6", "udp": "17", "ipv6-icmp": "58", "sctp": "132"}

// plain gives an option one spelling. It returns no name for one that means nothing.
func plain(name, value string) (string, string) {
	switch name {
	case "--comment", "-c":
		return "", ""
	case "-m":
		// -p loads these by itself.
		if slices.Contains([]string{"comment", "tcp", "udp", "sctp"}, value) {
			return "", ""
		}
	case "-s", "-d":
		if a, err := netip.ParseAddr(value); err == nil {
			return name, netip.PrefixFrom(a, a.BitLen()).String()
		}
		if p, err := netip.ParsePrefix(value); err == nil && p.Bits() == 0 {
			return "", ""
		} else if err == nil {
			return name, p.Masked().String()
		}
	case "-p":
		return name, cmp.Or(protocolNumbers[value], value)
	case "--ctstate":
		return name, strings.Join(slices.Sorted(strings.SplitSeq(value, ",")), ",")
	case "--to-destination":
		if to, err := netip.ParseAddrPort(value); err == nil {
			return name, to.String()
		}
	case "--or-mark":
		return "--set-xmark", plainNumbers(value + "/" + value)
	case "--mark", "--set-xmark", "--u32":
		return name, plainNumbers(strings.TrimSuffix(value, "/0xffffffff"))
	}
	return name, value
}

// plainNumbers writes the numbers in an expression in decimal, and a range of one as that number.
func plainNumbers(expression string) string {
	const digits = "0123456789abcdefABCDEFx"
	var b strings.Builder
	for rest := strings.ReplaceAll(expression, " ", ""); rest != ""; {
		length := len(rest) - len(strings.TrimLeft(rest, digits+":"))
		if length == 0 {
			b.WriteByte(rest[0])
			rest = rest[1:]
			continue
		}
		var ends []uint64
		for end := range strings.SplitSeq(rest[:length], ":") {
			n, _ := strconv.ParseUint(end, 0, 64)
			ends = append(ends, n)
		}
		fmt.Fprint(&b, slices.Compact(ends))
		rest = rest[length:]
	}
	return b.String()
}
