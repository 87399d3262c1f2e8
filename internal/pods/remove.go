package pods

import (
	"errors"
	"os"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/layout"
	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/nft"
	"k3snet.io/k3snet/internal/pods/state"
)

// Remove deletes all that this package made, which cuts off running pods, and
// returns a line for each thing. It needs no saved state, and carries on past
// errors. A bridge that k3snet never took on stays, with its pods and leases.
func Remove(bridge string, dryRun bool) (removed []string, err error) {
	h, err := Network{PodSettings: layout.PodSettings{Bridge: bridge}, Name: flannel.Network}.openAnyway()
	if err != nil {
		return nil, err
	}
	defer h.close()
	s, err := h.survey(nodeLeases)
	if err != nil {
		return nil, err
	}
	removed, err = h.ports.Uninstall(dryRun)
	errs := []error{err}
	remove := func(what string, do func() error) {
		if removed = append(removed, what); !dryRun {
			errs = append(errs, do())
		}
	}

	var found link.Link
	if i := slices.IndexFunc(s.links, func(l link.Link) bool { return l.Name == h.bridge.Name }); i >= 0 {
		found = s.links[i]
	}
	for _, l := range s.links {
		mark, marked := l.Mark()
		_, isIFB := l.VethOf()
		isPort := l.Kind == "veth" && (link.IsPodName(l.Name) && (marked || l.Master == 0 || l.Master == found.Index) ||
			found.IsOurBridge() && (mark.Bridge == found.Name || l.Master == found.Index && strings.HasPrefix(l.Name, "veth")))
		if isIFB || isPort {
			remove("link "+l.Name, func() error { return h.links.Delete(l) })
		}
	}
	if found.IsOurBridge() {
		remove("link "+found.Name, func() error { return h.links.Delete(found) })
	}
	dedupe := nft.DedupeTable(h.bridge.Name)
	existed, err := h.nft.Delete(dedupe, dryRun)
	if errs = append(errs, err); existed {
		removed = append(removed, "nftables table bridge "+dedupe.Name)
	}

	paths := []string{recordDir, nodeFile, announceFlag, mtuFile}
	// With no bridge at all, leases can still serve pods on one of another name.
	othersLive := slices.ContainsFunc(s.pods, func(p *port) bool { return !link.IsPodName(p.Name) })
	if found.IsOurBridge() || found.Index == 0 && !othersLive {
		paths = append(paths, string(nodeLeases))
		for _, pod := range flannel.Pods() {
			remove("what flannel made for container "+string(pod), func() error { return pod.Remove(h.links, h.nft, true) })
		}
	}
	for _, path := range paths {
		if state.Exists(path) {
			remove(path, func() error { return os.RemoveAll(path) })
		}
	}
	if !dryRun {
		_ = os.Remove(defaultDataDir) // if it is empty
	}
	return removed, errors.Join(errs...)
}
