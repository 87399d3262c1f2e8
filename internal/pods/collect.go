package pods

import (
	"context"
	"errors"
	"maps"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/ipam"
)

// reclaim frees what dead pods have left.
func (op *operation) reclaim() (survey, error) {
	if !files.Exists(string(op.leases())) && len(op.pools) == 0 {
		return survey{}, nil
	}
	store, err := op.leases().Open(op.ctx)
	if err != nil {
		return survey{}, err
	}
	defer store.Close()
	s, _, err := op.audit(store, true)
	return s, err
}

// Collect detaches everything in the network but the valid attachments, and
// carries on past errors. If valid is nil it frees only what dead pods left.
func (n Network) Collect(valid []Attachment) error {
	op, err := n.openAnyway(context.Background())
	if err != nil {
		return err
	}
	defer op.close()
	s, err := op.reclaim()
	errs := []error{err}
	if valid == nil {
		return errors.Join(err, op.detachDead())
	}

	// Several network names can share the node's leases. What has no record
	// belongs to the one that the directory is named after.
	found := map[Attachment]bool{}
	if n.leases() == n.ownLeases() {
		maps.Copy(s.leases, s.lost)
		for _, owner := range s.leases {
			found[Attachment(owner)] = owner.ContainerID != "" && !isUnknown(owner)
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
			errs = append(errs, op.detach(a))
		}
	}
	if n.Name == layout.Network && n.leases() == nodeLeases {
		for _, pod := range leftovers.Pods() {
			if !keep[Attachment{ContainerID: string(pod)}] {
				errs = append(errs, pod.Remove(op.ctx, op.links, op.nft, true))
			}
		}
	}
	if n.Delegate != nil {
		_, err := n.Delegate.Run("GC", ipam.Owner{})
		errs = append(errs, err)
	}
	return errors.Join(errs...)
}

// detachDead finds a stand-in's dead pods by their records, since they may have no lease of ours.
func (op *operation) detachDead() error {
	if !op.StandIn {
		return nil
	}
	veths, err := recordedVeths()
	for _, veth := range veths {
		if rec, _ := readRecord(veth); rec.Network == op.Name && !op.mayBeInUse(veth) {
			err = errors.Join(err, op.detach(rec.attachment()))
		}
	}
	return err
}
