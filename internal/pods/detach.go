package pods

import (
	"context"
	"errors"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
)

// Detach removes all there is of an attachment, also of one that flannel made.
// It can be repeated, and needs neither the pod's namespace nor any saved state.
func (n Network) Detach(a Attachment) error {
	op, err := n.openAnyway(context.Background())
	if err != nil {
		return err
	}
	defer op.close()
	return op.detach(a)
}

// detach frees the address last, when nothing leads to it any more. After a
// failure, what is left tells the next try where to look.
func (op *operation) detach(a Attachment) error {
	veth := a.veth()
	// A repair would otherwise take the pod for dead, and report its lease as leaked.
	defer files.Hold(recordPath(veth))()
	rec, ok := readRecord(veth)
	if !ok {
		return op.detachUnrecorded(a)
	}
	var portErr, ifbErr error
	if rec.HostPorts {
		portErr = op.ports.Remove(op.ctx, veth)
	}
	masqueradeErr := op.unmasquerade(veth, rec)
	vethErr := op.deleteLink(veth)
	if rec.Limits.FromPod.Rate > 0 {
		ifbErr = op.deleteLink(bridge.IFBName(veth))
	}
	if err := errors.Join(portErr, masqueradeErr, vethErr, ifbErr); err != nil {
		return err
	}
	if err := errors.Join(op.undelegate(a, rec), op.releaseRecorded(rec)); err != nil {
		return err
	}
	return files.Remove(recordPath(veth))
}

func (op *operation) releaseRecorded(rec record) error {
	if rec.Leases == "" {
		return nil
	}
	a := rec.attachment()
	store, err := rec.Leases.Open(op.ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	for _, address := range rec.Addresses {
		if err := op.releaseOne(store, a, address); err != nil {
			return err
		}
	}
	if rec.Leases == nodeLeases {
		// A rollback leaves this file, so that flannel passes DEL on to us.
		return leftovers.Pod(a.ContainerID).RemoveState()
	}
	return nil
}

// releaseOne frees an address that a had, unless it has gone to another pod.
func (op *operation) releaseOne(store *ipam.Store, a Attachment, address netip.Addr) error {
	owner, err := store.Owner(address)
	anothers := err == nil && owner != ipam.Owner{}
	switch {
	case owner.Is(ipam.Owner(a)):
		return store.Drop(address)
	case files.Missing(err), anothers:
		return nil
	}
	// Damaged, and possibly another pod's by now.
	_, _, err = op.audit(store, true)
	return err
}

// release frees those of a's leases that are chosen.
func release(store *ipam.Store, a Attachment, chosen func(netip.Addr) bool) error {
	leases, err := store.Leases()
	for address, owner := range leases {
		if owner.Is(ipam.Owner(a)) && chosen(address) {
			err = errors.Join(err, store.Drop(address))
		}
	}
	return err
}

func (op *operation) deleteLink(name string) error {
	l, err := op.links.LinkByName(name)
	if rtnl.IsGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	done, err := op.links.DeleteLinkDetached(l, op.nft.Descriptor())
	op.children = append(op.children, done)
	return err
}

// detachUnrecorded searches for the parts of a pod that has no sound record:
// one from before a reboot, one that flannel made, or one already deleted.
func (op *operation) detachUnrecorded(a Attachment) error {
	veth := a.veth()
	rulesErr := errors.Join(op.ports.Remove(op.ctx, veth), op.unmasquerade(veth, record{}))
	if err := errors.Join(rulesErr, op.deleteLink(veth), op.deleteLink(bridge.IFBName(veth))); err != nil {
		return err
	}
	// A runtime may leave ipRanges out of a DEL, which hides that the network
	// stands alone.
	for _, dir := range slices.Compact([]ipam.Dir{op.leases(), op.ownLeases()}) {
		if err := op.detachFrom(dir, a); err != nil {
			return err
		}
	}
	return errors.Join(op.undelegate(a, record{}), files.Remove(recordPath(veth)))
}

func (op *operation) detachFrom(dir ipam.Dir, a Attachment) error {
	leases, err := dir.Leases()
	if err != nil {
		return err
	}
	var leased, damaged, sibling bool
	for _, owner := range leases {
		leased = leased || owner.Is(ipam.Owner(a))
		damaged = damaged || owner == ipam.Owner{}
		sibling = sibling || owner.ContainerID == a.ContainerID && !owner.Is(ipam.Owner(a))
	}
	pod := leftovers.Pod(a.ContainerID)
	isFlannels := dir == nodeLeases && pod.HasState()
	if leased || isFlannels {
		s, err := op.survey(dir)
		if err != nil {
			return err
		}
		if p := s.find(a); p != nil {
			isFlannels = true
			if err := op.deleteLink(p.Name); err != nil {
				return err
			}
		} else if s.unsure && leased && isFlannels {
			return errors.New("cannot tell which veth is this pod's, so its address stays leased: try again")
		}
		if dir == nodeLeases && !sibling {
			if err := pod.Remove(op.ctx, op.links, op.nft, isFlannels); err != nil {
				return err
			}
		}
	}
	if !leased && !damaged {
		return nil
	}
	store, err := dir.Open(op.ctx)
	if err != nil {
		return err
	}
	defer store.Close()
	if err := release(store, a, func(netip.Addr) bool { return true }); err != nil || !damaged {
		return err
	}
	_, _, err = op.audit(store, true)
	return err
}
