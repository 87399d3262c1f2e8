package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"k3snet.io/k3snet/e2e/internal/lab"
)

func promtool(t *testing.T, stdin string, args ...string) {
	t.Helper()
	path, err := exec.LookPath(filepath.Join(lab.Root(), ".tools", "promtool"))
	if err != nil {
		path = lab.Need(t, "promtool")
	}
	cmd := exec.CommandContext(t.Context(), path, args...)
	cmd.Dir, cmd.Stdin = lab.Root(), strings.NewReader(stdin)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", strings.Join(args, " "), err, out)
	}
}

func TestAlertRules(t *testing.T) {
	t.Parallel()
	promtool(t, "", "check", "rules", "conf/alerts.yaml")
	promtool(t, "", "test", "rules", "e2e/testdata/alerts_test.yaml")
}

// TestMonitoringIsDocumented holds the alerts and the manual against a running
// daemon.
func TestMonitoringIsDocumented(t *testing.T) {
	t.Parallel()
	l := lab.New(t, lab.Options{Nodes: 2})
	l.WaitMesh()
	n := l.Nodes[0]
	read := func(path string) string {
		text, err := os.ReadFile(filepath.Join(lab.Root(), path))
		l.Must(err)
		return string(text)
	}
	each := func(pattern, from, prefix, suffix, in, what string) {
		t.Helper()
		found := regexp.MustCompile(pattern).FindAllStringSubmatch(from, -1)
		if len(found) == 0 {
			t.Errorf("nothing matches %s", pattern)
		}
		for _, m := range found {
			if !strings.Contains(in, prefix+m[1]+suffix) {
				t.Errorf("%s lacks %s", what, m[1])
			}
		}
	}
	metrics, err := n.Get("http://127.0.0.1:9477/metrics")
	l.Must(err)
	if !strings.Contains(metrics, `k3snet_repairs_total{kind="shaping"} 0`) {
		t.Error("a kind of repair that has not happened is not exported as 0")
	}
	alerts, page := read("conf/alerts.yaml"), read("docs/monitoring.md")
	each(`(\b(?:state|kind)="[a-z-]+")`, alerts, "", "", metrics, "the daemon")
	each(`# TYPE (k3snet_\w+)`, metrics, "`", "`", page, "docs/monitoring.md")
	each(`alert: (\w+)`, alerts, "`", "`", page, "docs/monitoring.md")
	each(`(?m)^\t\w+ = "(\w+)"$`, read("daemon/internal/status/conditions.go"), "`", "`", page, "docs/monitoring.md")

	var d diagnosis
	got, _ := n.Command("doctor", "-o", "json")
	l.Must(json.Unmarshal([]byte(got.Stdout), &d))
	for _, c := range d.Checks {
		if !strings.Contains(read("docs/troubleshooting.md"), "| `"+c.Name+"` |") {
			t.Errorf("docs/troubleshooting.md lacks the check %s", c.Name)
		}
	}
	promtool(t, metrics, "check", "metrics")
}
