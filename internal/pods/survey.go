package pods

import (
	"errors"
	"net/netip"
	"slices"
	"strings"

	link "k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/flannel"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/state"
)

// unknownOwner starts the container ID in a rebuilt lease that nothing names an
// owner for.
const unknownOwner = "k3snet-unknown-"

// A port is a pod's veth, with what the leases say about it.
type port struct {
	link.Link
	owner     ipam.Owner
	addresses []netip.Addr
	rec       *record
}

// record returns the pod's record, which is zero if it has no sound one.
func (p *port) record() record {
	if p.rec == nil {
		rec, _ := readRecord(p.Name)
		p.rec = &rec
	}
	return *p.rec
}

// A survey compares one lease directory with the kernel.
type survey struct {
	links  []link.Link
	leases map[netip.Addr]ipam.Owner
	// pods are the veths that have a lease, or ought to.
	pods []*port
	// lost holds the leases to write: missing, damaged or in the wrong name.
	lost map[netip.Addr]ipam.Owner
	// dead holds the leases that certainly have no pod.
	dead []netip.Addr
	// unsure says that some pod may have been overlooked.
	unsure bool
}

func (s survey) find(a Attachment) *port {
	for _, p := range s.pods {
		if p.owner.Is(ipam.Owner(a)) {
			return p
		}
	}
	return nil
}

func (h *host) inRange(a netip.Addr) bool {
	return slices.ContainsFunc(h.ranges, func(r ipam.Range) bool { return r.Contains(a) })
}

// survey changes nothing. Its verdicts hold only under the directory's lock.
func (h *host) survey(dir ipam.Dir) (survey, error) {
	// Leases first: a pod's veth is older than its lease, so it is in the list.
	leases, err := dir.Leases()
	if err != nil {
		return survey{}, err
	}
	links, complete, err := h.links.List()
	if err != nil {
		return survey{}, err
	}
	s := survey{links: links, leases: leases, lost: map[netip.Addr]ipam.Owner{}, unsure: !complete}
	bridgeIndex := -1
	var ports []*port
	byName, byOwner := map[string]*port{}, map[ipam.Owner]*port{}
	for _, l := range links {
		if l.Name == h.bridge.Name {
			bridgeIndex = l.Index
		} else if l.Kind == "veth" {
			p := &port{Link: l}
			ports, byName[l.Name] = append(ports, p), p
			if m, ok := l.Mark(); ok {
				p.owner = ipam.Owner{ContainerID: m.ContainerID, IfName: m.IfName}
				byOwner[p.owner] = p
			}
		}
	}
	orphans := map[netip.Addr]bool{}
	for a, owner := range leases {
		p := byOwner[owner]
		if p == nil {
			p = byName[Attachment(owner).veth()]
		}
		if p == nil {
			orphans[a] = true
			continue
		}
		p.owner, p.addresses = owner, append(p.addresses, a)
	}

	// What the names do not settle, the addresses inside the pods do.
	var unmatched bool
	for _, p := range ports {
		mark, _ := p.Mark()
		here := p.Master == bridgeIndex || mark.Bridge == h.bridge.Name
		lacksLease := len(p.addresses) == 0 || slices.ContainsFunc(h.ranges, func(r ipam.Range) bool { return !slices.ContainsFunc(p.addresses, r.Contains) })
		if (here || len(orphans) > 0 && strings.HasPrefix(p.Name, "veth")) && (lacksLease || len(orphans) > 0 && !link.IsPodName(p.Name)) {
			inside, err := h.links.FarAddresses(p.Link)
			s.unsure = s.unsure || err != nil && h.links.MayExist(p.Name)
			s.assign(p, inside, orphans, func(a netip.Addr) bool { return here && h.inRange(a) })
			// Another plugin's pod that shows no address may hold any lease: its ADD
			// may be running, or gVisor or a VM has taken the address off the link.
			unmatched = unmatched || len(inside) == 0 && p.owner.ContainerID == "" &&
				(here && !link.IsPodName(p.Name) || p.Master == 0 && link.IsBridgePluginName(p.Name))
		}
		if len(p.addresses) > 0 || here && p.owner.ContainerID != "" {
			slices.SortFunc(p.addresses, netip.Addr.Compare)
			s.pods, byOwner[p.owner] = append(s.pods, p), p
		}
	}
	for a := range orphans {
		veth := Attachment(leases[a]).veth()
		rec, recorded := readRecord(veth)
		doubt := s.unsure || unmatched || byOwner[leases[a]] != nil
		if recorded && slices.Contains(rec.Addresses, a) {
			doubt = h.links.MayExist(veth) || state.Held(recordPath(veth))
		}
		if !doubt {
			s.dead = append(s.dead, a)
		}
	}
	return s, nil
}

// assign gives a port the leases of the addresses inside its pod.
func (s *survey) assign(p *port, inside []netip.Addr, orphans map[netip.Addr]bool, needsLease func(netip.Addr) bool) {
	var held []netip.Addr
	for _, a := range inside {
		if _, leased := s.leases[a]; orphans[a] || !leased && needsLease(a) {
			held = append(held, a)
		}
	}
	if p.owner.ContainerID == "" {
		p.owner = ipam.Owner(p.record().attachment())
	}
	for _, a := range held {
		if p.owner.ContainerID == "" {
			p.owner = s.leases[a]
		}
	}
	if p.owner.ContainerID == "" && len(held) > 0 {
		p.owner = ipam.Owner{ContainerID: unknownOwner + p.Name, IfName: "eth0"}
	}
	for _, a := range held {
		delete(orphans, a)
		if p.addresses = append(p.addresses, a); s.leases[a] != p.owner {
			s.lost[a] = p.owner
		}
	}
}

// audit writes the leases that running pods lack. With reclaim it also frees
// what dead pods have left. It reports whether it changed a lease.
func (h *host) audit(store *ipam.Store, reclaim bool) (s survey, changed bool, err error) {
	if s, err = h.survey(store.Dir); err != nil {
		return s, false, err
	}
	if !store.Sealed && len(s.pods) > 0 {
		// Another plugin has been here, or the cursors may be lost.
		_ = state.Write(announceFlag, nil)
	}
	// Without ranges it is not known which addresses need a lease.
	store.Sealed = store.Sealed || !s.unsure && len(h.ranges) > 0 && store.Dir == h.leases()
	var errs []error
	for a, owner := range s.lost {
		errs = append(errs, store.Restore(a, owner))
	}
	if err := errors.Join(errs...); err != nil || !reclaim {
		return s, len(s.lost) > 0, err
	}
	_, err = h.sweep(s.links)
	errs = append(errs, err)
	for _, a := range s.dead {
		// No rule may lead to an address when its next pod gets it.
		owner := s.leases[a]
		err := h.ports.Remove(Attachment(owner).veth())
		if pod := flannel.Pod(owner.ContainerID); err == nil && store.Dir == nodeLeases && pod.HasState() {
			err = pod.Remove(h.links, h.nft, true)
		}
		if err == nil {
			err = store.Drop(a)
			delete(s.leases, a)
		}
		errs = append(errs, err)
	}
	return s, len(s.lost)+len(s.dead) > 0, errors.Join(errs...)
}

// sweep removes the IFB devices and records of our pods whose veth is gone.
func (h *host) sweep(links []link.Link) (changed bool, err error) {
	listed := make(map[string]bool, len(links))
	for _, l := range links {
		listed[l.Name] = true
	}
	dead := func(veth string) bool {
		return !listed[veth] && !state.Held(recordPath(veth)) && !h.links.MayExist(veth)
	}
	veths, err := recordedVeths()
	errs := []error{err}
	for _, l := range links {
		if veth, ok := l.VethOf(); ok && dead(veth) && h.links.MayExist(l.Name) {
			changed, errs = true, append(errs, h.links.Delete(l))
		}
	}
	for _, veth := range veths {
		if dead(veth) {
			errs = append(errs, state.Remove(recordPath(veth)))
		}
	}
	return changed, errors.Join(errs...)
}
