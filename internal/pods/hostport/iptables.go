package hostport

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// As in nftables, the first release knows these rules by their chains and comments.
const (
	chainEntry = "K3SNET-HP"
	chainMasq  = "K3SNET-HP-MASQ"
	chainGuard = "K3SNET-HP-GUARD"
	// Nothing jumps to chainTotal. Its rules keep the counts of deleted rules.
	chainTotal = "K3SNET-HP-TOTAL"

	commentStart = "k3snet: "
)

// chainFor holds the ports with no address once for each counter.
var chainFor = map[string]string{"": "K3SNET-HP-MAIN", countLoopback: "K3SNET-HP-LO", countOther: "K3SNET-HP-OTHER"}

func natChains() []string {
	return append(slices.Sorted(maps.Values(chainFor)), chainEntry, chainMasq, chainTotal)
}

func isOurChain(name string) bool {
	return name == chainEntry || strings.HasPrefix(name, chainEntry+"-")
}

// label is a rule's comment. It names the rule's pod, which nothing else in the rule does.
func label(l xt.Line) string { return strings.TrimPrefix(l.Spec.Comment(), commentStart) }

// rules returns the chains and rules of one family.
func rules(a applied, f inet.Family, entries []Entry) []xt.Line {
	entries = slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.family() != f })
	loopback, onLoopback := loopbacks[f], a.answersOnLoopback(f)
	// The guard stays for as long as route_localnet does.
	if len(entries) == 0 && !onLoopback {
		return nil
	}
	var lines []xt.Line
	for _, chain := range natChains() {
		lines = append(lines, xt.Line{Table: "nat", Chain: chain})
	}
	table := "nat"
	add := func(chain, match, label, target string) {
		spec := fmt.Sprintf(`%s -m comment --comment "%s%s" -j %s`, match, commentStart, label, target)
		lines = append(lines, xt.Line{Table: table, Chain: chain, Spec: xt.Spec(spec)})
	}
	const local, translated = "-m addrtype --dst-type LOCAL", "-m conntrack --ctstate DNAT"
	notLoopback := fmt.Sprintf("! -d %s %s", loopback, local)
	add("PREROUTING", notLoopback, "host ports", chainEntry)
	if onLoopback {
		add("OUTPUT", local, "host ports, on loopback too", chainEntry)
	} else {
		add("OUTPUT", notLoopback, "host ports", chainEntry)
	}
	add("POSTROUTING", translated, "host ports", chainMasq)
	add(chainTotal, "", countLoopback, "RETURN")
	add(chainTotal, "", countOther, "RETURN")

	used := map[string]bool{}
	for _, where := range a.scopes(f) {
		used[chainFor[where.counter]] = true
		add(chainEntry, "-d "+where.prefix.String(), "on "+where.prefix.String()+" "+chainFor[where.counter], chainFor[where.counter])
	}
	if len(used) == 0 { // the ports must still be there to be read back
		used[chainFor[""]] = true
	}
	pods := map[netip.Addr]bool{}
	for _, e := range entries {
		match, target := xt.ToPort(e.Protocol, int(e.Host.Port())), "DNAT --to-destination "+e.Pod.String()
		switch host := e.Host.Addr(); {
		case e.anyAddress():
			for chain := range used {
				add(chain, match, e.String(), target)
			}
		case loopback.Contains(host):
			add(chainFor[countLoopback], "-d "+host.String()+" "+match, e.String(), target)
		default:
			add(chainEntry, "-d "+host.String()+" "+match, e.String(), target)
		}
		if pod := e.Pod.Addr(); !pods[pod] {
			pods[pod] = true
			add(chainMasq, fmt.Sprintf("-s %s -d %[1]s", pod), e.Owner+" from itself", "MASQUERADE")
			if onLoopback {
				add(chainMasq, fmt.Sprintf("-s %s -d %s", loopback, pod), e.Owner+" from loopback", "MASQUERADE")
			}
		}
	}
	if onLoopback {
		table = "mangle"
		lines = append(lines, xt.Line{Table: table, Chain: chainGuard})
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
	ctx     context.Context
	conn    *nft.Conn
	flavour xt.Flavour
	saved   map[inet.Family][]xt.Line
}

func (b *iptablesBackend) tool(f inet.Family) xt.Tool { return xt.Tool{Flavour: b.flavour, Family: f} }

// chainsToRead returns ours that may exist, and those that jump to them, by table.
func (b *iptablesBackend) chainsToRead(f inet.Family) map[string][]string {
	chains := map[string][]string{"nat": natChains()}
	mayHave := func(table, chain string) bool { return b.tool(f).MayHave(b.conn, table, chain) }
	if mayHave("nat", chainEntry) || mayHave("nat", chainMasq) {
		chains["nat"] = append(chains["nat"], "PREROUTING", "OUTPUT", "POSTROUTING")
	}
	if mayHave("mangle", chainGuard) {
		chains["mangle"] = []string{chainGuard, "PREROUTING"}
	}
	return chains
}

// save returns our chains with their rules, and the jumps to them.
func (b *iptablesBackend) save(f inet.Family) ([]xt.Line, error) {
	if f == inet.IPv6 && b.flavour == xt.Legacy && !slices.Contains(xt.LegacyTables(f), "nat") {
		return nil, nil
	}
	lines, err := b.tool(f).SaveChains(b.ctx, b.conn, b.chainsToRead(f))
	if f == inet.IPv6 && errors.Is(err, xt.ErrNotInstalled) {
		return nil, nil // a host with no IPv6 pods need not have ip6tables
	}
	return slices.DeleteFunc(lines, func(l xt.Line) bool {
		// Most of a host's rules are other people's, and are not worth parsing.
		jumpsToOurs := strings.Contains(string(l.Spec), chainEntry) && isOurChain(l.Spec.Target())
		return !isOurChain(l.Chain) && !jumpsToOurs
	}), err
}

func (b *iptablesBackend) read() (map[inet.Family][]xt.Line, error) {
	if b.saved != nil {
		return b.saved, nil
	}
	saved := map[inet.Family][]xt.Line{}
	for _, f := range inet.Families {
		lines, err := b.save(f)
		if err != nil {
			return nil, err
		}
		saved[f] = lines
	}
	b.saved = saved
	return saved, nil
}

// edit runs, for each family, the script that write makes from its rules.
func (b *iptablesBackend) edit(write func(s xt.Script, f inet.Family, saved []xt.Line)) (changed bool, err error) {
	saved, err := b.read()
	if err != nil {
		return false, err
	}
	b.saved = nil
	for _, f := range inet.Families {
		script := xt.Script{}
		write(script, f, saved[f])
		changed, err = changed || len(script) > 0, errors.Join(err, b.tool(f).Restore(b.ctx, script))
	}
	return changed && err == nil, err
}

func (b *iptablesBackend) entries() ([]Entry, error) {
	saved, err := b.read()
	set := map[Entry]bool{}
	for _, lines := range saved {
		for _, l := range lines {
			if e, ok := parseEntry(label(l)); ok {
				set[e] = true
			}
		}
	}
	return slices.Collect(maps.Keys(set)), err
}

func (b *iptablesBackend) holds(a applied, entries []Entry) (bool, error) {
	saved, err := b.read()
	differs := func(f inet.Family) bool { return !sameLines(saved[f], rules(a, f, entries)) }
	return err == nil && !slices.ContainsFunc(inet.Families[:], differs), err
}

// sameLines leaves out the order, which matters only to the counters.
func sameLines(a, b []xt.Line) bool {
	sorted := func(lines []xt.Line) (keys []string) {
		for _, l := range lines {
			keys = append(keys, strings.Join([]string{l.Table, l.Chain, l.Spec.Meaning(), label(l)}, "\n"))
		}
		slices.Sort(keys)
		return keys
	}
	return slices.Equal(sorted(a), sorted(b))
}

func count(lines []xt.Line) map[string]uint64 {
	counts := map[string]uint64{}
	for _, l := range lines {
		for _, name := range []string{countLoopback, countOther} {
			if l.Chain == chainFor[name] || l.Chain == chainTotal && label(l) == name {
				counts[name] += l.Packets
			}
		}
	}
	return counts
}

func (b *iptablesBackend) ensure(a applied, entries []Entry) (changed bool, err error) {
	return b.edit(func(s xt.Script, f inet.Family, saved []xt.Line) {
		if wanted := rules(a, f, entries); !sameLines(saved, wanted) {
			replace(s, saved, wanted)
		}
	})
}

// replace adds the commands that turn saved into wanted, and keep the counts.
func replace(s xt.Script, saved, wanted []xt.Line) {
	counts, kept := count(saved), map[string]bool{}
	for _, l := range wanted {
		if l.Spec == "" {
			kept[l.Chain] = true
			s.Add(l.Table, ":%s - [0:0]", l.Chain) // makes or empties it
		}
	}
	var declared []xt.Line
	for _, l := range saved {
		if l.Spec == "" {
			declared = append(declared, l)
		} else if !isOurChain(l.Chain) {
			s.Add(l.Table, "-D %s %s", l.Chain, l.Spec)
		}
	}
	s.DeleteChains(declared, func(chain string) bool { return !kept[chain] })
	for _, l := range wanted {
		switch {
		case l.Spec == "":
		case l.Table == "mangle" && l.Chain == "PREROUTING":
			s.Add(l.Table, "-I %s %s", l.Chain, l.Spec)
		case l.Chain == chainTotal:
			s.Add(l.Table, "[%d:0] -A %s %s", counts[label(l)], l.Chain, l.Spec)
		default:
			s.Add(l.Table, "-A %s %s", l.Chain, l.Spec)
		}
	}
}

func (b *iptablesBackend) drop(entries []Entry) error {
	_, err := b.edit(func(s xt.Script, _ inet.Family, saved []xt.Line) {
		var gone, totals []xt.Line
		stillNeeded := false
		for _, l := range saved {
			text := label(l)
			_, isEntry := parseEntry(text)
			switch {
			case strings.HasPrefix(text, entries[0].Owner+" "):
				gone = append(gone, l)
			case l.Chain == chainTotal && l.Spec != "":
				totals = append(totals, l)
			case isEntry, l.Chain == chainGuard:
				stillNeeded = true
			}
		}
		if len(gone) == 0 {
			return
		}
		if !stillNeeded {
			s.DeleteChains(saved, isOurChain)
			return
		}
		gone = append(gone, totals...)
		for _, l := range gone {
			s.Add(l.Table, "-D %s %s", l.Chain, l.Spec)
		}
		counts := count(gone)
		for _, l := range totals {
			s.Add(l.Table, "[%d:0] -A %s %s", counts[label(l)], l.Chain, l.Spec)
		}
	})
	return err
}

func (b *iptablesBackend) owned() (items []kernel.Item, err error) {
	saved, err := b.read()
	for _, f := range inet.Families {
		if len(saved[f]) > 0 {
			name := fmt.Sprintf("%s chains %s*", b.tool(f), chainEntry)
			items = append(items, kernel.Item{Name: name, Remove: func() error { return b.clear(f) }})
		}
	}
	return items, err
}

func (b *iptablesBackend) clear(f inet.Family) error {
	b.saved = nil
	lines, err := b.save(f)
	if err != nil {
		return err
	}
	script := xt.Script{}
	script.DeleteChains(lines, isOurChain)
	return b.tool(f).Restore(b.ctx, script)
}

func (b *iptablesBackend) packets() (map[string]uint64, error) {
	saved, err := b.read()
	return count(slices.Concat(saved[inet.IPv4], saved[inet.IPv6])), err
}
