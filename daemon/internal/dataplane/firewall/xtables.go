package firewall

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/underlay"
	"k3snet.io/k3snet/internal/inet"
)

// The drops sit in raw and mangle, where no ACCEPT in filter can skip them.
var xtChains = [hooks]ownChain{
	prerouting: {table: "raw", parent: "PREROUTING", name: "K3SNET-PREROUTING"},
	output:     {table: "raw", parent: "OUTPUT", name: "K3SNET-OUTPUT"},
	input:      {table: "mangle", parent: "INPUT", name: "K3SNET-INPUT"},
	forward:    {table: "mangle", parent: "FORWARD", name: "K3SNET-MARK"},
	egress:     {table: "mangle", parent: "POSTROUTING", name: "K3SNET-EGRESS"},
	nat:        {table: "nat", parent: "POSTROUTING", name: "K3SNET-POSTROUTING", last: true},
}

func ipsetName(id setID) string { return "k3snet-" + id.String() }

// xtables keeps a ruleset in iptables chains and ipsets.
type xtables struct {
	flavour flavour
}

// choose follows the kubelet's flavour, so that the order of rules means
// something.
func (x *xtables) choose(haveNFT bool) error {
	_, hinted, _ := tool{legacy, inet.IPv4}.list("mangle", "KUBE-IPTABLES-HINT")
	x.flavour = nft
	if _, err := (tool{nft, inet.IPv4}).find(); hinted || !haveNFT || err != nil {
		x.flavour = legacy
	}
	if _, err := (tool{x.flavour, inet.IPv4}).find(); err != nil {
		return err
	}
	if _, _, err := netlink.IpsetProtocol(); err != nil {
		return fmt.Errorf("the kernel has no ipset; load the ip_set module: %w", err)
	}
	return nil
}

func (x *xtables) write(want, last *ruleset) (did written, err error) {
	// The library's ipset calls share a socket only through a handle.
	h, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
	if err != nil {
		return did, err
	}
	defer h.Close()
	for _, id := range want.setIDs() {
		if err := writeIPSet(h, id, want, last, &did); err != nil {
			return did, fmt.Errorf("writing ipset %s: %w", ipsetName(id), err)
		}
	}
	if last != nil {
		return did, nil
	}
	var obsolete []func() ([]string, error)
	for _, t := range tools {
		for h, c := range xtChains {
			var rules []xtRule
			for _, r := range want.chains[h] {
				if r.family == t.family && t.flavour == x.flavour {
					rules = append(rules, xtRule{r.arguments(), r.comment()})
				}
			}
			if len(rules) == 0 {
				obsolete = append(obsolete, func() ([]string, error) { return t.remove(c, false) })
				continue
			}
			changed, err := t.ensure(c, rules)
			if err != nil {
				return did, fmt.Errorf("writing chain %s: %w", c.name, err)
			}
			did.rules = did.rules || changed
		}
	}
	for _, remove := range obsolete {
		if _, err := remove(); err != nil {
			return did, err
		}
	}
	_, err = removeIPSets(want.setIDs(), false)
	return did, err
}

func readIPSet(id setID) (prefixes []netip.Prefix, err error) {
	set, err := netlink.IpsetList(ipsetName(id))
	if err != nil {
		return nil, err
	}
	for _, e := range set.Entries {
		prefixes = append(prefixes, netip.PrefixFrom(underlay.Addr(e.IP), int(e.CIDR)))
	}
	slices.SortFunc(prefixes, netip.Prefix.Compare)
	return prefixes, nil
}

func writeIPSet(h *netlink.Handle, id setID, want, last *ruleset, did *written) (err error) {
	var have []netip.Prefix
	fresh := false
	if last != nil {
		have = last.sets[id]
	} else if have, err = readIPSet(id); errors.Is(err, unix.ENOENT) {
		options := netlink.IpsetCreateOptions{Family: [2]uint8{unix.AF_INET, unix.AF_INET6}[id.family], MaxElements: 1 << 22}
		if id.name == refusedSet {
			options.MaxElements, options.Timeout = refusedSize, new(uint32(refusedSeconds))
		}
		fresh, err = true, h.IpsetCreate(ipsetName(id), "hash:net", options)
	}
	if err != nil || id.name == refusedSet {
		return err
	}
	added, removed := changes(have, want.sets[id])
	entry := func(p netip.Prefix) *netlink.IPSetEntry {
		return &netlink.IPSetEntry{IP: p.Addr().AsSlice(), CIDR: uint8(p.Bits()), Replace: true}
	}
	for _, p := range added {
		if err := h.IpsetAdd(ipsetName(id), entry(p)); err != nil {
			return err
		}
	}
	for _, p := range removed {
		if err := h.IpsetDel(ipsetName(id), entry(p)); err != nil {
			return err
		}
	}
	did.sets = did.sets || last == nil && len(added)+len(removed) > 0
	if !fresh {
		did.notePods(id, ranges(added), ranges(removed))
	}
	return nil
}

func removeIPSets(keep []setID, dryRun bool) (removed []string, err error) {
	for _, id := range (&ruleset{families: inet.Families[:]}).setIDs() {
		if slices.Contains(keep, id) {
			continue
		}
		if _, missing := readIPSet(id); missing != nil {
			continue
		}
		removed = append(removed, "ipset "+ipsetName(id))
		if !dryRun {
			err = errors.Join(err, destroyIPSet(id))
		}
	}
	return removed, err
}

// destroyIPSet allows for iptables-nft, whose deleted rules hold on to their
// sets for a moment.
func destroyIPSet(id setID) (err error) {
	for range 50 {
		if err = netlink.IpsetDestroy(ipsetName(id)); err == nil {
			return nil
		}
		time.Sleep(20 * time.Millisecond)
	}
	return fmt.Errorf("removing ipset %s: %w", ipsetName(id), err)
}

func (*xtables) remove(dryRun bool) (removed []string, err error) {
	// The sets come first and go last, so without them there are no chains.
	if sets, _ := removeIPSets(nil, true); len(sets) == 0 {
		return nil, nil
	}
	for _, t := range tools {
		for _, c := range xtChains {
			some, err := t.remove(c, dryRun)
			if removed = append(removed, some...); err != nil {
				return removed, err
			}
		}
	}
	sets, err := removeIPSets(nil, dryRun)
	return append(removed, sets...), err
}

var packetCount = regexp.MustCompile(` -c ([0-9]+) [0-9]+`)

func (x *xtables) drops() (map[string]uint64, error) {
	counts := map[string]uint64{}
	for _, f := range inet.Families {
		for _, h := range []hook{prerouting, input, forward, egress} {
			rules, _, err := tool{x.flavour, f}.list(xtChains[h].table, xtChains[h].name, "-v")
			if err != nil {
				return nil, err
			}
			for _, rule := range rules {
				if m := packetCount.FindStringSubmatch(rule); m != nil && countedAs(rule) != "" {
					n, _ := strconv.ParseUint(m[1], 10, 64)
					counts[countedAs(rule)] += n
				}
			}
		}
	}
	return counts, nil
}

func (*xtables) refused() (addrs []netip.Addr) {
	for _, f := range inet.Families {
		// The set of a family that is not in use does not exist.
		prefixes, _ := readIPSet(setID{refusedSet, f})
		for _, p := range prefixes {
			addrs = append(addrs, p.Addr())
		}
	}
	return addrs
}
