package pods

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/shaping"
	"k3snet.io/k3snet/internal/pods/state"
)

// maxContainerID is what fits in a link's alias beside the rest of the mark.
const maxContainerID = 200

// Attach connects a pod. When it succeeds the first packet gets through, and
// when it fails it leaves nothing of the pod.
func (n Network) Attach(req Request) (Result, error) {
	h, err := n.open()
	if err != nil {
		return Result{}, err
	}
	defer h.close()
	if err := h.validate(req); err != nil {
		return Result{}, err
	}
	ns, err := openNetNS(req.NetNS)
	if err != nil {
		return Result{}, err
	}
	defer ns.Close()
	bridge, _, err := h.ensureBridge()
	if err != nil {
		return Result{}, err
	}
	if n.Standalone {
		for _, r := range h.ranges {
			if err := link.EnableForwarding(bridge, r.Gateway); err != nil {
				return Result{}, err
			}
		}
	}

	veth := req.veth()
	if state.Exists(recordPath(veth)) && !h.links.MayExist(veth) {
		// An earlier pod under the same ID got no DEL.
		if err := h.detach(req.Attachment); err != nil {
			return Result{}, err
		}
	}
	// The veth comes before the lease, since it is what keeps the lease alive.
	if err := h.links.CreateVeth(veth, req.IfName, ns, h.bridge.MTU); err != nil {
		return Result{}, err
	}
	h.resizePods(bridge)
	result, err := h.attach(req, ns, bridge)
	if err != nil {
		if undo := h.detach(req.Attachment); undo != nil {
			err = fmt.Errorf("%w; and undoing the ADD: %s", err, undo.Error())
		}
		if errors.Is(err, ipam.ErrExhausted) || errors.Is(err, ipam.ErrTaken) || errors.Is(err, state.ErrBusy) {
			err = kindError{err, ErrUnavailable}
		}
		return Result{}, err
	}
	return result, nil
}

func openNetNS(path string) (link.NetNS, error) {
	ns, err := link.OpenNetNS(path)
	if err == nil && ns.Own {
		ns.Close()
		err = fmt.Errorf("%s is the node's own network namespace", path)
	}
	if err != nil {
		return ns, kindError{err, ErrNetNS}
	}
	return ns, nil
}

func (b Bandwidth) limits() (l shaping.Limits) {
	if b.IngressRate > 0 {
		l.ToPod = shaping.Limit{Rate: b.IngressRate, Burst: b.IngressBurst}
	}
	if b.EgressRate > 0 {
		l.FromPod = shaping.Limit{Rate: b.EgressRate, Burst: b.EgressBurst}
	}
	return l
}

func (h *host) validate(req Request) error {
	if len(req.ContainerID) > maxContainerID {
		return invalidf("the container ID is longer than the limit of %d bytes", maxContainerID)
	}
	if req.MAC != nil && (len(req.MAC) != 6 || req.MAC[0]&1 != 0 || slices.Max(req.MAC) == 0) {
		return invalidf("%s is not a unicast Ethernet address", req.MAC)
	}
	for i, a := range req.Addresses {
		if !slices.ContainsFunc(h.ranges, func(r ipam.Range) bool { return r.Contains(a) }) {
			return invalidf("the requested address %s is not one that pods can have behind the gateways %v", a, h.bridge.Gateways)
		}
		if slices.ContainsFunc(req.Addresses[:i], func(b netip.Addr) bool { return a != b && a.Is4() == b.Is4() }) {
			return invalidf("the requested address %s is the second of its family: a pod gets one of each", a)
		}
	}
	for _, rate := range []uint64{req.Bandwidth.IngressRate, req.Bandwidth.EgressRate} {
		if rate != 0 && (rate < shaping.MinRate || rate > shaping.MaxRate) {
			return invalidf("a bandwidth of %d bit/s is not between 1k and 1P", rate)
		}
	}
	return h.validateHostPorts(req.HostPorts)
}

// attach does all that follows the creation of the veth.
func (h *host) attach(req Request, ns link.NetNS, bridge link.Link) (Result, error) {
	addresses, err := h.lease(req)
	if err != nil {
		return Result{}, err
	}
	pod := link.Pod{Veth: req.veth(), IfName: req.IfName, MAC: req.MAC}
	if pod.Announce, err = h.mustAnnounce(req); err != nil {
		return Result{}, err
	}
	if pod.MAC == nil {
		pod.MAC = link.DeriveMAC(addresses[0])
	}
	entries := entriesFor(pod.Veth, req.HostPorts, addresses)
	rec := record{Network: h.Name, ContainerID: req.ContainerID, IfName: req.IfName, Namespace: req.Namespace, Name: req.Name,
		NetNS: req.NetNS, Leases: h.leases(), Addresses: addresses, MTU: h.bridge.MTU, HostPorts: len(entries) > 0, Limits: req.Bandwidth.limits()}
	if err := rec.write(); err != nil {
		return Result{}, err
	}

	var result Result
	for i, r := range h.ranges {
		prefix := netip.PrefixFrom(addresses[i], r.Subnet.Bits())
		pod.Addresses = append(pod.Addresses, prefix)
		result.Addresses = append(result.Addresses, Address{prefix, r.Gateway})
	}
	port, defaults, err := h.links.Connect(bridge, h.bridge, ns, pod)
	if err != nil {
		return Result{}, err
	}
	if bridge.MTU != port.MTU {
		links, _, err := h.links.List()
		if err == nil {
			_, err = h.links.FitBridge(h.bridge, links)
		}
		if err != nil {
			return Result{}, err
		}
	}
	if err := shaping.Apply(h.links, port, rec.Limits); err != nil {
		return Result{}, err
	}
	if rec.HostPorts {
		if err := h.addHostPorts(entries); err != nil {
			return Result{}, err
		}
	}
	// The mark hands the port over to Repair. Hairpin comes this late so that
	// the pod does not hear its own announcement.
	if _, err := h.links.EnsurePort(bridge, h.bridge, port, h.mark(req.Attachment)); err != nil {
		return Result{}, err
	}

	result.Bridge = Interface{bridge.Name, bridge.MAC, bridge.MTU}
	result.Host = Interface{port.Name, port.MAC, port.MTU}
	result.Pod = Interface{pod.IfName, pod.MAC, port.MTU}
	for _, gateway := range defaults {
		result.Routes = append(result.Routes, Route{link.DefaultRoute(gateway), gateway})
	}
	return result, nil
}

// announceFlag exists once an address may have been used with another MAC than
// its next pod will have. Until then no pod can have a wrong one cached, and ADD
// is spared a broadcast, whose cost grows with the number of pods.
const announceFlag = state.Dir + "/announce"

func (h *host) mustAnnounce(req Request) (bool, error) {
	switch {
	case state.Exists(announceFlag):
		return true, nil
	case req.MAC != nil || len(req.Addresses) > 0:
		return true, state.Write(announceFlag, nil)
	}
	// In a dual-stack pod the MAC follows the IPv4 address, so the IPv6 one must
	// be new. That is certain while round robin cannot wrap.
	return len(h.ranges) > 1 && h.ranges[1].Size() < 1<<32, nil
}

// lease takes one address from each range.
func (h *host) lease(req Request) ([]netip.Addr, error) {
	store, err := h.leases().Open()
	if err != nil {
		return nil, err
	}
	defer store.Close()
	if !store.Sealed {
		if _, _, err := h.audit(store, false); err != nil {
			return nil, err
		}
	}
	owner := ipam.Owner(req.Attachment)
	var addresses []netip.Addr
	for set, r := range h.ranges {
		take := func() (netip.Addr, error) {
			if i := slices.IndexFunc(req.Addresses, r.Contains); i >= 0 {
				return req.Addresses[i], store.Take(req.Addresses[i], owner)
			}
			return store.Next(set, r, owner)
		}
		a, err := take()
		if errors.Is(err, ipam.ErrExhausted) || errors.Is(err, ipam.ErrTaken) {
			_, _, auditErr := h.audit(store, true)
			// After a reboot the same container ID can come again. Its old lease
			// then looks live, because of the new veth.
			releaseErr := release(store, req.Attachment, r.Contains)
			if a, err = take(); err != nil {
				err = errors.Join(err, auditErr, releaseErr)
			}
		}
		if err != nil {
			return nil, err
		}
		addresses = append(addresses, a)
	}
	return addresses, nil
}

// SetLoopback raises or lowers lo in a pod, as the loopback plugin does.
func SetLoopback(netns string, up bool) error {
	return inPod(netns, func(c *link.Conn) error { return c.SetLoopback(up) })
}

// Loopback reports whether lo is up in a pod, and its addresses.
func Loopback(netns string) (up bool, addresses []netip.Prefix, err error) {
	err = inPod(netns, func(c *link.Conn) error {
		lo, err := c.Get("lo")
		if err == nil {
			up = lo.Up()
			addresses, err = c.Addresses(lo)
		}
		return err
	})
	return up, addresses, err
}

func inPod(netns string, f func(*link.Conn) error) error {
	ns, err := openNetNS(netns)
	if err != nil {
		return err
	}
	defer ns.Close()
	return ns.Do(f)
}
