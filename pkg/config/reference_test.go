package config

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"
)

var update = flag.Bool("update", false, "rewrite the reference in docs/configuration.md")

const (
	page   = "../../docs/configuration.md"
	marker = "<!-- The rest is generated: go test ./pkg/config -run Reference -update -->\n"
)

func TestReferenceIsCurrent(t *testing.T) {
	text, err := os.ReadFile(page)
	if err != nil {
		t.Fatal(err)
	}
	prose, got, found := strings.Cut(string(text), marker)
	switch want := reference(); {
	case !found:
		t.Errorf("%s lacks the line %s", page, marker)
	case *update:
		if err := os.WriteFile(page, []byte(prose+marker+want), 0o644); err != nil {
			t.Fatal(err)
		}
	case got != want:
		t.Errorf("%s is out of date; run: go test ./pkg/config -run Reference -update", page)
	}
}

func reference() string {
	var b strings.Builder
	row := func(cells ...string) {
		for _, cell := range cells {
			b.WriteString("| " + strings.ReplaceAll(cell, "|", `\|`) + " ")
		}
		b.WriteString("|\n")
	}
	table := func(title string, columns ...string) {
		fmt.Fprintf(&b, "\n### %s\n\n", title)
		row(columns...)
		b.WriteString(strings.Repeat("|---", len(columns)) + "|\n")
	}
	code := func(s string) string {
		if s = strings.TrimSpace(s); s == "" {
			return ""
		}
		return "`" + s + "`"
	}

	inFile, inFlags := Default(), flagDefaults()
	for _, g := range inFile.groups() {
		table(g.title, "Key", "Flag", "Default", "Meaning")
		for _, o := range g.options {
			d := code(strings.Join(o.get(), ", "))
			if other := code(strings.Join(find(inFlags.options(), o.key).get(), ", ")); other != d {
				d += "; without `--config`, " + other
			}
			row(code(o.key), code(o.usage())+strings.ReplaceAll(o.mark(), "*", ` \*`), d, o.help)
		}
	}
	for _, set := range []struct {
		title string
		flags []flagDef
	}{{"flanneld's other flags", flanneldFlags}, {"k3s's other flags", k3sFlags}} {
		table(set.title, "Flag", "Effect")
		// Refused flags that share a reason share a row.
		var names []string
		for i, f := range set.flags {
			if !strings.HasPrefix(f.help, "refused:") {
				row(code(dashed(f.name)+" "+f.arg), f.help)
				continue
			}
			names = append(names, code(dashed(f.name)))
			if i+1 == len(set.flags) || set.flags[i+1].help != f.help {
				row(strings.Join(names, ", "), f.help)
				names = nil
			}
		}
	}
	table("Variables other than `FLANNELD_*`", "Variable", "Effect")
	for _, f := range variables {
		row(code(f.name), f.help)
	}
	table("Keys under `Backend` in `net-conf.json`", "Key", "Backend", "Effect")
	for _, k := range backendKeys {
		effect := "sets " + code(k.option)
		if k.name == pskKey {
			effect = "the preshared key; `--wireguard-psk-file` replaces it"
		} else if k.option == "" {
			effect = "warns that it has no effect: " + k.why
		}
		row(code(k.name), strings.ReplaceAll(strings.Trim(fmt.Sprint(k.backends), "[]"), " ", ", "), effect)
	}
	return b.String()
}
