package pods

import (
	"bytes"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/hostport"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// Check compares an attachment with the request, the network's settings and
// the parts of want that are set. It returns the differences, and changes nothing.
func (n Network) Check(req Request, want Result) (faults []string, err error) {
	h, err := n.openAnyway()
	if err != nil {
		return nil, err
	}
	defer h.close()
	ns, err := openNetNS(req.NetNS)
	if err != nil {
		return nil, err
	}
	defer ns.Close()
	c := &checker{host: h, req: req, want: want}
	if c.port, err = h.links.Get(req.veth()); link.IsGone(err) {
		s, err := h.survey(h.leases())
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
	err = errors.Join(ns.Do(c.inside), c.onBridge(), c.extras())
	return c.faults, err
}

type checker struct {
	*host
	req  Request
	want Result
	port link.Link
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

func (c *checker) inside(pod *link.Conn) error {
	for _, a := range c.want.Addresses {
		c.addresses = append(c.addresses, a.Prefix.Addr())
	}
	if len(c.addresses) == 0 {
		c.addresses = c.rec.Addresses
	}
	name := c.req.IfName
	end, err := pod.Get(name)
	if !c.expect(!link.IsGone(err), "the pod has no interface %s", name) {
		return nil
	} else if err != nil {
		return err
	}
	c.expect(end.Index == c.port.Peer && end.Peer == c.port.Index, "the pod's %s is not the peer of %s", name, c.port.Name)
	c.expect(end.Up(), "the pod's %s is down", name)
	c.expect(c.want.Pod.MAC == nil || bytes.Equal(end.MAC, c.want.Pod.MAC), "the pod's %s has MAC %s, not %s", name, end.MAC, c.want.Pod.MAC)
	c.expect(c.want.Pod.MTU == 0 || end.MTU == c.want.Pod.MTU || end.MTU == c.rec.MTU, "the pod's %s has MTU %d, not %d", name, end.MTU, c.want.Pod.MTU)
	c.expect(end.MTU <= c.port.MTU, "the pod's %s has MTU %d, more than the MTU %d of %s", name, end.MTU, c.port.MTU, c.port.Name)

	have, err := pod.Addresses(end)
	if err != nil {
		return err
	}
	for i, a := range c.addresses {
		c.expect(slices.ContainsFunc(have, func(p netip.Prefix) bool {
			return p.Addr() == a && (i >= len(c.want.Addresses) || p == c.want.Addresses[i].Prefix)
		}), "the pod's %s lacks the address %s", name, a)
	}
	routes, err := pod.Routes()
	if err != nil {
		return err
	}
	for _, want := range c.want.Routes {
		c.expect(slices.ContainsFunc(routes, func(r link.Route) bool { return r.To == want.To && r.Via == want.Via }),
			"the pod lacks the route to %s via %s", want.To, want.Via)
	}
	return nil
}

func (c *checker) onBridge() error {
	c.expect(c.port.Up(), "%s is down", c.port.Name)
	leases, name := c.leases(), c.bridge.Name
	if c.rec.Leases != "" {
		leases = c.rec.Leases
	}
	// With no range, the daemon has not said what the node should be.
	known := len(c.ranges) > 0
	if mark, ok := c.port.Mark(); ok && !known {
		name = mark.Bridge
	}
	for _, a := range c.addresses {
		owner, _ := leases.Owner(a)
		c.expect(owner.Is(ipam.Owner(c.req.Attachment)), "the lease for %s in %s is missing, or is not this container's", a, leases)
		c.expect(!known || c.inRange(a), "%s is outside the node's pod ranges, whose gateways are now %v: recreate the pod", a, c.bridge.Gateways)
	}
	bridge, err := c.links.Get(name)
	if !c.expect(!link.IsGone(err), "the bridge %s does not exist", name) {
		return nil
	} else if err != nil {
		return err
	}
	c.expect(bridge.Up(), "the bridge %s is down", name)
	if c.expect(c.port.Master == bridge.Index, "%s is not a port of the bridge %s", c.port.Name, name) && known {
		c.expect(c.port.Hairpin || !c.bridge.Hairpin, "hairpin is off on %s", c.port.Name)
	}
	c.expect(bridge.Promiscuous() || !c.bridge.Promiscuous, "the bridge %s is not promiscuous", name)
	have, err := c.links.Addresses(bridge)
	for _, a := range c.want.Addresses {
		c.expect(err != nil || !a.Gateway.IsValid() || slices.Contains(have, netip.PrefixFrom(a.Gateway, a.Prefix.Bits())),
			"the bridge %s lacks the gateway address %s", name, a.Gateway)
	}
	return err
}

// extras checks host ports and shaping.
func (c *checker) extras() error {
	limits, ifb := c.rec.Limits, link.IFBName(c.port.Name)
	if limits == (shaping.Limits{}) {
		limits = c.req.Bandwidth.limits()
	}
	if !link.IsPodName(c.port.Name) {
		// Stock flannel ignores the annotations, so only limits that are there
		// can be compared. Its host ports are portmap's.
		if ifb = flannel.Pod(c.req.ContainerID).IFB(); !c.links.MayExist(ifb) {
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
	rates, err := shaping.ReadRates()
	if err == nil {
		fault := rates.Fault(c.links, c.port, ifb, limits)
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
	missing, err := c.ports.Missing(entries)
	ports := portsOf(missing, len(c.addresses))
	c.expect(len(ports) == 0, "the rules for %d host ports are missing or damaged: %v", len(ports), ports[:min(len(ports), 10)])
	return err
}
