package pods

import (
	"errors"
	"maps"
	"strings"

	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/state"
)

// reclaim frees what dead pods have left.
func (h *host) reclaim() (survey, error) {
	if !state.Exists(string(h.leases())) && len(h.ranges) == 0 {
		return survey{}, nil
	}
	store, err := h.leases().Open()
	if err != nil {
		return survey{}, err
	}
	defer store.Close()
	s, _, err := h.audit(store, true)
	return s, err
}

// Collect detaches everything in the network but the valid attachments, and
// carries on past errors. If valid is nil it frees only what dead pods left.
func (n Network) Collect(valid []Attachment) error {
	h, err := n.openAnyway()
	if err != nil {
		return err
	}
	defer h.close()
	s, err := h.reclaim()
	errs := []error{err}
	if valid == nil {
		return err
	}

	// Several network names can share the node's leases. What has no record
	// belongs to the one that the directory is named after.
	found := map[Attachment]bool{}
	if n.leases() == n.ownLeases() {
		maps.Copy(s.leases, s.lost)
		for _, owner := range s.leases {
			found[Attachment(owner)] = owner.ContainerID != "" && !strings.HasPrefix(owner.ContainerID, unknownOwner)
		}
	}
	veths, err := recordedVeths()
	errs = append(errs, err)
	for _, veth := range veths {
		if rec, ok := readRecord(veth); ok {
			found[rec.attachment()] = rec.Network == n.Name
		}
	}
	keep := map[Attachment]bool{}
	for _, a := range valid {
		keep[a], keep[Attachment{ContainerID: a.ContainerID}] = true, true
	}
	for a, ours := range found {
		if ours && !keep[a] {
			errs = append(errs, h.detach(a))
		}
	}
	if n.Name == flannel.Network && n.leases() == nodeLeases {
		for _, pod := range flannel.Pods() {
			if !keep[Attachment{ContainerID: string(pod)}] {
				errs = append(errs, pod.Remove(h.links, h.nft, true))
			}
		}
	}
	return errors.Join(errs...)
}
