package pods

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/layout"
	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/shaping"
)

// Repair makes the bridge, its ports, the leases, the host ports and the
// shaping what n and the running pods call for. It returns the kinds of thing
// that it changed: bridge, port, lease, hostport and shaping.
//
// It writes nothing when all is right, carries on past errors, needs only
// CAP_NET_ADMIN, and is safe beside running ADDs and DELs.
func Repair(n layout.PodSettings) (repaired []string, err error) {
	h, err := Network{PodSettings: n, Name: flannel.Network}.open()
	if err != nil {
		return nil, err
	}
	defer h.close()
	var errs []error
	note := func(kind string) func(bool, error) {
		return func(changed bool, err error) {
			if changed && !slices.Contains(repaired, kind) {
				repaired = append(repaired, kind)
			}
			errs = append(errs, err)
		}
	}

	bridge, changed, err := h.ensureBridge()
	note("bridge")(changed, err)
	// Most calls find nothing to do, and those take no lock that ADD needs.
	s, err := h.survey(nodeLeases)
	if errs = append(errs, err); err == nil {
		if bridge.Index != 0 {
			note("bridge")(h.retireBridges(s))
			note("port")(h.repairPorts(bridge, s))
			note("bridge")(h.fitBridge(s))
		}
		if len(s.lost) > 0 || n.Reclaim && len(s.dead) > 0 {
			note("lease")(h.repairLeases())
		}
		note("shaping")(h.sweep(s.links))
		note("shaping")(h.repairShaping(s))
	}
	note("hostport")(h.ports.Sync(h.portSettings()))
	if !link.HasBridgeNetfilter() {
		errs = append(errs, fmt.Errorf("%w: run modprobe br_netfilter, or Services will fail between pods of this node", ErrNoBridgeNetfilter))
	}
	return repaired, errors.Join(errs...)
}

// retireBridges deletes the bridge that served the node's ranges under another name.
func (h *host) retireBridges(s survey) (changed bool, err error) {
	for _, l := range s.links {
		if !l.IsOurBridge() || l.Name == h.bridge.Name || !h.Reclaim {
			continue
		}
		addresses, _ := h.links.Addresses(l)
		if slices.ContainsFunc(addresses, func(p netip.Prefix) bool { return slices.Contains(h.bridge.Gateways, p) }) {
			changed, err = true, errors.Join(err, h.links.Delete(l))
		}
	}
	return changed, err
}

// manages reports whether p belongs on the bridge, and is Repair's to put there.
func (h *host) manages(p *port, bridge link.Link) bool {
	mark, marked := p.Mark()
	ours := link.IsPodName(p.Name)
	switch {
	case !ours && !h.Reclaim, len(p.owner.ContainerID)+len(p.owner.IfName) > maxContainerID+15:
		return false
	case marked:
		return mark.Bridge == bridge.Name || slices.ContainsFunc(p.addresses, h.inRange) && !h.links.MayExist(mark.Bridge)
	}
	// Without a mark, one of ours is still being added.
	return !ours && (p.Master == bridge.Index || p.Master == 0)
}

func (h *host) repairPorts(bridge link.Link, s survey) (changed bool, err error) {
	var plugged bool
	for _, p := range s.pods {
		if !h.manages(p, bridge) {
			continue
		}
		fixed, portErr := h.links.EnsurePort(bridge, h.bridge, p.Link, h.mark(Attachment(p.owner)))
		// The two ends must agree, and only ADD can change the pod's.
		if rec := p.record(); portErr == nil && rec.MTU != 0 && rec.MTU != p.MTU {
			fixed, portErr = true, h.links.SetMTU(&p.Link, rec.MTU)
		}
		if link.IsGone(portErr) {
			continue
		}
		plugged, p.Master = plugged || p.Master != bridge.Index, bridge.Index
		changed, err = changed || fixed, errors.Join(err, portErr)
	}
	if plugged {
		// The bridge may be a new one, with another MAC than the pods remember.
		err = errors.Join(err, h.links.Announce(bridge))
	}
	return changed, err
}

func (h *host) fitBridge(s survey) (bool, error) {
	links := map[int]link.Link{}
	for _, l := range s.links {
		links[l.Index] = l
	}
	for _, p := range s.pods {
		links[p.Index] = p.Link // as repaired
	}
	return h.links.FitBridge(h.bridge, slices.Collect(maps.Values(links)))
}

func (h *host) repairLeases() (bool, error) {
	store, err := nodeLeases.Open()
	if err != nil {
		return false, err
	}
	defer store.Close()
	_, changed, err := h.audit(store, h.Reclaim)
	return changed, err
}

func (h *host) repairShaping(s survey) (changed bool, err error) {
	var rates shaping.Rates
	for _, p := range s.pods {
		if _, marked := p.Mark(); !marked {
			continue
		}
		rec := p.record()
		if rec.Limits == (shaping.Limits{}) {
			continue
		}
		if rates == nil {
			if rates, err = shaping.ReadRates(); err != nil {
				return false, err
			}
		}
		if rates.Fault(h.links, p.Link, link.IFBName(p.Name), rec.Limits) == "" {
			continue
		}
		// A DEL may have overtaken the survey.
		if now, getErr := h.links.Get(p.Name); getErr == nil && now.Index == p.Index {
			if applyErr := shaping.Apply(h.links, now, rec.Limits); h.links.MayExist(p.Name) {
				changed, err = true, errors.Join(err, applyErr)
			}
		}
	}
	return changed, err
}
