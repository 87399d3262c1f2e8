// Package hostport forwards ports of the node to pods.
//
// The rules are a function of the claims, one file per pod, and of the node's
// settings. Plugin and daemon both write them through this package, under one
// lock. Whoever finds the rules damaged rebuilds them from the claims; a damaged
// claim is rebuilt from the rules.
package hostport

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/pods/iptables"
	"k3snet.io/k3snet/internal/pods/nft"
	"k3snet.io/k3snet/internal/pods/state"
)

// ClashError means that a running pod has the port.
type ClashError struct {
	Wanted, Held Entry
}

func (e *ClashError) Error() string {
	return fmt.Sprintf("host port %s/%s is in use by the pod at %s", e.Wanted.Host, e.Wanted.Protocol, e.Held.Pod.Addr())
}

// A backend is one place where rules can be.
type backend interface {
	// entries reads the host ports in the kernel.
	entries() ([]Entry, error)
	// holds reports whether the rules are exactly those for these entries.
	holds(a applied, entries []Entry) (bool, error)
	replace(a applied, entries []Entry) error
	// drop removes some entries, which are all that their pod has.
	drop(entries []Entry) error
	// clear removes everything, and names what there was.
	clear(dryRun bool) ([]string, error)
	packets() (map[string]uint64, error)
}

const backendNFTables = "nftables"

var allBackends = []string{backendNFTables, string(iptables.Legacy), string(iptables.NFT)}

// Table is the node's host ports.
type Table struct {
	Links  *rtnl.Conn
	NFT    *nft.Conn
	Bridge string
	// SharesLocalnet reports whether another plugin's pods may rely on
	// route_localnet.
	SharesLocalnet func() bool
}

func (t Table) backend(name string) backend {
	if name == backendNFTables {
		return nftBackend{t.NFT}
	}
	return &iptablesBackend{flavour: iptables.Flavour(name)}
}

// Add records and installs one pod's entries.
func (t Table) Add(s Settings, entries []Entry) error {
	unlock, err := state.Lock(lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	claims, err := listClaims()
	if err != nil {
		return err
	}
	old, intact := readApplied()
	intact = intact && old.Settings.equal(s) && slices.Contains(old.Bridges, t.Bridge) && slices.Equal(old.Backends, []string{backendNFTables})
	mine := claimOf(entries)
	for _, c := range claims {
		if c.owner == mine.owner {
			// An earlier pod under the same ID got no DEL.
			if err := state.Remove(c.path()); err != nil {
				return err
			}
			intact = false
		} else if intact && c.low <= mine.high && mine.low <= c.high {
			theirs := c.read()
			_, _, clash := Clash(entries, theirs)
			intact = theirs != nil && !clash
		}
	}
	// The usual case costs the same however many ports there are.
	localnet := func() bool { value, _ := sysctl.Get(sysctl.IPv4(t.Bridge, "route_localnet")); return value == "1" }
	if intact && (!s.Loopback || localnet()) {
		if err := writeClaim(entries); err != nil {
			return err
		}
		if (nftBackend{t.NFT}).add(old, entries) {
			return t.forgetFlows(entries, false)
		}
	}
	_, err = t.sync(s, entries)
	return err
}

// Remove deletes a pod's host ports, if it has any. It needs no settings.
func (t Table) Remove(owner string) error {
	isMine := func(c claim) bool { return c.owner == owner }
	if claims, err := listClaims(); err != nil {
		return err
	} else if !slices.ContainsFunc(claims, isMine) {
		// The claim may have been deleted under the pod.
		entries, err := nftBackend{t.NFT}.entries()
		if !slices.ContainsFunc(entries, func(e Entry) bool { return e.Owner == owner }) {
			return err
		}
	}
	unlock, err := state.Lock(lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	claims, err := listClaims()
	if err != nil {
		return err
	}
	a, known := readApplied()
	if !known {
		a = t.guess(false)
	}
	var entries []Entry
	i := slices.IndexFunc(claims, isMine)
	if i >= 0 {
		entries = claims[i].read()
	}
	others := len(claims) > 1 || len(claims) == 1 && i < 0
	// The usual case costs the same however many ports there are.
	if !others || entries == nil || !slices.Equal(a.Backends, []string{backendNFTables}) || (nftBackend{t.NFT}).drop(entries) != nil {
		if entries, err = t.search(a, owner, others); err != nil {
			return err
		}
	}
	if i >= 0 {
		if err := state.Remove(claims[i].path()); err != nil {
			return err
		}
	}
	return t.forgetFlows(entries, true)
}

// search removes whatever the kernel has of owner's, and all rules with the last
// host port.
func (t Table) search(a applied, owner string, others bool) (removed []Entry, err error) {
	var drops []func() error
	for _, name := range a.Backends {
		b := t.backend(name)
		entries, err := b.entries()
		if err != nil && !errors.Is(err, iptables.ErrNotInstalled) {
			return nil, err
		}
		mine := slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return e.Owner != owner })
		if others = others || len(mine) < len(entries); len(mine) > 0 {
			removed = append(removed, mine...)
			drops = append(drops, func() error { return b.drop(mine) })
		}
	}
	if !others {
		_, err := t.clear(a, false)
		return removed, err
	}
	for _, drop := range drops {
		err = errors.Join(err, drop())
	}
	return removed, err
}

// clear removes all rules from a's backends.
func (t Table) clear(a applied, dryRun bool) (removed []string, err error) {
	if a.Loopback && !dryRun {
		if err := t.lowerLocalnet(a); err != nil {
			return nil, err // and the guard stays
		}
	}
	clean := true
	for _, name := range a.Backends {
		names, clearErr := t.backend(name).clear(dryRun)
		removed, clean = append(removed, names...), clean && clearErr == nil
		if !errors.Is(clearErr, iptables.ErrNotInstalled) {
			err = errors.Join(err, clearErr)
		}
	}
	if clean && !dryRun {
		err = state.Remove(appliedFile)
	}
	return removed, err
}

func (t Table) lowerLocalnet(a applied) (err error) {
	if t.SharesLocalnet() {
		return nil
	}
	for _, bridge := range a.Bridges {
		_, setErr := sysctl.EnsureIfPresent(sysctl.IPv4(bridge, "route_localnet"), "0")
		err = errors.Join(err, setErr)
	}
	return err
}

// Uninstall removes every rule and file, and names them.
func (t Table) Uninstall(dryRun bool) (removed []string, err error) {
	a, known := readApplied()
	guessed := t.guess(true)
	if !known {
		a = guessed
	}
	a.Backends = guessed.Backends
	paths := slices.DeleteFunc([]string{claimDir, appliedFile, lockFile}, func(path string) bool { return !state.Exists(path) })
	removed, err = t.clear(a, dryRun)
	for _, path := range paths {
		if removed = append(removed, path); !dryRun {
			err = errors.Join(err, os.RemoveAll(path))
		}
	}
	return removed, err
}

// Missing returns those of the entries that do not work.
func (t Table) Missing(entries []Entry) ([]Entry, error) {
	unlock, err := state.Lock(lockFile)
	if err != nil {
		return nil, err
	}
	defer unlock()
	a, known := readApplied()
	if !known {
		return entries, nil
	}
	b := t.backend(a.Backends[0])
	inKernel, err := b.entries()
	if err != nil {
		return nil, err
	}
	if missing := without(entries, inKernel); len(missing) > 0 {
		return missing, nil
	}
	if ok, err := b.holds(a, inKernel); !ok {
		return entries, err
	}
	return nil, nil
}

// Packets counts the connections to host ports on loopback, and on addresses
// other than the primary ones.
func (t Table) Packets() (loopback, other uint64, err error) {
	a, known := readApplied()
	if !known {
		return 0, 0, nil
	}
	counts, err := t.backend(a.Backends[0]).packets()
	return counts[countLoopback], counts[countOther], err
}
