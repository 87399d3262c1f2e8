package pods

import (
	"net/netip"
	"slices"
	"strings"

	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
)

// unknownOwner starts the container ID in a rebuilt lease that nothing names an
// owner for.
const unknownOwner = "k3snet-unknown-"

// A port is a pod's veth, with what the leases say about it.
type port struct {
	rtnl.Link
	owner     ipam.Owner
	addresses []netip.Addr
	rec       *record
}

func (p *port) hasOwner() bool { return p.owner.ContainerID != "" }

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
	links  []rtnl.Link
	leases map[netip.Addr]ipam.Owner
	// pods are the veths that have a lease, or ought to.
	pods []*port
	// lost holds the leases to write: missing, damaged or in the wrong name.
	lost map[netip.Addr]ipam.Owner
	// dead holds the leases that certainly have no pod.
	dead []netip.Addr
	// unsure says that some pod may have been overlooked.
	unsure bool
	// hasSilentPod says that another plugin's pod shows no address, and so may hold
	// any lease: its ADD may be running, or gVisor or a VM has taken the address.
	hasSilentPod bool
}

func (s survey) find(a Attachment) *port {
	for _, p := range s.pods {
		if p.owner.Is(ipam.Owner(a)) {
			return p
		}
	}
	return nil
}

// isUnknown reports whether a lease was rebuilt without its owner's name.
func isUnknown(owner ipam.Owner) bool { return strings.HasPrefix(owner.ContainerID, unknownOwner) }

// mayBeInUse is false only if a veth of ours is gone, and no DEL is still cleaning up after it.
func (op *operation) mayBeInUse(veth string) bool {
	return op.links.MayExist(veth) || files.Held(recordPath(veth))
}

// survey changes nothing. Its verdicts hold only under the directory's lock.
func (op *operation) survey(dir ipam.Dir) (survey, error) {
	// Leases first: a pod's veth is older than its lease, so it is in the list.
	leases, err := dir.Leases()
	if err != nil {
		return survey{}, err
	}
	links, complete, err := op.listLinks()
	if err != nil {
		return survey{}, err
	}
	s := survey{links: links, leases: leases, lost: map[netip.Addr]ipam.Owner{}, unsure: !complete}
	m := matcher{op: op, survey: &s, bridgeIndex: -1, byOwner: map[ipam.Owner]*port{}, orphans: map[netip.Addr]bool{}}
	for _, p := range m.matchByName() {
		m.matchByAddress(p)
	}
	for a := range m.orphans {
		if !m.mayHavePod(a) {
			s.dead = append(s.dead, a)
		}
	}
	return s, nil
}

// A matcher fills in a survey, by pairing leases with veths.
type matcher struct {
	*survey
	op          *operation
	bridgeIndex int
	byOwner     map[ipam.Owner]*port
	// orphans are the leases that no veth has been found for so far.
	orphans map[netip.Addr]bool
}

// matchByName gives each lease to the veth that its owner's tag or name is on. It returns all veths.
func (m *matcher) matchByName() (ports []*port) {
	byName := map[string]*port{}
	for _, l := range m.links {
		switch {
		case l.Name == m.op.bridge.Name:
			m.bridgeIndex = l.Index
		case l.Kind == "veth":
			p := &port{Link: l}
			ports, byName[l.Name] = append(ports, p), p
			if tag, ok := bridge.TagOf(l); ok {
				p.owner = ipam.Owner{ContainerID: tag.ContainerID, IfName: tag.IfName}
				m.byOwner[p.owner] = p
			}
		}
	}
	for a, owner := range m.leases {
		p := m.byOwner[owner]
		if p == nil {
			p = byName[Attachment(owner).veth()]
		}
		if p == nil {
			m.orphans[a] = true
			continue
		}
		p.owner, p.addresses = owner, append(p.addresses, a)
	}
	return ports
}

// matchByAddress looks into a pod where names have not settled its leases, and
// counts p among the pods if it is one.
func (m *matcher) matchByAddress(p *port) {
	tag, _ := bridge.TagOf(p.Link)
	onBridge := p.Master == m.bridgeIndex || tag.Bridge == m.op.bridge.Name
	namedByUs := bridge.IsPodName(p.Name)
	hasOrphans := len(m.orphans) > 0

	mayBePod := onBridge || hasOrphans && bridge.HasVethPrefix(p.Name)
	mayHoldOrphan := hasOrphans && !namedByUs
	if mayBePod && (m.lacksLease(p) || mayHoldOrphan) {
		inside, err := bridge.PodAddresses(m.op.links, p.Link)
		if err != nil && m.op.links.MayExist(p.Name) {
			m.unsure = true
		}
		m.assign(p, inside, onBridge)
		beingAdded := p.Master == 0 && bridge.IsBridgePluginName(p.Name)
		otherPlugins := onBridge && !namedByUs || beingAdded
		if otherPlugins && len(inside) == 0 && !p.hasOwner() {
			m.hasSilentPod = true
		}
	}
	if len(p.addresses) > 0 || onBridge && p.hasOwner() {
		slices.SortFunc(p.addresses, netip.Addr.Compare)
		m.pods, m.byOwner[p.owner] = append(m.pods, p), p
	}
}

func (m *matcher) lacksLease(p *port) bool {
	lacks := func(pool ipam.Pool) bool { return !slices.ContainsFunc(p.addresses, pool.Contains) }
	return len(p.addresses) == 0 || slices.ContainsFunc(m.op.pools, lacks)
}

// assign gives a port the leases of the addresses inside its pod.
func (m *matcher) assign(p *port, inside []netip.Addr, onBridge bool) {
	var held []netip.Addr
	for _, a := range inside {
		_, leased := m.leases[a]
		needsLease := !leased && onBridge && m.op.inRange(a)
		if m.orphans[a] || needsLease {
			held = append(held, a)
		}
	}
	if !p.hasOwner() {
		p.owner = ipam.Owner(p.record().attachment())
	}
	for _, a := range held {
		if !p.hasOwner() {
			p.owner = m.leases[a]
		}
	}
	if !p.hasOwner() && len(held) > 0 {
		p.owner = ipam.Owner{ContainerID: unknownOwner + p.Name, IfName: "eth0"}
	}
	for _, a := range held {
		delete(m.orphans, a)
		p.addresses = append(p.addresses, a)
		if m.leases[a] != p.owner {
			m.lost[a] = p.owner
		}
	}
}

// mayHavePod decides whether an orphaned lease is kept. Any doubt keeps it.
func (m *matcher) mayHavePod(a netip.Addr) bool {
	owner := m.leases[a]
	veth := Attachment(owner).veth()
	if rec, ok := readRecord(veth); ok && slices.Contains(rec.Addresses, a) {
		// The lease is from our own ADD, so no other veth can have it.
		return m.op.mayBeInUse(veth)
	}
	ownerLives := m.byOwner[owner] != nil
	return m.unsure || m.hasSilentPod || ownerLives
}
