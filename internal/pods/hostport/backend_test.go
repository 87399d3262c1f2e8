package hostport

import (
	"os"
	"testing"
)

func TestPortsGoWhereTheDaemonSays(t *testing.T) {
	for _, program := range []string{"iptables-nft-restore", "iptables-legacy-restore"} {
		dir := t.TempDir()
		if err := os.WriteFile(dir+"/"+program, nil, 0o755); err != nil {
			t.Fatal(err)
		}
		t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
	}
	for _, c := range []struct {
		name           string
		now, before    Settings
		recorded, want string
	}{
		{"no wish", Settings{}, Settings{}, "legacy", "nftables"},
		{"beside exemptions", Settings{Flavour: "legacy"}, Settings{}, "nftables", "legacy"},
		{"an unknown flavour", Settings{Flavour: "other"}, Settings{}, "nftables", "nftables"},
		{"an earlier daemon", Settings{IPTables: true}, Settings{}, "legacy", "legacy"},
		{"chosen before the daemon spoke", Settings{IPTables: true, Flavour: "nft"}, Settings{}, "legacy", "nft"},
		{"all that the plugin could run", Settings{IPTables: true, Flavour: "nft"}, Settings{Flavour: "nft"}, "legacy", "legacy"},
	} {
		got, err := Table{}.choose(t.Context(), c.now, applied{Settings: c.before, Backends: []string{c.recorded}})
		if got != c.want || err != nil {
			t.Errorf("%s: got %s, %v; want %s", c.name, got, err, c.want)
		}
	}
}
