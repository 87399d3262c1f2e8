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
func (n Network) Attach(req Request) (Attached, error) {
	op, err := n.open(context.Background())
	if err != nil {
		return Attached{}, err
	}
	defer op.close()
	if err := op.validate(req); err != nil {
		return Attached{}, err
	}
	ns, err := openNetNS(req.NetNS)
	if err != nil {
		return Attached{}, err
	}
	defer ns.Close()
	br, _, err := op.ensureBridge()
	if err != nil {
		return Attached{}, err
	}

	veth := req.veth()
	if files.Exists(recordPath(veth)) && !op.links.MayExist(veth) {
		// An earlier pod under the same ID got no DEL.
		if err := op.detach(req.Attachment); err != nil {
			return Attached{}, err
		}
	}
	// The veth comes before the lease, since it is what keeps the lease alive.
	if err := bridge.CreateVeth(op.links, veth, req.IfName, ns, op.bridge.MTU); err != nil {
		return Attached{}, err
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
		return Attached{}, err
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
	if err := op.validateAddresses(req.Addresses); err != nil {
		return err
	}
	for _, rate := range []uint64{req.Bandwidth.IngressRate, req.Bandwidth.EgressRate} {
		if rate != 0 && (rate < shaping.MinRate || rate > shaping.MaxRate) {
			return invalidf("a bandwidth of %d bit/s is not between 1k and 1P", rate)
		}
	}
	return op.validateHostPorts(req.HostPorts)
}

func (op *operation) validateAddresses(requested []netip.Addr) error {
	if op.Delegate != nil {
		return nil // it reads them itself
	}
	for i, a := range requested {
		pool := slices.IndexFunc(op.pools, func(p ipam.Pool) bool { return p.Contains(a) })
		if pool < 0 {
			return invalidf("the requested address %s is not one that pods can have behind the gateways %v", a, op.bridge.Gateways)
		}
		if slices.ContainsFunc(requested[:i], func(b netip.Addr) bool { return a != b && op.pools[pool].Contains(b) }) {
			return invalidf("the requested address %s is the second of its family: a pod gets one of each", a)
		}
	}
	return nil
}

// attach does all that follows the creation of the veth.
func (op *operation) attach(req Request, ns namespace.Pod, br rtnl.Link) (Attached, error) {
	pod, g, err := op.address(req, ns, &br)
	if err != nil {
		return Attached{}, err
	}
	rec := record{
		Network: op.Name, ContainerID: req.ContainerID, IfName: req.IfName, Namespace: req.Namespace, Name: req.Name,
		UID: req.UID, MAC: pod.MAC, NetNS: req.NetNS, Addresses: []netip.Addr{}, MTU: op.bridge.MTU, Limits: req.Bandwidth.limits(),
		StandIn: op.StandIn, Delegate: op.Delegate,
	}
	for _, a := range pod.Addresses {
		rec.Addresses = append(rec.Addresses, a.Addr())
	}
	if len(op.pools) > 0 {
		rec.Leases = op.leases()
	}
	entries := entriesFor(pod.Veth, req.HostPorts, rec.Addresses)
	rec.HostPorts = len(entries) > 0
	if rec.Masquerade, err = op.masqueradePlace(g); err != nil {
		return Attached{}, err
	}
	admission, err := op.admit(rec)
	if err != nil {
		return Attached{}, err
	}
	defer admission.Close()

	port, added, err := op.connect(&br, ns, pod, g)
	if err != nil {
		return Attached{}, err
	}
	if err := shaping.Apply(op.links, port, rec.Limits); err != nil {
		return Attached{}, err
	}
	if op.Clsact && rec.Limits == (shaping.Limits{}) {
		_ = tc.AddClsact(port.Index) // the daemon tries again, and reports a failure
	}
	if rec.HostPorts {
		if err := op.addHostPorts(entries); err != nil {
			return Attached{}, err
		}
	}
	if rec.Masquerade != "" {
		if err := op.masquerade.Add(op.ctx, rec.Masquerade, pod.Veth, pod.Addresses); err != nil {
			return Attached{}, fmt.Errorf("ipMasq: %w", err)
		}
	}
	// The tag hands the port over to repairs. Hairpin comes this late so that
	// the pod does not hear its own announcement.
	if _, err := bridge.EnsurePort(op.links, br, op.bridge, port, op.tag(req.Attachment)); err != nil {
		return Attached{}, err
	}

	admission.Wait()

	made := Attached{DNS: g.dns, Result: Result{
		Bridge:    Interface{br.Name, br.MAC[:], br.MTU},
		Host:      Interface{port.Name, port.MAC[:], port.MTU},
		Pod:       Interface{pod.IfName, pod.MAC[:], port.MTU},
		Addresses: g.addresses,
	}}
	for i, r := range pod.Routes {
		if added[i] {
			made.Routes, made.Listed = append(made.Routes, Route{r.Dst, r.Gateway}), append(made.Listed, g.routes[i])
		}
	}
	return made, nil
}

// address decides what the pod's end is to be.
func (op *operation) address(req Request, ns namespace.Pod, br *rtnl.Link) (pod bridge.Pod, g grant, err error) {
	leased := len(op.pools) > 0
	pod = bridge.Pod{Veth: req.veth(), IfName: req.IfName, Unmanaged: !leased && op.Delegate == nil}
	if req.MAC != nil {
		pod.MAC = inet.MAC(req.MAC)
	} else if !leased {
		pod.MAC = bridge.RandomMAC()
	}
	if op.Delegate != nil {
		// dhcp asks through the pod's interface, and is known by its MAC.
		if _, _, err := bridge.Connect(op.links, br, op.bridge, ns, pod); err != nil {
			return pod, g, err
		}
	}
	if g, err = op.grant(req); err != nil {
		return pod, g, err
	}
	pod.Addresses, _ = g.prefixes()
	if req.MAC == nil && leased {
		pod.MAC = bridge.DeriveMAC(pod.Addresses[0].Addr())
	}
	if pod.Routes, err = g.kernelRoutes(); err != nil {
		return pod, g, err
	}
	pod.Announce, err = op.mustAnnounce(req)
	return pod, g, err
}

// connect readies the bridge for the pod's gateways, and plugs the pod in. Its results are bridge.Connect's.
func (op *operation) connect(br *rtnl.Link, ns namespace.Pod, pod bridge.Pod, g grant) (port rtnl.Link, added []bool, err error) {
	cfg := op.bridge
	if _, cfg.Gateways = g.prefixes(); !op.isGateway() {
		cfg.Gateways = nil
	}
	if err := op.addGateways(br, cfg); err != nil {
		return port, nil, err
	}
	if op.Standalone {
		if err := bridge.EnableForwarding(*br, cfg); err != nil {
			return port, nil, err
		}
	}
	mtu := br.MTU
	port, added, err = bridge.Connect(op.links, br, cfg, ns, pod)
	if err != nil || mtu == port.MTU || cfg.Shared {
		return port, added, err
	}
	links, _, err := op.listLinks()
	if err == nil {
		_, err = bridge.Fit(op.links, cfg, links)
	}
	return port, added, err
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
	case len(op.pools) == 0, files.Exists(announceFlag):
		return true, nil
	case req.MAC != nil || len(req.Addresses) > 0:
		return true, files.Write(announceFlag, nil, stateMode)
	}
	// The MAC follows a pod's first address, so any other must be new. That is
	// certain while round robin cannot wrap.
	return slices.ContainsFunc(op.pools[1:], func(p ipam.Pool) bool { return p[0].Size() < 1<<32 }), nil
}
