// Package masquerade gives what a pod sends out of its subnet the node's address,
// for networks that ask for it with ipMasq.
//
// Each of a pod's addresses has one rule, whose comment is the pod's veth. The
// table or chain goes with the last rule.
package masquerade

import (
	"context"
	"errors"
	"net/netip"

	"k3snet.io/k3snet/internal/kernel"
	"k3snet.io/k3snet/internal/kernel/files"
	"k3snet.io/k3snet/internal/kernel/nft"
	"k3snet.io/k3snet/internal/kernel/xt"
	"k3snet.io/k3snet/internal/layout"
)

// lockFile keeps the last pod's DEL from taking a new pod's rules along.
const lockFile = layout.RunDir + "/masquerade.lock"

// multicast is never masqueraded. It is indexed by family.
var multicast = [2]netip.Prefix{
	netip.PrefixFrom(netip.AddrFrom4([4]byte{224}), 4),
	netip.PrefixFrom(netip.AddrFrom16([16]byte{0xff}), 8),
}

// Place is where rules are: NFTables, or the name of a flavour of iptables.
type Place string

// NFTables needs no program.
const NFTables Place = "nftables"

// A backend has the rules of one place.
type backend interface {
	add(veth string, addresses []netip.Prefix) error
	remove(veth string) error
	// count returns how many working rules a pod has.
	count(veth string) (int, error)
	owned() ([]kernel.Item, error)
}

// Rules are those of all the node's networks.
type Rules struct {
	NFT *nft.Conn
}

func (r Rules) backend(ctx context.Context, place Place) backend {
	if place == NFTables {
		return nftBackend{r.NFT}
	}
	return iptablesBackend{ctx, r.NFT, xt.Flavour(place)}
}

// Places lists them all.
func Places() []Place { return []Place{NFTables, Place(xt.NFT), Place(xt.Legacy)} }

// WasUsed reports whether some pod has been masqueraded since the node started.
func WasUsed() bool { return files.Exists(lockFile) }

// Choose picks the place for a firewall mode. flavour is the iptables that the daemon names, if any.
func (r Rules) Choose(ctx context.Context, firewall, flavour string) (Place, error) {
	switch {
	case flavour != "" && xt.Flavour(flavour).Installed(ctx):
		return Place(flavour), nil
	case firewall != "iptables":
		return NFTables, nil
	}
	chosen, err := xt.Choose(ctx, r.NFT)
	return Place(chosen), err
}

// Add masquerades a pod. Its addresses have their subnets' lengths.
func (r Rules) Add(ctx context.Context, place Place, veth string, addresses []netip.Prefix) error {
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	return r.backend(ctx, place).add(veth, addresses)
}

// Remove deletes what rules a pod has in some places.
func (r Rules) Remove(ctx context.Context, veth string, places ...Place) error {
	unlock, err := files.Lock(ctx, lockFile)
	if err != nil {
		return err
	}
	defer unlock()
	for _, place := range places {
		err = errors.Join(err, r.backend(ctx, place).remove(veth))
	}
	return err
}

// Count returns how many of a pod's addresses are masqueraded.
func (r Rules) Count(ctx context.Context, place Place, veth string) (int, error) {
	return r.backend(ctx, place).count(veth)
}

// Owned lists every rule and file. Removing an item uses ctx.
func (r Rules) Owned(ctx context.Context) (items []kernel.Item, err error) {
	for _, place := range Places() {
		found, failed := r.backend(ctx, place).owned()
		items, err = append(items, found...), errors.Join(err, failed)
	}
	return append(items, files.Items(lockFile)...), err
}
