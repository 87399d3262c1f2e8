package routing

import (
	"fmt"
	"slices"

	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/daemon/internal/plan"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
)

// ensureAddresses gives a tunnel the network address of each podCIDR.
func (t *Tunnels) ensureAddresses(n *plan.Network, link int) (changed bool, err error) {
	have, err := t.conn.Addresses(link)
	if err != nil {
		return false, err
	}
	// Add first: a link that loses its last IPv4 address loses its routes.
	for _, c := range n.PodCIDRs {
		want := inet.Single(c.Addr())
		if i := slices.IndexFunc(have, func(a rtnl.Address) bool { return a.Prefix == want }); i >= 0 {
			have = slices.Delete(have, i, i+1)
			continue
		}
		changed = true
		if err := t.conn.AddAddress(rtnl.Address{Prefix: want, Link: link}); err != nil {
			return changed, err
		}
		if want.Addr().Is4() {
			// Before Linux 5.14 the bridge's network address is a broadcast one,
			// and the earlier of the two entries wins. Mostly there is none.
			_ = t.conn.DeleteBroadcastRoute(want.Addr())
		}
	}
	for _, a := range have {
		if inet.IsLinkLocal6(a.Prefix.Addr()) {
			continue
		}
		changed = true
		if err := t.conn.DeleteAddress(a); err != nil {
			return changed, err
		}
	}
	return changed, nil
}

func findStandIns(conn *rtnl.Conn) ([]rtnl.Address, error) {
	addrs, err := conn.Addresses(0)
	return slices.DeleteFunc(addrs, func(a rtnl.Address) bool { return !plan.IsStandIn(a.Prefix.Addr()) }), err
}

func (r *Routes) ensureStandIn(n *plan.Network, audit bool) error {
	var want rtnl.Address
	if n.StandIn.IsValid() {
		want = rtnl.Address{Prefix: inet.Single(n.StandIn), Link: n.Uplink.Links[inet.IPv4].Index, Flags: unix.IFA_F_NOPREFIXROUTE}
	}
	if want == r.standIn && !audit {
		return nil
	}
	have, err := findStandIns(r.conn)
	if err != nil {
		return err
	}
	missing := n.StandIn.IsValid()
	for _, a := range have {
		if a.Prefix == want.Prefix && a.Link == want.Link {
			missing = false
		} else if err := r.conn.DeleteAddress(a); err != nil {
			return err
		}
	}
	if missing {
		if err := r.conn.AddAddress(want); err != nil {
			return fmt.Errorf("direct routes for IPv6 pods need IPv6 turned on for %s: %w", n.Uplink.Link().Name, err)
		}
	}
	r.standIn = want
	return nil
}
