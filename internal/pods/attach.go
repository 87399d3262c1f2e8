package pods

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/namespace"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/fence"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// maxContainerID is what fits in a link's alias beside the rest of the tag.
const maxContainerID = 200

// Attach connects a pod. When it succeeds the first packet gets through, and
// when it fails it leaves nothing of the pod.
func (n Network) Attach(req Request) (Result, error) {
	op, err := n.open(context.Background())
	if err != nil {
		return Result{}, err
	}
	defer op.close()
	if err := op.validate(req); err != nil {
		return Result{}, err
	}
	ns, err := openNetNS(req.NetNS)
	if err != nil {
		return Result{}, err
	}
	defer ns.Close()
	br, _, err := op.ensureBridge()
	if err != nil {
		return Result{}, err
	}
	if n.Standalone {
		if err := bridge.EnableForwarding(br, op.bridge); err != nil {
			return Result{}, err
		}
	}

	veth := req.veth()
	if files.Exists(recordPath(veth)) && !op.links.MayExist(veth) {
		// An earlier pod under the same ID got no DEL.
		if err := op.detach(req.Attachment); err != nil {
			return Result{}, err
		}
	}
	// The veth comes before the lease, since it is what keeps the lease alive.
	if err := bridge.CreateVeth(op.links, veth, req.IfName, ns, op.bridge.MTU); err != nil {
		return Result{}, err
	}
	op.resizePods(br)
	result, err := op.attach(req, ns, br)
	if err != nil {
		if undo := op.detach(req.Attachment); undo != nil {
			err = fmt.Errorf("%w; and undoing the ADD: %s", err, undo.Error())
		}
		if errors.Is(err, ipam.ErrExhausted) || errors.Is(err, ipam.ErrTaken) || errors.Is(err, files.ErrBusy) {
			err = kindError{err, ErrUnavailable}
		}
		return Result{}, err
	}
	return result, nil
}

func openNetNS(path string) (namespace.Pod, error) {
	ns, err := namespace.Open(path)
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

func (op *operation) validate(req Request) error {
	if len(req.ContainerID) > maxContainerID {
		return invalidf("the container ID is longer than the limit of %d bytes", maxContainerID)
	}
	if req.MAC != nil && (len(req.MAC) != 6 || req.MAC[0]&1 != 0 || slices.Max(req.MAC) == 0) {
		return invalidf("%s is not a unicast Ethernet address", req.MAC)
	}
	for i, a := range req.Addresses {
		if !slices.ContainsFunc(op.ranges, func(r ipam.Range) bool { return r.Contains(a) }) {
			return invalidf("the requested address %s is not one that pods can have behind the gateways %v", a, op.bridge.Gateways)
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
	return op.validateHostPorts(req.HostPorts)
}

// attach does all that follows the creation of the veth.
func (op *operation) attach(req Request, ns namespace.Pod, br rtnl.Link) (Result, error) {
	addresses, err := op.lease(req)
	if err != nil {
		return Result{}, err
	}
	pod := bridge.Pod{Veth: req.veth(), IfName: req.IfName, MAC: bridge.DeriveMAC(addresses[0]), Networks: op.ClusterCIDRs}
	if req.MAC != nil {
		pod.MAC = inet.MAC(req.MAC)
	}
	pod.Announce, err = op.mustAnnounce(req)
	if err != nil {
		return Result{}, err
	}
	entries := entriesFor(pod.Veth, req.HostPorts, addresses)
	rec := record{
		Network: op.Name, ContainerID: req.ContainerID, IfName: req.IfName, Namespace: req.Namespace, Name: req.Name,
		UID: req.UID, MAC: pod.MAC, NetNS: req.NetNS,
		Leases: op.leases(), Addresses: addresses, MTU: op.bridge.MTU, HostPorts: len(entries) > 0, Limits: req.Bandwidth.limits(),
	}
	admission, err := op.admit(rec)
	if err != nil {
		return Result{}, err
	}
	defer admission.Close()

	var result Result
	for i, r := range op.ranges {
		prefix := netip.PrefixFrom(addresses[i], r.Subnet.Bits())
		pod.Addresses = append(pod.Addresses, prefix)
		result.Addresses = append(result.Addresses, Address{prefix, r.Gateway})
	}
	port, routes, err := bridge.Connect(op.links, br, op.bridge, ns, pod)
	if err != nil {
		return Result{}, err
	}
	if br.MTU != port.MTU {
		links, _, err := op.listLinks()
		if err == nil {
			_, err = bridge.Fit(op.links, op.bridge, links)
		}
		if err != nil {
			return Result{}, err
		}
	}
	if err := shaping.Apply(op.links, port, rec.Limits); err != nil {
		return Result{}, err
	}
	if op.Clsact && rec.Limits == (shaping.Limits{}) {
		_ = tc.AddClsact(port.Index) // the daemon tries again, and reports a failure
	}
	if rec.HostPorts {
		if err := op.addHostPorts(entries); err != nil {
			return Result{}, err
		}
	}
	// The tag hands the port over to repairs. Hairpin comes this late so that
	// the pod does not hear its own announcement.
	if _, err := bridge.EnsurePort(op.links, br, op.bridge, port, op.tag(req.Attachment)); err != nil {
		return Result{}, err
	}

	admission.Wait()

	result.Bridge = Interface{br.Name, br.MAC[:], br.MTU}
	result.Host = Interface{port.Name, port.MAC[:], port.MTU}
	result.Pod = Interface{pod.IfName, pod.MAC[:], port.MTU}
	for _, r := range routes {
		result.Routes = append(result.Routes, Route{r.Dst, r.Gateway})
	}
	return result, nil
}

// admit writes the record, and puts the pod behind the fence before its port is plugged in.
func (op *operation) admit(rec record) (fence.Admission, error) {
	if op.Standalone {
		return fence.Admission{}, rec.write()
	}
	veth := rec.attachment().veth()
	return fence.Admit(op.nft, fence.Arrival{Veth: veth, Namespace: rec.Namespace, MAC: rec.MAC, Addresses: rec.Addresses}, rec.write)
}

// announceFlag exists once an address may have been used with another MAC than
// its next pod will have. Until then no pod can have a wrong one cached, and ADD
// is spared a broadcast, whose cost grows with the number of pods.
const announceFlag = layout.RunDir + "/announce"

func (op *operation) mustAnnounce(req Request) (bool, error) {
	switch {
	case files.Exists(announceFlag):
		return true, nil
	case req.MAC != nil || len(req.Addresses) > 0:
		return true, files.Write(announceFlag, nil, stateMode)
	}
	// In a dual-stack pod the MAC follows the IPv4 address, so the IPv6 one must
	// be new. That is certain while round robin cannot wrap.
	return len(op.ranges) > 1 && op.ranges[1].Size() < 1<<32, nil
}

// lease takes one address from each range.
func (op *operation) lease(req Request) ([]netip.Addr, error) {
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
	var addresses []netip.Addr
	for set, r := range op.ranges {
		take := func() (netip.Addr, error) {
			if i := slices.IndexFunc(req.Addresses, r.Contains); i >= 0 {
				return req.Addresses[i], store.Take(req.Addresses[i], owner)
			}
			return store.Next(set, r, owner)
		}
		a, err := take()
		if errors.Is(err, ipam.ErrExhausted) || errors.Is(err, ipam.ErrTaken) {
			_, _, auditErr := op.audit(store, true)
			// After a reboot the same container ID can come again. Its old lease
			// then looks live, because of the new veth.
			releaseErr := release(store, req.Attachment, r.Contains)
			a, err = take()
			if err != nil {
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
