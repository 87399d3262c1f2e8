package chains

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
)

var (
	must, sh = kerneltest.Must, kerneltest.Sh
	own      = Chain{Table: "filter", Parent: "OUTPUT", Name: "OWN", Last: true}
	ownRules = []Rule{{"-p 17 -j ACCEPT", "all udp"}, {"-m mark --mark 0x1000/0x1000 -j ACCEPT", "marked"}}
)

func isolated(t *testing.T) *nft.Conn {
	kerneltest.Isolate(t)
	c := &nft.Conn{}
	t.Cleanup(c.Close)
	return c
}

func TestEnsure(t *testing.T) {
	const jump = "-A OUTPUT -m comment --comment k3snet -j OWN"
	const inside = ` -A OWN -p udp -m comment --comment "all udp" -j ACCEPT`
	for _, tool := range []xt.Tool{xt.Tools[0], xt.Tools[3]} {
		t.Run(tool.String(), func(t *testing.T) {
			c := isolated(t)
			first := own
			first.Last = false
			for _, step := range []struct {
				chain   Chain
				damage  string
				changed bool
				parent  string
			}{
				{own, "true", true, jump},
				{own, "$T -R OWN 2 -m mark --mark 4096/4096 -m comment --comment other -j ACCEPT", false, jump},
				{own, "$T -R OWN 2 -m comment --comment marked -j ACCEPT", true, jump},
				{own, "$T -A OUTPUT -j OWN; $T -A OUTPUT -o a -j OWN", true, jump},
				{own, "$T -R OUTPUT 1 -o a -m comment --comment k3snet -j OWN", true, jump},
				{own, "$T -A OUTPUT -o a -j DROP", true, "-A OUTPUT -o a -j DROP " + jump},
				{own, "$T -F OUTPUT; $T -A OUTPUT -o a; $T -A OUTPUT -m comment --comment end -j DROP", true,
					"-A OUTPUT -o a " + jump + " -A OUTPUT -m comment --comment end -j DROP"},
				{first, "$T -F OUTPUT; $T -A OUTPUT -o a", true, jump + " -A OUTPUT -o a"},
				{first, "$T -I OUTPUT -o b", false, "-A OUTPUT -o b " + jump + " -A OUTPUT -o a"},
			} {
				sh(t, "T=%s; %s", tool, step.damage)
				did, err := step.chain.Ensure(t.Context(), c, tool, ownRules)
				must(t, err)
				again, err := step.chain.Ensure(t.Context(), c, tool, ownRules)
				must(t, err)
				got := sh(t, "%s -S", tool)
				if did.Changed != step.changed || again.Changed || !strings.Contains(got, "-N OWN "+step.parent+inside) ||
					!strings.Contains(got, "0x1000/0x1000") {
					t.Errorf("%s: changed %t, then %t: %s", step.damage, did.Changed, again.Changed, got)
				}
			}

			sh(t, "ip link set lo up")
			conn, err := net.Dial("udp", [2]string{"127.0.0.1:9", "[::1]:9"}[tool.Family])
			must(t, err)
			defer conn.Close()
			_, err = conn.Write(nil)
			must(t, err)
			if counts, err := own.Packets(t.Context(), c, tool); fmt.Sprint(counts) != "map[all udp:1 marked:0]" {
				t.Errorf("counted %v, %v", counts, err)
			}

			items, err := own.Owned(t.Context(), c, xt.Tools...)
			must(t, errors.Join(err, kernel.Remove(items), kernel.Remove(items)))
			names, left := fmt.Sprint(kernel.Names(items)), sh(t, "%s -S", tool)
			if names != "["+tool.String()+" chain OWN in table filter]" || strings.Contains(left, "OWN") ||
				!strings.Contains(left, "-o a") {
				t.Errorf("removed %s, and left %s", names, left)
			}
		})
	}
}

func TestJumpPassesOnlyTheRuleThatClosesTheChain(t *testing.T) {
	rules := map[rune]xt.Spec{'a': "-o a -j DROP", 'D': "-j DROP", 'R': "-j REJECT", 'J': "-j OWN", 'F': "-j EARLIER"}
	chain := own
	chain.Succeeds = "EARLIER"
	// The other rules that end up above the jump.
	for parent, want := range map[string]string{
		"": "", "R": "", "aR": "a", "aJR": "a", "JaR": "a", "Ja": "a", "aJRa": "a", "JaRa": "a", "FRa": "F",
		"DaJ": "Da", "DJ": "D", "aDJ": "aD", "DaJR": "Da", "DJa": "Da", "Da": "Da", "DaR": "Da", "DF": "DF",
	} {
		var have, above []xt.Spec
		for _, r := range parent {
			have = append(have, rules[r])
		}
		for _, r := range want {
			above = append(above, rules[r])
		}
		if got := chain.hook(xt.Script{}, have); !slices.Equal(got, above) {
			t.Errorf("%s: above the jump are %q, want %q", parent, got, above)
		}
	}
}

// standIn puts a script in the place of every iptables, and returns its directory.
func standIn(t *testing.T, script string) string {
	dir := t.TempDir()
	for _, tool := range xt.Tools {
		must(t, os.WriteFile(dir+"/"+tool.String(), []byte("#!/bin/sh\ncd "+dir+"\n"+script), 0o755))
	}
	t.Setenv("PATH", dir)
	return dir
}

func TestHostWithoutTablesRunsNothing(t *testing.T) {
	c := isolated(t)
	dir := standIn(t, ": >ran")
	items, err := own.Owned(t.Context(), c, xt.Tools...)
	if _, missing := os.Stat(dir + "/ran"); len(items) > 0 || err != nil || missing == nil {
		t.Errorf("got %v, %v; a program ran: %t", items, err, missing == nil)
	}
}

func TestStuckListingDoesNotHoldTheCaller(t *testing.T) {
	c := isolated(t)
	sh(t, "iptables-nft -N OWN")
	dir := standIn(t, "echo >started; read line <release")
	must(t, errors.Join(unix.Mkfifo(dir+"/started", 0o600), unix.Mkfifo(dir+"/release", 0o600)))
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		_, _ = os.ReadFile(dir + "/started")
		cancel()
	}()
	if _, _, err := List(ctx, c, xt.Tools[0], "filter", "OWN"); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	must(t, os.WriteFile(dir+"/release", nil, 0))
}
