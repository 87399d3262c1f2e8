package pods

import (
	"errors"
	"net/netip"
	"slices"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/state"
)

// Detach removes all there is of an attachment, also of one that flannel made.
// It can be repeated, and needs neither the pod's namespace nor any saved state.
func (n Network) Detach(a Attachment) error {
	h, err := n.openAnyway()
	if err != nil {
		return err
	}
	defer h.close()
	return h.detach(a)
}

// detach frees the address last, when nothing leads to it any more. After a
// failure, what is left tells the next try where to look.
func (h *host) detach(a Attachment) error {
	veth := a.veth()
	// Repair would otherwise take the pod for dead, and report its lease as leaked.
	defer state.Hold(recordPath(veth))()
	rec, ok := readRecord(veth)
	if !ok {
		return h.detachUnrecorded(a)
	}
	var portErr, ifbErr error
	if rec.HostPorts {
		portErr = h.ports.Remove(veth)
	}
	vethErr := h.deleteLink(veth)
	if rec.Limits.FromPod.Rate > 0 {
		ifbErr = h.deleteLink(link.IFBName(veth))
	}
	if err := errors.Join(portErr, vethErr, ifbErr); err != nil {
		return err
	}
	store, err := rec.Leases.Open()
	if err != nil {
		return err
	}
	defer store.Close()
	for _, address := range rec.Addresses {
		if err := h.releaseOne(store, a, address); err != nil {
			return err
		}
	}
	if rec.Leases == nodeLeases {
		// A rollback leaves this file, so that flannel passes DEL on to us.
		if err := flannel.Pod(a.ContainerID).RemoveState(); err != nil {
			return err
		}
	}
	return state.Remove(recordPath(veth))
}

// releaseOne frees an address that a had, unless it has gone to another pod.
func (h *host) releaseOne(store *ipam.Store, a Attachment, address netip.Addr) error {
	owner, err := store.Owner(address)
	switch {
	case owner.Is(ipam.Owner(a)):
		return store.Drop(address)
	case state.Missing(err) || err == nil && owner != (ipam.Owner{}):
		return nil
	}
	// Damaged, and possibly another pod's by now.
	_, _, err = h.audit(store, true)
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

func (h *host) deleteLink(name string) error {
	l, err := h.links.Get(name)
	if link.IsGone(err) {
		return nil
	} else if err != nil {
		return err
	}
	done, err := h.links.DeleteQuickly(l, h.nft.Descriptor())
	h.children = append(h.children, done)
	return err
}

// detachUnrecorded searches for the parts of a pod that has no sound record:
// one from before a reboot, one that flannel made, or one already deleted.
func (h *host) detachUnrecorded(a Attachment) error {
	veth := a.veth()
	if err := errors.Join(h.ports.Remove(veth), h.deleteLink(veth), h.deleteLink(link.IFBName(veth))); err != nil {
		return err
	}
	// A runtime may leave ipRanges out of a DEL, which hides that the network
	// stands alone.
	for _, dir := range slices.Compact([]ipam.Dir{h.leases(), h.ownLeases()}) {
		if err := h.detachFrom(dir, a); err != nil {
			return err
		}
	}
	return state.Remove(recordPath(veth))
}

func (h *host) detachFrom(dir ipam.Dir, a Attachment) error {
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
	pod := flannel.Pod(a.ContainerID)
	isFlannels := dir == nodeLeases && pod.HasState()
	if leased || isFlannels {
		s, err := h.survey(dir)
		if err != nil {
			return err
		}
		if p := s.find(a); p != nil {
			isFlannels = true
			if err := h.deleteLink(p.Name); err != nil {
				return err
			}
		} else if s.unsure && leased && isFlannels {
			return errors.New("cannot tell which veth is this pod's, so its address stays leased: try again")
		}
		if dir == nodeLeases && !sibling {
			if err := pod.Remove(h.links, h.nft, isFlannels); err != nil {
				return err
			}
		}
	}
	if !leased && !damaged {
		return nil
	}
	store, err := dir.Open()
	if err != nil {
		return err
	}
	defer store.Close()
	if err := release(store, a, func(netip.Addr) bool { return true }); err != nil || !damaged {
		return err
	}
	_, _, err = h.audit(store, true)
	return err
}
