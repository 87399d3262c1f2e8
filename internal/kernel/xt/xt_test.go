package xt

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/kerneltest"
	"k3snet.io/k3snet/internal/kernel/nft"
)

var must, sh = kerneltest.Must, kerneltest.Sh

// Each rule means something else. SET and ADDRESS stand for the family's.
var rulesByTable = map[string][]Spec{
	"raw": {`-p udp --dport 8472 -j CT --notrack`},
	"mangle": {
		`-i "cni0" -j ACCEPT`, `! -i "cni0" -j ACCEPT`, `-o cni0 -j ACCEPT`, `-j ACCEPT`, `-j DROP`, `-p 6 -j DROP`, `-p 17 -j DROP`,
		`-m mark --mark 0x1000/0x1000 -j ACCEPT`, `-m mark --mark 4096 -j ACCEPT`, `-j MARK --or-mark 0x1000`, `-j MARK --or-mark 1`,
		`-o a ! -i b -d ADDRESS -j RETURN`, `-s ADDRESS -j RETURN`, `! -s ADDRESS/8 -j RETURN`, `-s ADDRESS/0 -j RETURN`,
		`-p udp --dport 8472 -m u32 --u32 "0>>22&0x3C@12>>8=1" -j DROP`, `-p udp --dport 8472 -m u32 --u32 "0>>22&0x3C@12>>8=16" -j DROP`,
		`-p udp --dport 8472 -m u32 ! --u32 "4>>8&0xFF=17&&52>>8=0:0,2:0x1000000" -j DROP`,
		`-m conntrack --ctstate ESTABLISHED,RELATED -j RETURN`, `-m conntrack --ctstate INVALID -j RETURN`,
		`-m set --match-set SET dst -m set ! --match-set SET src -j DROP`,
		`-m set ! --match-set SET dst -m set --match-set SET src -j DROP`,
		`-j SET --add-set SET src --exist`, `-m addrtype --dst-type LOCAL -j RETURN`,
	},
	"nat": {
		`-j MASQUERADE`, `-j MASQUERADE --random-fully`, `-m conntrack --ctstate DNAT -j MASQUERADE`,
		`-p tcp --dport 80 -j DNAT --to-destination ENDPOINT`, `-p sctp --dport 80 -j DNAT --to-destination ENDPOINT`,
	},
}

func TestRulesMeanWhatIPTablesPrints(t *testing.T) {
	kerneltest.Isolate(t)
	sh(t, "ipset create s4 hash:net; ipset create s6 hash:net family inet6")
	for _, tool := range Tools {
		fill := [2]*strings.Replacer{
			strings.NewReplacer("-set SET", "-set s4", "ADDRESS", "10.1.2.3", "ENDPOINT", "10.1.2.3:8080"),
			strings.NewReplacer("-set SET", "-set s6", "ADDRESS", "fd00:0::1", "ENDPOINT", "[fd00:0::1]:8080"),
		}[tool.Family]
		script, wrote := Script{}, map[string][]Spec{}
		for table, rules := range rulesByTable {
			script.Add(table, ":T - [0:0]")
			for _, rule := range rules {
				wrote[table] = append(wrote[table], Spec(fill.Replace(string(rule))))
				script.Add(table, `[7:0] -A T -m comment --comment "a \" -j DROP" %s`, fill.Replace(string(rule)))
			}
		}
		must(t, tool.Restore(t.Context(), script))
		saved, err := tool.Save(t.Context())
		must(t, err)
		for table, rules := range wrote {
			listed := slices.DeleteFunc(slices.Clone(saved), func(l Line) bool { return l.Table != table || l.Spec == "" })
			if len(listed) != len(rules) {
				t.Fatalf("%s lists %v", tool, listed)
			}
			for i, l := range listed {
				lostCount := l.Packets != 7 && tool != Tool{NFT, inet.IPv6} // ip6tables-nft 1.8.9 restores none
				if lostCount || l.Spec.Comment() != `a " -j DROP` || l.Spec.Target() != rules[i].Target() {
					t.Errorf("%s: %s came back as %+v", tool, rules[i], l)
				}
				for j, rule := range rules {
					if same := l.Spec.Meaning() == rule.Meaning(); same != (i == j) {
						t.Errorf("%s: %s means the same as %s: %t", tool, l.Spec, rule, same)
					}
				}
			}
		}
		script = Script{}
		script.DeleteChains(saved, func(chain string) bool { return chain == "T" })
		must(t, tool.Restore(t.Context(), script))
		if left := sh(t, "%s-save", tool); strings.Contains(left, ":T ") {
			t.Errorf("left: %s", left)
		}
	}
}

func TestChoose(t *testing.T) {
	const hint, nat = " -t mangle -N KUBE-IPTABLES-HINT;", " -t nat -A POSTROUTING -j RETURN;"
	for host, want := range map[string]Flavour{
		"true":                         NFT,
		"iptables-legacy -t mangle -S": NFT,
		"iptables-legacy" + hint + "iptables-nft" + nat:         Legacy,
		"iptables-nft" + hint + "iptables-legacy" + nat:         NFT,
		"ip6tables-legacy" + nat:                                Legacy,
		"iptables-legacy" + nat + "iptables-nft" + nat + "true": NFT,
	} {
		t.Run(host, func(t *testing.T) {
			kerneltest.Isolate(t)
			sh(t, "%s", host)
			c, before := &nft.Conn{}, LegacyTables(inet.IPv4)
			defer c.Close()
			if got, err := Choose(t.Context(), c); got != want || err != nil || !slices.Equal(LegacyTables(inet.IPv4), before) {
				t.Errorf("got %s, %v and legacy tables %v; want %s", got, err, LegacyTables(inet.IPv4), want)
			}
		})
	}
}

func TestLegacyTables(t *testing.T) {
	kerneltest.Isolate(t)
	sh(t, "iptables-legacy -t nat -S; iptables-legacy -P FORWARD DROP")
	tables, err := ListLegacy(t.Context())
	must(t, err)
	if len(tables) != 1 || tables[0].Table != "filter" || !strings.Contains(tables[0].Rules, "-P FORWARD DROP") {
		t.Errorf("got %+v", tables)
	}
}

func TestFingerprintFollowsRulesButNotCounters(t *testing.T) {
	kerneltest.Isolate(t)
	for _, f := range inet.Families {
		tool := Tool{Legacy, f}
		sh(t, "%s -A FORWARD -o a -j ACCEPT", tool)
		for _, step := range []struct {
			edit         string
			whole, small bool
		}{
			{"-R FORWARD 1 -o a -c 5 5 -j ACCEPT", false, false},
			{"-R FORWARD 1 -o a -j DROP", true, false},
			{"-R FORWARD 1 -o b -j DROP", true, false},
			{"-P FORWARD DROP", true, false},
			{"-A FORWARD -j ACCEPT", true, true},
		} {
			whole, small := LegacyFingerprint(f, "filter", 1<<20), LegacyFingerprint(f, "filter", 100)
			sh(t, "%s %s", tool, step.edit)
			got := [2]bool{LegacyFingerprint(f, "filter", 1<<20) != whole, LegacyFingerprint(f, "filter", 100) != small}
			if got != [2]bool{step.whole, step.small} || whole.Partial || !small.Partial {
				t.Errorf("%s %s: changed %v; partial %t and %t", tool, step.edit, got, whole.Partial, small.Partial)
			}
		}
	}
}

func TestReadNAT(t *testing.T) {
	kerneltest.Isolate(t)
	c := &nft.Conn{}
	defer c.Close()
	for _, tool := range Tools {
		for _, step := range []struct{ rules, want string }{
			{"", "{false []} {false []} {false []}"},
			{"-N A; $T -N KUBE-B; $T -A POSTROUTING -j A; $T -A INPUT -j ACCEPT", "{false []} {false []} {false []}"},
			{"-A A -o a -j RETURN; $T -A A -j MASQUERADE; $T -A POSTROUTING -o b", "{false []} {false []} {false [A]}"},
			{"-N C; $T -A C -o a -j ACCEPT; $T -A KUBE-B -j C; $T -A OUTPUT -j KUBE-B", "{false []} {false [KUBE-B]} {false [A]}"},
			{"-A KUBE-B -j ACCEPT", "{false []} {true [KUBE-B]} {false [A]}"},
			{"-I A -j C", "{false []} {true [KUBE-B]} {true [A]}"},
			{"-A PREROUTING -i a -j RETURN", "{true []} {true [KUBE-B]} {true [A]}"},
		} {
			if step.rules != "" {
				sh(t, `T="%s -t nat"; $T %s`, tool, step.rules)
			}
			chains, err := tool.ReadNAT(c)
			if got := fmt.Sprint(chains[nft.Prerouting], chains[nft.Output], chains[nft.Postrouting]); got != step.want || err != nil {
				t.Errorf("%s after %q: got %s, %v; want %s", tool, step.rules, got, err, step.want)
			}
		}
	}
}

func TestPlainNamesAndStuckPrograms(t *testing.T) {
	dir := t.TempDir()
	must(t, os.WriteFile(dir+"/iptables", []byte("#!/bin/sh\necho 'iptables v1.8.4 (legacy)'\n"), 0o755))
	must(t, os.WriteFile(dir+"/iptables-legacy-restore", []byte("#!/bin/sh\n: >$0.started\nexec /bin/sleep 600\n"), 0o755))
	t.Setenv("PATH", dir)
	if path, err := (Tool{Legacy, inet.IPv4}).Program(t.Context()); filepath.Base(path) != "iptables" {
		t.Errorf("got %q, %v", path, err)
	}
	if path, err := (Tool{NFT, inet.IPv4}).Program(t.Context()); !errors.Is(err, ErrNotInstalled) {
		t.Errorf("the other flavour gave %q, %v", path, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		defer cancel()
		for _, err := os.Stat(dir + "/iptables-legacy-restore.started"); err != nil && ctx.Err() == nil; {
			time.Sleep(time.Millisecond)
			_, err = os.Stat(dir + "/iptables-legacy-restore.started")
		}
	}()
	if err := (Tool{Legacy, inet.IPv4}).Restore(ctx, Script{"filter": nil}); !errors.Is(err, context.Canceled) {
		t.Errorf("a stuck program gave %v", err)
	}
}

func TestChainThatCannotBeReadMayExist(t *testing.T) {
	kerneltest.Isolate(t)
	c, tool := &nft.Conn{}, Tool{NFT, inet.IPv4}
	defer c.Close()
	if tool.MayHave(c, "nat", "OURS") {
		t.Error("an empty namespace may have the chain")
	}
	// Only the test's own thread loses its rights, and it ends with the test.
	var none [2]unix.CapUserData
	must(t, unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0]))
	if !tool.MayHave(c, "nat", "OURS") {
		t.Error("a refused question counts as a missing chain")
	}
}
