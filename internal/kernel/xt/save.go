package xt

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"k3snet.io/k3snet/internal/kernel/nft"
)

// Line is a rule, or with no Spec a chain's declaration.
type Line struct {
	Table, Chain string
	Spec         Spec
	// Packets are those that a rule has matched, or a chain's policy has dropped.
	Packets uint64
}

// Save lists the tables that exist, and creates none.
func (t Tool) Save(ctx context.Context) ([]Line, error) {
	path, err := t.helper(ctx, "-save")
	if err != nil {
		return nil, err
	}
	out, err := run(ctx, path, "", "--counters")
	return parseSaved(out), err
}

// SaveChains lists at least those of some chains that exist, given by table. iptables-nft
// is asked for each by itself, which costs the same however many rules others have.
// iptables-legacy reads a whole table for any question, and so is asked once.
func (t Tool) SaveChains(ctx context.Context, c *nft.Conn, chains map[string][]string) (lines []Line, _ error) {
	if t.Flavour == Legacy {
		return t.Save(ctx)
	}
	path, err := t.helper(ctx, "")
	if err != nil {
		return nil, err
	}
	for table, names := range chains {
		for _, chain := range names {
			if !t.MayHave(c, table, chain) {
				continue
			}
			out, err := run(ctx, path, "", "--table", table, "--list-rules", chain, "--verbose")
			if err != nil {
				return nil, err
			}
			lines = append(lines, parseListed(table, chain, out)...)
		}
	}
	return lines, nil
}

// parseListed reads one chain. There the counters stand in the rule, after its matches.
func parseListed(table, chain, listed string) []Line {
	lines := []Line{{Table: table, Chain: chain}}
	for text := range strings.SplitSeq(listed, "\n") {
		rule, ok := strings.CutPrefix(text, "-A "+chain)
		at := strings.LastIndex(rule, " -c ")
		if !ok || at < 0 {
			continue
		}
		count, rest, _ := strings.Cut(rule[at+len(" -c "):], " ")
		_, target, _ := strings.Cut(rest, " ")
		packets, _ := strconv.ParseUint(count, 10, 64)
		if spec := strings.TrimSpace(rule[:at] + " " + target); spec != "" {
			lines = append(lines, Line{table, chain, Spec(spec), packets})
		}
	}
	return lines
}

func parseSaved(saved string) []Line {
	var lines []Line
	var table string
	for text := range strings.SplitSeq(saved, "\n") {
		switch {
		case strings.HasPrefix(text, "*"):
			table = text[1:]
		case strings.HasPrefix(text, ":"):
			chain, _, _ := strings.Cut(text[1:], " ")
			_, counters, _ := strings.Cut(text, " DROP [")
			lines = append(lines, Line{Table: table, Chain: chain, Packets: packetsOf(counters)})
		case strings.HasPrefix(text, "["):
			counters, rule, _ := strings.Cut(text[1:], "] -A ")
			if chain, spec, ok := strings.Cut(rule, " "); ok {
				lines = append(lines, Line{table, chain, Spec(spec), packetsOf(counters)})
			}
		}
	}
	return lines
}

// packetsOf reads "PACKETS:BYTES".
func packetsOf(counters string) uint64 {
	count, _, _ := strings.Cut(counters, ":")
	packets, _ := strconv.ParseUint(count, 10, 64)
	return packets
}

// Script is a change to some tables, each of which is applied atomically.
type Script map[string][]string

// Add appends a command for a table.
func (s Script) Add(table, format string, args ...any) {
	s[table] = append(s[table], fmt.Sprintf(format, args...))
}

// DeleteChains adds the deletion of the chosen chains and of the jumps to them.
func (s Script) DeleteChains(saved []Line, chosen func(chain string) bool) {
	for _, l := range saved {
		if l.Spec != "" && !chosen(l.Chain) && chosen(l.Spec.Target()) {
			s.Add(l.Table, "-D %s %s", l.Chain, l.Spec)
		}
	}
	for _, action := range []string{"-F", "-X"} {
		for _, l := range saved {
			if l.Spec == "" && chosen(l.Chain) {
				s.Add(l.Table, "%s %s", action, l.Chain)
			}
		}
	}
}

// Restore applies a script, and leaves all other rules alone.
func (t Tool) Restore(ctx context.Context, s Script) error {
	if len(s) == 0 {
		return nil
	}
	path, err := t.helper(ctx, "-restore")
	if err != nil {
		return err
	}
	var input strings.Builder
	for table, commands := range s {
		fmt.Fprintf(&input, "*%s\n%s\nCOMMIT\n", table, strings.Join(commands, "\n"))
	}
	_, err = run(ctx, path, input.String(), "--noflush", "--counters", "--wait="+strconv.Itoa(LockSeconds))
	return err
}
