package pods

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"k3snet.io/k3snet/internal/flannel/leftovers"
	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/layout"
	"k3snet.io/k3snet/internal/pods/bridge"
)

// Owned lists all that this package made, in the order in which to remove it.
// That cuts off running pods. It needs no saved state. A bridge that k3snet never
// adopted is left out, with its pods and leases.
//
// Beside an error it returns what it could find.
func Owned(bridgeName string) ([]kernel.Item, error) {
	n := nodeNetwork(layout.PodSettings{Bridge: bridgeName})
	op, err := n.openAnyway(context.Background())
	if err != nil {
		return nil, err
	}
	defer op.close()
	s, err := op.survey(nodeLeases)
	if err != nil {
		return nil, err
	}
	var br rtnl.Link
	if i := slices.IndexFunc(s.links, func(l rtnl.Link) bool { return l.Name == op.bridge.Name }); i >= 0 {
		br = s.links[i]
	}

	items, portsErr := op.ports.Owned(op.ctx)
	masqueraded, masqueradeErr := op.masquerade.Owned(op.ctx)
	items = append(items, masqueraded...)
	for _, l := range ownedLinks(s.links, br) {
		items = append(items, n.item("link "+l.Name, func(op *operation) error { return op.links.DeleteLink(l) }))
	}
	dedupe, dedupeErr := op.nft.Owned(dedupeTable(op.bridge.Name))
	items = append(items, dedupe...)
	leases, leasesErr := n.standInLeases()
	items = append(items, leases...)

	paths := []string{recordDir, layout.NodeFile, announceFlag, mtuFile}
	if ownsLeases(s, br) {
		paths = append(paths, string(nodeLeases))
		for _, pod := range leftovers.Pods() {
			items = append(items, n.item("what flannel made for container "+string(pod), func(op *operation) error {
				return pod.Remove(op.ctx, op.links, op.nft, true)
			}))
		}
	}
	items = append(items, files.Items(paths...)...)
	return append(items, files.EmptyDir(layout.LeaseRoot)), errors.Join(portsErr, masqueradeErr, dedupeErr, leasesErr)
}

// standInLeases lists those of recorded pods. Their directories stay, since host-local may use them too.
func (n Network) standInLeases() (items []kernel.Item, _ error) {
	veths, err := recordedVeths()
	for _, veth := range veths {
		if rec, _ := readRecord(veth); rec.StandIn && rec.Leases != "" && files.Exists(string(rec.Leases)) {
			name := fmt.Sprintf("leases %v in %s", rec.Addresses, rec.Leases)
			items = append(items, n.item(name, func(op *operation) error { return op.releaseRecorded(rec) }))
		}
	}
	return items, err
}

// item gives remove sockets of its own, since an item outlives the call that found it.
func (n Network) item(name string, remove func(*operation) error) kernel.Item {
	return kernel.Item{Name: name, Remove: func() error {
		op, err := n.openAnyway(context.Background())
		if err != nil {
			return err
		}
		defer op.close()
		return remove(op)
	}}
}

// ownedLinks picks our IFB devices and ports, and then the bridges that nothing else is on,
// and br, which is zero if there is none.
func ownedLinks(links []rtnl.Link, br rtnl.Link) (owned []rtnl.Link) {
	inUse := map[int]bool{}
	for _, l := range links {
		if _, isIFB := bridge.VethOf(l); isIFB || l.Kind == "veth" && ownsVeth(l, br) {
			owned = append(owned, l)
		} else {
			inUse[l.Master] = true
		}
	}
	for _, l := range links {
		if bridge.WasMadeShared(l) && !inUse[l.Index] {
			owned = append(owned, l)
		}
	}
	if bridge.IsOurs(br) {
		owned = append(owned, br)
	}
	return owned
}

func ownsVeth(veth, br rtnl.Link) bool {
	tag, tagged := bridge.TagOf(veth)
	onBridge := veth.Master == br.Index
	// A name alone does not prove it of a veth that is on someone else's bridge.
	madeByUs := bridge.IsPodName(veth.Name) && (tagged || onBridge || veth.Master == 0)
	servedByBridge := tag.Bridge == br.Name || onBridge && bridge.HasVethPrefix(veth.Name)
	return madeByUs || bridge.IsOurs(br) && servedByBridge
}

// ownsLeases reports whether no pod will need the node's leases once our links are gone.
func ownsLeases(s survey, br rtnl.Link) bool {
	// With no bridge at all, leases can still serve pods on one of another name.
	noBridge := br.Index == 0
	othersLive := slices.ContainsFunc(s.pods, func(p *port) bool { return !bridge.IsPodName(p.Name) })
	return bridge.IsOurs(br) || noBridge && !othersLive
}
