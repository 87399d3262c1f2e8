package pods

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// Check compares an attachment with the request, the network's settings and
// the parts of want that are set. It returns the differences, and changes nothing.
func (n Network) Check(req Request, want Result) (faults []string, err error) {
	op, err := n.openAnyway(context.Background())
	if err != nil {
		return nil, err
	}
	defer op.close()
	ns, err := openNetNS(req.NetNS)
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	c := &checker{operation: op, req: req, want: want}
	c.port, err = op.links.LinkByName(req.veth())
	if rtnl.IsGone(err) {
		s, err := op.survey(op.leases())
		if err != nil {
			return nil, err
		}
		p := s.find(req.Attachment)
		if p == nil {
			return []string{fmt.Sprintf("the node has no veth for %s of this container (expected %s)", req.IfName, req.veth())}, nil
		}
		c.port = p.Link
	} else if err != nil {
		return nil, err
	}
	c.rec, _ = readRecord(c.port.Name)
	err = errors.Join(ns.Do(c.inside), c.onBridge(), c.masqueraded(), c.extras())
	if err == nil && n.Delegate != nil {
		_, err = n.Delegate.Run("CHECK", ipam.Owner(req.Attachment))
	}
	return c.faults, err
}

type checker struct {
	*operation
	req  Request
	want Result
	port rtnl.Link
	rec  record
	// addresses are those that the pod should have.
	addresses []netip.Addr
	faults    []string
}

func (c *checker) expect(ok bool, format string, args ...any) bool {
	if !ok {
		c.faults = append(c.faults, fmt.Sprintf(format, args...))
	}
	return ok
}

func (c *checker) inside(pod *rtnl.Conn) error {
	for _, a := range c.want.Addresses {
		c.addresses = append(c.addresses, a.Prefix.Addr())
	}
	if len(c.addresses) == 0 {
		c.addresses = c.rec.Addresses
	}
	name := c.req.IfName
	end, err := pod.LinkByName(name)
	if !c.expect(!rtnl.IsGone(err), "the pod has no interface %s", name) {
		return nil
	} else if err != nil {
		return err
	}
	c.expect(arePeers(c.port, end), "the pod's %s is not the peer of %s", name, c.port.Name)
	c.expect(end.Up, "the pod's %s is down", name)
	rightMAC := c.want.Pod.MAC == nil || bytes.Equal(end.MAC[:], c.want.Pod.MAC)
	c.expect(rightMAC, "the pod's %s has MAC %s, not %s", name, end.MAC, c.want.Pod.MAC)
	rightMTU := c.want.Pod.MTU == 0 || end.MTU == c.want.Pod.MTU || end.MTU == c.rec.MTU
	c.expect(rightMTU, "the pod's %s has MTU %d, not %d", name, end.MTU, c.want.Pod.MTU)
	c.expect(end.MTU <= c.port.MTU, "the pod's %s has MTU %d, more than the MTU %d of %s", name, end.MTU, c.port.MTU, c.port.Name)

	have, err := pod.Addresses(end.Index)
	if err != nil {
		return err
	}
	for i, a := range c.addresses {
		c.expect(slices.ContainsFunc(have, func(h rtnl.Address) bool {
			return h.Prefix.Addr() == a && (i >= len(c.want.Addresses) || h.Prefix == c.want.Addresses[i].Prefix)
		}), "the pod's %s lacks the address %s", name, a)
	}
	routes, err := pod.AllRoutes(func(r rtnl.Route) bool { return r.Gateway.IsValid() || c.StandIn })
	if err != nil {
		return err
	}
	for _, want := range c.want.Routes {
		wanted := rtnl.Route{Dst: want.To, Gateway: want.Via}
		matches := func(r rtnl.Route) bool { return r.Dst == want.To && (r.Gateway == want.Via || !want.Via.IsValid()) }
		c.expect(slices.ContainsFunc(routes, matches), "the pod lacks the %s", wanted)
	}
	return nil
}

func (c *checker) onBridge() error {
	c.expect(c.port.Up, "%s is down", c.port.Name)
	leases, name := c.leases(), c.bridge.Name
	if c.rec.Leases != "" {
		leases = c.rec.Leases
	}
	// With no range, the daemon has not said what the node should be.
	known := len(c.pools) > 0 || c.StandIn
	if tag, ok := bridge.TagOf(c.port); ok && !known {
		name = tag.Bridge
	}
	for _, a := range c.addresses {
		if c.StandIn && len(c.pools) == 0 {
			break // the leases are not ours
		}
		owner, _ := leases.Owner(a)
		c.expect(owner.Is(ipam.Owner(c.req.Attachment)), "the lease for %s in %s is missing, or is not this container's", a, leases)
		c.expect(!known || c.inRange(a), "%s is outside the node's pod ranges, whose gateways are now %v: recreate the pod",
			a, c.bridge.Gateways)
	}
	br, err := c.links.LinkByName(name)
	if !c.expect(!rtnl.IsGone(err), "the bridge %s does not exist", name) {
		return nil
	} else if err != nil {
		return err
	}
	c.expect(br.Up, "the bridge %s is down", name)
	if c.expect(c.port.Master == br.Index, "%s is not a port of the bridge %s", c.port.Name, name) && known {
		c.expect(c.port.Port.Hairpin || !c.bridge.Hairpin, "hairpin is off on %s", c.port.Name)
	}
	c.expect(br.Promiscuous || !c.bridge.Promiscuous, "the bridge %s is not promiscuous", name)
	have, err := c.links.Addresses(br.Index)
	for _, a := range c.want.Addresses {
		needed := a.Gateway.IsValid() && c.isGateway()
		c.expect(err != nil || !needed || bridge.HasAddress(have, netip.PrefixFrom(a.Gateway, a.Prefix.Bits())),
			"the bridge %s lacks the gateway address %s", name, a.Gateway)
	}
	return err
}

func (c *checker) masqueraded() error {
	if c.rec.Masquerade == "" {
		return nil
	}
	rules, err := c.masquerade.Count(c.ctx, c.rec.Masquerade, c.port.Name)
	c.expect(err != nil || rules >= len(c.rec.Addresses), "the pod's rules for ipMasq are missing")
	return err
}

// extras checks host ports and shaping.
func (c *checker) extras() error {
	limits, ifb := c.rec.Limits, bridge.IFBName(c.port.Name)
	if limits == (shaping.Limits{}) {
		limits = c.req.Bandwidth.limits()
	}
	if !bridge.IsPodName(c.port.Name) {
		// Stock flannel ignores the annotations, so only limits that are there
		// can be compared. Its host ports are portmap's.
		ifb = leftovers.Pod(c.req.ContainerID).IFB()
		if !c.links.MayExist(ifb) {
			limits.FromPod = shaping.Limit{}
		}
		if c.port.Qdisc != "tbf" {
			limits.ToPod = shaping.Limit{}
		}
	} else if err := c.hostPorts(); err != nil {
		return err
	}
	if limits == (shaping.Limits{}) {
		return nil
	}
	rates, err := tc.Rates()
	if err == nil {
		fault := limits.Fault(c.links, rates, c.port, ifb)
		c.expect(fault == "", "%s", fault)
	}
	return err
}

func (c *checker) hostPorts() error {
	entries := entriesFor(c.port.Name, c.req.HostPorts, c.addresses)
	if len(entries) == 0 && c.rec.HostPorts {
		recorded, err := hostport.Recorded()
		if err != nil {
			return err
		}
		entries = recorded[c.port.Name]
	}
	if len(entries) == 0 {
		return nil
	}
	missing, err := c.ports.Missing(c.ctx, entries)
	ports := portsOf(missing, len(c.addresses))
	c.expect(len(ports) == 0, "the rules for %d host ports are missing or damaged: %v", len(ports), ports[:min(len(ports), 10)])
	return err
}
