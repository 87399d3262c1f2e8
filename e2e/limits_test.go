package e2e

import (
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func TestHugeInputIsRefusedInLittleMemory(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, NoDaemon: true})
	n, daemon, repeat := l.Nodes[0], lab.Binary(t, "k3snet-daemon"), strings.Repeat
	const input = "/etc/input"
	nodes, config := []string{daemon, "--nodes-file", input}, []string{daemon, "--config", input}
	netConf, conflist := []string{daemon, "--net-config-path", input}, []string{daemon, l.SourceFlag(), "--cni-conf-file", input}
	plugin := []string{"/opt/cni/bin/k3snet"}
	aliases := configHeader + `clusterCIDRs: [&a "` + repeat("10.0.0.0/8 ", 40_000) + `"`
	for _, c := range []struct {
		args       []string
		text, want string
	}{
		{nodes, "nodes: [" + repeat("a,", 1<<20) + "]", "limit of 500000 keys and values"},
		{nodes, "nodes:\n- {" + repeat("a,", 400_000) + "}", "limit of 100000 keys and values"},
		{nodes, "nodes:\n" + repeat("- a\n", 499_000), "found a single value"},
		{nodes, repeat("#", 16<<20+1), "limit of 16 MiB"},
		{config, aliases + repeat(", *a", 150_000) + "]", "limit of 100000 keys and values"},
		{config, aliases + repeat(", *a", 90_000) + "]", "aliases stand for more than the limit"},
		{config, configHeader + "node:\n  interfaceRegexps:\n" + repeat("  - "+repeat("a{1000}", 40)+"\n", 1000), "limit of 64 KiB"},
		{netConf, "{" + repeat("a,", 500_000) + "}", "limit of 100000 keys and values"},
		{conflist, `{"name": "n", "plugins": [` + repeat("{},", 300_000) + "{}]}", "limit of 256 KiB"},
		{plugin, repeat(" ", 1<<20+1), "limit of 1 MiB"},
		{plugin, `{"cniVersion": "1.0.0", ` + repeat(`"ipam":{},`, 100_000) + `"last": 1}`, "unsupported key"},
	} {
		n.WriteFile(input, c.text)
		// 300 MiB, and 3 s of CPU: six times what the worst of these takes.
		got, _ := n.Exec(lab.Cmd{
			Args: append([]string{"sh", "-c", `ulimit -d 307200; ulimit -t 3; exec "$@" <` + input, "sh"}, c.args...),
			Env:  []string{"CNI_COMMAND=ADD", "CNI_CONTAINERID=c", "CNI_IFNAME=eth0", "CNI_NETNS=/run/netns/none", "GOMAXPROCS=2"},
		})
		if out := got.Stdout + got.Stderr; got.Code == 0 || !strings.Contains(out, c.want) {
			t.Errorf("%.60q: exit %d, want %q in:\n%.500s", c.text, got.Code, c.want, out)
		}
	}
}
