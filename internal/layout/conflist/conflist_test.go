package conflist

import (
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/layout"
)

func put(t *testing.T, path, text string) {
	if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
		t.Fatal(err)
	}
}

func TestWhoseConflistIsInForce(t *testing.T) {
	for first, want := range map[string]bool{
		`{"type": "bridge"}`: false,
		`{`:                  false,
		`{"type": "multus", "delegates": [{"plugins": [{"type": "k3snet"}]}]}`:         true,
		`{"type": "multus", "delegates": [{"plugins": [{"type": "flannel"}]}]}`:        false,
		`{"type": "multus-shim", "clusterNetwork": "/host/net.d/05-k3snet.conflist"}`:  true,
		`{"type": "multus-shim", "clusterNetwork": "/host/net.d/10-flannel.conflist"}`: false,
		`{"plugins": [{"type": "multus-shim"}]}`:                                       true,
	} {
		dir := t.TempDir()
		put(t, filepath.Join(dir, Name), Generated)
		put(t, filepath.Join(dir, "00-first.conf"), first)
		put(t, filepath.Join(dir, "00-a.conf.bak"), "{}")
		if path, ours := InForce(dir); ours != want || filepath.Base(path) != "00-first.conf" {
			t.Errorf("%s: %s, ours: %t", first, path, ours)
		}
	}
}

func TestChainedPluginsStay(t *testing.T) {
	dir := t.TempDir()
	chained := strings.Replace(Generated, "    }\n", `    }, {"type": "mesh-cni", "level": 3}`, 1)
	for _, c := range []struct {
		text          string
		writes, keeps bool
	}{
		{chained, true, true},
		{strings.Replace(chained, `"cniVersions": ["1.0.0", "1.1.0"],`, "", 1), false, true},
		{strings.Replace(chained, `"bandwidth": true, `, "", 1), true, true},
		{chained[:len(chained)-10], true, false},
		{Generated, false, false},
	} {
		put(t, Path(dir), c.text)
		wrote, err := Ensure(dir, []byte(Generated))
		again, _ := Ensure(dir, []byte(Generated))
		now, _ := os.ReadFile(Path(dir))
		if err != nil || wrote != c.writes || again || strings.Contains(string(now), `"level": 3`) != c.keeps || !strings.Contains(string(now), "bandwidth") {
			t.Errorf("wrote: %t, again: %t, %v\n%s\nbecame\n%s", wrote, again, err, c.text, now)
		}
		if strings.Contains(string(now), "cniVersions") == c.keeps {
			t.Errorf("cniVersions belongs where we are alone, and only there:\n%s", now)
		}
	}
}

func TestDifferences(t *testing.T) {
	node := layout.PodSettings{Bridge: "cni0", MTU: 1450, PodCIDRs: []netip.Prefix{netip.MustParsePrefix("10.42.1.0/24")}}
	for entry, want := range map[string]string{
		`{"type": "k3snet", "mtu": "1400", "hairpinMode": "none"}`:              "",
		`{"type": "flannel", "delegate": {"hairpinMode": true}}`:                "",
		`{"type": "flannel", "delegate": {"type": "ptp"}}`:                      "",
		`{"type": "bridge", "mtu": 1450, "ipam": {"subnet": "10.42.1.128/25"}}`: "",
		`{"type": "calico", "mtu": 9000}`:                                       "",
		`{"type": "k3snet", "bridge": "kube0"}`:                                 "set bridge: kube0",
		`{"type": "k3snet", "podCIDRs": ["10.42.2.0/24"]}`:                      "change that to [10.42.1.0/24]",
		`{"type": "k3snet", "ipam": {"subnet": "10.88.0.0/16"}}`:                "from 10.88.0.0/16",
		`{"type": "flannel", "delegate": {"bridge": "kube0"}}`:                  "set bridge: kube0",
		`{"type": "flannel", "delegate": {"mtu": 1500}}`:                        `give it "mtu": 1450`,
		`{"type": "flannel", "delegate": {"promiscMode": true}}`:                "set hairpinMode: promiscuous-bridge",
		`{"type": "flannel", "subnetFile": "/run/other.env"}`:                   "/run/other.env, which the daemon does not write",
		`{"type": "bridge"}`: "the MTU 1500",
		`{"type": "bridge", "mtu": 1450, "ipam": {"ranges": [[{"subnet": "10.88.0.0/16"}]]}}`: "from 10.88.0.0/16",
	} {
		for _, text := range []string{entry, `{"name": "cbr0", "plugins": [` + entry + `, {"type": "portmap"}]}`} {
			got := Differences([]byte(text), node, "/run/flannel/subnet.env")
			if len(got) != min(len(want), 1) || !strings.Contains(strings.Join(got, ""), want) {
				t.Errorf("%s: got %q, want %q", text, got, want)
			}
		}
	}
}
