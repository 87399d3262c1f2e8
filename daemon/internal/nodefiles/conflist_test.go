package nodefiles

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"k3snet.io/k3snet/pkg/config"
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
		put(t, filepath.Join(dir, ConflistName), ownConflist)
		put(t, filepath.Join(dir, "00-first.conf"), first)
		put(t, filepath.Join(dir, "00-a.conf.bak"), "{}")
		if path, ours := InForce(dir); ours != want || filepath.Base(path) != "00-first.conf" {
			t.Errorf("%s: %s, ours: %t", first, path, ours)
		}
	}
}

func TestChainedPluginsStay(t *testing.T) {
	cfg := config.CNI{ConfDir: t.TempDir()}
	chained := strings.Replace(ownConflist, "    }\n", `    }, {"type": "mesh-cni", "level": 3}`, 1)
	for _, c := range []struct {
		text          string
		writes, keeps bool
	}{
		{chained, false, true},
		{strings.Replace(chained, `"bandwidth": true, `, "", 1), true, true},
		{chained[:len(chained)-10], true, false},
		{ownConflist, false, false},
	} {
		put(t, ConflistPath(cfg), c.text)
		wrote, err := WriteConflist(cfg, []byte(ownConflist))
		again, _ := WriteConflist(cfg, []byte(ownConflist))
		now, _ := os.ReadFile(ConflistPath(cfg))
		if err != nil || wrote != c.writes || again || strings.Contains(string(now), `"level": 3`) != c.keeps || !strings.Contains(string(now), "bandwidth") {
			t.Errorf("wrote: %t, again: %t, %v\n%s\nbecame\n%s", wrote, again, err, c.text, now)
		}
	}
}
