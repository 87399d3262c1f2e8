package firewall

import (
	"errors"

	"k3snet.io/k3snet/internal/inet"
)

// LegacyTable is a table of iptables-legacy, as "iptables -S" prints it.
type LegacyTable struct {
	Tool, Name string
	IPv6       bool
	Rules      string
}

// ListLegacy returns the tables of iptables-legacy that can drop packets.
func ListLegacy() (tables []LegacyTable, err error) {
	for _, f := range inet.Families {
		t := tool{legacy, f}
		for _, name := range legacyTables(f) {
			if name == "nat" {
				continue
			}
			path, failed := t.find()
			if failed != nil {
				return tables, failed
			}
			rules, failed := run(path, "", "-w", "10", "-t", name, "-S")
			tables, err = append(tables, LegacyTable{t.String(), name, f == inet.IPv6, rules}), errors.Join(err, failed)
		}
	}
	return tables, err
}
