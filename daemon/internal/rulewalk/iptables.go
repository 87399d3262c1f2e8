package rulewalk

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// builtIn has the chains in the order of their hooks.
var builtIn = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// ParseIPTables reads one table as "iptables -S" prints it.
func ParseIPTables(tool, name string, ipv6 bool, listing string) *Table {
	chains := map[string][]rule{}
	t := &Table{Tool: tool, Name: name, ipv4: !ipv6, ipv6: ipv6, rules: func(chain string) ([]rule, error) { return chains[chain], nil }}
	for line := range strings.Lines(listing) {
		words := strings.SplitN(strings.TrimSpace(line), " ", 3)
		if len(words) < 3 {
			continue
		}
		command, chain, rest := words[0], words[1], words[2]
		switch command {
		case "-P":
			if hook := slices.Index(builtIn, chain); hook >= 0 {
				t.bases = append(t.bases, base{chain, nft.Hook(hook), rest == "DROP"})
			}
		case "-A":
			chains[chain] = append(chains[chain], func(p *Packet) (answer, verdict) { return judgeSpec(xt.Spec(rest), p) })
		}
	}
	return t
}

func judgeSpec(spec xt.Spec, p *Packet) (answer, verdict) {
	matches := yes
	for _, o := range spec.Options() {
		switch o.Name {
		case "-j":
			return matches, target(o.Value(), p, matches)
		case "-g":
			return matches, verdict{goTo, o.Value()}
		}
		matches = min(matches, judgeOption(o.Name, o.Value(), p).unless(o.Inverted))
		if matches == no {
			break
		}
	}
	return matches, verdict{}
}

func target(name string, p *Packet, matches answer) verdict {
	switch name {
	case "ACCEPT", "NFQUEUE", "QUEUE", "TPROXY":
		return verdict{action: accept}
	case "DROP":
		return verdict{action: drop}
	case "REJECT":
		return verdict{action: reject}
	case "RETURN":
		return verdict{action: leave}
	case "MARK", "CONNMARK":
		if matches != no {
			p.MarkBits = ^uint32(0)
		}
	}
	// A target such as LOG is like a chain with no rules.
	return verdict{jump, name}
}

func judgeOption(option, value string, p *Packet) answer {
	if knownLink := option == "-i" && p.In != nil || option == "-o" && p.Out != nil; p.vague && !knownLink {
		return maybe
	}
	switch option {
	case "--comment":
		return yes
	case "-m":
		// These match by their options alone. Any other module may have a condition of its own.
		if slices.Contains([]string{"comment", "tcp", "udp", "multiport", "conntrack", "state", "mark", "addrtype", "physdev"}, value) {
			return yes
		}
	case "-s":
		return within(p.Src, value)
	case "-d":
		return within(p.Dst, value)
	case "-i":
		return named(p.In, value)
	case "-o":
		return named(p.Out, value)
	case "-p":
		name := map[uint8]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp"}[p.Protocol]
		return is(value == "all" || value == name || value == strconv.Itoa(int(p.Protocol)))
	case "--dport", "--dports":
		return is(slices.ContainsFunc(strings.Split(value, ","), func(ports string) bool {
			first, last, isRange := strings.Cut(ports, ":")
			if !isRange {
				last = first
			}
			low, _ := strconv.Atoi(first)
			high, _ := strconv.Atoi(last)
			return low <= int(p.Port) && int(p.Port) <= high
		}))
	case "--sport", "--sports":
		// A single source port is a server's, and the packet is a client's.
		if !strings.Contains(value, ":") {
			return no
		}
	case "--ctstate", "--state":
		return is(slices.Contains(strings.Split(value, ","), map[bool]string{false: "NEW", true: "UNTRACKED"}[p.Untracked]))
	case "--dst-type":
		return is(slices.Contains(strings.Split(value, ","), map[bool]string{false: "UNICAST", true: "LOCAL"}[p.local]))
	case "--physdev-is-bridged":
		return no
	case "--mark":
		text, maskText, masked := strings.Cut(value, "/")
		want, err := strconv.ParseUint(text, 0, 32)
		mask, errMask := strconv.ParseUint(maskText, 0, 32)
		if !masked {
			mask, errMask = 1<<32-1, nil
		}
		if err == nil && errMask == nil {
			return markIs(p, uint32(want), uint32(mask))
		}
	}
	return maybe
}

func markIs(p *Packet, want, mask uint32) answer {
	if want&^p.MarkBits != 0 || mask&p.MarkBits == 0 {
		return is(want == 0)
	}
	return maybe
}

func within(a netip.Addr, cidr string) answer {
	p, err := netip.ParsePrefix(cidr)
	if err != nil {
		return maybe
	}
	return is(p.Contains(a))
}

func named(l *Link, pattern string) answer {
	if l == nil {
		return no
	}
	prefix, wild := strings.CutSuffix(pattern, "+")
	return is(l.Name == pattern || wild && strings.HasPrefix(l.Name, prefix))
}
