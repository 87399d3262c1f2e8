package xt

import (
	"context"
	"fmt"
	"strconv"
	"strings"
)

// Line is a rule, or with no Spec a chain's declaration.
type Line struct {
	Table, Chain string
	Spec         Spec
	Packets      uint64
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

func parseSaved(saved string) []Line {
	var lines []Line
	var table string
	for text := range strings.SplitSeq(saved, "\n") {
		switch {
		case strings.HasPrefix(text, "*"):
			table = text[1:]
		case strings.HasPrefix(text, ":"):
			chain, _, _ := strings.Cut(text[1:], " ")
			lines = append(lines, Line{Table: table, Chain: chain})
		case strings.HasPrefix(text, "["):
			counters, rule, _ := strings.Cut(text[1:], "] -A ")
			count, _, _ := strings.Cut(counters, ":")
			packets, _ := strconv.ParseUint(count, 10, 64)
			if chain, spec, ok := strings.Cut(rule, " "); ok {
				lines = append(lines, Line{table, chain, Spec(spec), packets})
			}
		}
	}
	return lines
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
