package hostport

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// A backend is one place where rules can be.
type backend interface {
	// entries reads the host ports in the kernel.
	entries() ([]Entry, error)
	// holds reports whether the rules are exactly those for these entries, and ensure makes them so.
	holds(a applied, entries []Entry) (bool, error)
	ensure(a applied, entries []Entry) (changed bool, err error)
	// drop removes some entries, which are all that their pod has.
	drop(entries []Entry) error
	owned() ([]kernel.Item, error)
	packets() (map[string]uint64, error)
}

// backendNFTables is a backend's name. The others have those of iptables' flavours.
const backendNFTables = "nftables"

// backends has each of them by its name, for one operation.
type backends map[string]backend

func (t Table) backends(ctx context.Context) backends {
	return backends{
		backendNFTables:   nftBackend{t.NFT},
		string(xt.Legacy): &iptablesBackend{ctx: ctx, conn: t.NFT, flavour: xt.Legacy},
		string(xt.NFT):    &iptablesBackend{ctx: ctx, conn: t.NFT, flavour: xt.NFT},
	}
}

// clear removes all rules from some backends, and returns those that may still
// have any. What the host has no program for is left to the daemon, which has both.
func (all backends) clear(names []string) (left []string, changed bool, err error) {
	for _, name := range names {
		items, failed := all[name].owned()
		failed = cmp.Or(failed, kernel.Remove(items))
		changed = changed || len(items) > 0
		if failed != nil {
			left = append(left, name)
		}
		if !errors.Is(failed, xt.ErrNotInstalled) {
			err = errors.Join(err, failed)
		}
	}
	return left, changed, err
}

// choose picks the backend. The daemon's container has both flavours of iptables
// and the host may have one, so a recorded choice stands wherever it can be run,
// unless it was made before the daemon named a flavour.
func (t Table) choose(ctx context.Context, s Settings, old applied) (string, error) {
	runs := func(name string) bool {
		flavour := xt.Flavour(name)
		return (flavour == xt.NFT || flavour == xt.Legacy) && flavour.Installed(ctx)
	}
	switch recorded := old.Backends[0]; {
	case s.IPTables && (s.Flavour == "" || s.Flavour == old.Flavour) && runs(recorded):
		return recorded, nil
	case runs(s.Flavour):
		return s.Flavour, nil
	case !s.IPTables:
		return backendNFTables, nil
	}
	flavour, err := xt.Choose(ctx, t.NFT)
	if errors.Is(err, xt.ErrNotInstalled) {
		return "", errors.New("host ports in firewall mode iptables need iptables-save and iptables-restore on the host: " +
			"install iptables, or use firewall mode nftables")
	}
	return string(flavour), err
}

// guess stands in for an applied file that is missing or damaged. iptables is run
// only where it may have been used.
func (t Table) guess(ctx context.Context, useIPTables bool) applied {
	damaged := files.Exists(appliedFile)
	_, guarded, _ := t.NFT.Chain(tableID, guardChain)
	a := applied{Settings: Settings{Loopback: damaged || guarded}, Bridges: []string{t.Bridge}, Backends: []string{backendNFTables}}
	if !useIPTables && !damaged {
		return a
	}
	for _, tool := range xt.Tools {
		mayHaveOurs := tool.MayHave(t.NFT, "nat", chainEntry) || tool.Flavour == xt.NFT && tool.MayHave(t.NFT, "mangle", chainGuard)
		if mayHaveOurs && !slices.Contains(a.Backends, string(tool.Flavour)) && tool.Flavour.Installed(ctx) {
			a.Backends = append(a.Backends, string(tool.Flavour))
		}
	}
	return a
}
