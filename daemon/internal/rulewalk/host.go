package rulewalk

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout"
)

// Host is the host's own rules: all tables that filter, but for k3snet's.
type Host struct {
	Tables []*Table
	Legacy []xt.Listing
	err    error
}

// ReadHost reads what it can. nftables' rules are read through conn as packets reach them.
func ReadHost(ctx context.Context, conn *nft.Conn) *Host {
	tables, unlisted := ReadNFTables(conn)
	legacy, err := xt.ListLegacy(ctx)
	tables = slices.DeleteFunc(tables, func(t *Table) bool { return strings.Contains(t.Name, " "+layout.DaemonTable) })
	for _, t := range legacy {
		tables = append(tables, ParseIPTables(t.Tool.String(), t.Table, t.Tool.Family == inet.IPv6, t.Rules))
	}
	return &Host{tables, legacy, errors.Join(unlisted, err)}
}

// Err tells of the rules that could not be read so far. Packets pass those.
func (h *Host) Err() error {
	err := h.err
	for _, t := range h.Tables {
		err = errors.Join(err, t.unread)
	}
	return err
}

// Towards returns the link by which the host reaches a, or nil.
func Towards(conn *rtnl.Conn, a netip.Addr) *Link {
	path, err := conn.PathTo(a)
	if err != nil {
		return nil
	}
	link, err := conn.LinkByIndex(path.Link)
	if err != nil {
		return nil
	}
	return &Link{Name: link.Name, Index: link.Index}
}

// Length returns how many rules a chain has.
func (t *Table) Length(chain string) int {
	rules, _ := t.rules(chain)
	return len(rules)
}

// Without returns t as it would be if a chain were empty.
func (t *Table) Without(chain string) *Table {
	other := *t
	other.rules = func(name string) ([]rule, error) {
		if name == chain {
			return nil, nil
		}
		return t.rules(name)
	}
	return &other
}

// Contrast returns where t drops p, if it lets the other packet pass.
func (t *Table) Contrast(p, other Packet) []Drop {
	drops := t.Follow(p)
	if len(drops) == 0 || len(t.Follow(other)) > 0 {
		return nil
	}
	return drops
}
