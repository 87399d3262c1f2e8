package pods

import (
	"errors"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
)

// audit writes the leases that running pods lack. With reclaim it also frees
// what dead pods have left. It reports whether it changed a lease.
func (op *operation) audit(store *ipam.Store, reclaim bool) (s survey, changed bool, err error) {
	s, err = op.survey(store.Dir)
	if err != nil {
		return s, false, err
	}
	if !store.Sealed && len(s.pods) > 0 {
		// Another plugin has been here, or the cursors may be lost.
		_ = files.Write(announceFlag, nil, stateMode)
	}
	// Without ranges it is not known which addresses need a lease.
	coversEveryPod := !s.unsure && len(op.pools) > 0 && store.Dir == op.leases()
	store.Sealed = store.Sealed || coversEveryPod
	var errs []error
	for a, owner := range s.lost {
		errs = append(errs, store.Restore(a, owner))
	}
	if err := errors.Join(errs...); err != nil || !reclaim {
		return s, len(s.lost) > 0, err
	}
	_, err = op.sweep(s.links)
	errs = append(errs, err)
	for _, a := range s.dead {
		// No rule may lead to an address when its next pod gets it.
		owner := s.leases[a]
		err := op.ports.Remove(op.ctx, Attachment(owner).veth())
		if err == nil {
			err = op.forgetStandIn(Attachment(owner).veth())
		}
		if pod := leftovers.Pod(owner.ContainerID); err == nil && store.Dir == nodeLeases && pod.HasState() {
			err = pod.Remove(op.ctx, op.links, op.nft, true)
		}
		if err == nil {
			err = store.Drop(a)
			delete(s.leases, a)
		}
		errs = append(errs, err)
	}
	return s, len(s.lost)+len(s.dead) > 0, errors.Join(errs...)
}

// forgetStandIn removes what sweep has left of a dead pod of this network.
func (op *operation) forgetStandIn(veth string) error {
	if !op.StandIn {
		return nil
	}
	rec, _ := readRecord(veth)
	if rec.Network != "" && rec.Network != op.Name {
		return nil
	}
	if err := op.unmasquerade(veth, rec); err != nil {
		return err
	}
	return files.Remove(recordPath(veth))
}

// sweep removes the IFB devices and records of our pods whose veth is gone. A stand-in's
// record stays for its own network, which has more to undo.
func (op *operation) sweep(links []rtnl.Link) (changed bool, err error) {
	listed := make(map[string]bool, len(links))
	for _, l := range links {
		listed[l.Name] = true
	}
	dead := func(veth string) bool {
		return !listed[veth] && !op.mayBeInUse(veth)
	}
	veths, err := recordedVeths()
	errs := []error{err}
	for _, l := range links {
		if veth, ok := bridge.VethOf(l); ok && dead(veth) && op.links.MayExist(l.Name) {
			changed, errs = true, append(errs, op.links.DeleteLink(l))
		}
	}
	for _, veth := range veths {
		if !dead(veth) {
			continue
		}
		if rec, _ := readRecord(veth); !rec.StandIn {
			errs = append(errs, files.Remove(recordPath(veth)))
		}
	}
	return changed, errors.Join(errs...)
}
