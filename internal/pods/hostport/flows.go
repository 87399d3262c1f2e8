package hostport

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/kernel/conntrack"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// A UDP client that keeps sending stays with its tracked flow, and would never meet new rules.

// claimFlows deletes the UDP flows to the entries' host ports that do not lead to their pods.
func (t Table) claimFlows(entries []Entry) error {
	return t.deleteFlows(entries, func(e Entry, server netip.AddrPort) bool { return server != e.Pod })
}

// releaseFlows deletes the UDP flows to the entries' host ports that lead to their pods.
func (t Table) releaseFlows(entries []Entry) error {
	return t.deleteFlows(entries, func(e Entry, server netip.AddrPort) bool { return server == e.Pod })
}

func (t Table) deleteFlows(entries []Entry, isStale func(e Entry, server netip.AddrPort) bool) error {
	byPort, filter := map[uint16][]Entry{}, conntrack.Filter{Protocol: unix.IPPROTO_UDP}
	for _, e := range entries {
		if e.Protocol == "udp" {
			byPort[e.Host.Port()] = append(byPort[e.Host.Port()], e)
			filter.Families = append(filter.Families, e.family())
		}
	}
	if len(byPort) == 0 {
		return nil
	}
	// One walk through the kernel's table serves any number of ports. Most pods have one.
	if len(byPort) == 1 {
		filter.Port = slices.Collect(maps.Keys(byPort))[0]
	}
	local, err := t.Links.Addresses(0)
	if err != nil {
		return err
	}
	onNode := func(a netip.Addr) bool {
		return a.IsLoopback() || slices.ContainsFunc(local, func(l rtnl.Address) bool { return l.Prefix.Addr() == a })
	}
	err = conntrack.Delete(t.NFT, filter, func(f conntrack.Flow) bool {
		to := f.Original.Destination
		return slices.ContainsFunc(byPort[to.Port()], func(e Entry) bool {
			anyOfNode := e.anyAddress() && to.Addr().Is4() == e.Host.Addr().Is4() && onNode(to.Addr())
			return (to == e.Host || anyOfNode) && isStale(e, f.Reply.Source)
		})
	})
	// A kernel without conntrack's netlink interface still gets the pod.
	if err != nil && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.EOPNOTSUPP) {
		return fmt.Errorf("clear the tracked flows of UDP host ports: %w", err)
	}
	return nil
}
