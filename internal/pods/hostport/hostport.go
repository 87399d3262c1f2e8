// Package hostport forwards ports of the node to pods.
//
// The rules are a function of the claims, one file per pod, and of the node's
// settings. Plugin and daemon both write them through this package, under one
// lock. Whoever finds the rules damaged rebuilds them from the claims; a damaged
// claim is rebuilt from the rules.
package hostport

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// ClashError means that a running pod has the port.
type ClashError struct {
	Wanted, Held Entry
}

func (e *ClashError) Error() string {
	return fmt.Sprintf("host port %s/%s is in use by the pod at %s", e.Wanted.Host, e.Wanted.Protocol, e.Held.Pod.Addr())
}

// Table is the node's host ports.
type Table struct {
	Links  *rtnl.Conn
	NFT    *nft.Conn
	Bridge string
	// SharesLocalnet reports whether another plugin's pods may rely on
	// route_localnet.
	SharesLocalnet func() bool
}

// Add records and installs one pod's entries.
func (t Table) Add(ctx context.Context, s Settings, entries []Entry) error {
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	free, err := makeRoom(entries)
	if err != nil {
		return err
	}
	// The usual case costs the same however many ports there are.
	if a, known := readApplied(); free && known && t.isCurrent(a, s) {
		if err := writeClaim(entries); err != nil {
			return err
		}
		if (nftBackend{t.NFT}).add(a, entries) {
			return t.claimFlows(entries)
		}
	}
	_, err = t.sync(ctx, s, entries)
	return err
}

// makeRoom deletes the claim of an earlier pod that had the same ID and got no DEL.
// It reports whether the claims showed beyond doubt that the entries' ports are free.
func makeRoom(entries []Entry) (free bool, err error) {
	claims, err := listClaims()
	if err != nil {
		return false, err
	}
	free, mine := true, claimOf(entries)
	for _, c := range claims {
		if c.owner == mine.owner {
			free, err = false, errors.Join(err, files.Remove(c.path()))
		} else if free && c.low <= mine.high && mine.low <= c.high {
			theirs := c.read()
			_, _, clash := Clash(entries, theirs)
			free = theirs != nil && !clash
		}
	}
	return free, err
}

// isCurrent reports whether a pod can be added to a's rules as they are.
func (t Table) isCurrent(a applied, s Settings) bool {
	if !a.Settings.equal(s) || !slices.Contains(a.Bridges, t.Bridge) || !a.onlyNFTables() {
		return false
	}
	if !s.Loopback {
		return true
	}
	value, _ := sysctl.Get(localnet(t.Bridge))
	return value == "1"
}

// Remove deletes a pod's host ports, if it has any. It needs no settings.
func (t Table) Remove(ctx context.Context, owner string) error {
	isMine := func(c claim) bool { return c.owner == owner }
	claims, err := listClaims()
	if err != nil {
		return err
	}
	if !slices.ContainsFunc(claims, isMine) {
		// The claim may have been deleted under the pod.
		entries, err := nftBackend{t.NFT}.entries()
		if !slices.ContainsFunc(entries, func(e Entry) bool { return e.Owner == owner }) {
			return err
		}
	}
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	claims, err = listClaims()
	if err != nil {
		return err
	}
	a, known := readApplied()
	if !known {
		a = t.guess(ctx, false)
	}
	var entries []Entry
	mine := slices.IndexFunc(claims, isMine)
	if mine >= 0 {
		entries = claims[mine].read()
	}
	others := len(claims) > 1 || len(claims) == 1 && mine < 0
	// The usual case costs the same however many ports there are.
	dropped := others && entries != nil && a.onlyNFTables() && (nftBackend{t.NFT}).drop(entries) == nil
	if !dropped {
		entries, err = t.search(t.backends(ctx), a, owner, others)
	}
	if err == nil && mine >= 0 {
		err = files.Remove(claims[mine].path())
	}
	if err != nil {
		return err
	}
	return t.releaseFlows(entries)
}

// search removes whatever the kernel has of owner's, and all rules with the last host port.
func (t Table) search(all backends, a applied, owner string, others bool) (removed []Entry, err error) {
	found := map[string][]Entry{}
	for _, name := range a.Backends {
		entries, err := all[name].entries()
		if err != nil && !errors.Is(err, xt.ErrNotInstalled) {
			return nil, err
		}
		for _, e := range entries {
			if e.Owner == owner {
				found[name], removed = append(found[name], e), append(removed, e)
			} else {
				others = true
			}
		}
	}
	if !others {
		_, err := t.clear(all, a)
		return removed, err
	}
	for name, entries := range found {
		err = errors.Join(err, all[name].drop(entries))
	}
	return removed, err
}

// clear removes all rules from a's backends.
func (t Table) clear(all backends, a applied) (changed bool, err error) {
	if err := t.lowerLocalnet(a); err != nil {
		return false, err // and the guard stays
	}
	left, changed, err := all.clear(a.Backends)
	if len(left) == 0 {
		err = files.Remove(appliedFile)
	}
	return changed, err
}

func localnet(bridge string) string { return sysctl.IPv4(bridge, "route_localnet") }

// lowerLocalnet turns route_localnet off, if a had it on.
func (t Table) lowerLocalnet(a applied) (err error) {
	if !a.Loopback || t.SharesLocalnet() {
		return nil
	}
	for _, bridge := range a.Bridges {
		_, failed := sysctl.EnsureIfPresent(localnet(bridge), "0")
		err = errors.Join(err, failed)
	}
	return err
}

// Owned lists every rule and file. Removing an item uses ctx, but not t.Links.
func (t Table) Owned(ctx context.Context) (items []kernel.Item, err error) {
	all, guessed := t.backends(ctx), t.guess(ctx, true)
	a, known := readApplied()
	if !known {
		a = guessed
	}
	items = []kernel.Item{{Remove: func() error { return t.lowerLocalnet(a) }}}
	for _, name := range guessed.Backends {
		rules, failed := all[name].owned()
		err = errors.Join(err, failed)
		for _, item := range rules {
			items = append(items, kernel.Item{Name: item.Name, Remove: func() error {
				if err := t.lowerLocalnet(a); err != nil {
					return err // and the guard stays
				}
				return item.Remove()
			}})
		}
	}
	return append(items, files.Items(claimDir, appliedFile, lockFile)...), err
}

// Missing returns those of the entries that do not work.
func (t Table) Missing(ctx context.Context, entries []Entry) ([]Entry, error) {
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return nil, err
	}
	defer unlock()
	a, known := readApplied()
	if !known {
		return entries, nil
	}
	b := t.backends(ctx)[a.Backends[0]]
	inKernel, err := b.entries()
	if err != nil {
		return nil, err
	}
	if missing, _ := kernel.Difference(inKernel, entries); len(missing) > 0 {
		return missing, nil
	}
	if ok, err := b.holds(a, inKernel); !ok {
		return entries, err
	}
	return nil, nil
}

// Packets counts the connections to host ports on loopback, and on addresses
// other than the primary ones.
func (t Table) Packets(ctx context.Context) (loopback, other uint64, err error) {
	a, known := readApplied()
	if !known {
		return 0, 0, nil
	}
	counts, err := t.backends(ctx)[a.Backends[0]].packets()
	return counts[countLoopback], counts[countOther], err
}
