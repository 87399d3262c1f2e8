// Package ipset keeps the sets of prefixes that iptables rules match against.
package ipset

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel"
)

// Set is a set of type hash:net, which cannot hold a /0.
type Set struct {
	Name   string
	Family inet.Family
	// Timeout marks a set that rules fill, whose members are left alone.
	Timeout time.Duration
	// Size limits the number of members. Zero allows four million.
	Size    uint32
	Members []netip.Prefix
}

// Change tells what Ensure had to write.
type Change struct {
	// New means that the set had to be made.
	New            bool
	Added, Removed []netip.Prefix
}

// Supported returns an error if the kernel has no ipset.
func Supported() error {
	if _, _, err := netlink.IpsetProtocol(); err != nil {
		return fmt.Errorf("the kernel has no ipset; load the ip_set module: %w", err)
	}
	return nil
}

// Members returns what a set holds, in order. The error for a missing set is ENOENT.
func Members(name string) (members []netip.Prefix, err error) {
	set, err := netlink.IpsetList(name)
	if err != nil {
		return nil, fmt.Errorf("reading ipset %s: %w", name, err)
	}
	for _, e := range set.Entries {
		a, _ := netip.AddrFromSlice(e.IP)
		members = append(members, netip.PrefixFrom(a.Unmap(), int(e.CIDR)))
	}
	slices.SortFunc(members, netip.Prefix.Compare)
	return members, nil
}

// Ensure makes the kernel hold s, and writes only the difference.
func Ensure(s Set) (change Change, err error) {
	have, err := Members(s.Name)
	if errors.Is(err, unix.ENOENT) {
		change.New, err = true, create(s)
	}
	if err != nil || s.Timeout != 0 {
		return change, err
	}
	change.Added, change.Removed = kernel.Difference(have, slices.SortedFunc(slices.Values(s.Members), netip.Prefix.Compare))
	return change, Update(s.Name, change.Added, change.Removed)
}

func create(s Set) error {
	options := netlink.IpsetCreateOptions{Family: [2]uint8{unix.AF_INET, unix.AF_INET6}[s.Family], MaxElements: s.Size}
	if s.Size == 0 {
		options.MaxElements = 1 << 22
	}
	if s.Timeout != 0 {
		options.Timeout = new(uint32(s.Timeout.Seconds()))
	}
	if err := netlink.IpsetCreate(s.Name, "hash:net", options); err != nil {
		return fmt.Errorf("creating ipset %s: %w", s.Name, err)
	}
	return nil
}

// Update adds and then removes members, one by one and without reading the set.
func Update(name string, added, removed []netip.Prefix) error {
	if len(added)+len(removed) == 0 {
		return nil
	}
	// The library's calls share a socket only through a handle.
	h, err := netlink.NewHandle(unix.NETLINK_NETFILTER)
	if err != nil {
		return fmt.Errorf("writing ipset %s: %w", name, err)
	}
	defer h.Close()
	each := func(write func(string, *netlink.IPSetEntry) error, members []netip.Prefix) error {
		for _, p := range members {
			if err := write(name, &netlink.IPSetEntry{IP: p.Addr().AsSlice(), CIDR: uint8(p.Bits()), Replace: true}); err != nil {
				return fmt.Errorf("writing %s in ipset %s: %w", p, name, err)
			}
		}
		return nil
	}
	if err := each(h.IpsetAdd, added); err != nil {
		return err
	}
	return each(h.IpsetDel, removed)
}

// Owned returns an item for each of the sets that exists. A kernel without ipset has none.
func Owned(names ...string) (items []kernel.Item) {
	for _, name := range names {
		if _, err := Members(name); err == nil {
			items = append(items, kernel.Item{Name: "ipset " + name, Remove: func() error { return destroy(name) }})
		}
	}
	return items
}

// destroy allows for iptables-nft, whose deleted rules hold on to their sets for a moment.
func destroy(name string) error {
	err := netlink.IpsetDestroy(name)
	for tries := 50; tries > 0 && errors.Is(err, nl.IPSetError(nl.IPSET_ERR_BUSY)); tries-- {
		time.Sleep(20 * time.Millisecond)
		err = netlink.IpsetDestroy(name)
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("removing ipset %s: %w", name, err)
	}
	return nil
}
