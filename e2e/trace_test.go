package e2e

import (
	"encoding/json"
	"fmt"
	"maps"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestTraceLeavesNothing(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	n := l.Nodes[0]
	l.WaitMesh()
	repairs := func() map[string]int {
		var s struct{ Repairs map[string]int }
		text, err := n.Status()
		l.Must(err)
		l.Must(json.Unmarshal([]byte(text), &s))
		return s.Repairs
	}
	tables := func() lab.Snapshot { return n.Kernel().Matching("k3snet-trace") }
	daemon, before, caps := lab.Binary(t, "k3snet-daemon"), repairs(), []int{unix.CAP_NET_ADMIN, unix.CAP_NET_RAW}
	orders := fmt.Sprintf(`{"do": "watch", "probe": {"token": 7, "protocol": "tcp", "from": "%s", "fromPort": 61000,
		"to": "%s:7000", "wait": 30000000000}}
		{"do": "send"}`, n.Pod().IP(lab.V4), l.Nodes[1].Pod().IP(lab.V4))

	out, err := n.Exec(lab.Cmd{Args: []string{daemon, "trace-witness"}, Stdin: orders + `{"do": "report"}`, Caps: caps})
	l.Must(err)
	wantPrinted(t, out.Stdout, `"kind":"TCP SYN-ACK"`)
	l.Must(tables().Equal(nil))

	shaped := n.NewPod("shaped")
	shaped.Runtime.CapabilityArgs["bandwidth"] = map[string]any{"egressRate": 100_000_000, "egressBurst": 10_000_000}
	l.Must(shaped.Add())
	fromShaped := strings.Replace(orders, n.Pod().IP(lab.V4).String(), shaped.IP(lab.V4).String(), 1)
	out, _ = n.Exec(lab.Cmd{Args: []string{daemon, "trace-witness"}, Stdin: fromShaped, Caps: caps})
	wantPrinted(t, out.Stderr, "cannot start at a pod with an egress bandwidth limit")

	witness := n.Start(lab.Cmd{Args: []string{"sh", "-c", `{ echo "$1"; sleep 600; } | "$0" trace-witness`, daemon, orders}, Caps: caps})
	l.Eventually("the packet is sent", func() error { return matching(`"size":44`, witness.Log()) })
	wantPrinted(t, n.Run("nft", "list", "ruleset"),
		"table inet k3snet-trace-00000007", "table bridge k3snet-trace-", "table netdev k3snet-trace-")
	l.CheckTraffic()
	witness.Kill()
	l.Eventually("the tables are gone", func() error { return tables().Equal(nil) })
	if after := repairs(); !maps.Equal(before, after) {
		t.Errorf("the repairs went from %v to %v", before, after)
	}

	// This is what a kernel before 5.12 keeps.
	n.NFT("table bridge k3snet-trace-00000007 { }")
	n.StopDaemon()
	_, err = n.Command("uninstall", "--force", l.SourceFlag())
	l.Must(err)
	l.Must(tables().Equal(nil))
}
