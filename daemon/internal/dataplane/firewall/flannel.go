package firewall

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"

	"k3snet.io/k3snet/internal/inet"
)

// flannel keeps its rules in two iptables chains, or in a table per family.
var (
	flannelMasquerade = ownChain{table: "nat", parent: "POSTROUTING", name: "FLANNEL-POSTRTG"}
	flannelForward    = ownChain{table: "filter", parent: "FORWARD", name: "FLANNEL-FWD"}
	flannelTables     = [2]*nftables.Table{
		{Name: "flannel-ipv4", Family: nftables.TableFamilyIPv4},
		{Name: "flannel-ipv6", Family: nftables.TableFamilyIPv6},
	}
)

// RemoveFlannel deletes flanneld's chains and tables, and lists them. Those of
// the host ports of its pods stay.
func RemoveFlannel(dryRun bool) (removed []string, err error) {
	for _, t := range tools {
		for _, c := range []ownChain{flannelMasquerade, flannelForward} {
			some, failed := t.remove(c, dryRun)
			removed, err = append(removed, some...), errors.Join(err, failed)
		}
	}
	for _, table := range flannelTables {
		conn := &nftables.Conn{}
		if _, missing := conn.ListTableOfFamily(table.Name, table.Family); missing != nil {
			continue
		}
		removed = append(removed, "nftables table "+table.Name)
		if !dryRun {
			conn.DelTable(table)
			if failed := conn.Flush(); failed != nil {
				err = errors.Join(err, fmt.Errorf("removing table %s: %w", table.Name, failed))
			}
		}
	}
	return removed, err
}

// FlannelRules reports what flanneld's rules do for a family. It looks inside
// the chains, because flanneld makes them before it fills them.
func FlannelRules(f inet.Family) (masquerades, forwards bool) {
	does := func(c ownChain, target string) bool {
		return slices.ContainsFunc(tools, func(t tool) bool {
			if t.family != f {
				return false
			}
			rules, _, _ := t.list(c.table, c.name)
			return slices.ContainsFunc(rules, func(rule string) bool { return strings.Contains(rule, " -j "+target) })
		})
	}
	has := func(chain string, match func(expr.Any) bool) bool {
		rules, _ := (&nftables.Conn{}).GetRules(flannelTables[f], &nftables.Chain{Name: chain})
		return slices.ContainsFunc(rules, func(r *nftables.Rule) bool { return slices.ContainsFunc(r.Exprs, match) })
	}
	masquerades = has("postrtg", func(e expr.Any) bool { _, ok := e.(*expr.Masq); return ok }) || does(flannelMasquerade, "MASQUERADE")
	forwards = has("forward", func(e expr.Any) bool { _, ok := e.(*expr.Verdict); return ok }) || does(flannelForward, "ACCEPT")
	return masquerades, forwards
}
