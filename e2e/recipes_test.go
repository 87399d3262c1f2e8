package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// recipe returns the first block of commands under a heading of the manual, for root to run.
func recipe(t *testing.T, page, heading string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(lab.Root(), "docs", page))
	_, rest, _ := strings.Cut(string(text), "# "+heading+"\n")
	_, rest, _ = strings.Cut(rest, "```sh\n")
	commands, _, found := strings.Cut(rest, "```")
	if !found {
		t.Fatalf("%s has no commands under %q: %v", page, heading, err)
	}
	return strings.ReplaceAll(commands, "sudo ", "")
}

func TestRecipeOpensAnNFTablesFirewall(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	l.WaitMesh()
	n, peer := l.Nodes[0], l.Nodes[1]
	n.NFT(`table inet filter {
		chain input { type filter hook input priority 0; policy drop; ct state established,related accept; iif lo accept; }
		chain forward { type filter hook forward priority 0; policy drop; }
	}`)
	l.Must(peer.Pod().Unreachable(n.Pod().IP(lab.V4)))

	n.Sh("%s", recipe(t, "firewalls.md", "nftables"))
	l.CheckTraffic()
	_, err := n.Pod().TCP(n.IP(lab.V4), lab.Port)
	l.Must(err)
}
