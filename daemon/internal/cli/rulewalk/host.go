package rulewalk

import (
	"context"
	"errors"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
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

// Contrast returns where t drops a packet as it looks under k3snet, if it lets the
// same pass as it looks under flannel.
func (t *Table) Contrast(ours, flannels Packet) []Drop {
	drops := t.Follow(ours)
	if len(drops) == 0 || len(t.Follow(flannels)) > 0 {
		return nil
	}
	return drops
}
