package hostport

import (
	"errors"
	"slices"

	"github.com/google/nftables"

	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/pods/iptables"
	"k3snet.io/k3snet/internal/pods/state"
)

// Sync makes the kernel's rules those of the pods that are running.
func (t Table) Sync(s Settings) (changed bool, err error) {
	if claims, err := listClaims(); err != nil {
		return false, err
	} else if len(claims) == 0 && !state.Exists(appliedFile) {
		if found, err := t.NFT.Find(nftTable); found == nil {
			return false, err
		}
	}
	unlock, err := state.Lock(lockFile)
	if err != nil {
		return false, err
	}
	defer unlock()
	return t.sync(s, nil)
}

// sync brings everything in line, after claiming the added entries.
func (t Table) sync(s Settings, added []Entry) (changed bool, err error) {
	old, known := readApplied()
	if !known {
		old = t.guess(s.IPTables)
	}
	backends := map[string]backend{}
	for _, name := range allBackends {
		backends[name] = t.backend(name)
	}
	// A new pod is refused before it has a claim that could not be taken back.
	name, unusable := choose(s, old.Backends, known)
	if unusable == nil && len(added) > 0 {
		_, unusable = backends[name].entries()
	}
	if unusable != nil && len(added) > 0 {
		return false, unusable
	}
	var inKernel []Entry
	for _, name := range old.Backends {
		if b := backends[name]; b != nil {
			entries, _ := b.entries() // only a second source
			inKernel = append(inKernel, entries...)
		}
	}
	entries, changed, err := t.gather(inKernel, added)
	if err != nil {
		return changed, err
	}
	if len(entries) == 0 {
		cleared, err := t.clear(old, false)
		return changed || len(cleared) > 0, errors.Join(err, t.forgetFlows(inKernel, true))
	}

	if unusable != nil {
		return changed, unusable
	}
	now := applied{Version: version, Settings: s, Bridges: old.Bridges, Backends: []string{name}}
	if !slices.Contains(now.Bridges, t.Bridge) {
		now.Bridges = append(slices.Clone(now.Bridges), t.Bridge)
	}
	now.Backends = append(now.Backends, slices.DeleteFunc(slices.Clone(old.Backends), func(b string) bool { return b == name || backends[b] == nil })...)
	var errs []error
	if !known || !now.equal(old) {
		// A full disk must not keep the rules of running pods from coming back.
		errs = append(errs, writeJSON(appliedFile, now))
	}
	if old.Loopback && !s.Loopback {
		errs = append(errs, t.lowerLocalnet(old))
	}
	if ok, err := backends[name].holds(now, entries); err != nil {
		return changed, err
	} else if !ok {
		if err := backends[name].replace(now, entries); err != nil {
			return changed, err
		}
		changed = true
		errs = append(errs, t.forgetFlows(entries, false), t.forgetFlows(without(inKernel, entries), true))
	}
	if s.Loopback { // only now that the guard is in place
		for _, bridge := range now.Bridges {
			raised, err := sysctl.EnsureIfPresent(sysctl.IPv4(bridge, "route_localnet"), "1")
			changed, errs = changed || raised, append(errs, err)
		}
	}
	count := len(now.Backends)
	now.Backends = slices.DeleteFunc(now.Backends, func(other string) bool {
		if other == name {
			return false
		}
		cleared, err := backends[other].clear(false)
		changed = changed || len(cleared) > 0
		// What the host has no program for is left to the daemon, which has both.
		if !errors.Is(err, iptables.ErrNotInstalled) {
			errs = append(errs, err)
		}
		return err == nil
	})
	if len(now.Backends) != count {
		errs = append(errs, writeJSON(appliedFile, now))
	}
	return changed, errors.Join(errs...)
}

// gather returns the entries of all running pods. It deletes the claims of the
// dead, rewrites lost ones from inKernel, and claims the added entries.
func (t Table) gather(inKernel, added []Entry) (entries []Entry, changed bool, err error) {
	claims, err := listClaims()
	if err != nil {
		return nil, false, err
	}
	settled := map[string]bool{}
	if len(added) > 0 {
		settled[added[0].Owner] = true
	}
	for _, c := range claims {
		if theirs := c.read(); theirs != nil && !settled[c.owner] && t.Links.MayExist(c.owner) {
			settled[c.owner] = true
			entries = append(entries, theirs...)
			continue
		}
		changed = true
		if err := state.Remove(c.path()); err != nil {
			return nil, true, err
		}
	}
	lost := map[string][]Entry{}
	for _, e := range inKernel {
		if !settled[e.Owner] && !slices.Contains(lost[e.Owner], e) {
			lost[e.Owner] = append(lost[e.Owner], e)
		}
	}
	for owner, theirs := range lost {
		if _, _, clash := Clash(theirs, entries); !clash && t.Links.MayExist(owner) {
			// If this fails, the kernel still has them for the next try.
			changed = writeClaim(theirs) == nil || changed
			entries = append(entries, theirs...)
		}
	}
	if len(added) > 0 {
		if wanted, held, clash := Clash(added, entries); clash {
			return nil, changed, &ClashError{wanted, held}
		}
		if err := writeClaim(added); err != nil {
			return nil, changed, err
		}
	}
	return append(entries, added...), changed, nil
}

func without(entries, others []Entry) []Entry {
	set := make(map[Entry]bool, len(others))
	for _, e := range others {
		set[e] = true
	}
	return slices.DeleteFunc(slices.Clone(entries), func(e Entry) bool { return set[e] })
}

// guess stands in for a record that is missing or damaged. iptables is run only
// where it may have been used.
func (t Table) guess(useIPTables bool) applied {
	a := applied{Bridges: []string{t.Bridge}, Backends: []string{backendNFTables}}
	damaged := state.Exists(appliedFile)
	a.Loopback = damaged || t.hasChain(nftTable.Family, func(c *nftables.Chain) bool { return c.Table.Name == nftTable.Name && c.Name == guardChain })
	if !useIPTables && !damaged {
		return a
	}
	isOurs := func(c *nftables.Chain) bool { return isOurChain(c.Name) }
	if (iptables.HasLegacyNAT(false) || iptables.HasLegacyNAT(true)) && iptables.Legacy.Installed() {
		a.Backends = append(a.Backends, string(iptables.Legacy))
	}
	if (t.hasChain(nftables.TableFamilyIPv4, isOurs) || t.hasChain(nftables.TableFamilyIPv6, isOurs)) && iptables.NFT.Installed() {
		a.Backends = append(a.Backends, string(iptables.NFT))
	}
	return a
}

// choose picks the backend. The daemon's container has both flavours of
// iptables and the host may have one, so the recorded choice stands wherever
// it can be run.
func choose(s Settings, earlier []string, known bool) (string, error) {
	if !s.IPTables {
		return backendNFTables, nil
	}
	order := []iptables.Flavour{iptables.NFT, iptables.Legacy}
	if known && earlier[0] != backendNFTables {
		order = slices.Insert(order, 0, iptables.Flavour(earlier[0]))
	} else if iptables.HasLegacyNAT(false) || iptables.HasLegacyNAT(true) {
		slices.Reverse(order)
	}
	for _, flavour := range order {
		if slices.Contains(allBackends, string(flavour)) && flavour.Installed() {
			return string(flavour), nil
		}
	}
	return "", errors.New("host ports in firewall mode iptables need iptables-save and iptables-restore on the host: install iptables, or use firewall mode nftables")
}
