package e2e

import (
	"math/rand/v2"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/yaml"

	"k3snet.io/k3snet/e2e/internal/lab"
	"k3snet.io/k3snet/pkg/config"
)

// chartObjects decodes each object of a rendered chart that has the kind.
func chartObjects[T any](t *testing.T, text, kind string) (objects []T) {
	t.Helper()
	for document := range strings.SplitSeq(text, "\n---\n") {
		if !strings.Contains(document, "\nkind: "+kind+"\n") {
			continue
		}
		var o T
		if err := yaml.Unmarshal([]byte(document), &o); err != nil {
			t.Fatal(err)
		}
		objects = append(objects, o)
	}
	if objects == nil {
		t.Fatalf("there is no %s in:\n%s", kind, text)
	}
	return objects
}

// Each topic has settings that are valid alone, in several spellings, and that may contradict others.
var configTopics = [][]string{
	{"backend: wireguard", "backend: wireguard", "backend: host-gw", "backend: auto"},
	{"clusterCIDRs: [10.42.0.0/16]", `clusterCIDRs: "10.42.0.0/16, FD00:42::/56"`, `clusterCIDRs: ["fd00:42::/56"]`, "clusterCIDRs: [10.42.1.0/16]"},
	{"families: {ipv4: false}", `families: {ipv6: "OFF"}`, `families: {ipv4: 0, ipv6: "no"}`, "families: null"},
	{"mtu: 1200", `mtu: " 1400.0"`, "mtu: 9000"},
	{"underlayMTU: 1500"},
	{`wireguard: {port: "51821"}`, "wireguard: {port: 51821, mode: IPv4}", "wireguard: {encryption: Preferred, port: 8472}", "wireguard: null"},
	{"vxlan: {port: 4789, extraPeerCIDRs: [192.0.2.128/25]}", "vxlan: {extraPeerCIDRs: [null, 192.0.2.128/24]}"},
	{"multicast: true"},
	{"mode: disabled", "mode: custom"},
	{"cni: {confFile: /a}", "cni: {confFile: null}", "cni: null"},
	{"bgp: {asn: AS64512}", "bgp: {asn: 4200000000, peers: gateway=1@10.0.0.0/8}", `bgp: {asn: 0, communities: ["1:1"]}`},
	{"hostPortAddresses: []", "hostPortAddresses: Primary", "hostPortAddresses: [primary, 192.0.2.1]"},
	{"metrics: {bind: []}", "metrics: {bind: [], port: 0}", "health: {bind: ALL}"},
}

// TestChartJudgesConfigAsTheDaemon wants the chart to refuse what the daemon would, and to hand over the rest with its meaning.
func TestChartJudgesConfigAsTheDaemon(t *testing.T) {
	t.Parallel()
	helm, random, refused := lab.Need(t, "helm"), rand.New(rand.NewPCG(3, 4)), 0
	const rounds = 70
	for range rounds {
		settings := "networkPolicy: false\n"
		for _, topic := range configTopics {
			if random.IntN(4) == 0 {
				settings += topic[random.IntN(len(topic))] + "\n"
			}
		}
		file := "apiVersion: k3snet.io/v1alpha1\nkind: DaemonConfiguration\n" + settings
		if !strings.Contains(settings, "hostPortAddresses") {
			file += "hostPortAddresses: [all]"
		}
		want, wantErr := config.Parse([]byte(file))
		cmd := exec.Command(helm, "template", filepath.Join(lab.Root(), "conf", "chart"), "--values=-")
		cmd.Stdin = strings.NewReader("config:\n  " + strings.ReplaceAll(settings, "\n", "\n  "))
		out, err := cmd.CombinedOutput()
		switch {
		case (err == nil) != (wantErr == nil), err != nil && !strings.Contains(string(out), "): config."):
			t.Errorf("%s\nThe daemon says %v, and the chart: %.400s", settings, wantErr, out)
		case err != nil:
			refused++
		default:
			got, err := config.Parse([]byte(chartObjects[corev1.ConfigMap](t, string(out), "ConfigMap")[0].Data["config.yaml"]))
			if err != nil || !reflect.DeepEqual(got, want) {
				t.Errorf("%s\nmeans %s\nbut through the chart %s %v", settings, want.Redacted(), got.Redacted(), err)
			}
		}
	}
	if t.Logf("%d of %d were refused", refused, rounds); refused < rounds/5 || refused > rounds*4/5 {
		t.Error("the cases are one-sided")
	}
}
