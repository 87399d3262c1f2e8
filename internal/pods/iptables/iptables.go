// Package iptables runs iptables-save and iptables-restore in a given flavour.
package iptables

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"k3snet.io/k3snet/internal/pods/state"
)

// Flavour is one of the two implementations. The kernel applies the rules of
// both, but each sees only its own.
type Flavour string

// The flavours.
const (
	Legacy Flavour = "legacy"
	NFT    Flavour = "nft"
)

// ErrNotInstalled means that the programs are missing.
var ErrNotInstalled = errors.New("is not installed")

// Tool is the programs of one flavour for one address family.
type Tool struct {
	Flavour Flavour
	IPv6    bool
}

func (t Tool) String() string { return t.base() + "-" + string(t.Flavour) }

func (t Tool) base() string {
	if t.IPv6 {
		return "ip6tables"
	}
	return "iptables"
}

// HasLegacyNAT reports whether the kernel holds a legacy nat table. Asking the
// program would create one.
func HasLegacyNAT(ipv6 bool) bool {
	path := "/proc/thread-self/net/ip_tables_names"
	if ipv6 {
		path = "/proc/thread-self/net/ip6_tables_names"
	}
	names, _ := state.Read(path)
	return slices.Contains(strings.Fields(string(names)), "nat")
}

// Installed reports whether the flavour can be run here.
func (f Flavour) Installed() bool {
	_, err := Tool{Flavour: f}.find("restore")
	return err == nil
}

func (t Tool) find(action string) (string, error) {
	name := t.String() + "-" + action
	if path := lookPath(name); path != "" {
		return path, nil
	}
	// Some systems ship one flavour, under the plain names.
	if path, plain := lookPath(t.base()+"-"+action), lookPath(t.base()); path != "" && plain != "" {
		version, err := run(plain, "", "--version")
		if err == nil && strings.Contains(version, "nf_tables") == (t.Flavour == NFT) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s %w", name, ErrNotInstalled)
}

// lookPath also knows the usual places, since a runtime may pass no PATH.
func lookPath(name string) string {
	for _, dir := range []string{"", "/usr/sbin/", "/sbin/"} {
		if path, err := exec.LookPath(dir + name); err == nil {
			return path
		}
	}
	return ""
}

func run(path, input string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 15*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, args...)
	var stderr bytes.Buffer
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = strings.NewReader(input), &stderr, time.Second
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", path, err, bytes.TrimSpace(stderr.Bytes()))
	}
	return string(out), nil
}

// Line is a rule, or with no Spec a chain's declaration.
type Line struct {
	Table, Chain, Spec string
	Packets            uint64
}

// Save lists the tables that exist.
func (t Tool) Save() ([]Line, error) {
	path, err := t.find("save")
	if err != nil {
		return nil, err
	}
	out, err := run(path, "", "--counters")
	return parse(out), err
}

func parse(saved string) []Line {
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
				lines = append(lines, Line{table, chain, spec, packets})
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

// DeleteChains adds the deletion of the chosen chains and the jumps to them.
func (s Script) DeleteChains(saved []Line, chosen func(chain string) bool) {
	for _, l := range saved {
		if _, target, ok := strings.Cut(l.Spec, "-j "); ok && chosen(target) && !chosen(l.Chain) {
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
func (t Tool) Restore(s Script) error {
	if len(s) == 0 {
		return nil
	}
	path, err := t.find("restore")
	if err != nil {
		return err
	}
	var input strings.Builder
	for table, commands := range s {
		fmt.Fprintf(&input, "*%s\n%s\nCOMMIT\n", table, strings.Join(commands, "\n"))
	}
	_, err = run(path, input.String(), "--noflush", "--counters", "--wait=10")
	return err
}
