package nodesfile

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	"k3snet.io/k3snet/internal/textfile"
)

const key = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8="

const sample = `nodes:
  - name: master1
    addresses: [10.101.1.1, "fd00::1"]
    podCIDRs: [10.201.1.0/24]
    publicAddresses: [192.0.2.1]
    wireguardKey: ` + key + `
    wireguardPort: 51000
`

const sampleJSON = `{
	"nodes": [{
		"name": "master1", "addresses": ["10.101.1.1", "fd00::1"], "podCIDRs": ["10.201.1.0\/24"],
		"publicAddresses": ["192.0.2.1"], "wireguardKey": "` + key + `", "wireguardPort": 51000
	}]
}`

func parse(data []byte) ([]Entry, error) {
	return read("", func(_ string, limit int) ([]byte, error) { return textfile.Clean(data, limit) })
}

func TestSpellingsReadAlike(t *testing.T) {
	want := []Entry{{
		Name:            "master1",
		Addresses:       []netip.Addr{netip.MustParseAddr("10.101.1.1"), netip.MustParseAddr("fd00::1")},
		PodCIDRs:        []netip.Prefix{netip.MustParsePrefix("10.201.1.0/24")},
		PublicAddresses: []netip.Addr{netip.MustParseAddr("192.0.2.1")},
		WireGuardKey:    key,
		WireGuardPort:   51000,
	}}
	for name, text := range map[string]string{
		"clean":            sample,
		"JSON":             sampleJSON,
		"JSON within tabs": "\t" + sampleJSON + "\n\t\n",
		"BOM and CRLF":     "\ufeff" + strings.ReplaceAll(sample, "\n", "\r\n"),
		"UTF-16":           "\xff\xfe" + strings.Join(strings.Split(sample, ""), "\x00") + "\x00",
		"quoted number":    strings.Replace(sample, "51000", `" 51000 "`, 1),
		"upper case":       strings.Replace(sample, "master1", "Master1", 1),
		"one for a list":   strings.Replace(sample, `[10.101.1.1, "fd00::1"]`, "10.101.1.1, fd00::1", 1),
		"document markers": "---\n" + sample + "---\n",
	} {
		if got, err := parse([]byte(text)); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %v, %v", name, got, err)
		}
	}
}

func TestRefusals(t *testing.T) {
	edit := func(from, to string) string { return strings.Replace(sample, from, to, 1) }
	for _, tc := range []struct{ text, want string }{
		{"", "empty"},
		{"# nodes:\n", "empty"},
		{"nodes:", "no nodes"},
		{`{"nodes": []}`, "no nodes"},
		{"nodes:\n  -", `line 2: nodes: this entry has no "name"`},
		{"nodes:\n  - name: a", `line 2: nodes: node "a" has no "addresses"`},
		{"- name: a", "found a list where keys are expected"},
		{sampleJSON[:60], "not valid YAML or JSON"},
		{edit("podCIDRs", "podCidr"), `line 4: nodes: unknown key "podCidr"; did you mean "podCIDRs"?`},
		{edit("/24", "/2"), "line 4: nodes.podCIDRs: \"10.201.1.0/2\" has host bits set"},
		{edit("/24", "/24, 10.9.0.0/24"), "at most one range of each"},
		{edit("10.101.1.1", "10.101.1.1/24"), "give only the address, 10.101.1.1"},
		{edit("10.101.1.1", "127.0.0.1"), "loopback"},
		{edit("10.101.1.1", "0.0.0.0"), "not the address of one host"},
		{edit("master1", "a/b"), "not a node name"},
		{edit(key, "short"), "line 6: nodes.wireguardKey: not a WireGuard key"},
		{edit("51000", "65536"), "from 0 to 65535"},
		{edit("    podCIDRs", "\tpodCIDRs"), "indent with plain spaces"},
		{sample + "    name: b\n", `line 8: nodes: key "name" is repeated; it is first on line 2`},
		{sample + "  - {name: MASTER1, addresses: [10.0.0.2]}\n", `line 8: nodes: the name "master1" is repeated`},
		{sample + "---\n" + sample, "line 8: a second document"},
		{"nodes:\n- &a {name: a, addresses: [10.0.0.1]}\n- *a\n", "aliases"},
	} {
		if got, err := parse([]byte(tc.text)); err == nil || got != nil || !strings.Contains(err.Error(), tc.want) {
			t.Errorf("%q: got %v, %v; want an error with %q", tc.text, got, err, tc.want)
		}
	}
}

// layouts returns one list of n nodes in each common layout.
func layouts(n int) map[string]string {
	var block strings.Builder
	var entries []map[string]any
	for i := range n {
		name, addr, cidr := fmt.Sprint("n", i), fmt.Sprintf("172.16.%d.%d", i>>8, i&255), fmt.Sprintf("10.%d.%d.0/24", i>>8, i&255)
		fmt.Fprintf(&block, "- name: %s\n# a comment\n\n  addresses:\n  - %s\n  podCIDRs: [%s]\n", name, addr, cidr)
		entries = append(entries, map[string]any{"name": name, "addresses": []string{addr}, "podCIDRs": []string{cidr}})
	}
	compact, _ := json.Marshal(map[string]any{"nodes": entries})
	tabs, _ := json.MarshalIndent(map[string]any{"nodes": entries}, "", "\t")
	return map[string]string{
		"block":    "---\nnodes: # all\n" + block.String(),
		"indented": "nodes:\n  " + strings.ReplaceAll(block.String(), "\n", "\n  "),
		"compact":  string(compact),
		"tabs":     string(tabs),
	}
}

func TestBatchesKeepEntriesAndLines(t *testing.T) {
	const n = 2000
	for name, text := range layouts(n) {
		if _, batches := split([]byte(text)); len(batches) < 3 {
			t.Errorf("%s: only %d batches", name, len(batches))
		}
		nodes, err := parse([]byte(text))
		if err != nil || len(nodes) != n {
			t.Fatalf("%s: %d nodes, %v", name, len(nodes), err)
		}
		for i, node := range nodes {
			if got, want := fmt.Sprint(node.Name, node.Addresses, node.PodCIDRs), fmt.Sprintf("n%d[172.16.%d.%d] [10.%[2]d.%[3]d.0/24]", i, i>>8, i&255); got != want {
				t.Fatalf("%s: got %s, want %s", name, got, want)
			}
		}
		before, after, _ := strings.Cut(text, "172.16.7.7")
		want := fmt.Sprintf("line %d: nodes.addresses", 1+strings.Count(before, "\n"))
		if _, err := parse([]byte(before + "junk" + after)); err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", name, err, want)
		}
		if _, err := parse([]byte(text + "\nextra: 1\n")); err == nil {
			t.Errorf("%s: text after the list was ignored", name)
		}
	}
}

func TestReadRefusesALargeFile(t *testing.T) {
	path := filepath.Join(t.TempDir(), "nodes.yaml")
	if err := os.WriteFile(path, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Truncate(path, MaxSize+1); err != nil {
		t.Fatal(err)
	}
	if _, err := Read(path); err == nil || err.Error() != path+": larger than the limit of 16 MiB" {
		t.Errorf("got %v", err)
	}
}

func FuzzParse(f *testing.F) {
	f.Add(sample)
	f.Add(sampleJSON)
	f.Fuzz(func(t *testing.T, text string) {
		nodes, err := parse([]byte(text))
		if (err == nil) == (len(nodes) == 0) {
			t.Fatalf("%d nodes and error %v", len(nodes), err)
		}
		for _, n := range nodes {
			if n.Name == "" || len(n.Addresses)+len(n.PublicAddresses) == 0 || len(n.PodCIDRs) > 2 {
				t.Fatalf("accepted %+v", n)
			}
		}
	})
}

func BenchmarkParse(b *testing.B) {
	for _, n := range []int{5000, 50000} {
		texts := layouts(n)
		for _, layout := range []string{"block", "compact"} {
			data := []byte(texts[layout])
			b.Run(fmt.Sprint(layout, "/", n), func(b *testing.B) {
				for b.Loop() {
					if _, err := parse(data); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
