package hostport

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/pods/iptables"
)

const (
	chainEntry = "K3SNET-HP"
	chainMasq  = "K3SNET-HP-MASQ"
	chainGuard = "K3SNET-HP-GUARD"
	// Nothing jumps to chainTotal. Its rules keep the counts of deleted rules.
	chainTotal = "K3SNET-HP-TOTAL"

	commentStart = `--comment "k3snet: `
)

// chainFor holds the ports with no address once for each counter.
var chainFor = map[string]string{"": "K3SNET-HP-MAIN", countLoopback: "K3SNET-HP-LO", countOther: "K3SNET-HP-OTHER"}

func isOurChain(name string) bool {
	return name == chainEntry || strings.HasPrefix(name, chainEntry+"-")
}

// comment is how rules are compared: iptables prints the rest in its own way.
func comment(l iptables.Line) string {
	_, rest, _ := strings.Cut(l.Spec, commentStart)
	text, _, _ := strings.Cut(rest, `"`)
	return text
}

// rules returns the chains and rules of one family.
func rules(a applied, loopback netip.Prefix, entries []Entry) []iptables.Line {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Pod.Addr().Is4() != loopback.Addr().Is4() })
	// The guard stays for as long as route_localnet does.
	if len(entries) == 0 && !a.answersOn(loopback) {
		return nil
	}
	var lines []iptables.Line
	for _, chain := range append(slices.Sorted(maps.Values(chainFor)), chainEntry, chainMasq, chainTotal) {
		lines = append(lines, iptables.Line{Table: "nat", Chain: chain})
	}
	table := "nat"
	add := func(chain, match, comment, target string) {
		lines = append(lines, iptables.Line{Table: table, Chain: chain, Spec: fmt.Sprintf(`%s -m comment %s%s" -j %s`, match, commentStart, comment, target)})
	}
	const local, translated = "-m addrtype --dst-type LOCAL", "-m conntrack --ctstate DNAT"
	notLoopback := fmt.Sprintf("! -d %s %s", loopback, local)
	add("PREROUTING", notLoopback, "host ports", chainEntry)
	if a.answersOn(loopback) {
		add("OUTPUT", local, "host ports, on loopback too", chainEntry)
	} else {
		add("OUTPUT", notLoopback, "host ports", chainEntry)
	}
	add("POSTROUTING", translated, "host ports", chainMasq)
	add(chainTotal, "", countLoopback, "RETURN")
	add(chainTotal, "", countOther, "RETURN")

	used := map[string]bool{}
	for _, where := range a.scopes(loopback) {
		used[chainFor[where.counter]] = true
		add(chainEntry, "-d "+where.prefix.String(), "on "+where.prefix.String()+" "+chainFor[where.counter], chainFor[where.counter])
	}
	pods := map[netip.Addr]bool{}
	for _, e := range entries {
		match, target := fmt.Sprintf("-p %s --dport %d", e.Protocol, e.Host.Port()), "DNAT --to-destination "+e.Pod.String()
		switch host := e.Host.Addr(); {
		case e.anyAddress():
			for chain := range used {
				add(chain, match, e.String(), target)
			}
			if len(used) == 0 { // still there to be read back
				add(chainFor[""], match, e.String(), target)
			}
		case loopback.Contains(host):
			add(chainFor[countLoopback], "-d "+host.String()+" "+match, e.String(), target)
		default:
			add(chainEntry, "-d "+host.String()+" "+match, e.String(), target)
		}
		if pod := e.Pod.Addr(); !pods[pod] {
			pods[pod] = true
			add(chainMasq, fmt.Sprintf("-s %s -d %[1]s", pod), e.Owner+" from itself", "MASQUERADE")
			if a.answersOn(loopback) {
				add(chainMasq, fmt.Sprintf("-s %s -d %s", loopback, pod), e.Owner+" from loopback", "MASQUERADE")
			}
		}
	}
	if a.answersOn(loopback) {
		table = "mangle"
		lines = append(lines, iptables.Line{Table: table, Chain: chainGuard})
		add("PREROUTING", "", "host ports", chainGuard)
		for _, bridge := range a.Bridges {
			add(chainGuard, fmt.Sprintf("-i %s -s %s", bridge, loopback), "no loopback source on "+bridge, "DROP")
			add(chainGuard, fmt.Sprintf("-i %s -d %s", bridge, loopback), "no loopback destination on "+bridge, "DROP")
		}
	}
	return lines
}

// iptablesBackend reads the kernel once, so it serves one operation.
type iptablesBackend struct {
	flavour iptables.Flavour
	saved   map[netip.Prefix][]iptables.Line
}

func (b *iptablesBackend) tool(family netip.Prefix) iptables.Tool {
	return iptables.Tool{Flavour: b.flavour, IPv6: family.Addr().Is6()}
}

// read returns, for each family, our chains with their rules and the jumps to them.
func (b *iptablesBackend) read() (map[netip.Prefix][]iptables.Line, error) {
	if b.saved != nil {
		return b.saved, nil
	}
	saved := map[netip.Prefix][]iptables.Line{}
	for _, family := range families {
		if b.flavour == iptables.Legacy && family == loopback6 && !iptables.HasLegacyNAT(true) {
			continue
		}
		lines, err := b.tool(family).Save()
		// A host with no IPv6 pods need not have ip6tables.
		if err != nil && (family == loopback4 || !errors.Is(err, iptables.ErrNotInstalled)) {
			return nil, err
		}
		saved[family] = slices.DeleteFunc(lines, func(l iptables.Line) bool {
			_, target, _ := strings.Cut(l.Spec, "-j ")
			return !isOurChain(l.Chain) && !isOurChain(target)
		})
	}
	b.saved = saved
	return saved, nil
}

// edit runs, for each family, the script that write makes from its rules.
func (b *iptablesBackend) edit(write func(s iptables.Script, family netip.Prefix, saved []iptables.Line)) error {
	saved, err := b.read()
	if err != nil {
		return err
	}
	b.saved = nil
	for _, family := range families {
		script := iptables.Script{}
		write(script, family, saved[family])
		err = errors.Join(err, b.tool(family).Restore(script))
	}
	return err
}

func (b *iptablesBackend) entries() ([]Entry, error) {
	saved, err := b.read()
	set := map[Entry]bool{}
	for _, lines := range saved {
		for _, l := range lines {
			if e, ok := parseEntry(comment(l)); ok {
				set[e] = true
			}
		}
	}
	return slices.Collect(maps.Keys(set)), err
}

func (b *iptablesBackend) holds(a applied, entries []Entry) (bool, error) {
	saved, err := b.read()
	return err == nil && !slices.ContainsFunc(families, func(family netip.Prefix) bool {
		return !slices.Equal(shape(saved[family]), shape(rules(a, family, entries)))
	}), err
}

// shape leaves out the order, which matters only to the counters.
func shape(lines []iptables.Line) []string {
	var keys []string
	for _, l := range lines {
		keys = append(keys, l.Table+" "+l.Chain+" "+comment(l))
	}
	slices.Sort(keys)
	return keys
}

func count(lines []iptables.Line) map[string]uint64 {
	counts := map[string]uint64{}
	for _, l := range lines {
		for _, name := range []string{countLoopback, countOther} {
			if l.Chain == chainFor[name] || l.Chain == chainTotal && comment(l) == name {
				counts[name] += l.Packets
			}
		}
	}
	return counts
}

func (b *iptablesBackend) replace(a applied, entries []Entry) error {
	return b.edit(func(s iptables.Script, family netip.Prefix, saved []iptables.Line) {
		wanted, counts := rules(a, family, entries), count(saved)
		kept := map[string]bool{}
		for _, l := range wanted {
			if l.Spec == "" {
				kept[l.Chain] = true
				s.Add(l.Table, ":%s - [0:0]", l.Chain) // makes or empties it
			}
		}
		for _, l := range saved {
			if !isOurChain(l.Chain) {
				s.Add(l.Table, "-D %s %s", l.Chain, l.Spec)
			}
		}
		s.DeleteChains(slices.DeleteFunc(saved, func(l iptables.Line) bool { return l.Spec != "" }), func(chain string) bool { return !kept[chain] })
		for _, l := range wanted {
			switch {
			case l.Spec == "":
			case l.Table == "mangle" && l.Chain == "PREROUTING":
				s.Add(l.Table, "-I %s %s", l.Chain, l.Spec)
			case l.Chain == chainTotal:
				s.Add(l.Table, "[%d:0] -A %s %s", counts[comment(l)], l.Chain, l.Spec)
			default:
				s.Add(l.Table, "-A %s %s", l.Chain, l.Spec)
			}
		}
	})
}

func (b *iptablesBackend) drop(entries []Entry) error {
	return b.edit(func(s iptables.Script, _ netip.Prefix, saved []iptables.Line) {
		var gone, totals []iptables.Line
		others := false
		for _, l := range saved {
			_, isEntry := parseEntry(comment(l))
			switch {
			case strings.HasPrefix(comment(l), entries[0].Owner+" "):
				gone = append(gone, l)
			case l.Chain == chainTotal && l.Spec != "":
				totals = append(totals, l)
			case isEntry:
				others = true
			}
		}
		if len(gone) == 0 {
			return
		} else if !others && !slices.ContainsFunc(saved, func(l iptables.Line) bool { return l.Chain == chainGuard }) {
			s.DeleteChains(saved, isOurChain)
			return
		}
		counts := count(append(gone, totals...))
		for _, l := range append(gone, totals...) {
			s.Add(l.Table, "-D %s %s", l.Chain, l.Spec)
		}
		for _, l := range totals {
			s.Add(l.Table, "[%d:0] -A %s %s", counts[comment(l)], l.Chain, l.Spec)
		}
	})
}

func (b *iptablesBackend) clear(dryRun bool) (removed []string, err error) {
	err = b.edit(func(s iptables.Script, family netip.Prefix, saved []iptables.Line) {
		if len(saved) > 0 {
			removed = append(removed, fmt.Sprintf("%s chains %s*", b.tool(family), chainEntry))
		}
		if !dryRun {
			s.DeleteChains(saved, isOurChain)
		}
	})
	return removed, err
}

func (b *iptablesBackend) packets() (map[string]uint64, error) {
	saved, err := b.read()
	return count(slices.Concat(saved[loopback4], saved[loopback6])), err
}
