// Package goapi holds the exported Go API against that of each release.
package goapi

import (
	"go/types"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"golang.org/x/exp/apidiff"
	"golang.org/x/tools/go/packages"

	"k3snet.io/k3snet/e2e/internal/lab"
)

const additionsFile = "e2e/testdata/api-additions.txt"

func load(t *testing.T, tree, dir string) *types.Package {
	t.Helper()
	loaded, err := packages.Load(&packages.Config{Dir: tree, Mode: packages.NeedName | packages.NeedTypes}, "./"+dir)
	if err != nil {
		t.Fatal(err)
	}
	if errs := loaded[0].Errors; len(errs) > 0 {
		t.Fatalf("loading %s in %s: %v", dir, tree, errs)
	}
	return flatten(loaded[0].Types)
}

// compare returns what differs in a package between two source trees.
func compare(t *testing.T, oldTree, newTree, dir string) (broken, added []string) {
	t.Helper()
	for _, change := range apidiff.Changes(load(t, oldTree, dir), load(t, newTree, dir)).Changes {
		if line := dir + ": " + change.Message; change.Compatible {
			added = append(added, line)
		} else {
			broken = append(broken, line)
		}
	}
	return broken, added
}

func TestGoAPIOfReleaseStays(t *testing.T) {
	allowed, err := os.ReadFile(filepath.Join(lab.Root(), additionsFile))
	if err != nil {
		t.Fatal(err)
	}
	for _, release := range lab.Releases(t) {
		for _, dir := range []string{"daemon", "pkg/config", "pkg/podnet"} {
			broken, added := compare(t, release.Dir, lab.Root(), dir)
			for _, line := range broken {
				t.Errorf("this breaks users of %s:\n%s", release.Name, line)
			}
			for _, line := range added {
				if !slices.Contains(strings.Split(string(allowed), "\n"), line) {
					t.Errorf("this is new since %s; hide it, or add the line to %s:\n%s", release.Name, additionsFile, line)
				}
			}
		}
	}
}

func TestChangesBehindAliasesAreSeen(t *testing.T) {
	const (
		declarations = `
			type Limits struct{ Rate uint64 }
			type Pod struct { Name string; MTU int; Limits; Others map[string][]*Pod }
			func (p *Pod) Check(l Limits) error { return nil }
			func (p Pod) Close() {}`
		list    = "\nfunc List() []Pod { return nil }"
		aliases = `import "example.com/m/internal/inner"; type Pod = inner.Pod; type Limits = inner.Limits`
	)
	module := func(public, inner string) string {
		tree := t.TempDir()
		for path, text := range map[string]string{
			"go.mod":                  "module example.com/m\ngo 1.26",
			"public/public.go":        "package public\n" + public + list,
			"internal/inner/inner.go": "package inner\n" + inner,
		} {
			path = filepath.Join(tree, path)
			if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
				t.Fatal(err)
			}
			if err := os.WriteFile(path, []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		return tree
	}
	released := module(declarations, "")
	for _, c := range []struct {
		from, to      string
		broken, added []string
	}{
		{},
		{from: "MTU int;", broken: []string{"public: Pod.MTU: removed"}},
		{from: "MTU int", to: "MTU uint", broken: []string{"public: Pod.MTU: changed from int to uint"}},
		{from: "Close", to: "Open", broken: []string{"public: Pod.Close: removed"}, added: []string{"public: Pod.Open: added"}},
		{from: "MTU int", to: "MTU, Index, hidden int", added: []string{"public: Pod.Index: added"}},
	} {
		broken, added := compare(t, released, module(aliases, strings.Replace(declarations, c.from, c.to, 1)), "public")
		if diff := cmp.Diff(c.broken, broken) + cmp.Diff(c.added, added); diff != "" {
			t.Errorf("%q becomes %q (-want +got):\n%s", c.from, c.to, diff)
		}
	}
}
