package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

// Plugin and daemon differ in version during every upgrade, and a later one
// inherits all of this under running pods. A change to the golden file needs a
// test that the earlier text still opens.
func TestStoredFormats(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 1, Stack: lab.Dual})
	n1 := l.Nodes[0]
	pod := n1.NewPod("web")
	pod.Runtime.ContainerID = "0123456789abcdef"
	pod.Runtime.Args = [][2]string{{"IgnoreUnknown", "1"}, {"K8S_POD_NAMESPACE", "shop"}, {"K8S_POD_NAME", "web"}}
	pod.Runtime.CapabilityArgs = map[string]any{
		"portMappings": []map[string]any{{"hostPort": 8080, "containerPort": lab.Port, "protocol": "tcp"}},
		"bandwidth":    map[string]any{"egressRate": 1e7, "ingressRate": 2e7},
	}
	l.Must(pod.Add())

	stored := append(n1.Files().Without(`^file (/opt/|/run/k3snet/announce)`), n1.Kernel().Matching(`^link `).Without(`^link (lo|eth0) `)...)
	got := strings.ReplaceAll(stored.String(), pod.Runtime.NetNS, "NETNS") + "\n"
	want, err := os.ReadFile(filepath.Join(lab.Root(), "e2e/testdata/stored-v1.txt"))
	l.Must(err)
	if got != string(want) {
		t.Errorf("stored:\n%s\nwant:\n%s", got, want)
	}
}
