// Package fence is the part of network policy that plugin and daemon share: the sets that say which pod is behind which
// port and address, and how a new pod gets into them.
//
// The rules are the daemon's. They deny an address that is in none of the sets, so a pod is closed until someone has decided
// otherwise, whatever is late or dead.
package fence

import (
	"net/netip"
	"slices"

	"k3snet.io/k3snet/internal/inet"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/layout"
)

// Verdicts judges connections, and Frames keeps a pod from sending as another.
var (
	Verdicts = nft.TableID{Family: nft.Inet, Name: layout.PolicyTable}
	Frames   = nft.TableID{Family: nft.Bridge, Name: layout.PolicyTable}
)

// The sets of Verdicts, by family.
var (
	// Free has the addresses of the pods that no policy selects.
	Free = [2]string{"free4", "free6"}
	// Judged maps the addresses that the daemon has rules for to their class. The plugin only ever removes from it.
	Judged = [2]string{"judged4", "judged6"}
)

// The sets of Frames.
const (
	// Guarded has the ports that may send only as Bound says.
	Guarded = "guarded"
	// Selected has the ports of the pods that are not free.
	Selected = "selected"
)

// Bound has each port with a MAC and an address that it may use, by family.
var Bound = [2]string{"bound4", "bound6"}

// Content holds elements by the name of their set. No name is in both tables.
type Content map[string][]nft.Element

// Add adds an element.
func (c Content) Add(set string, e nft.Element) { c[set] = append(c[set], e) }

// Port is a pod's port, and how it is treated.
type Port struct {
	// Veth is a name and no index, so that a rule set that someone has saved still loads when the pod has gone.
	// It is empty if it is not known.
	Veth      string
	MACs      []inet.MAC
	Addresses []netip.Addr
	// Free says that no policy selects the pod, and Router that it may send as anyone.
	Free, Router bool
}

// AddTo adds the port's elements, but for those of Judged.
func (p Port) AddTo(c Content) {
	name := nft.LinkName(p.Veth)
	if p.Free {
		for _, a := range p.Addresses {
			c.Add(Free[inet.FamilyOf(a)], nft.Element{Key: string(a.AsSlice())})
		}
	} else if p.Veth != "" {
		c.Add(Selected, nft.Element{Key: string(name)})
	}
	if p.Router || p.Veth == "" {
		return
	}
	c.Add(Guarded, nft.Element{Key: string(name)})
	addresses := slices.Clone(p.Addresses)
	for _, mac := range p.MACs {
		addresses = append(addresses, mac.LinkLocal())
	}
	for _, mac := range p.MACs {
		for _, a := range addresses {
			c.Add(Bound[inet.FamilyOf(a)], nft.Element{Key: nft.Concat(name, mac[:], a.AsSlice())})
		}
	}
}

// TableOf returns the table that has a set.
func TableOf(set string) nft.TableID {
	if set == Guarded || set == Selected || slices.Contains(Bound[:], set) {
		return Frames
	}
	return Verdicts
}

// Write changes those of the sets that are in one table, as one transaction.
func Write(conn *nft.Conn, table nft.TableID, added, removed Content) error {
	var changes []nft.SetChange
	for set, elements := range removed {
		if TableOf(set) == table && len(elements) > 0 {
			changes = append(changes, nft.SetChange{Set: set, Removed: elements})
		}
	}
	for set, elements := range added {
		if TableOf(set) == table && len(elements) > 0 {
			changes = append(changes, nft.SetChange{Set: set, Added: elements})
		}
	}
	if len(changes) == 0 {
		return nil
	}
	return conn.Update(table, changes...)
}
