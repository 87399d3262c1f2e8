package hostport

import (
	"context"
	"errors"
	"slices"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/sysctl"
	"k3snet.io/k3snet/internal/kernel/xt"
)

// Sync makes the kernel's rules those of the pods that are running.
func (t Table) Sync(ctx context.Context, s Settings) (changed bool, err error) {
	if used, err := t.isUsed(ctx, s); !used {
		return false, err
	}
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return false, err
	}
	defer unlock()
	return t.sync(ctx, s, nil)
}

// isUsed reports whether there is any trace of a host port. The files may have
// been removed under running pods, so without them it asks the kernel.
func (t Table) isUsed(ctx context.Context, s Settings) (bool, error) {
	claims, err := listClaims()
	if err != nil || len(claims) > 0 || files.Exists(appliedFile) {
		return err == nil, err
	}
	names, all := []string{backendNFTables}, t.backends(ctx)
	if s.IPTables {
		names = t.guess(ctx, true).Backends
	}
	for _, name := range names {
		if items, err := all[name].owned(); len(items) > 0 || err != nil {
			return err == nil, err
		}
	}
	return false, nil
}

// sync brings everything in line, after claiming the added entries.
func (t Table) sync(ctx context.Context, s Settings, added []Entry) (changed bool, err error) {
	all := t.backends(ctx)
	old, known := readApplied()
	if !known {
		old = t.guess(ctx, s.IPTables || s.Flavour != "")
	}
	chosen, unusable := t.choose(ctx, s, old)
	if len(added) > 0 {
		// A new pod is refused before it has a claim that could not be taken back.
		if unusable == nil {
			_, unusable = all[chosen].entries()
		}
		if unusable != nil {
			return false, unusable
		}
	}
	var inKernel []Entry
	for _, name := range old.Backends {
		entries, err := all[name].entries()
		// Rules that could not be read must not be replaced: they may be the only record of a pod's ports.
		mayBeOnlyRecord := !known || name == chosen
		if err != nil && mayBeOnlyRecord && !errors.Is(err, xt.ErrNotInstalled) {
			return false, err
		}
		inKernel = append(inKernel, entries...)
	}
	entries, changed, err := t.gather(inKernel, added)
	if err != nil {
		return changed, err
	}
	if len(entries) == 0 {
		cleared, err := t.clear(all, old)
		return changed || cleared, errors.Join(err, t.releaseFlows(inKernel))
	}
	if unusable != nil {
		return changed, unusable
	}

	now := old.next(s, t.Bridge, chosen)
	var errs []error
	if !known || !now.equal(old) {
		// A full disk must not keep the rules of running pods from coming back.
		errs = append(errs, files.WriteJSON(appliedFile, now))
	}
	if old.Loopback && !s.Loopback {
		errs = append(errs, t.lowerLocalnet(old))
	}
	// Where the rules are sound, only a new pod's ports have flows that went astray.
	astray := entries
	if len(added) > 0 {
		if sound, _ := all[chosen].holds(now, inKernel); sound {
			astray, _ = kernel.Difference(inKernel, entries)
		}
	}
	written, err := all[chosen].ensure(now, entries)
	if err != nil {
		return changed, err
	}
	if written {
		_, removed := kernel.Difference(inKernel, entries)
		errs = append(errs, t.claimFlows(astray), t.releaseFlows(removed))
	}
	finished, err := all.finish(now)
	return changed || written || finished, errors.Join(append(errs, err)...)
}

// finish does what must wait for a's rules: it opens loopback, which needs their
// guard, and clears the backends that were in use before.
func (all backends) finish(a applied) (changed bool, err error) {
	if a.Loopback {
		for _, bridge := range a.Bridges {
			raised, failed := sysctl.EnsureIfPresent(localnet(bridge), "1")
			changed, err = changed || raised, errors.Join(err, failed)
		}
	}
	earlier := a.Backends[1:]
	left, cleared, failed := all.clear(earlier)
	if len(left) < len(earlier) {
		a.Backends = append([]string{a.Backends[0]}, left...)
		err = errors.Join(err, files.WriteJSON(appliedFile, a))
	}
	return changed || cleared, errors.Join(err, failed)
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
		if err := files.Remove(c.path()); err != nil {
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
