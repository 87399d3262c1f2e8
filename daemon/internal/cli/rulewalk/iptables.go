package rulewalk

import (
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

var builtIn = []string{"PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"}

// ParseIPTables reads one table as "iptables -S" prints it.
func ParseIPTables(tool, name string, ipv6 bool, listing string) *Table {
	chains := map[string][]rule{}
	t := &Table{Tool: tool, Name: name, ipv4: !ipv6, ipv6: ipv6, rules: func(chain string) ([]rule, bool) { return chains[chain], true }}
	for line := range strings.Lines(listing) {
		words := fields(line)
		if len(words) < 2 {
			continue
		}
		switch chain := words[1]; words[0] {
		case "-P":
			if hook := slices.Index(builtIn, chain); hook >= 0 {
				t.bases = append(t.bases, base{chain, Hook(hook), slices.Contains(words, "DROP")})
			}
		case "-A":
			chains[chain] = append(chains[chain], func(p *Packet) (answer, verdict) { return judgeWords(words[2:], p) })
		}
	}
	return t
}

// fields splits a rule into words. Quoted text, which only comments and log
// prefixes have, becomes one word that cannot be taken for an option.
func fields(line string) (words []string) {
	for line = strings.TrimSpace(line); line != ""; line = strings.TrimSpace(line) {
		var word string
		if line[0] != '"' {
			word, line, _ = strings.Cut(line, " ")
			words = append(words, word)
			continue
		}
		end := 1
		for ; end < len(line) && line[end] != '"'; end++ {
			if line[end] == '\\' {
				end++
			}
		}
		words, line = append(words, `""`), line[min(end+1, len(line)):]
	}
	return words
}

func judgeWords(words []string, p *Packet) (answer, verdict) {
	matches, invert := yes, false
	for i := 0; i < len(words); i++ {
		option, value := words[i], ""
		if option == "!" {
			invert = true
			continue
		}
		if !strings.HasPrefix(option, "-") {
			continue
		}
		if i+1 < len(words) && (option == "--comment" || !strings.HasPrefix(words[i+1], "-") && words[i+1] != "!") {
			i++
			value = words[i]
		}
		switch option {
		case "-j":
			return matches, target(value, p, matches)
		case "-g":
			return matches, verdict{goTo, value}
		}
		if matches = min(matches, judgeOption(option, value, p).unless(invert)); matches == no {
			break
		}
		invert = false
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
	switch option {
	case "--comment":
		return yes
	case "-m":
		// The options of these are judged below; others may match by default.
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
		return is(value == "all" || value == strconv.Itoa(int(p.Protocol)) || value == map[uint8]string{unix.IPPROTO_TCP: "tcp", unix.IPPROTO_UDP: "udp"}[p.Protocol])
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
		// Rules name the ports of servers, and a flow starts from none of them.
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
