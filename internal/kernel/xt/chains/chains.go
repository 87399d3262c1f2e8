// Package chains keeps an iptables chain of one's own, with the jump to it from a
// built-in chain. Its functions take a netfilter socket, by which they see that
// iptables-nft has no such chain without running it.
package chains

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// Chain is a chain and the built-in Parent that jumps to it.
type Chain struct {
	Table, Parent, Name string
	// Last keeps the jump behind all other rules that could match. Otherwise it
	// is put first, and may be overtaken.
	Last bool
	// Succeeds names a chain whose jump counts as ours while we have none.
	Succeeds string
}

// Rule is known by its Spec. Its comment is only for people.
type Rule struct {
	Spec    xt.Spec
	Comment string
}

// Result is what Ensure found and did.
type Result struct {
	Changed bool
	// Blocker is the number of a rule above the jump that no packet passes, or zero.
	Blocker int
}

// Ensure makes the chain hold rules. It creates the table if need be: ask
// Tool.MayHave first where that is not wanted.
func (ch Chain) Ensure(ctx context.Context, c *nft.Conn, t xt.Tool, rules []Rule) (Result, error) {
	have, exists, err := List(ctx, c, t, ch.Table, ch.Name)
	if err != nil {
		return Result{}, err
	}
	parent, _, err := List(ctx, c, t, ch.Table, ch.Parent)
	if err != nil {
		return Result{}, err
	}
	script := xt.Script{}
	if !exists || !slices.EqualFunc(have, rules, func(have xt.Spec, want Rule) bool { return have.Meaning() == want.Spec.Meaning() }) {
		script.Add(ch.Table, ":%s - [0:0]", ch.Name) // makes or empties it
		for _, r := range rules {
			script.Add(ch.Table, "-A %s -m comment --comment %q %s", ch.Name, r.Comment, r.Spec)
		}
	}
	above := ch.hook(script, parent)
	return Result{len(script) > 0, slices.IndexFunc(above, RejectsAll) + 1}, t.Restore(ctx, script)
}

func (ch Chain) isTarget(rule xt.Spec) bool { return rule.Target() == ch.Name }

// hook adds what it takes for the parent to have one jump, in its place. It returns
// the rules above that.
func (ch Chain) hook(script xt.Script, parent []xt.Spec) (above []xt.Spec) {
	jump := xt.Spec("-m comment --comment k3snet -j " + ch.Name)
	others := slices.DeleteFunc(slices.Clone(parent), ch.isTarget)
	at, place := slices.IndexFunc(parent, ch.isTarget), 0
	if ch.Last {
		place = ch.lastPlace(others, at)
	}
	onlyJump := len(parent) == len(others)+1 && parent[at].Meaning() == jump.Meaning()
	if onlyJump && (!ch.Last || at == place) {
		return parent[:at]
	}
	ch.unhook(script, parent)
	if place == len(others) {
		script.Add(ch.Table, "-A %s %s", ch.Parent, jump)
	} else {
		script.Add(ch.Table, "-I %s %d %s", ch.Parent, place+1, jump)
	}
	return others[:place]
}

// lastPlace returns where among the other rules a jump belongs that is now at an
// index, or at -1. A jump only ever moves down, and never past a rule that rejects
// all. A new one passes such a rule only if that closes the chain.
func (ch Chain) lastPlace(others []xt.Spec, at int) int {
	if at < 0 && ch.Succeeds != "" {
		at = slices.IndexFunc(others, func(rule xt.Spec) bool { return rule.Target() == ch.Succeeds })
	}
	if at < 0 {
		at = max(len(others)-1, 0)
	}
	if i := slices.IndexFunc(others[at:], RejectsAll); i >= 0 {
		return at + i
	}
	return len(others)
}

// RejectsAll reports whether a rule is a DROP or REJECT with no condition.
func RejectsAll(rule xt.Spec) bool {
	hasCondition := slices.ContainsFunc(rule.Options(), func(o xt.Option) bool {
		isComment := o.Name == "--comment" || o.Name == "-m" && o.Value() == "comment"
		return !isComment && o.Name != "-j" && o.Name != "--reject-with"
	})
	return !hasCondition && (rule.Target() == "DROP" || rule.Target() == "REJECT")
}

func (ch Chain) unhook(script xt.Script, parent []xt.Spec) {
	for _, rule := range parent {
		if ch.isTarget(rule) {
			script.Add(ch.Table, "-D %s %s", ch.Parent, rule)
		}
	}
}

// Owned returns an item for each of the tools that has the chain. Removing one uses ctx and c.
func (ch Chain) Owned(ctx context.Context, c *nft.Conn, tools ...xt.Tool) (items []kernel.Item, err error) {
	for _, t := range tools {
		_, exists, failed := List(ctx, c, t, ch.Table, ch.Name)
		if t.Flavour == xt.Legacy && errors.Is(failed, xt.ErrNotInstalled) {
			continue // without the program, we cannot have written it
		}
		err = errors.Join(err, failed)
		if exists {
			name := fmt.Sprintf("%s chain %s in table %s", t, ch.Name, ch.Table)
			items = append(items, c.Item(name, func() error { return ch.remove(ctx, c, t) }))
		}
	}
	return items, err
}

func (ch Chain) remove(ctx context.Context, c *nft.Conn, t xt.Tool) error {
	parent, _, err := List(ctx, c, t, ch.Table, ch.Parent)
	if err != nil {
		return err
	}
	if t.Flavour == xt.NFT && !t.MayHave(c, ch.Table, ch.Name) {
		return nil
	}
	script := xt.Script{}
	script.Add(ch.Table, ":%s - [0:0]", ch.Name) // empties it, and makes it if it has gone
	ch.unhook(script, parent)
	script.Add(ch.Table, "-X %s", ch.Name)
	return t.Restore(ctx, script)
}
