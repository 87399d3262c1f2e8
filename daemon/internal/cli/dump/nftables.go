package dump

import (
	"errors"
	"fmt"
	"reflect"
	"strings"

	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/internal/kernel/nft"
)

// maxElements bounds what is shown of one set.
const maxElements = 5000

var hookNames = map[nft.Hook]string{
	nft.Prerouting: "prerouting", nft.Input: "input", nft.Forward: "forward", nft.Output: "output", nft.Postrouting: "postrouting",
}

// nftables lists every chain as the kernel holds it, with the sets that its rules look up.
func (r *reader) nftables() error {
	var conn nft.Conn
	defer conn.Close()
	r.line("# The kernel's expressions, without their zero fields. A few rare kinds of expression are left out.")
	chains, errs := conn.Chains(nft.AnyFamily)
	shown := map[string]bool{}
	for _, c := range chains {
		hook := ""
		if c.Base.Type != "" && c.Table.Family != nft.Netdev {
			hook = hookNames[c.Base.Hook]
		}
		r.line("table %s chain %s%s", c.Table, c.Name,
			fields("type", c.Base.Type, "hook", hook, "device", c.Base.Device, "priority", c.Base.Priority, "policy drop", c.Base.Drops))
		rules, err := conn.Decode(c.Table, c.Name)
		errs = errors.Join(errs, err)
		var sets []string
		for i, rule := range rules {
			var text strings.Builder
			for _, e := range rule {
				text.WriteString(" " + describe(e))
				if lookup, ok := e.(*expr.Lookup); ok {
					sets = append(sets, lookup.SetName)
				}
			}
			r.line("    rule %d:%s", i+1, &text)
		}
		for _, set := range sets {
			if key := c.Table.String() + " " + set; !shown[key] {
				shown[key], errs = true, errors.Join(errs, r.set(&conn, c.Table, set))
			}
		}
	}
	return errs
}

func (r *reader) set(conn *nft.Conn, table nft.TableID, name string) error {
	set, _, err := conn.ReadSet(table, name)
	r.line("table %s set %s, %d elements", table, name, len(set.Elements))
	for _, e := range set.Elements[:min(maxElements, len(set.Elements))] {
		r.line("   %s", fields("key", []byte(e.Key), "to", []byte(e.Last), "value", []byte(e.Value),
			"chain", e.Verdict.Chain, "comment", e.Comment))
	}
	return err
}

func describe(e expr.Any) string {
	value := reflect.Indirect(reflect.ValueOf(e))
	var pairs []any
	for field, v := range value.Fields() {
		if field.IsExported() {
			pairs = append(pairs, field.Name, v.Interface())
		}
	}
	return "[" + strings.ToLower(value.Type().Name()) + fields(pairs...) + "]"
}

// fields takes names and values in turn, and writes those that are set. Of a true one it writes only the name.
func fields(pairs ...any) string {
	var b strings.Builder
	for i := 0; i+1 < len(pairs); i += 2 {
		switch v := reflect.ValueOf(pairs[i+1]); {
		case !v.IsValid(), v.IsZero(), v.Kind() == reflect.Slice && v.Len() == 0:
		case v.Kind() == reflect.Bool:
			fmt.Fprint(&b, " ", pairs[i])
		default:
			fmt.Fprintf(&b, " %s %+v", pairs[i], pairs[i+1])
		}
	}
	return b.String()
}
