package e2e

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// A ruleEdit replaces some text in the first rule of a chain that has it. The
// rule keeps its place and its comment.
type ruleEdit struct{ from, to string }

type editedChain struct {
	// program is nft, or a flavour of iptables.
	mode, program, table, chain string
	edits                       []ruleEdit
}

var editedChains = map[string]editedChain{
	"nftables": {"nftables", "nft", "inet k3snet", "postrouting", []ruleEdit{
		{"masquerade fully-random", "return"}, {"meta l4proto tcp", "meta l4proto sctp"},
	}},
	"nftables-host-ports": {"nftables", "nft", "inet k3snet-hostports", "prerouting", []ruleEdit{
		{"jump hostports", "return"}, {"type local", "type broadcast"},
	}},
	"forward": {"nftables", "iptables-nft", "filter", "K3SNET-FORWARD", []ruleEdit{
		{"-j ACCEPT", "-j DROP"}, {"-i cni0", ""},
	}},
	// iptables-legacy announces nothing, and the first edit keeps even the table's size.
	"forward-legacy": {"nftables", "iptables-legacy", "filter", "K3SNET-FORWARD", []ruleEdit{
		{"-j ACCEPT", "-j DROP"}, {"-j ACCEPT", "-m conntrack --ctstate INVALID -j ACCEPT"}, {"-j ACCEPT", "-j LOG"},
	}},
	"iptables": {"iptables", "iptables-nft", "nat", "K3SNET-POSTROUTING", []ruleEdit{
		{"-j MASQUERADE --random-fully", "-j RETURN"}, {"-p tcp", "-p udp"},
	}},
	"iptables-host-ports": {"iptables", "iptables-nft", "nat", "K3SNET-HP-MAIN", []ruleEdit{
		{"-m multiport --dports 8080", ""}, {"--to-destination 10.42.1.", "--to-destination 10.42.2."},
	}},
}

func (c editedChain) list(n *lab.Node) string {
	n.Lab.T.Helper()
	if c.program == "nft" {
		return n.Sh("nft -s list chain %s %s || true", c.table, c.chain)
	}
	return n.Sh("%s -w -t %s -S %s || true", c.program, c.table, c.chain)
}

func (c editedChain) apply(n *lab.Node, e ruleEdit) {
	n.Lab.T.Helper()
	rules := strings.Split(c.list(n), "\n")
	if c.program == "nft" {
		rules = strings.Split(n.Sh("nft -a -s list chain %s %s", c.table, c.chain), "\n")
	}
	i := slices.IndexFunc(rules, func(rule string) bool { return strings.Contains(rule, e.from) })
	if i < 0 {
		n.Lab.T.Fatalf("no rule has %q:\n%s", e.from, c.list(n))
	}
	rule := strings.Replace(rules[i], e.from, e.to, 1)
	if c.program == "nft" {
		rule, handle, _ := strings.Cut(rule, " # ")
		n.NFT("replace rule %s %s %s %s", c.table, c.chain, handle, rule)
		return
	}
	// The first line makes the chain, so a line's index is its rule's number.
	n.Sh("%s -w -t %s -R %s %d %s", c.program, c.table, c.chain, i, strings.TrimPrefix(rule, "-A "+c.chain))
}

func TestRuleIsKnownByWhatItDoes(t *testing.T) {
	t.Parallel()
	for name, c := range editedChains {
		t.Run(name+"/running", func(t *testing.T) {
			t.Parallel()
			c.wantPutBack(t, func(n *lab.Node, edit func()) {
				waitAtRest(n)
				edit()
			})
		})
		t.Run(name+"/starting", func(t *testing.T) {
			t.Parallel()
			c.wantPutBack(t, func(n *lab.Node, edit func()) {
				n.StopDaemon()
				edit()
				n.StartDaemon()
			})
		})
	}
}

func (c editedChain) wantPutBack(t *testing.T, around func(n *lab.Node, edit func())) {
	l := lab.New(t, lab.Options{Nodes: 2, NoDaemon: true, Args: []string{"--firewall-mode=" + c.mode}})
	n1 := l.Nodes[0]
	n1.Sh("iptables-nft -P FORWARD DROP; iptables-legacy -P FORWARD DROP")
	l.StartDaemons()
	pod := addLoadedPod(n1, 8080)
	l.WaitMesh()
	n1.WaitStatus(`"ForwardAccept"`)
	want := c.list(n1)
	for _, e := range c.edits {
		around(n1, func() { c.apply(n1, e) })
		l.Eventually(fmt.Sprintf("%q is put back for %q", e.from, e.to), func() error {
			if have := c.list(n1); have != want {
				return fmt.Errorf("the chain is:\n%s\nand was:\n%s", have, want)
			}
			return nil
		})
	}
	l.CheckTraffic()
	pod.wantWhole()
}
