package e2e

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/config"
)

type ruleFile struct {
	Groups []struct{ Rules []map[string]any }
}

// chartQueries returns those of the alerts and of the dashboard, as the chart installs them.
func chartQueries(t *testing.T) (queries []string) {
	text, err := renderChart(t, "metrics.podMonitor.enabled=true,metrics.prometheusRule.enabled=true,metrics.dashboard.enabled=true,"+
		"metrics.podMonitor.labels.release=prometheus")
	if err != nil {
		t.Fatalf("%v: %s", err, text)
	}
	wantPrinted(t, text, `(?s)kind: PodMonitor.*release: prometheus.*- port: metrics`, `\{name: metrics, containerPort: 9477\}`)

	var source ruleFile
	data, err := os.ReadFile(filepath.Join(lab.Root(), "conf", "alerts.yaml"))
	err = errors.Join(err, yaml.Unmarshal(data, &source))
	if diff := cmp.Diff(source, chartObjects[struct{ Spec ruleFile }](t, text, "PrometheusRule")[0].Spec); err != nil || diff != "" {
		t.Fatalf("the PrometheusRule differs from conf/alerts.yaml: %v\n%s", err, diff)
	}
	for _, rule := range source.Groups[0].Rules {
		queries = append(queries, fmt.Sprint(rule["expr"]))
	}

	configMaps := chartObjects[corev1.ConfigMap](t, text, "ConfigMap")
	if cfg, err := config.Parse([]byte(configMaps[0].Data["config.yaml"])); err != nil || cfg.Metrics.Bind[0] != "0.0.0.0" {
		t.Errorf("beside a PodMonitor, metrics are on %v: %v", cfg.Metrics, err)
	}
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	if err := json.Unmarshal([]byte(configMaps[1].Data["k3snet.json"]), &dashboard); err != nil || len(dashboard.Panels) == 0 {
		t.Fatalf("the dashboard has no panels: %v", err)
	}
	for _, panel := range dashboard.Panels {
		queries = append(queries, strings.ReplaceAll(panel.Targets[0].Expr, "$__rate_interval", "5m"))
	}
	return queries
}

// TestQueriesUseRealMetrics holds the alerts and the dashboard against a daemon that has a policy and a faulty peer.
func TestQueriesUseRealMetrics(t *testing.T) {
	t.Parallel()
	queries := chartQueries(t)
	rules := "groups:\n- name: all\n  rules:\n"
	for i, query := range queries {
		rules += fmt.Sprintf("  - {record: q%d, expr: %q}\n", i, query)
	}
	promtool(t, rules, "check", "rules", "/dev/stdin")

	l := lab.New(t, lab.Options{Nodes: 2, API: true, NoDaemon: true, Args: []string{"--network-policy"}})
	l.API.GrantPolicyRights()
	l.API.Request("POST", "/apis/networking.k8s.io/v1/namespaces/default/networkpolicies", `{"metadata": {"name": "all"}, "spec": {}}`, nil)
	for _, n := range l.Nodes {
		n.LaunchDaemon()
		n.WaitReady()
	}
	l.Nodes[1].NFT("table inet fault { chain in { type filter hook prerouting priority -400; udp dport 8472 drop; }; }")

	name := regexp.MustCompile(`\b(k3snet|process)_\w+`)
	// Labels are named in a grouping or a matcher. Prometheus itself adds job and instance.
	label := regexp.MustCompile(`by \(([\w, ]+)\)|(\w+)[=!]~?=?"`)
	l.Within(2*lab.Patience, "the daemon has what each query reads", func() error {
		metrics, err := l.Nodes[0].Get("http://127.0.0.1:9477/metrics")
		for _, query := range queries {
			series := `job="" instance=""`
			for _, metric := range name.FindAllString(query, -1) {
				found := regexp.MustCompile(`(?m)^` + metric + `[{ ].*`).FindString(metrics)
				if series += found; found == "" {
					err = errors.Join(err, fmt.Errorf("there is no %s", metric))
				}
			}
			for _, m := range label.FindAllStringSubmatch(query, -1) {
				for key := range strings.SplitSeq(m[1]+m[2], ", ") {
					if !regexp.MustCompile(`\b` + key + `="`).MatchString(series) {
						err = errors.Join(err, fmt.Errorf("%s: there is no label %s", query, key))
					}
				}
			}
		}
		return err
	})
}
