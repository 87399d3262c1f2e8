package firewall

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/nftables"

	"k3snet.io/k3snet/internal/inet"
)

// flavour is one of the two kernel interfaces behind the iptables command.
// Both see every packet.
type flavour string

const (
	legacy flavour = "legacy"
	nft    flavour = "nft"
)

// tool is the iptables command for one flavour and family.
type tool struct {
	flavour flavour
	family  inet.Family
}

var tools = []tool{{nft, inet.IPv4}, {nft, inet.IPv6}, {legacy, inet.IPv4}, {legacy, inet.IPv6}}

func (t tool) base() string   { return [2]string{"iptables", "ip6tables"}[t.family] }
func (t tool) String() string { return t.base() + "-" + string(t.flavour) }

// find returns the command's path. Hosts with one flavour have no suffix on it.
func (t tool) find() (string, error) {
	if path, err := exec.LookPath(t.String()); err == nil {
		return path, nil
	}
	if path, err := exec.LookPath(t.base()); err == nil {
		if version, err := run(path, "", "--version"); err == nil && strings.Contains(version, "nf_tables") == (t.flavour == nft) {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not in PATH; install the iptables package: %w", t, exec.ErrNotFound)
}

func run(path, stdin string, args ...string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stdin = strings.NewReader(stdin)
	out, err := cmd.Output()
	if failed, ok := errors.AsType[*exec.ExitError](err); ok {
		return "", fmt.Errorf("%s: %s: %w", path, strings.Join(strings.Fields(string(failed.Stderr)), " "), err)
	}
	return string(out), err
}

// legacyTables reads the kernel's list, because iptables-legacy would create
// any table that it is asked about.
func legacyTables(f inet.Family) []string {
	names, _ := os.ReadFile([2]string{"/proc/net/ip_tables_names", "/proc/net/ip6_tables_names"}[f])
	return strings.Fields(string(names))
}

// nftChain returns a chain of iptables-nft, or nil.
func nftChain(f inet.Family, table, name string) *nftables.Chain {
	family := [2]nftables.TableFamily{nftables.TableFamilyIPv4, nftables.TableFamilyIPv6}[f]
	c, _ := (&nftables.Conn{}).ListChain(&nftables.Table{Name: table, Family: family}, name)
	return c
}

// mayHave runs nothing. It is false only if the chain does not exist.
func (t tool) mayHave(table, chain string) bool {
	if t.flavour == legacy {
		return slices.Contains(legacyTables(t.family), table)
	}
	return nftChain(t.family, table, chain) != nil
}

// list returns a chain's rules, each without its leading "-A CHAIN".
func (t tool) list(table, chain string, flags ...string) (rules []string, exists bool, err error) {
	if !t.mayHave(table, chain) {
		return nil, false, nil
	}
	path, err := t.find()
	if err != nil {
		return nil, false, err
	}
	out, err := run(path, "", append([]string{"-w", "10", "-t", table, "-S", chain}, flags...)...)
	if failed, ok := errors.AsType[*exec.ExitError](err); ok && failed.ExitCode() == 1 && t.flavour == legacy {
		return nil, false, nil // no such chain
	}
	for line := range strings.Lines(out) {
		if rule, ok := strings.CutPrefix(strings.TrimSpace(line), "-A "+chain+" "); ok {
			rules = append(rules, rule)
		}
	}
	return rules, err == nil, err
}

// restore runs commands as one transaction.
func (t tool) restore(table string, commands []string) error {
	path, err := t.find()
	if err == nil {
		_, err = run(path+"-restore", "*"+table+"\n"+strings.Join(commands, "\n")+"\nCOMMIT\n", "-w", "10", "--noflush")
	}
	return err
}

// ownChain is a chain of ours and the built-in chain that jumps to it.
type ownChain struct {
	table, parent, name string
	// last keeps the jump behind all other rules that could match.
	last bool
}

// xtRule has a comment that changes whenever its arguments do: iptables lists
// arguments in a spelling of its own.
type xtRule struct {
	arguments, comment string
}

func (c ownChain) jumps(rule string) bool { return strings.HasSuffix(rule, "-j "+c.name) }

// place returns how many of the parent's other rules come before our jump: all,
// but for a final rule that rejects everything.
func (c ownChain) place(others []string) int {
	if i := slices.IndexFunc(others, rejectsAll); i >= 0 {
		return i
	}
	return len(others)
}

var rejectsAll = regexp.MustCompile(`^(-m comment --comment (\S+|"([^"\\]|\\.)*") )?-j (DROP$|REJECT( |$))`).MatchString

// ensure makes the chain hold rules, and reports whether it had to write.
func (t tool) ensure(c ownChain, rules []xtRule) (bool, error) {
	have, _, err := t.list(c.table, c.name)
	if err != nil {
		return false, err
	}
	parent, _, err := t.list(c.table, c.parent)
	if err != nil {
		return false, err
	}
	var commands []string
	if !slices.EqualFunc(have, rules, func(have string, r xtRule) bool { return strings.Contains(have, r.comment) }) {
		commands = append(commands, ":"+c.name+" - [0:0]")
		for _, r := range rules {
			commands = append(commands, fmt.Sprintf("-A %s -m comment --comment %q %s", c.name, r.comment, r.arguments))
		}
	}
	jump := "-m comment --comment k3snet -j " + c.name
	others := slices.DeleteFunc(slices.Clone(parent), c.jumps)
	at, want := slices.Index(parent, jump), 0
	if c.last {
		want = c.place(others)
	}
	if len(parent) != len(others)+1 || at < 0 || c.last && at != want {
		commands = append(commands, c.unhook(parent)...)
		if want == len(others) {
			commands = append(commands, "-A "+c.parent+" "+jump)
		} else {
			commands = append(commands, fmt.Sprintf("-I %s %d %s", c.parent, want+1, jump))
		}
	}
	if len(commands) == 0 {
		return false, nil
	}
	return true, t.restore(c.table, commands)
}

func (c ownChain) unhook(parent []string) (commands []string) {
	for _, rule := range parent {
		if c.jumps(rule) {
			commands = append(commands, "-D "+c.parent+" "+rule)
		}
	}
	return commands
}

// remove deletes the chain if it exists, and describes it.
func (t tool) remove(c ownChain, dryRun bool) ([]string, error) {
	_, exists, err := t.list(c.table, c.name)
	if t.flavour == legacy && errors.Is(err, exec.ErrNotFound) {
		return nil, nil // without the command, we cannot have written it
	}
	if !exists {
		return nil, err
	}
	if !dryRun {
		var parent []string
		if parent, _, err = t.list(c.table, c.parent); err == nil {
			err = t.restore(c.table, append(c.unhook(parent), "-F "+c.name, "-X "+c.name))
		}
	}
	return []string{fmt.Sprintf("%s chain %s in table %s", t, c.name, c.table)}, err
}
