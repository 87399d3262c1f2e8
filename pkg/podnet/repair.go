package podnet

import (
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/pkg/podnet/internal/flannel"
	"k3snet.io/k3snet/pkg/podnet/internal/link"
	"k3snet.io/k3snet/pkg/podnet/internal/shaping"
)

// Repair makes the bridge, its ports, the leases, the host ports and the
// shaping what n and the running pods call for. It returns the kinds of thing
// that it changed: bridge, port, lease, hostport and shaping.
//
// It writes nothing when all is right, carries on past errors, needs only
// CAP_NET_ADMIN, and is safe beside running ADDs and DELs.
func Repair(n Node) (repaired []string, err error) {
	h, err := Network{Node: n, Name: flannel.Network}.open()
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
			plugged, changed, err := h.repairPorts(bridge, s)
			note("port")(changed, err)
			note("bridge")(h.fitBridge(bridge, s, plugged))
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

// repairPorts returns the ports that it had to plug in.
func (h *host) repairPorts(bridge link.Link, s survey) (plugged []link.Link, changed bool, err error) {
	for _, p := range s.pods {
		mark, marked := p.Mark()
		if link.IsPodName(p.Name) {
			// Without a mark, its ADD is still running.
			if !marked || mark.Bridge != bridge.Name {
				continue
			}
		} else if !h.Reclaim || marked && mark.Bridge != bridge.Name || !marked && p.Master != bridge.Index && p.Master != 0 {
			continue
		}
		if len(p.owner.ContainerID)+len(p.owner.IfName) > maxContainerID+15 {
			continue
		}
		fixed, portErr := h.links.EnsurePort(bridge, h.bridge, p.Link, h.mark(Attachment(p.owner)))
		if link.IsGone(portErr) {
			continue
		}
		if p.Master != bridge.Index {
			plugged = append(plugged, p.Link)
		}
		changed, err = changed || fixed, errors.Join(err, portErr)
	}
	if len(plugged) > 0 {
		// The bridge may be a new one, with another MAC than the pods remember.
		err = errors.Join(err, h.links.Announce(bridge))
	}
	return plugged, changed, err
}

func (h *host) fitBridge(bridge link.Link, s survey, ports []link.Link) (bool, error) {
	for _, l := range s.links {
		if l.Master == bridge.Index {
			ports = append(ports, l)
		} else if l.Index == bridge.Index {
			bridge = l
		}
	}
	return h.links.FitBridge(bridge, h.bridge, ports)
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
		rec, _ := readRecord(p.Name)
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
