package pods

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// MemberID is a pod's port. Another plugin's pod that shows no address, as under gVisor or KubeVirt, cannot be paired with its
// port, and is known by the container that has its lease.
type MemberID struct {
	Veth      string
	Index     int
	Container string
}

// Member is a pod on the node's bridge.
type Member struct {
	MemberID
	Addresses []netip.Addr
	// MACs has the first that the pod was seen with, and the one that it has changed to since, if any.
	MACs []inet.MAC
	// Namespace, Name and UID are what the runtime said, as far as that is known.
	Namespace, Name, UID string
	// Recorded is set if k3snet made the pod, and so has all that the runtime said.
	Recorded bool
}

// Roster follows the pods on the bridge.
type Roster struct {
	members map[string]Member
}

// Members returns the pods, the oldest first.
func (r *Roster) Members() []Member {
	return slices.SortedFunc(maps.Values(r.members), func(a, b Member) int { return cmp.Compare(a.Index, b.Index) })
}

// Refresh follows the records. It reads only new ones, and those of the veths that are named.
func (r *Roster) Refresh(again ...string) error {
	veths, err := recordedVeths()
	if err != nil {
		return err
	}
	op, err := nodeNetwork(layout.PodSettings{}).openAnyway(context.Background())
	if err != nil {
		return err
	}
	defer op.close()
	next := make(map[string]Member, len(veths))
	for _, veth := range veths {
		if m := r.members[veth]; m.Recorded && !slices.Contains(again, veth) {
			next[veth] = m
			continue
		}
		rec, ok := readRecord(veth)
		if !ok || rec.Leases != nodeLeases {
			continue
		}
		link, err := op.links.LinkByName(veth)
		if rtnl.IsGone(err) {
			continue
		} else if err != nil {
			return err
		}
		next[veth] = Member{
			MemberID: MemberID{Veth: veth, Index: link.Index}, Addresses: rec.Addresses, MACs: []inet.MAC{cmp.Or(rec.MAC, farMAC(op.links, link))},
			Namespace: rec.Namespace, Name: rec.Name, UID: rec.UID, Recorded: true,
		}
	}
	// Another plugin's pods have no record, and ours may lose theirs.
	for veth, m := range r.members {
		if _, kept := next[veth]; !kept && m.mayLive(op.links) {
			m.Recorded = false
			next[veth] = m
		}
	}
	r.members = next
	return nil
}

func (m Member) mayLive(links *rtnl.Conn) bool {
	if m.Veth != "" {
		return links.MayExist(m.Veth)
	}
	owner, _ := nodeLeases.Owner(m.Addresses[0])
	return owner.ContainerID == m.Container
}

func farMAC(links *rtnl.Conn, veth rtnl.Link) inet.MAC {
	far, _ := links.FarLink(veth) // the pod is going
	return far.MAC
}

// Survey asks the kernel. It finds the pods that have no record, those that have died, and changed MACs.
func (r *Roster) Survey(ctx context.Context, settings layout.PodSettings) error {
	op, err := nodeNetwork(settings).open(ctx)
	if err != nil {
		return err
	}
	defer op.close()
	s, err := op.survey(nodeLeases)
	if err != nil {
		return errors.Join(err, r.Refresh())
	}
	links, taken := map[string]rtnl.Link{}, map[inet.MAC]bool{}
	for _, l := range s.links {
		links[l.Name], taken[l.MAC] = l, l.Name == op.bridge.Name || taken[l.MAC]
	}
	maps.DeleteFunc(r.members, func(veth string, m Member) bool {
		l, listed := links[veth]
		return listed && l.Index != m.Index || !listed && (m.Veth == "" || !op.links.MayExist(veth))
	})
	if err := r.Refresh(); err != nil {
		return err
	}
	for _, p := range s.pods {
		_, tagged := bridge.TagOf(p.Link)
		beingAdded := bridge.IsPodName(p.Name) && !tagged
		if m := r.members[p.Name]; !m.Recorded && !beingAdded && len(p.addresses) > 0 {
			m.Veth, m.Index, m.Addresses = p.Name, p.Index, p.addresses
			if m.Name == "" {
				m.Namespace, m.Name, m.UID = cachedName(leftovers.Pod(p.owner.ContainerID).Cached(p.owner.IfName))
			}
			r.members[p.Name] = m
		}
	}
	r.addUnpaired(s)
	r.followMACs(op.links, links, taken)
	return nil
}

// addUnpaired adds the leases that may have a pod, and have no port.
func (r *Roster) addUnpaired(s survey) {
	unpaired := maps.Clone(s.leases)
	for _, p := range s.pods {
		for _, a := range p.addresses {
			delete(unpaired, a)
		}
	}
	for _, a := range slices.SortedFunc(maps.Keys(unpaired), netip.Addr.Compare) {
		owner := unpaired[a]
		if !s.hasSilentPod || slices.Contains(s.dead, a) || owner.ContainerID == "" || files.Exists(recordPath(Attachment(owner).veth())) {
			continue
		}
		m := r.members[owner.ContainerID]
		m.Container, m.Addresses = owner.ContainerID, append(m.Addresses, a)
		m.Namespace, m.Name, m.UID = cachedName(leftovers.Pod(owner.ContainerID).Cached(owner.IfName))
		r.members[owner.ContainerID] = m
	}
}

// followMACs lets a pod have the MAC that a chained plugin or a virtual machine has given it, unless that is or will be another's.
func (r *Roster) followMACs(conn *rtnl.Conn, links map[string]rtnl.Link, taken map[inet.MAC]bool) {
	members := r.Members()
	for _, m := range members {
		for _, mac := range m.MACs {
			taken[mac] = true
		}
	}
	for _, m := range members {
		link, listed := links[m.Veth]
		if !listed {
			continue
		}
		mac := farMAC(conn, link)
		anothers := bridge.IsDerivedMAC(mac) && mac != bridge.DeriveMAC(m.Addresses[0])
		if mac != (inet.MAC{}) && !taken[mac] && !anothers {
			taken[mac], m.MACs = true, append(slices.Clone(m.MACs[:min(1, len(m.MACs))]), mac)
			r.members[m.Veth] = m
		}
	}
}

// IsLeased reports whether an address of the node's ranges is a pod's, or is about to be. In doubt it is.
func IsLeased(a netip.Addr) bool {
	_, err := nodeLeases.Owner(a)
	return !files.Missing(err)
}
