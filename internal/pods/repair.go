package pods

import (
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/kernel/tc"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// The repairs write nothing when all is right, carry on past errors, need only
// CAP_NET_ADMIN, and are safe beside running ADDs and DELs. There are three, so
// that a lock which someone holds stops only the one that needs it.

// LinkRepair is the outcome of RepairLinks.
type LinkRepair struct {
	// Repaired holds the kinds of thing that were changed: bridge, port and shaping.
	Repaired []string
	// BridgeServes says that the bridge is up, with its gateways.
	BridgeServes bool
	// LeasesOff says that RepairLeases has work.
	LeasesOff bool
}

// RepairLinks makes the bridge, its ports and the shaping what the settings and
// the running pods call for. It takes no file lock.
func RepairLinks(ctx context.Context, settings layout.PodSettings) (r LinkRepair, err error) {
	op, err := nodeNetwork(settings).open(ctx)
	if err != nil {
		return r, err
	}
	defer op.close()
	var errs []error
	note := func(kind string) func(bool, error) {
		return func(changed bool, err error) {
			if changed && !slices.Contains(r.Repaired, kind) {
				r.Repaired = append(r.Repaired, kind)
			}
			errs = append(errs, err)
		}
	}

	br, changed, err := op.ensureBridge()
	note("bridge")(changed, err)
	r.BridgeServes = err == nil || bridge.Serves(op.links, op.bridge)
	s, err := op.survey(nodeLeases)
	if err != nil {
		return r, errors.Join(append(errs, err)...)
	}
	if br.Index != 0 {
		note("bridge")(op.retireBridges(s))
		note("port")(op.repairPorts(br, s))
		note("bridge")(op.fitBridge(s))
	}
	willReclaim := settings.Reclaim && len(s.dead) > 0
	r.LeasesOff = len(s.lost) > 0 || willReclaim
	// RepairLeases sweeps as well, after it has used the dead pods' records as evidence.
	if !willReclaim {
		note("shaping")(op.sweep(s.links))
	}
	note("shaping")(op.repairShaping(s))
	return r, errors.Join(errs...)
}

// RepairLeases writes the leases that running pods lack, and frees those of dead
// pods if the settings allow. It takes the lock that ADD needs, so call it only
// when RepairLinks has found work for it.
func RepairLeases(ctx context.Context, settings layout.PodSettings) (changed bool, err error) {
	op, err := nodeNetwork(settings).open(ctx)
	if err != nil {
		return false, err
	}
	defer op.close()
	store, err := nodeLeases.Open(ctx)
	if err != nil {
		return false, err
	}
	defer store.Close()
	_, changed, err = op.audit(store, settings.Reclaim)
	return changed, err
}

// RepairHostPorts makes the host ports' rules what the running pods call for.
func RepairHostPorts(ctx context.Context, settings layout.PodSettings) (changed bool, err error) {
	op, err := nodeNetwork(settings).open(ctx)
	if err != nil {
		return false, err
	}
	defer op.close()
	return op.ports.Sync(op.ctx, op.portSettings())
}

// HasBridgeNetfilter reports whether the br_netfilter module is loaded. Without
// it, Services fail between pods of one node.
func HasBridgeNetfilter() bool { return bridge.HasNetfilter() }

// retireBridges deletes the bridge that served the node's ranges under another name.
// While another plugin starts the pods, it must be empty.
func (op *operation) retireBridges(s survey) (changed bool, err error) {
	for _, l := range s.links {
		if !bridge.IsOurs(l) || l.Name == op.bridge.Name {
			continue
		}
		if !op.Reclaim && slices.ContainsFunc(s.links, func(port rtnl.Link) bool { return port.Master == l.Index }) {
			continue
		}
		addresses, _ := op.links.Addresses(l.Index)
		if slices.ContainsFunc(op.bridge.Gateways, func(gateway netip.Prefix) bool { return bridge.HasAddress(addresses, gateway) }) {
			changed, err = true, errors.Join(err, op.links.DeleteLink(l))
		}
	}
	return changed, err
}

// manages reports whether p belongs on the bridge, and is a repair's to put there.
func (op *operation) manages(p *port, br rtnl.Link) bool {
	tag, tagged := bridge.TagOf(p.Link)
	namedByUs := bridge.IsPodName(p.Name)
	fitsInTag := len(p.owner.ContainerID)+len(p.owner.IfName) <= maxContainerID+maxLinkName
	switch {
	case !namedByUs && !op.Reclaim, !fitsInTag:
		return false
	case tagged:
		return tag.Bridge == br.Name || slices.ContainsFunc(p.addresses, op.inRange) && !op.links.MayExist(tag.Bridge)
	}
	// Without a tag, one of ours is still being added.
	return !namedByUs && (p.Master == br.Index || p.Master == 0)
}

func (op *operation) repairPorts(br rtnl.Link, s survey) (changed bool, err error) {
	var plugged bool
	for _, p := range s.pods {
		if !op.manages(p, br) {
			continue
		}
		fixed, portErr := bridge.EnsurePort(op.links, br, op.bridge, p.Link, op.tag(Attachment(p.owner)))
		// The two ends must agree, and only ADD can change the pod's.
		if rec := p.record(); portErr == nil && rec.MTU != 0 && rec.MTU != p.MTU {
			p.MTU = rec.MTU
			fixed, portErr = true, op.links.SetLink(p.Link, rtnl.MTU(rec.MTU))
		}
		if rtnl.IsGone(portErr) {
			continue
		}
		plugged, p.Master = plugged || p.Master != br.Index, br.Index
		changed, err = changed || fixed, errors.Join(err, portErr)
	}
	if plugged {
		// The bridge may be a new one, with another MAC than the pods remember.
		err = errors.Join(err, bridge.Announce(op.links, br))
	}
	return changed, err
}

func (op *operation) fitBridge(s survey) (bool, error) {
	links := map[int]rtnl.Link{}
	for _, l := range s.links {
		links[l.Index] = l
	}
	for _, p := range s.pods {
		links[p.Index] = p.Link // as repaired
	}
	return bridge.Fit(op.links, op.bridge, slices.Collect(maps.Values(links)))
}

func (op *operation) repairShaping(s survey) (changed bool, err error) {
	var rates map[int]uint64
	for _, p := range s.pods {
		if _, tagged := bridge.TagOf(p.Link); !tagged {
			continue
		}
		rec := p.record()
		if rec.Limits == (shaping.Limits{}) {
			continue
		}
		if rates == nil {
			rates, err = tc.Rates()
			if err != nil {
				return false, err
			}
		}
		if rec.Limits.Fault(op.links, rates, p.Link, bridge.IFBName(p.Name)) == "" {
			continue
		}
		// A DEL may have overtaken the survey.
		if now, getErr := op.links.LinkByName(p.Name); getErr == nil && now.Index == p.Index {
			if applyErr := shaping.Apply(op.links, now, rec.Limits); op.links.MayExist(p.Name) {
				changed, err = true, errors.Join(err, applyErr)
			}
		}
	}
	return changed, err
}
