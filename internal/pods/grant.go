package pods

import (
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"go4.org/netipx"
	"golang.org/x/sys/unix"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
)

// A grant is what a pod gets from its network: from the leases, or from a delegate.
type grant struct {
	addresses []Address
	// routes are as a result lists them. One without a gateway takes the first of its family.
	routes []*types.Route
	dns    types.DNS
}

// grant leases a pod's addresses, and adds the gateways and routes that the network calls for.
func (op *operation) grant(req Request) (g grant, err error) {
	switch {
	case op.Delegate != nil:
		g, err = op.delegate(req)
	case len(op.pools) > 0:
		g.addresses, err = op.lease(req)
		g.routes = slices.Clone(op.Routes)
	}
	for i := range g.addresses {
		a := &g.addresses[i]
		if !a.Gateway.IsValid() && op.isGateway() {
			a.Gateway = a.Prefix.Masked().Addr().Next()
		}
		if !op.StandIn || op.IsDefaultGateway {
			g.addDefault(a.Gateway)
		}
		for _, to := range op.ClusterCIDRs {
			if to.Addr().Is4() == a.Gateway.Is4() && to != a.Prefix.Masked() {
				g.addRoute(to, a.Gateway)
			}
		}
	}
	return g, err
}

// isGateway reports whether the bridge is the pods' gateway.
func (n Network) isGateway() bool { return !n.StandIn || n.IsGateway || n.IsDefaultGateway }

func (g *grant) addRoute(to netip.Prefix, via netip.Addr) {
	g.routes = append(g.routes, &types.Route{Dst: *netipx.PrefixIPNet(to), GW: via.AsSlice()})
}

// addDefault adds a default route, unless the family has one that names a gateway.
func (g *grant) addDefault(via netip.Addr) {
	all := bridge.DefaultRoute(via)
	isDefault := func(r *types.Route) bool {
		to, _ := netipx.FromStdIPNet(&r.Dst)
		return to == all && r.GW != nil
	}
	if !slices.ContainsFunc(g.routes, isDefault) {
		g.addRoute(all, via)
	}
}

// prefixes returns the addresses with their subnets' lengths, and gateways likewise the gateways.
func (g grant) prefixes() (addresses, gateways []netip.Prefix) {
	for _, a := range g.addresses {
		addresses = append(addresses, a.Prefix)
		if gateway := netip.PrefixFrom(a.Gateway, a.Prefix.Bits()); gateway.IsValid() && !slices.Contains(gateways, gateway) {
			gateways = append(gateways, gateway)
		}
	}
	return addresses, gateways
}

// kernelRoutes spells the routes out, in their order.
func (g grant) kernelRoutes() (routes []rtnl.Route, err error) {
	var gateways inet.Pair
	for _, a := range slices.Backward(g.addresses) {
		if a.Gateway.IsValid() {
			gateways[inet.FamilyOf(a.Gateway)] = a.Gateway
		}
	}
	for _, r := range g.routes {
		to, ok := netipx.FromStdIPNet(&r.Dst)
		onLink := r.Scope != nil && *r.Scope == unix.RT_SCOPE_LINK
		switch {
		case !ok:
			return nil, invalidf("ipam: a route has no dst")
		case r.AdvMSS != 0:
			return nil, invalidf("ipam: the route to %s has advmss, which is not supported", to)
		case r.Scope != nil && *r.Scope != unix.RT_SCOPE_UNIVERSE && !onLink:
			return nil, invalidf("ipam: the route to %s has scope %d: only 0 and 253 are supported", to, *r.Scope)
		case r.Priority < 0, r.MTU < 0, r.Table != nil && *r.Table < 0:
			return nil, invalidf("ipam: the route to %s has a negative priority, mtu or table", to)
		}
		route := rtnl.Route{Dst: to.Masked(), Metric: uint32(r.Priority), MTU: uint32(r.MTU), Type: unix.RTN_UNICAST, Protocol: unix.RTPROT_BOOT}
		if route.Gateway, ok = netipx.FromStdIP(r.GW); !ok && !onLink {
			route.Gateway = gateways[inet.FamilyOf(to.Addr())]
		}
		if route.Gateway.IsUnspecified() {
			route.Gateway = netip.Addr{}
		}
		if r.Table != nil {
			route.Table = uint32(*r.Table)
		}
		routes = append(routes, route)
	}
	return routes, nil
}

func (op *operation) delegate(req Request) (grant, error) {
	result, err := op.Delegate.Add(ipam.Owner(req.Attachment))
	if err != nil {
		return grant{}, err
	}
	g := grant{routes: result.Routes, dns: result.DNS}
	for _, ip := range result.IPs {
		prefix, ok := netipx.FromStdIPNet(&ip.Address)
		gateway, _ := netipx.FromStdIP(ip.Gateway)
		if !ok || gateway.IsValid() && gateway.Is4() != prefix.Addr().Is4() {
			return grant{}, invalidf("ipam %s gave the address %s with the gateway %s", op.Delegate.Type, &ip.Address, ip.Gateway)
		}
		g.addresses = append(g.addresses, Address{prefix, gateway})
	}
	return g, nil
}

// lease takes one address from each pool.
func (op *operation) lease(req Request) ([]Address, error) {
	store, err := op.leases().Open(op.ctx)
	if err != nil {
		return nil, err
	}
	defer store.Close()
	if !store.Sealed {
		if _, _, err := op.audit(store, false); err != nil {
			return nil, err
		}
	}
	owner := ipam.Owner(req.Attachment)
	var addresses []Address
	for set, pool := range op.pools {
		take := func() (netip.Addr, error) {
			if i := slices.IndexFunc(req.Addresses, pool.Contains); i >= 0 {
				return req.Addresses[i], store.Take(req.Addresses[i], owner)
			}
			return store.Next(set, pool, owner)
		}
		a, err := take()
		if errors.Is(err, ipam.ErrExhausted) || errors.Is(err, ipam.ErrTaken) {
			_, _, auditErr := op.audit(store, true)
			// After a reboot the same container ID can come again. Its old lease
			// then looks live, because of the new veth.
			releaseErr := release(store, req.Attachment, pool.Contains)
			a, err = take()
			if err != nil {
				err = errors.Join(err, auditErr, releaseErr)
			}
		}
		if err != nil {
			return nil, err
		}
		if op.StandIn && slices.Contains(req.Addresses, a) {
			store.GoOnFrom(set, a) // as host-local does
		}
		r := pool.RangeOf(a)
		addresses = append(addresses, Address{netip.PrefixFrom(a, r.Subnet.Bits()), r.Gateway})
	}
	return addresses, nil
}
