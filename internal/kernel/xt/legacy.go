package xt

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"

	"k3snet.io/k3snet/internal/inet"
)

// LegacyTables reads the kernel's list, because iptables-legacy would create any
// table that it is asked about.
func LegacyTables(f inet.Family) []string {
	names, _ := os.ReadFile([2]string{"/proc/thread-self/net/ip_tables_names", "/proc/thread-self/net/ip6_tables_names"}[f])
	return strings.Fields(string(names))
}

// Listing is a table as "iptables -S" prints it.
type Listing struct {
	Tool         Tool
	Table, Rules string
}

// ListLegacy returns the tables of iptables-legacy that can drop packets.
func ListLegacy(ctx context.Context) (tables []Listing, err error) {
	for _, f := range inet.Families {
		t := Tool{Legacy, f}
		for _, table := range LegacyTables(f) {
			if table == "nat" {
				continue
			}
			path, failed := t.Program(ctx)
			if failed != nil {
				return tables, failed
			}
			rules, failed := run(ctx, path, "", "-w", strconv.Itoa(LockSeconds), "-t", table, "-S")
			tables, err = append(tables, Listing{t, table, rules}), errors.Join(err, failed)
		}
	}
	return tables, err
}
