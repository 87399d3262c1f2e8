package pods

import (
	"cmp"
	"errors"
	"net/netip"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	"go4.org/netipx"

	"k3snet.io/k3snet/internal/kernel/rtnl"
	"k3snet.io/k3snet/internal/pods/bridge"
	"k3snet.io/k3snet/internal/pods/ipam"
	"k3snet.io/k3snet/internal/pods/masquerade"
)

// MaxRanges bounds the ranges of a stand-in, each of which is compared with each other.
const MaxRanges = 256

// Reference holds the settings of the reference bridge plugin, under its names.
type Reference struct {
	IsGateway, IsDefaultGateway, ForceAddress, PromiscMode, IPMasq bool
	// IPMasqBackend is nftables or iptables, if ipMasq is not to follow the firewall mode.
	IPMasqBackend string
	// Pools and Routes are host-local's. A pod gets one address from each pool.
	Pools  [][]Range
	Routes []*types.Route
	// Delegate is any other IPAM. With neither, pods get no address.
	Delegate *ipam.Delegate
}

func (r Reference) completePools() (pools []ipam.Pool, err error) {
	var all []ipam.Range
	for _, wanted := range r.Pools {
		var pool ipam.Pool
		for _, w := range wanted {
			// Tools that derive the bounds from a CIDR write its very first and last address.
			if w.First == w.Subnet.Addr() {
				w.First = netip.Addr{}
			}
			if w.Last == netipx.PrefixLastIP(w.Subnet) {
				w.Last = netip.Addr{}
			}
			complete, err := ipam.Range(w).Complete()
			switch {
			case err != nil:
				return nil, invalidf("ipam: %w", err)
			case len(all) == MaxRanges:
				return nil, invalidf("ipam has more than the limit of %d ranges", MaxRanges)
			case slices.ContainsFunc(all, complete.Overlaps):
				return nil, invalidf("ipam: %s to %s overlaps an earlier range", complete.First, complete.Last)
			case len(pool) > 0 && pool[0].First.Is4() != complete.First.Is4():
				return nil, invalidf("ipam: %s and %s share a set: give each family its own", pool[0].Subnet, complete.Subnet)
			}
			all, pool = append(all, complete), append(pool, complete)
		}
		if len(pool) == 0 {
			return nil, invalidf("ipam: a set of ranges is empty")
		}
		pools = append(pools, pool)
	}
	return pools, nil
}

// addGateways makes a stand-in's bridge what a pod's gateways call for.
func (op *operation) addGateways(br *rtnl.Link, cfg bridge.Config) error {
	if !op.StandIn || len(cfg.Gateways) == 0 {
		return nil
	}
	err := bridge.AddGateways(op.links, br, cfg, op.bridge.Gateways, op.ForceAddress)
	if errors.Is(err, bridge.ErrOtherAddress) {
		return kindError{err, ErrInvalid}
	}
	return err
}

// masqueradePlace returns where a pod's rules go, or nothing if it is to have none.
func (op *operation) masqueradePlace(g grant) (masquerade.Place, error) {
	if !op.IPMasq || len(g.addresses) == 0 {
		return "", nil
	}
	flavour := op.IPTables
	if op.IPMasqBackend == "nftables" {
		flavour = ""
	}
	return op.masquerade.Choose(op.ctx, cmp.Or(op.IPMasqBackend, op.Firewall), flavour)
}

// unmasquerade removes a pod's rules. Without its record, it looks wherever there may be any.
func (op *operation) unmasquerade(veth string, rec record) error {
	switch recorded := rec.ContainerID != ""; {
	case rec.Masquerade != "":
		return op.masquerade.Remove(op.ctx, veth, rec.Masquerade)
	case !recorded && (op.IPMasq || masquerade.WasUsed()):
		return op.masquerade.Remove(op.ctx, veth, masquerade.Places()...)
	}
	return nil
}

// undelegate runs DEL in the IPAM that gave a pod its addresses, or without a record in the network's.
func (op *operation) undelegate(a Attachment, rec record) error {
	d, recorded := op.Delegate, rec.ContainerID != ""
	switch {
	case recorded && rec.Delegate == nil, !recorded && d == nil:
		return nil
	case recorded && d != nil && d.Type == rec.Delegate.Type && op.Name == rec.Network:
		// The present settings may mend what would make DEL fail. GC has no pod's arguments.
		d = &ipam.Delegate{Type: d.Type, Conf: d.Conf, Path: cmp.Or(d.Path, rec.Delegate.Path), Args: cmp.Or(d.Args, rec.Delegate.Args)}
	case recorded:
		d = rec.Delegate
	}
	_, err := d.Run("DEL", ipam.Owner(a))
	if !recorded && errors.Is(err, ipam.ErrNoPlugin) {
		return nil // as after an ADD that failed for the same reason
	}
	return err
}
