package conflist

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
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
		{chained, false, true},
		{strings.Replace(chained, `"bandwidth": true, `, "", 1), true, true},
		{chained[:len(chained)-10], true, false},
		{Generated, false, false},
	} {
		put(t, Path(dir), c.text)
		wrote, err := EnsureGenerated(dir)
		again, _ := EnsureGenerated(dir)
		now, _ := os.ReadFile(Path(dir))
		if err != nil || wrote != c.writes || again || strings.Contains(string(now), `"level": 3`) != c.keeps || !strings.Contains(string(now), "bandwidth") {
			t.Errorf("wrote: %t, again: %t, %v\n%s\nbecame\n%s", wrote, again, err, c.text, now)
		}
	}
}
