// Package firewall masquerades, guards the tunnel and has forwarded pod traffic
// accepted. Its rules live in the nftables table "k3snet" or, in iptables mode,
// in chains and ipsets of its own. Accepting is always done in iptables' own
// FORWARD chains, since an accept in one table cannot undo a drop in another.
package firewall

import (
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net/netip"
	"slices"

	"go4.org/netipx"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/pkg/config"
)

// backend is a place for a ruleset.
type backend interface {
	// write makes the kernel hold want. If last is nil it compares with the
	// kernel, otherwise it trusts last.
	write(want, last *ruleset) (written, error)
	remove(dryRun bool) ([]string, error)
	drops() (map[string]uint64, error)
	refused() []netip.Addr
}

// written tells what a write had to do.
type written struct {
	rules, sets bool
	// added and removed are the changes to the pod network, if our rules were
	// there before. What is only in added was being masqueraded until now.
	added, removed []netipx.IPRange
}

func ranges(prefixes []netip.Prefix) (out []netipx.IPRange) {
	for _, p := range prefixes {
		out = append(out, netipx.RangeOfPrefix(p))
	}
	return out
}

func (w *written) notePods(id setID, added, removed []netipx.IPRange) {
	if id.name == podsSet {
		w.added, w.removed = append(w.added, added...), append(w.removed, removed...)
	}
}

func (w *written) joined() []netipx.IPRange {
	var b netipx.IPSetBuilder
	for _, r := range w.added {
		b.AddRange(r)
	}
	for _, r := range w.removed {
		b.RemoveRange(r)
	}
	set, _ := b.IPSet() // it passes over a range that is not valid
	return set.Ranges()
}

// Firewall writes plans to the kernel. Classify, Drops and Refused may be
// called concurrently with the rest.
type Firewall struct {
	cfg      *config.Config
	mode     config.FirewallMode
	repaired func(kind string)

	nft           *nftTable
	xt            *xtables
	active, other backend

	last *ruleset
	// unsure is set while the kernel may differ from last.
	unsure bool
	// accepting is set once the FORWARD chains have been written.
	accepting bool
	swept     bool
	stale     staleFlows
	// byUplink is set if last's plan might route pods without a tunnel.
	byUplink bool
	// polled is iptables-legacy as last seen. A write forgets it: the same
	// damage, done again before the next poll, would look like no change.
	polled map[legacyTable]tableInfo
}

// New picks the mode, and fails if the host cannot do the one asked for. It
// changes nothing.
func New(cfg *config.Config, repaired func(kind string)) (*Firewall, error) {
	f := &Firewall{cfg: cfg, mode: cfg.Firewall.Mode, repaired: repaired, nft: &nftTable{}, xt: &xtables{}}
	noNFT := nftSupport()
	if f.mode == config.FirewallAuto {
		f.mode = config.FirewallNFTables
		if noNFT != nil {
			f.mode = config.FirewallIPTables
		}
	}
	if f.mode == config.FirewallNFTables {
		if noNFT != nil {
			return nil, fmt.Errorf("firewall mode nftables cannot work here: %w; load the nf_tables module, or use mode iptables", noNFT)
		}
		f.active, f.other = f.nft, f.xt
		return f, nil
	}
	if err := f.xt.choose(noNFT == nil); err != nil {
		return nil, fmt.Errorf("firewall mode iptables cannot work here: %w", errors.Join(err, noNFT))
	}
	f.active, f.other = f.xt, f.nft
	return f, nil
}

// Mode returns the mode in use, which is never auto.
func (f *Firewall) Mode() config.FirewallMode { return f.mode }

// Close releases the sockets. The rules stay.
func (f *Firewall) Close() { f.nft.disconnect() }

// Apply writes p's rules and sets. names has the tunnels' names in the kernel.
// With audit set it compares with the kernel, otherwise with what it wrote last.
func (f *Firewall) Apply(p *plan.Plan, names map[string]string, audit bool) error {
	want, last := build(f.cfg, p, names), f.last
	same := last != nil && last.sameRules(want)
	trusted := last
	if audit || f.unsure || !same {
		trusted = nil
	}
	did, err := f.active.write(want, trusted)
	if f.unsure = err != nil; err != nil {
		return err
	}
	if f.last = want; did.rules && f.active == f.xt {
		f.polled = nil
	}
	if same && (did.rules || did.sets && maps.EqualFunc(last.sets, want.sets, slices.Equal)) {
		f.repaired("firewall")
	}
	f.stale.local = p.PodCIDRs
	// The kernel itself ends a masqueraded flow that moves to another device,
	// so an orderly join through a tunnel leaves nothing stale.
	bare := p.UntunnelledRanges()
	byUplink := len(bare) > 0 || p.PrefersUplink()
	if byUplink || trusted == nil {
		f.stale.joined = append(f.stale.joined, did.joined()...)
	}
	if byUplink && !f.byUplink && last != nil {
		f.stale.joined = append(f.stale.joined, ranges(bare)...)
	}
	f.byUplink = byUplink
	f.stale.unanswered = f.stale.unanswered || did.rules && last != nil

	if !f.swept {
		// Ours stand, so the other mode's can go without a gap.
		removed, err := f.other.remove(false)
		if err != nil {
			return fmt.Errorf("removing the rules of the other firewall mode: %w", err)
		}
		if f.swept = true; len(removed) > 0 {
			slog.Info("removed the rules of the other firewall mode", "removed", removed)
		}
	}
	return nil
}

// Remove deletes all rules, chains and sets of ours, in either mode, and lists
// them.
func Remove(dryRun bool) (removed []string, err error) {
	nft := &nftTable{}
	defer nft.disconnect()
	for _, remove := range []func(bool) ([]string, error){nft.remove, (&xtables{}).remove, removeAccept} {
		some, failed := remove(dryRun)
		removed, err = append(removed, some...), errors.Join(err, failed)
	}
	return removed, err
}

// Drops returns the packets dropped since the rules were written, by kind.
func (f *Firewall) Drops() (map[string]uint64, error) { return f.active.drops() }

// Refused returns some sources whose VXLAN packets were dropped lately.
func (f *Firewall) Refused() []netip.Addr {
	addrs := f.active.refused()
	slices.SortFunc(addrs, netip.Addr.Compare)
	return addrs
}

// changes compares two sorted lists.
func changes(have, want []netip.Prefix) (added, removed []netip.Prefix) {
	for len(have) > 0 && len(want) > 0 {
		switch c := have[0].Compare(want[0]); {
		case c < 0:
			removed, have = append(removed, have[0]), have[1:]
		case c > 0:
			added, want = append(added, want[0]), want[1:]
		default:
			have, want = have[1:], want[1:]
		}
	}
	return append(added, want...), append(removed, have...)
}
